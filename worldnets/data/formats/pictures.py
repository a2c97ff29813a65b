"""Frames that are stored as JPEG or PNG files, one for each step."""

import io
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from worldnets.data import arrays
from worldnets.data.arrays import Array, Arrays, Unread
from worldnets.data.recording import require
from worldnets.spaces import Image

if TYPE_CHECKING:
    import PIL.Image

_MAGIC = (b"\xff\xd8\xff", b"\x89PNG")
_JPEG_END = b"\xff\xd9"
_ROBOTWIN = "joint_action/vector", "joint_action/left_arm", "observations/left_arm_dim"
_QUALITY_50 = [16, 11, 10, 16]  # how JPEG's first quantisation table then begins


def _open(data: bytes) -> "PIL.Image.Image":
    pillow = require("PIL.Image", "pictures")
    try:
        return pillow.open(io.BytesIO(data), formats=("JPEG", "PNG", "TIFF"))
    except pillow.DecompressionBombError as error:
        raise ValueError(str(error)) from error


def decode(data: bytes) -> np.ndarray:
    """`(H, W, C)`, in the picture's own depth."""
    picture = _open(data)
    if picture.format == "JPEG" and _JPEG_END not in data:  # padding would pass for the rest
        raise ValueError("a JPEG frame is cut short")
    pixels = np.asarray(picture.convert("RGB") if picture.mode in ("P", "CMYK") else picture)
    return pixels.reshape(*pixels.shape[:2], -1)


class Frames:
    """The array of `frame(step)`, each of which is like `example`."""

    def __init__(
        self, length: int, example: np.ndarray, frame: Callable[[int], np.ndarray]
    ) -> None:
        self.shape, self.dtype, self._frame = (length, *example.shape), example.dtype, frame
        self.spec = Image(example.shape, example.dtype, "HWC")

    def __getitem__(self, steps: slice) -> np.ndarray:
        wanted = range(self.shape[0])[steps]
        result = np.empty((len(wanted), *self.spec.shape), self.dtype)
        for place, step in zip(result, wanted, strict=True):
            frame = self._frame(step)
            if (frame.shape, frame.dtype) != (place.shape, place.dtype):
                found, first = (f"{x.dtype} {x.shape}" for x in (frame, place))
                raise ValueError(f"frame {step} is {found}, but the first is {first}")
            place[:] = frame
        return result


def decoded(found: Arrays) -> Arrays:
    """`found`, with frames in place of each array whose steps are files, padded or not."""
    return {key: _decoded(key, found) for key in found}


def _is_swapped(first: bytes, found: Arrays) -> bool:
    """Some recorders hand RGB to OpenCV, which takes it for BGR."""
    if any(key in found for key in _ROBOTWIN):
        return True
    tables = getattr(_open(first), "quantization", {})  # Mobile ALOHA is known by its quality
    return "compress_len" in found and list(tables.get(0, ()))[:4] == _QUALITY_50


def _decoded(key: str, found: Arrays) -> Array:
    array = found[key]
    is_padded = len(array.shape) == 2 and array.dtype == np.uint8
    is_ragged = len(array.shape) == 1 and array.dtype.kind in "OS"
    if not (is_padded or is_ragged) or not array.shape[0]:
        return array
    arrays.check_size(key, array.shape, array.dtype.itemsize)
    first = array[:1][0]
    if not isinstance(first, bytes | np.ndarray) or not bytes(first).startswith(_MAGIC):
        return Unread("text") if isinstance(first, bytes) else array
    order = -1 if _is_swapped(bytes(first), found) else 1

    def frame(step: int) -> np.ndarray:
        return decode(bytes(array[step : step + 1][0]))[..., ::order]

    return Frames(array.shape[0], frame(0), frame)
