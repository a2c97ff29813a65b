"""Raw actions to the flat code that a core reads, and back."""

import math
from collections.abc import Mapping
from typing import Any, Literal, cast

import numpy as np
import torch
from torch import Tensor

from worldnets._base.tensors import constant
from worldnets.distributions.events import per_element
from worldnets.distributions.policy import clip_to
from worldnets.observations import keys
from worldnets.spaces import Discrete, Image, Schema, Vector
from worldnets.spaces.specs import Spec
from worldnets.spaces.values import torch_dtype

# Gymnasium environments often spell "unbounded" as the largest float.
_UNBOUNDED = 1e30

# Which codes beyond ±1 are clipped. With "bounded", the others grow only logarithmically.
Clip = Literal["none", "bounded", "all"]


def action_schema(space: object) -> Schema:
    """The schema of an action space, in which nothing is an image."""
    is_ready = isinstance(space, Schema) and space.name == "action"
    schema = cast(Schema, space) if is_ready else Schema(space, "action", images=False)
    for key, spec in schema.leaves.items():
        if isinstance(spec, Image):
            raise ValueError(
                f"{schema.label(key)} is an Image; declare actions as Vector or Discrete."
            )
    return schema


def action_specs(schema: Schema) -> dict[str, Vector | Discrete]:
    """The leaves of an `action_schema`."""
    return {key: spec for key, spec in schema.leaves.items() if not isinstance(spec, Image)}


def has_choices(space: Schema) -> bool:
    """Whether any part of the action is discrete."""
    return any(isinstance(spec, Discrete) for spec in action_specs(space).values())


def action_width(schema: Schema) -> int:
    """The width of the code."""
    return sum(spec.width for spec in action_specs(schema).values())


def _range(low: float, high: float) -> tuple[float, float]:
    if -_UNBOUNDED < low < high < _UNBOUNDED:
        return (low + high) / 2, (high - low) / 2
    # A one-sided range that excludes 0 is centred one unit inside its bound.
    return low + 1 if low > 0 else high - 1 if high < 0 else 0.0, 1.0


def action_range(spec: Vector) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Centre and half-width of each flat element's bounds; a half-width of 1 if they are open."""
    count = max(len(spec.low), len(spec.high))
    lows, highs = (bound * (count // len(bound)) for bound in (spec.low, spec.high))
    centres, halves = zip(*map(_range, lows, highs), strict=True)
    return centres, halves


def coded_range(spec: Vector) -> Vector:
    """`spec`, bounded to the actions whose codes lie in [-1, 1]."""
    centre, half = map(np.array, action_range(spec))
    closed = np.greater(spec.low, -_UNBOUNDED) & np.less(spec.high, _UNBOUNDED)
    low = np.where(closed, spec.low, np.maximum(spec.low, centre - half))
    high = np.where(closed, spec.high, np.minimum(spec.high, centre + half))
    return Vector(spec.shape, spec.dtype, low=low, high=high, symlog=spec.symlog)


def encode_actions(action_space: object, actions: object) -> Tensor:
    """Raw actions `(*B, ...)` to the float32 codes `(*B, width)` that a core reads.

    Keys are joined in sorted order. Discrete ones become one-hot, and bounded ones are mapped from
    their bounds to [-1, 1].

    >>> space = {"grip": Discrete(2), "move": Vector((1,), low=0, high=4)}
    >>> encode_actions(space, {"grip": 1, "move": [3.0]})
    tensor([0.0000, 1.0000, 0.5000])
    """
    schema = action_schema(action_space)
    return encode_leaves(schema, schema.tensors(actions)[0], torch.float32, "none")


def decode_actions(action_space: object, codes: Tensor, *, clip: bool = True) -> Any:
    """The inverse of `encode_actions`: the largest entry of each choice wins; the rest is clipped.

    >>> space = {"grip": Discrete(2), "move": Vector((1,), low=0, high=4)}
    >>> decode_actions(space, torch.tensor([0.1, 0.7, 0.5]))
    {'grip': tensor(1), 'move': tensor([3.])}
    """
    schema = action_schema(action_space)
    if codes.shape[-1:] != (action_width(schema),):
        raise ValueError(
            f"`codes` must have shape (..., {action_width(schema)}) for this action space, got "
            f"{tuple(codes.shape)}."
        )
    specs, leaves = action_specs(schema), {}
    pieces = codes.split([spec.width for spec in specs.values()], -1)
    for (key, spec), code in zip(specs.items(), pieces, strict=True):
        if isinstance(spec, Discrete):
            leaves[key] = keys.categorical(spec, code).mode.to(torch_dtype(spec))
        else:
            centre, half = (per_element(spec, values, code) for values in action_range(spec))
            value = centre + half * code.reshape((*code.shape[:-1], *spec.shape))
            leaves[key] = clip_to(spec, value) if clip else value
    return schema.unflatten(leaves)


def encode_leaves(
    schema: Schema,
    leaves: Mapping[str, Tensor],
    dtype: torch.dtype,
    clip: Clip,
    reset: Tensor | None = None,
) -> Tensor:
    """Leaves `(*B, ...)` to `(*B, width)`, which is zero under `reset` `(*B)`, whatever came."""
    wide, codes = torch.promote_types(dtype, torch.float32), []
    reset = None if reset is None else reset[..., None]
    for key, spec in action_specs(schema).items():
        if isinstance(spec, Discrete):
            codes.append(keys.one_hot_code(spec, leaves[key], wide, schema.label(key), reset))
            continue
        code = keys.flatten_event(spec, leaves[key]).to(wide)
        centre, half = action_range(spec)
        if any(centre) or not all(math.isclose(value, 1) for value in half):
            code = (code - constant(centre, wide, code)) / constant(half, wide, code)
        if clip != "none":
            code = _limited(spec, code, clip)
        codes.append(code)
    code = codes[0] if len(codes) == 1 else torch.cat(codes, -1)
    return (code if reset is None else torch.where(reset, 0, code)).to(dtype)


def _limited(spec: Vector, code: Tensor, clip: Clip) -> Tensor:
    clipped = code / code.detach().abs().clamp(min=1).nan_to_num(1)
    if clip == "all" or is_bounded(spec):
        return clipped
    beyond = code.sign() * (1 + code.abs().nan_to_num().clamp(min=1).log())
    low, high = (constant(bound, code.dtype, code) for bound in (spec.low, spec.high))
    is_open = (low <= -_UNBOUNDED) | (high >= _UNBOUNDED)
    return torch.where(is_open & (code.abs() > 1), beyond, clipped)


def is_bounded(spec: Spec) -> bool:
    """Whether every element has two finite bounds."""
    return (
        not isinstance(spec, Vector) or -_UNBOUNDED < min(spec.low) <= max(spec.high) < _UNBOUNDED
    )


def open_elements(space: Schema) -> tuple[bool, ...]:
    """For each entry of the code, whether it lacks a finite bound."""
    flags: list[bool] = []
    for spec in action_specs(space).values():
        low, high = (spec.low, spec.high) if isinstance(spec, Vector) else (0, 0)
        is_open = np.less_equal(low, -_UNBOUNDED) | np.greater_equal(high, _UNBOUNDED)
        flags += np.resize(is_open, spec.width).tolist()
    return tuple(flags)


def with_old_clipping(description: dict[str, Any]) -> dict[str, Any]:
    """A model that was stored without `clip_unbounded` clipped its unbounded actions too."""
    specs = Schema.from_json(description["action_space"]).leaves.values()
    config = {"clip_unbounded": not all(map(is_bounded, specs)), **description["config"]}
    return description | {"config": config}
