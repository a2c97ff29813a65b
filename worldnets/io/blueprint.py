"""Describe a model in JSON, and build it again from that, on the meta device."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from worldnets.actor_critic import Actor, Critic
from worldnets.layers.base import COMPILED
from worldnets.presets import Config
from worldnets.spaces import Schema
from worldnets.world_model import WorldModel

Saved = WorldModel | Actor | Critic


def describe(model: Saved) -> dict[str, Any]:
    """What `build` needs. Overrides are part of the resolved spaces."""
    if isinstance(model, WorldModel):
        return {
            "kind": "WorldModel",
            "config": dataclasses.asdict(model.config),
            "obs_space": model.obs_space.to_json(),
            "action_space": model.action_space.to_json(),
            "reward": model.reward is not None,
            "continuation": model.continuation is not None,
            "encode_only": list(model.encode_only),
            "loss_weights": {name: float(x) for name, x in model.loss_weights.items()},
        }
    # Attributes such as `min_std` may have been annealed since.
    config = {name: getattr(model, name, value) for name, value in model.arguments.items()}
    if isinstance(model, Actor):
        return {"kind": "Actor", "config": config, "action_space": model.action_space.to_json()}
    return {"kind": "Critic", "config": config}


def build(description: dict[str, Any]) -> Saved:
    """The described model, without memory for its weights."""
    kind, config = description["kind"], description["config"]
    with torch.device("meta"):
        if kind == "Critic":
            return Critic(**config)
        actions = Schema.from_json(description["action_space"], "action")
        if kind == "Actor":
            return Actor(action_space=actions, **config)
        if kind != "WorldModel":
            raise ValueError(f"The kind {kind!r} is unknown.")
        options = {name: description[name] for name in ("reward", "continuation", "encode_only")}
        obs = Schema.from_json(description["obs_space"])
        model = WorldModel(obs, actions, Config(**config), **options)
    weights = description["loss_weights"]
    if set(weights) != set(model.loss_weights) or not all(map(math.isfinite, weights.values())):
        raise ValueError(
            f"`loss_weights` must give a finite number for each of {list(model.loss_weights)}, "
            f"got {weights}."
        )
    model.loss_weights = {name: weights[name] for name in model.loss_weights}
    return model


def _leaves(space: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if "items" not in space:
        yield space
    for item in space.get("items", ()):
        yield from _leaves(item[1] if space["kind"] == "Dict" else item)


def check_size(description: dict[str, Any], tensors: int, elements: int) -> None:
    """Refuse claims that would cost time or memory even on the meta device.

    Every layer has a tensor of its own, and every element of a vector a weight.
    """
    for name, value in description["config"].items():
        count = len(value) if isinstance(value, list) else value if "layers" in name else 0
        if count > max(tensors, 64):  # the networks of absent keys have layers but no tensors
            raise ValueError(f"It claims {count} for `{name}`, but holds only {tensors} tensors.")
    for name in {"obs_space", "action_space"} & set(description):
        for leaf in _leaves(description[name]):
            if leaf["kind"] != "Image" and math.prod(map(float, leaf["shape"])) > elements:
                raise ValueError(
                    f"It claims a key of shape {leaf['shape']}, but holds only {elements} numbers."
                )


def _is_data(value: Any) -> bool:
    if isinstance(value, dict):
        return _is_data(list(value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    simple = isinstance(value, bool | int | float | str | Schema)
    return simple or dataclasses.is_dataclass(value)


def _parts(model: nn.Module) -> dict[str, nn.Module]:
    return {
        ".".join(part for part in name.split(".") if part != COMPILED): module
        for name, module in model.named_modules()  # a wrapped module replaces its wrapper
    }


def difference(model: nn.Module, rebuilt: nn.Module) -> str | None:
    """How `model` departs from the one that its description builds, or None if it does not."""
    ignored = {*vars(nn.Module()), "fast", "arguments", "loss_weights"}
    found, wanted = _parts(model), _parts(rebuilt)
    for name in found | wanted:
        label, part, fresh = f"`{name or 'model'}`", found.get(name), wanted.get(name)
        if part is None or fresh is None:
            return f"{label} was {'removed, or is shared' if part is None else 'added'}"
        if type(part) is not type(fresh):
            return f"{label} is a {type(part).__name__}, not a {type(fresh).__name__}"
    for name, fresh in wanted.items():
        for attribute, value in vars(fresh).items():
            current = getattr(found[name], attribute, None)
            if attribute not in ignored and _is_data(value) and current != value:
                return f"`{name or 'model'}.{attribute}` is {current!r}, not {value!r}"
    if len(list(model.parameters())) < len(list(rebuilt.parameters())):
        return "some of its weights are tied or missing"
    return None
