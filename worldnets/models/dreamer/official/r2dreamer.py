"""Checkpoints of R2-Dreamer's authors' code, NM512/r2dreamer."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from worldnets._base.files import PathLike, user_path
from worldnets.agents import Actor, Critic, Dreamer
from worldnets.io.weights import assign_weights, read_settings, read_tensors
from worldnets.models.dreamer.model import WorldModel
from worldnets.models.dreamer.presets import Config
from worldnets.observations.actions import action_specs, has_choices
from worldnets.observations.keys import flat_width
from worldnets.spaces import Image, Schema
from worldnets.spaces.schema import listed_leaves
from worldnets.spaces.values import Device

_CORE, _LATENT = "model.dynamics.core", "model.dynamics.latent"
_PROJECTION = {"r2dreamer": "redundancy", "infonce": "infonce"}
# Each of their networks, and ours, whose tensors come in the same order.
_NETWORKS = {
    r"encoder\.encoders\.\d\.layers\.\d": "model.encoder.cnn_encoder",
    r"encoder\.encoders\.\d\.layers\.mlp": "model.encoder.mlp_encoder",
    r"rssm\._deter_net": _CORE,
    r"rssm\._obs_net": f"{_LATENT}.posterior_net",
    r"rssm\._img_net": f"{_LATENT}.prior_net",
    r"reward\.": "model.reward",
    r"cont\.": "model.continuation",
    r"prj\.": "model.objectives",
    r"actor\.": "actor",
    r"value\.": "critic.value",
    r"_slow_value\.": "critic.slow",
}


def load_r2dreamer(
    folder: PathLike, obs_space: object, action_space: object, *, device: Device = "cpu"
) -> Dreamer:
    """The agent in a folder with the authors' `latest.pt` and `config.yaml`, in eval mode.

    Only tensors and numbers are read. Its features are ours: deter, and then stoch.

    Args:
        obs_space: The keys that the run encoded, in the order of its environment's space.
        action_space: One vector, whose bounds are mapped to -1 and 1, or one discrete key.
    """
    folder = user_path(folder)
    saved = read_tensors(folder / "latest.pt", inner="agent_state_dict")
    settings = read_settings(folder / "config.yaml")
    try:
        with torch.device("meta"):
            agent = _agent(_resolved(settings["model"], settings), obs_space, action_space)
        state = _matched(saved, agent)
        _reorder(state, agent.model, [key for key, _ in listed_leaves(obs_space)])
    except (KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"{folder} holds no whole R2-Dreamer for these spaces: {error!r}."
        ) from None
    return assign_weights(agent, state, folder / "latest.pt").to(device).eval()


def _resolved(node: Any, root: Mapping[str, Any], depth: int = 0) -> Any:
    """With each reference `${a.b}` of Hydra's replaced by what it names, where that exists."""
    if isinstance(node, dict) and depth < 16:
        return {name: _resolved(x, root, depth + 1) for name, x in node.items()}
    if isinstance(node, str) and depth < 16 and (path := re.fullmatch(r"\$\{([\w.]+)\}", node)):
        target: Any = root
        for name in path[1].split("."):
            target = target.get(name, {}) if isinstance(target, dict) else {}
        return node if isinstance(target, dict) else _resolved(target, root, depth + 1)
    return node


