"""Tell a grid of codes from a picture. A Box declares both alike, so only the data can."""

import numpy as np
import torch
from torch import Tensor

from worldnets._base.tensors import is_on_host
from worldnets.spaces.specs import Image, Spec

_CODES, _LONGEST_SIDE = 16, 40


def doubted(image: Image) -> Image:
    """An inferred uint8 `image`, marked for `refuse_codes` if it is as small as a grid world."""
    is_grid = image.high == 255 and max(image.size) <= _LONGEST_SIDE
    object.__setattr__(image, "_may_be_codes", is_grid)
    return image


def refuse_codes(key: str, label: str, spec: Spec, values: Tensor | np.ndarray) -> None:
    """Raise if `values` `(*B, *spec.shape)` of a doubted image are patterns of small numbers."""
    if torch.compiler.is_compiling() or not (isinstance(spec, Image) and spec._may_be_codes):
        return
    if isinstance(values, Tensor) and not is_on_host(values):
        return
    frames = np.asarray(values).reshape(-1, *spec.shape)
    height_and_width = 1 + spec.layout.index("H"), 1 + spec.layout.index("W")
    if frames.max(initial=0) >= _CODES:
        object.__setattr__(spec, "_may_be_codes", False)  # so later frames may be as dark as night
    elif np.ptp(frames, axis=height_and_width).any():
        codes = f"wn.spaces.Discrete({_CODES}, shape={spec.shape}, dtype='uint8')"
        raise ValueError(
            f"{label} looks like codes, as MiniGrid's: its values go up to only {frames.max()}, "
            f"and as pixels they would be divided by 255. Put {codes} in its place in the space, "
            f"or pass overrides={{{key!r}: {codes}}}; the first argument must exceed every code. "
            f"If they are pixels, use wn.spaces.Image({spec.shape}, layout={spec.layout!r})."
        )
