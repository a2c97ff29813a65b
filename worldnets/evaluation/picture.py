"""A picture that a notebook shows and a logger takes."""

import base64
import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from torch import Tensor

from worldnets._base.files import PathLike, atomic_path
from worldnets.spaces.specs import Spec

INK, FAINT, BLUE, ORANGE = "#1f2328", "#656d76", "#0969da", "#d4570b"
_FRAME_MS, _LAST_FRAME_MS = 250, 1200


class Scene(NamedTuple):
    """What is drawn of one key: `(B, T, *spec.shape)` floats by label. The first sets the scale."""

    spec: Spec
    seen: Mapping[str, Tensor]
    dreamt: Mapping[str, Tensor]  # after `context` steps, these had only the actions
    context: int
    title: str
    caption: str


@dataclass(frozen=True, eq=False, repr=False)
class Picture:
    """A still or an animation. A notebook shows it, and `np.asarray` gives its `pixels`."""

    pixels: npt.NDArray[np.uint8]
    """RGB: `(H, W, 3)`, or `(T, H, W, 3)` for an animation."""

    def save(self, path: PathLike) -> None:
        """Write a still as .png, or an animation as .gif, atomically."""
        if Path(path).suffix.lower() != f".{self._format}":
            raise ValueError(f"This picture is saved as .{self._format}, got {path}; rename it.")
        with atomic_path(path) as temporary:
            temporary.write_bytes(self._encode())

    @property
    def _format(self) -> str:
        return "gif" if self.pixels.ndim == 4 else "png"

    def _encode(self) -> bytes:
        from PIL import Image

        file = io.BytesIO()
        if self._format == "png":
            Image.fromarray(self.pixels).save(file, "png")
        else:
            first, *others = map(Image.fromarray, self.pixels)
            durations = [*[_FRAME_MS] * len(others), _LAST_FRAME_MS]
            first.save(file, "gif", save_all=True, append_images=others, duration=durations, loop=0)
        return file.getvalue()

    def _repr_png_(self) -> bytes | None:
        return self._encode() if self._format == "png" else None

    def _repr_html_(self) -> str | None:
        if self._format == "png":
            return None
        return f'<img src="data:image/gif;base64,{base64.b64encode(self._encode()).decode()}">'

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.pixels, dtype) if copy else np.asarray(self.pixels, dtype)

    def __repr__(self) -> str:
        return f"Picture(shape={self.pixels.shape})"
