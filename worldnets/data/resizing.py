"""Frames of any layout at another height and width."""

from collections.abc import Iterable

import numpy as np
import torch

from worldnets.data.arrays import positive
from worldnets.spaces import Image
from worldnets.spaces.specs import Spec
from worldnets.spaces.values import as_tensor


def as_size(resize: object) -> tuple[int, int] | None:
    if resize is None:
        return None
    sides = list(resize) if isinstance(resize, Iterable) else [resize, resize]
    if len(sides) != 2:
        raise ValueError(f"`resize` must be a height and a width, or one number; got {resize!r}.")
    height, width = (positive(side, "resize") for side in sides)
    return height, width


def resized_spec(spec: Spec, size: tuple[int, int]) -> Spec:
    if not isinstance(spec, Image):
        return spec
    sides = dict(zip(spec.layout, spec.shape, strict=True)) | dict(zip("HW", size, strict=True))
    return Image(list(sides.values()), spec.dtype, spec.layout, high=spec.high, symlog=spec.symlog)


def resized(frames: np.ndarray, spec: Image) -> np.ndarray:
    """`(N, ...)` frames at the size of `spec`.

    Colours are averaged. Depths and masks are picked, since a mean across an edge lies on nothing.
    """
    axes = 1 + spec.layout.index("H"), 1 + spec.layout.index("W")
    if frames.ndim != 1 + len(spec.shape) or tuple(frames.shape[i] for i in axes) == spec.size:
        return frames
    if frames.dtype != np.uint8 and spec.channels != 3:
        for axis, side in zip(axes, spec.size, strict=True):
            frames = frames.take(
                (np.arange(1, 2 * side, 2) * frames.shape[axis]) // (2 * side), axis
            )
        return frames
    planes = as_tensor(frames).movedim(axes, (-2, -1))
    batch = planes.reshape(len(planes), -1, *planes.shape[-2:])
    batch = batch if frames.dtype == np.uint8 else batch.float()
    batch = torch.nn.functional.interpolate(batch, spec.size, mode="bilinear", antialias=True)
    result = batch.reshape(*planes.shape[:-2], *spec.size).movedim((-2, -1), axes)
    return result.numpy().astype(frames.dtype, copy=False)
