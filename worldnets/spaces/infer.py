"""Decide how a Gymnasium leaf space is treated. Gymnasium itself is never imported."""

from typing import Protocol, TypeGuard

import numpy as np
import numpy.typing as npt

from worldnets.spaces.codes import doubted
from worldnets.spaces.specs import LAYOUTS, Discrete, Image, Spec, Vector, evident_layout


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
        return _image(space, key, label)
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


def _image(box: Box, key: str, label: str) -> Image:
    shape, dtype = tuple(box.shape), np.dtype(box.dtype)
    layout, layouts = evident_layout(shape), LAYOUTS[len(shape)]
    stated = f"wn.spaces.Image({shape}, {dtype.name!r}, layout={layout or layouts[0]!r})"
    vector = f"wn.spaces.Vector({shape})"
    if layout is None:
        raise ValueError(
            f"{label} has shape {shape}, which could be {' or '.join(layouts)}. State the layout: "
            f"{_advice(key, stated)}. If it is not a picture, use {vector}."
        )
    if dtype == np.uint8:
        return doubted(Image(shape, dtype, layout, high=max(1, int(np.max(box.high)))))
    image = Image(shape, dtype, layout)
    if dtype.kind == "f" and _may_be_vectors(image, np.min(box.low)):
        raise ValueError(
            f"{label} holds floats of shape {shape}, which could be a picture or a set of vectors, "
            f"such as tokens. For vectors, {_advice(key, vector)}. For a picture, use {stated}."
        )
    return image


def _may_be_vectors(image: Image, low: float) -> bool:
    """Features make thin, long or wide arrays, and are signed, unlike depths and intensities."""
    short, long = sorted(image.size)
    if image.layout != "HW":
        return short <= 4 or long > 4 * short
    return long > 2 * short or (low < -1 and image.shape[-1] >= 128)
