"""Frames that are stored as JPEG or PNG files, one for each step."""

import io
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from worldnets.data import arrays
from worldnets.data.arrays import Array, Arrays, Piece, Piecewise, Unread
from worldnets.data.recording import require
from worldnets.spaces import Image

if TYPE_CHECKING:
    import PIL.Image

_MAGIC = (b"\xff\xd8\xff", b"\x89PNG")
_JPEG_END = b"\xff\xd9"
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


def frames(length: int, example: np.ndarray, frame: Callable[[int], np.ndarray]) -> Piecewise:
    """The array of `frame(step)`, each of which is like `example`."""
    spec = Image(example.shape, example.dtype, "HWC")
    return Piecewise((length, *spec.shape), example.dtype, lambda t: Piece(t, frame(t)[None]), spec)


def decoded(found: Arrays) -> Arrays:
    """`found`, with frames in place of each array whose steps are files, padded or not."""
    return {key: _decoded(key, array, "compress_len" in found) for key, array in found.items()}


def _decoded(key: str, array: Array, is_aloha: bool) -> Array:
    is_padded = len(array.shape) == 2 and array.dtype == np.uint8
    is_ragged = len(array.shape) == 1 and array.dtype.kind in "OS"
    if not (is_padded or is_ragged) or not array.shape[0]:
        return array
    arrays.check_size(key, array.shape, array.dtype.itemsize)
    first = array[:1][0]
    if not isinstance(first, bytes | np.ndarray) or not bytes(first).startswith(_MAGIC):
        return Unread("text") if isinstance(first, bytes) else array
    # Mobile ALOHA's recorder, known by its quality, hands RGB to OpenCV, which takes it for BGR.
    tables = getattr(_open(bytes(first)), "quantization", {})
    order = -1 if is_aloha and list(tables.get(0, ()))[:4] == _QUALITY_50 else 1

    def frame(step: int) -> np.ndarray:
        return decode(bytes(array[step : step + 1][0]))[..., ::order]

    return frames(array.shape[0], frame(0), frame)