def _agent(run: Mapping[str, Any], obs_space: object, action_space: object) -> Dreamer:
    rssm = run["rssm"]
    cnn = run["encoder"]["cnn"]
    mlp = run["encoder"]["mlp"]
    scales = run["loss_scales"]
    config = Config(
        objective=_PROJECTION[run["rep_loss"]],  # type: ignore[arg-type]
        latent="gumbel",
        horizon=None,
        clip_unbounded=True,
        **{name: rssm[name] for name in ("deter", "hidden", "stoch", "blocks")},
        classes=rssm["discrete"],
        unimix=rssm["unimix_ratio"],
        core_layers=rssm["dyn_layers"],
        prior_layers=rssm["img_layers"],
        posterior_layers=rssm["obs_layers"],
        depth=cnn["depth"],
        mults=cnn["mults"],
        kernel=cnn["kernel_size"],
        units=mlp["units"],
        encoder_layers=mlp["layers"],
        symlog=mlp["symlog_inputs"],
        bins=run["reward"]["dist"]["bin_num"],
        reward_units=run["reward"]["units"],
        reward_layers=run["reward"]["layers"],
        continue_units=run["cont"]["units"],
        continue_layers=run["cont"]["layers"],
        free_nats=run["kl_free"],
        dynamics_weight=scales["dyn"],
        representation_weight=scales["rep"],
        reward_weight=scales["rew"],
        continue_weight=scales["con"],
    )
    if run["horizon"] != 333 or run["act"] != "SiLU":
        raise ValueError("only a horizon of 333 and SiLU are read")
    model = WorldModel(obs_space, action_space, config)
    model.loss_weights[config.objective] = scales[
        "barlow" if run["rep_loss"] == "r2dreamer" else "infonce"
    ]
    if len(action_specs(model.action_space)) > 1:
        raise ValueError("the actions must be one key")
    actor, critic = (
        {name: run[part][name] for name in ("units", "layers")} for part in ("actor", "critic")
    )
    styles = run["actor"]["dist"]
    if has_choices(model.action_space):
        actor["unimix"] = styles["disc"]["unimix_ratio"]
    else:
        actor |= {name: styles["cont"][name] for name in ("min_std", "max_std")}
    return Dreamer(
        model,
        Actor.from_preset(config, action_space, **actor),
        Critic.from_preset(config, **critic, slow_rate=run["slow_target_fraction"]),
        horizon=run["imag_horizon"],
        lam=run["lamb"],
        entropy_weight=float(run["act_entropy"]),
        replay_value_weight=scales["repval"],
    )


def _matched(saved: Mapping[str, Tensor], agent: Dreamer) -> dict[str, Tensor]:
    state = dict(
        zip(("return_norm.low", "return_norm.high"), saved["return_ema.ema_vals"], strict=True)
    )
    for pattern, prefix in _NETWORKS.items():
        ours = (name for name in agent.state_dict() if name.startswith(f"{prefix}."))
        theirs = (x for name, x in saved.items() if re.match(pattern, name))
        # A block-diagonal weight is (outputs, inputs, blocks) there.
        state |= {
            k: x.permute(2, 1, 0) if x.dim() == 3 else x for k, x in zip(ours, theirs, strict=True)
        }
    return state


def _reorder(state: dict[str, Tensor], model: Any, listed: list[str]) -> None:
    """They join stoch before deter, the image before the vectors, and its channels first."""
    config, space, encoder = model.config, Schema(model.obs_space), model.encoder
    features = torch.arange(config.feature_dim).roll(config.deter)
    grid = torch.arange(encoder.cnn_output_dim)
    if len(grid):
        if len(encoder.cnn_keys) > 1:
            raise ValueError("only one image is read")
        grid = rearrange(grid, "(c p) -> (p c)", c=config.depth * config.mults[-1])
    embed = torch.cat((torch.arange(len(grid), encoder.output_dim), grid))
    columns = {
        f"{head}.mlp._model.0": features
        for head in ("model.reward", "model.continuation", "actor", "critic.value", "critic.slow")
    }
    columns[f"{_LATENT}.posterior_net._model.0"] = torch.cat(
        (torch.arange(config.deter), config.deter + embed)
    )
    columns[projection := f"model.objectives.{config.objective}.projection"] = features
    if widths := {
        k: flat_width(space.leaves[k]) for k in listed if not isinstance(space.leaves[k], Image)
    }:
        places = dict(
            zip(widths, torch.arange(sum(widths.values())).split([*widths.values()]), strict=True)
        )
        columns["model.encoder.mlp_encoder.mlp._model.0"] = torch.cat(
            [places[key] for key in sorted(places)]
        )
    for layer, order in columns.items():
        if state[f"{layer}.weight"].shape[1] != len(order):
            raise ValueError(
                f"`{layer}` reads {state[f'{layer}.weight'].shape[1]} values, not {len(order)}"
            )
        state[f"{layer}.weight"] = state[f"{layer}.weight"][:, order]
    state[f"{projection}.weight"] = state[f"{projection}.weight"][embed]
