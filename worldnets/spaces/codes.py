"""Warnings about a space that only its data can give."""

import warnings

import numpy as np

from worldnets.spaces.specs import Image, Spec

_CODES, _LONGEST_SIDE = 16, 40


def warn_of_codes(key: str, label: str, spec: Spec, values: np.ndarray) -> None:
    """Warn if `values` `(N, *spec.shape)` of a small uint8 picture look like a grid of codes."""
    if not isinstance(spec, Image) or (spec.dtype, spec.high) != ("uint8", 255):
        return
    if min(spec.size) < 3 or max(spec.size) > _LONGEST_SIDE or not values.size:
        return
    # A blank frame is dark too, but has no variety.
    if values.max() < _CODES and any(len(np.unique(frame)) > 2 for frame in values[:16]):
        codes = f"wn.spaces.Discrete({_CODES}, shape={spec.shape}, dtype='uint8')"
        warnings.warn(
            f"{label} is taken for pixels and divided by 255, but its first values go up to only "
            f"{values.max()}. If they are codes, as in MiniGrid, a model will hardly tell them "
            f"apart: put {codes} in its place in the space, or pass overrides={{{key!r}: {codes}}} "
            "to the model. The first argument must exceed every code.",
            stacklevel=4,
        )
