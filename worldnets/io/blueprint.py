"""Checks of a description: against a module, and against the file that claims it."""

import dataclasses
import json
import math
from collections.abc import Iterator

from torch import Tensor, nn

from worldnets._base import trees
from worldnets.core.model import Model
from worldnets.core.saveable import KINDS, SPACES, Description, Saveable, describe
from worldnets.layers.base import COMPILED
from worldnets.spaces import Schema


def described(module: Saveable) -> Description:
    """Its description, as it comes back from JSON."""
    return json.loads(json.dumps(module.describe()))


def _with_parts(description: Description, module: object) -> Iterator[tuple[Description, object]]:
    yield description, module
    for name in getattr(module, "_saved_parts", ()):
        yield from _with_parts(description[name], getattr(module, name))


def loss_weights(
    description: Description, module: Saveable
) -> list[tuple[Model, dict[str, float]]]:
    """Each model within `module` with its described weights, which must name its losses."""
    found = []
    for part, model in _with_parts(description, module):
        if isinstance(model, Model):
            weights, names = part["loss_weights"], list(model.loss_weights)
            if set(weights) != set(names) or not all(map(math.isfinite, weights.values())):
                raise ValueError(
                    f"`loss_weights` must give a finite number for each of {names}, got {weights}."
                )
            found.append((model, {name: weights[name] for name in names}))
    return found


def disagreement(description: Description, module: Saveable) -> str | None:
    """A setting of `module` under which the described weights would mean something else."""
    for stored, part in _with_parts(description, module):
        own = json.loads(json.dumps(describe(part)))
        # A user's class is called otherwise when its script is imported.
        own["kind"], kind = (x["kind"].rpartition(".")[2] for x in (own, stored))
        for name, value in (
            {"kind": kind} | {name: stored.get(name) for name in (*SPACES, "conditions")}
        ).items():
            if own.get(name) != value:
                return f"its {name} is {own.get(name)}, but the file's is {value}"
        for name, value in stored["config"].items():
            is_free = name.endswith("_weight") or name in getattr(part, "_training_settings", ())
            if own["config"].get(name) != value and not is_free:
                return f"its `{name}` is {own['config'].get(name)!r}, but the file's is {value!r}"
    return None


def check_size(description: Description, tensors: int, elements: int) -> None:
    """Refuse claims that would cost time or memory even on the meta device.

    Every layer has a tensor of its own, and every element of a vector a weight.
    """
    for name in KINDS.get(description["kind"], Saveable)._saved_parts:
        check_size(description[name], tensors, elements)
    for name, value in description["config"].items():
        count = len(value) if isinstance(value, list) else value if "layers" in name else 0
        if count > max(tensors, 64):  # the networks of absent keys have layers but no tensors
            raise ValueError(f"It claims {count} for `{name}`, but holds only {tensors} tensors.")
    for name in description.keys() & SPACES:
        for _, shape in trees.leaves(description[name], _described_keys):
            if isinstance(shape, list) and math.prod(map(float, shape)) > elements:
                raise ValueError(
                    f"It claims a key of shape {shape}, but holds only {elements} numbers."
                )


def _described_keys(path: trees.Path, node: object) -> trees.Branch | None:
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
    ignored = {*vars(nn.Module()), "fast", "arguments", "loss_weights", "data"}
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
            if type(value) is getattr(fresh, "_config_class", None):
                continue  # it is described, with what has been annealed since
            if isinstance(value, Tensor):
                return f"`{name or 'model'}.{attribute}` is a tensor, but no buffer"
            if attribute not in ignored and _is_data(value) and current != value:
                return f"`{name or 'model'}.{attribute}` is {current!r}, not {value!r}"
    if len(list(rebuilt.buffers())) + len(list(rebuilt.parameters())) > len(rebuilt.state_dict()):
        return "some of its buffers are not in its `state_dict`"
    if len(list(model.parameters())) < len(list(rebuilt.parameters())):
        return "some of its weights are tied or missing"
    return None
