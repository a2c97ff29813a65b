"""Put an official run's config, spaces and weights together."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from worldnets._base.files import PathLike, user_path
from worldnets.agents import Actor, Critic
from worldnets.models.dreamer.model import WorldModel
from worldnets.models.dreamer.official import files, options, spaces, weights
from worldnets.spaces.values import Device

# What the official training loop keeps beside the networks.
_TRAINING_STATE = ("opt/", "slowval_", "retnorm/", "valnorm/", "advnorm/")


@dataclass(frozen=True)
class DreamerV3Run:
    """The networks of an official run."""

    world_model: WorldModel
    actor: Actor
    critic: Critic


def load_dreamerv3(
    logdir: PathLike,
    obs_space: object,
    action_space: object,
    *,
    camera_order: Sequence[str] | None = None,
    device: Device = "cpu",
) -> DreamerV3Run:
    """Open the latest checkpoint of a run of the official DreamerV3 (Nature), in float32.

    Only arrays are read from its pickle. An option that cannot be reproduced, a space that does
    not fit the weights, or a damaged file is a ValueError that names it.

    Args:
        logdir: The folder with config.yaml and ckpt/.
        obs_space, action_space: The environment's spaces, which a run does not record, with the
            run's keys and image size. Integer Boxes become discrete, as they were in the run.
        camera_order: The order in which the run's environment listed its image keys. It is
            required if there are several.
        device: Where the weights go.
    """
    logdir = user_path(logdir)
    agent = files.read_config(logdir / "config.yaml")
    path = files.latest_checkpoint(logdir)
    params = files.read_params(path)
    settings = options.Options(agent, logdir / "config.yaml", len(params))
    obs = spaces.Keys(obs_space, "obs", params)
    actions = spaces.Keys(action_space, "action", params)
    config = options.world_model_config(settings, obs.schema)
    policy, value = options.actor_arguments(settings), options.critic_arguments(settings)
    spaces.check_observations(obs, config, params)
    cameras = spaces.decoder_cameras(obs, camera_order)

    saved = weights.Weights({k: x for k, x in params.items() if not k.startswith(_TRAINING_STATE)})
    try:
        # On the meta device, nothing is allocated for what the config merely claims.
        with torch.device("meta"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* is unbounded")  # the run clipped them as we do
            model = WorldModel(obs.schema, actions.schema, config)
            actor = Actor(config.feature_dim, actions.schema, **policy)
            critic = Critic(config.feature_dim, **value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{settings.path} describes no possible model: {error}") from None
    try:
        weights.fill_world_model(model, saved, obs, cameras)
        weights.fill_actor(actor, saved, actions)
        weights.fill_critic(critic, saved)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if saved.left:
        raise ValueError(
            f"{path} holds weights that its config and the spaces do not account for: "
            f"{sorted(saved.left)[:6]}. Only runs of the unmodified official code can be read."
        )
    return DreamerV3Run(model.to(device), actor.to(device), critic.to(device))
