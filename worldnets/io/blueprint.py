"""Describe a model in JSON, and build it again from that, on the meta device."""

import dataclasses
import json
import math
import re
from typing import Any, get_args

import torch
from torch import nn

from worldnets import _tree
from worldnets.agents import Actor, Critic
from worldnets.dreamer4 import Dreamer4, ShortcutDynamics, Tokenizer
from worldnets.layers.base import COMPILED
from worldnets.presets import Config
from worldnets.spaces import Schema
from worldnets.world_model import WorldModel

Saved = WorldModel | Actor | Critic | Tokenizer | ShortcutDynamics | Dreamer4

_SPACES, _HALVES = ("obs_space", "action_space"), ("tokenizer", "dynamics")
_TRAINING_SETTINGS = re.compile(
    r".*_weight|free_nats.*|slow_rate|m.._std|init|.*max_masked|.*context_noise"
)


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
            "decoder": model.decoder is not None,
            "encode_only": list(model.encode_only),
            "loss_weights": {name: float(x) for name, x in model.loss_weights.items()},
        }
    if isinstance(model, Dreamer4):
        parts = {name: describe(getattr(model, name)) for name in _HALVES}
        config = {f"{name}.{k}": x for name in _HALVES for k, x in parts[name]["config"].items()}
        return parts["tokenizer"] | parts["dynamics"] | {"kind": "Dreamer4", "config": config}
    # Attributes such as `min_std` may have been annealed since.
    config = {name: getattr(model, name, value) for name, value in model.arguments.items()}
    config = {name: "<your own>" if callable(x) else x for name, x in config.items()}
    spaces = {name: getattr(model, name).to_json() for name in _SPACES if hasattr(model, name)}
    kind = next(kind for kind in get_args(Saved) if isinstance(model, kind))
    return {"kind": kind.__name__, "config": config, **spaces}


def build(description: dict[str, Any]) -> Saved:
    """The described model, without memory for its weights."""
    kind, config = description["kind"], description["config"]
    with torch.device("meta"):
        if kind == "Critic":
            return Critic(**config)
        if kind == "Tokenizer":
            return Tokenizer(Schema.from_json(description["obs_space"]), **config)
        actions = Schema.from_json(description["action_space"], "action")
        if kind == "ShortcutDynamics":
            return ShortcutDynamics(actions, **config)
        if kind == "Dreamer4":
            tokenizer = Tokenizer(
                Schema.from_json(description["obs_space"]), **_half(config, "tokenizer")
            )
            return Dreamer4(tokenizer, ShortcutDynamics(actions, **_half(config, "dynamics")))
        if kind == "Actor":
            return Actor(action_space=actions, **config)
        if kind != "WorldModel":
            raise ValueError(f"The kind {kind!r} is unknown.")
        options = {name: description[name] for name in ("reward", "continuation", "encode_only")}
        obs, decoder = Schema.from_json(description["obs_space"]), description.get("decoder", True)
        model = WorldModel(obs, actions, Config(**config), decoder=decoder, **options)
    return model


def _half(config: dict[str, object], name: str) -> dict[str, Any]:
    return {k.removeprefix(f"{name}."): x for k, x in config.items() if k.startswith(f"{name}.")}


def loss_weights(description: dict[str, Any], model: Saved) -> dict[str, float]:
    """The described weights, which must name the losses of `model`."""
    if not isinstance(model, WorldModel):
        return {}
    weights = description["loss_weights"]
    if set(weights) != set(model.loss_weights) or not all(map(math.isfinite, weights.values())):
        raise ValueError(
            f"`loss_weights` must give a finite number for each of {list(model.loss_weights)}, "
            f"got {weights}."
        )
    return {name: weights[name] for name in model.loss_weights}


def disagreement(description: dict[str, Any], model: Saved) -> str | None:
    """A setting of `model` under which the described weights would mean something else."""
    own = json.loads(json.dumps(describe(model)))
    for name in ("kind", *_SPACES):
        if own.get(name) != description.get(name):
            return f"its {name} is {own.get(name)}, but the file's is {description.get(name)}"
    for name, value in description["config"].items():
        if own["config"].get(name) != value and not _TRAINING_SETTINGS.fullmatch(name):
            return f"its `{name}` is {own['config'].get(name)!r}, but the file's is {value!r}"
    return None


def check_size(description: dict[str, Any], tensors: int, elements: int) -> None:
    """Refuse claims that would cost time or memory even on the meta device.

    Every layer has a tensor of its own, and every element of a vector a weight.
    """
    for name, value in description["config"].items():
        count = len(value) if isinstance(value, list) else value if "layers" in name else 0
        if count > max(tensors, 64):  # the networks of absent keys have layers but no tensors
            raise ValueError(f"It claims {count} for `{name}`, but holds only {tensors} tensors.")
    for name in description.keys() & _SPACES:
        for _, shape in _tree.leaves(description[name], _described_keys):
            if isinstance(shape, list) and math.prod(map(float, shape)) > elements:
                raise ValueError(
                    f"It claims a key of shape {shape}, but holds only {elements} numbers."
                )


def _described_keys(path: _tree.Path, node: object) -> _tree.Branch | None:
    """The children in a space's JSON. The leaves are the shapes of keys that are no images."""
    if not isinstance(node, dict) or node["kind"] == "Image":
        return None
    if "items" not in node:
        return (node["shape"],)
    return tuple(item[1] if node["kind"] == "Dict" else item for item in node["items"])


def _is_data(value: object) -> bool:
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
