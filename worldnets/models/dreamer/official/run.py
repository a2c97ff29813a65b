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
    not fit the weights, or a damaged file is a ValueError that names it. So is an option or a
    weight that a modified DreamerV3 has added to these networks.

    Keys are checked against the weights by name, kind and size; a bare space stands for the run's
    only key. `reward`, the flags, `log/...` and the action `reset` are dropped. An integer Box
    becomes `Discrete`, counted from 0, and a float Box with up to two axes is a vector, however
    large. Images are uint8, and their names set the encoder's order. The weights do not tell 48x64
    from 64x48. Bounded actions are in the environment's units.

    Of the options under `agent`, any widths, counts, loss scales and rates will do. So will the
    activations silu, elu, relu, mish and tanh, and the norms rms and none, if the whole world model
    has the same. Those of the training loop and of the initial weights are not read. It refuses:

    - An even `kernel` or `bins`, an encoder MLP without layers, or `symlog` on only one side.
    - `outer`, `strided` or `absolute`.
    - Any but the default `typ`, `output`, `policy_dist_*`, `reward_grad`, `valnorm.impl` and
      `slowvalue.every`.

    `agent.pkl` may have 64 GiB, and the other two files 1 MiB. Each may nest 64 levels deep, and
    refer to 1,000,000 values, of which an array is about 20.

    Args:
        logdir: The folder with config.yaml and ckpt/.
        obs_space, action_space: The environment's spaces, which a run does not record, with the
            run's keys and image size.
        camera_order: The order in which the run's environment listed its image keys, which the
            official decoder follows. It is required if there are several.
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
