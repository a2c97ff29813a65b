"""Checkpoints of the authors' code, nicklashansen/tdmpc2."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from worldnets._base.files import PathLike, user_path
from worldnets.io.weights import assign_weights, read_tensors
from worldnets.models.tdmpc2.agent import TDMPC2
from worldnets.models.tdmpc2.config import Config
from worldnets.models.tdmpc2.model import TDMPC2Model
from worldnets.observations.actions import action_schema
from worldnets.spaces import Discrete, Schema
from worldnets.spaces.values import Device

_ITEMS = "weight", "bias", "ln.weight", "ln.bias"
_MLPS = {
    "_encoder.state": "model.encoder.join.0",
    "_dynamics": "model.dynamics.0",
    "_reward": "model.reward",
    "_termination": "model.termination",
    "_pi": "policy.mlp",
}
_ENSEMBLES = {"_Qs.params": "q", "_target_Qs_params": "target_q", "_target_Qs.params": "target_q"}
_CONSTANTS = {"log_std_min": -10, "log_std_dif": 12}


def load_tdmpc2(
    file: PathLike,
    obs_space: object,
    action_space: object,
    *,
    discount: float = 0.99,
    device: Device = "cpu",
) -> TDMPC2:
    """The agent in a checkpoint of the authors' code, in its old or its new layout.

    Only tensors are read. The sizes come from their shapes, and the running scale starts at 1.

    Args:
        obs_space: One vector, or one image of 64x64, as the run saw it. A checkpoint of several
            tasks also needs a discrete key for the task, and the vector padded to the longest.
        action_space: Continuous. Its bounds are mapped to the authors' -1 and 1.
        discount: The run's, which its checkpoint does not record.
    """
    for space in Schema(obs_space), action_schema(action_space):
        if len(keys := [k for k, x in space.leaves.items() if not isinstance(x, Discrete)]) > 1:
            raise ValueError(
                f"The authors' code joins {keys} in the simulator's order, which a space does not "
                "tell. Join them in that order yourself, and pass the space of that one vector."
            )
    saved = read_tensors(user_path(file), inner="model")
    for name, value in _CONSTANTS.items():
        if (found := saved.pop(name, torch.tensor(value))).flatten().tolist() != [value]:
            raise ValueError(f"{file} has {name}={found}, but only the default, {value}, is read.")
    masks = saved.pop("_action_masks", None)
    state = dict(_renamed(k, x, file) for k, x in saved.items() if not k.startswith("_detach_Qs"))
    try:
        config = _config(state, masks, Schema(obs_space), discount)
    except (KeyError, IndexError, ValueError) as error:
        raise ValueError(
            f"{file} is no whole checkpoint of TD-MPC2 for these spaces: {error!r}."
        ) from None
    with torch.device("meta"):
        agent = TDMPC2(TDMPC2Model(obs_space, action_space, config))
    if any(isinstance(spec, Discrete) for spec in agent.model.action_space.leaves.values()):
        raise ValueError(f"The authors' agents have continuous actions; got {action_space}.")
    return assign_weights(agent, state | {"scale": torch.ones(())}, file).to(device)


def _renamed(name: str, x: Tensor, file: PathLike) -> tuple[str, Tensor]:
    if name == "_task_emb.weight":
        return "model.tasks.weight", x
    if found := re.fullmatch(r"_encoder\.rgb\.([2468])\.(weight|bias)", name):
        return f"model.encoder.cnns.0._model.{int(found[1]) - 2}.{found[2]}", x
    if found := re.fullmatch(r"(.*Qs\.params)\.(\d)", name):  # the old layout numbers the tensors
        name = f"{found[1]}.{int(found[2]) // 4}.{_ITEMS[int(found[2]) % 4]}"
    found = re.fullmatch(r"(\D+)\.(\d)\.(ln\.)?(weight|bias)", name)
    if found and found[1] in _MLPS and (found[3] or found[4] == "bias" or x.dim() == 2):
        index = 3 * int(found[2]) + (1 if found[3] else 0)
        return f"{_MLPS[found[1]]}._model.{index}.{found[4]}", x
    if found and found[1] in _ENSEMBLES:
        index = 4 * int(found[2]) + (2 if found[3] else 0)
        return f"{_ENSEMBLES[found[1]]}.layers.{index}.{found[4]}", x.mT if x.dim() == 3 else x
    raise ValueError(
        f"{file} has an unknown layout: `{name}` of shape {tuple(x.shape)} is in neither that of "
        "the authors' code of today nor that of 2024. Some released files have a third, flat one."
    )


def _config(
    state: Mapping[str, Tensor], masks: Tensor | None, space: Schema, discount: float
) -> Config:
    heads, bins = state["q.layers.8.bias"].shape
    blocks = [x for k, x in state.items() if k.startswith("model.encoder.join") and x.dim() == 2]
    sizes: dict[str, Any] = {}
    if blocks:
        sizes |= {"encoder_width": len(state["model.encoder.join.0._model.0.bias"])}
        sizes |= {"encoder_layers": len(blocks) - 1}
    else:
        sizes |= {"channels": len(state["model.encoder.cnns.0._model.0.bias"])}
    if masks is not None:
        choices = [key for key, spec in space.leaves.items() if isinstance(spec, Discrete)]
        if len(choices) != 1:
            raise ValueError(f"it has {len(masks)} tasks, so add a key Discrete({len(masks)})")
        sizes |= {"task": choices[0], "task_dim": state["model.tasks.weight"].shape[1]}
        sizes |= {"action_dims": masks.sum(-1).long().tolist()}
    sizes |= {
        "width": len(state["model.dynamics.0._model.0.bias"]),
        "latent_dim": len(state["model.dynamics.0._model.6.bias"]),
        "termination": "model.termination._model.0.bias" in state,
    }
    return Config(**sizes, bins=bins, q_heads=heads, clips=True, discount=discount)
