"""Decide how a Gymnasium leaf space is treated. Gymnasium itself is never imported."""

import warnings
from typing import Protocol, TypeGuard

import numpy as np
import numpy.typing as npt

from worldnets.spaces.specs import Discrete, Image, Spec, Vector


class Box(Protocol):
    """What is read of a Gymnasium Box."""

    shape: tuple[int, ...]
    dtype: npt.DTypeLike
    low: npt.ArrayLike
    high: npt.ArrayLike


def is_box(space: object) -> TypeGuard[Box]:
    parts = (getattr(space, name, None) for name in ("shape", "dtype", "low", "high"))
    return not isinstance(space, Spec) and all(part is not None for part in parts)


def infer_spec(space: object, key: str, label: str, images: bool) -> Spec:
    """The spec of a Box, Discrete, MultiDiscrete or MultiBinary; `label` names it in errors."""
    kind = type(space).__name__
    shape, dtype = getattr(space, "shape", None), getattr(space, "dtype", None)
    if hasattr(space, "observation_space"):
        raise ValueError(
            f"{label} must be a space, got an environment. Pass its `observation_space` or "
            "`action_space`."
        )
    if hasattr(space, "nvec"):
        return Discrete(space.nvec, getattr(space, "start", 0), dtype=dtype or "int64")
    if hasattr(space, "n") and shape:  # MultiBinary
        return Discrete(2, shape=shape, dtype=dtype or "int8")
    if hasattr(space, "n"):
        return Discrete(space.n, getattr(space, "start", 0), dtype=dtype or "int64")
    if not is_box(space):
        raise ValueError(
            f"{label} is of type {kind}, which is not a supported space. Expected Box, Discrete, "
            "MultiDiscrete, MultiBinary, Dict, Tuple or a spec from wn.spaces; leave this key out, "
            "or turn it into an array of fixed shape."
        )
    shape, dtype = tuple(space.shape), np.dtype(space.dtype)
    if 0 in shape:
        raise ValueError(f"{label} has the empty shape {shape}; leave this key out.")
    if images and _is_image(shape, dtype):
        high = max(1, int(np.max(space.high))) if dtype == np.uint8 else 255
        image = Image(shape, dtype, _layout(shape, dtype, key, label), high=high)
        if dtype.kind == "f" and min(image.size) <= 4:  # it stays an image for stored weights
            warnings.warn(
                f"{label} of shape {shape} is taken for a picture of {image.size} pixels. If it is "
                f"not one, {_advice(key, f'wn.spaces.Vector({shape})')}.",
                stacklevel=2,
            )
        return image
    if dtype.kind == "b":
        return Discrete(2, shape=shape, dtype=bool)
    return Vector(shape, dtype, low=space.low, high=space.high)


def _advice(key: str, spec: str) -> str:
    if not key:
        return f"pass {spec} as the space"
    return f"pass overrides={{{key!r}: {spec}}}, or put that spec in the space itself"


def _is_image(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    if len(shape) == 2:  # a narrow matrix is a list of vectors, not a picture
        return min(shape) >= (8 if dtype in (np.uint8, bool) else 16)
    return len(shape) in (3, 4)


def _layout(shape: tuple[int, ...], dtype: np.dtype, key: str, label: str) -> str:
    if len(shape) == 2:
        return "HW"
    stack = "T" * (len(shape) - 3)
    first, middle, last = shape[-3:]

    def narrow(side: int, other: int) -> bool:
        return side < other and side <= max(4, min(middle, other) // 2)

    if first != last:
        if first == middle > 4 or (narrow(last, first) and middle != last):
            return stack + "HWC"
        if last == middle > 4 or (narrow(first, last) and middle != first):
            return stack + "CHW"
    spec = f"wn.spaces.Image({shape}, {dtype.name!r}, layout={stack + 'HWC'!r})"
    raise ValueError(
        f"{label} has shape {shape}, which could be {stack}HWC or {stack}CHW. State the layout: "
        f"{_advice(key, spec)}. If it is not a picture, use wn.spaces.Vector({shape})."
    )
