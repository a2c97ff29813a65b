"""diffusion_policy's replay buffer: zarr format 2, as a folder or zipped.

The chunks are read here, since the zarr package would run a `pickle` codec that a store names, and
takes every lost chunk for zeros.
"""

import functools
import json
import math
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from worldnets.data import arrays
from worldnets.data.arrays import Array, Arrays, Piece, Piecewise, Unread
from worldnets.data.formats.npz import open_zip
from worldnets.data.recording import Recording, blame, confined, require
from worldnets.spaces import Image

_KIND, _ENDS, _METADATA = "zarr replay buffer", "meta/episode_ends", "/.zarray"
_BYTE_CODECS = ("blosc", "zstd", "lz4", "zlib", "gzip", "bz2", "lzma", "delta", "shuffle")
_IMAGE_CODECS = ("jpeg2k", "jpegxl", "jpeg", "png", "webp")
_MAX_PIECE_BYTES = 2**32

Read = Callable[[str], bytes]  # raises FileNotFoundError or KeyError for what is absent


def is_store(path: Path) -> bool:
    return any((path / name).is_file() for name in (".zgroup", _ENDS + _METADATA, "zarr.json"))


def recording(path: Path) -> Recording:
    return Recording(str(path), path, functools.partial(_open, path), "diffusion_policy")


@contextmanager
def _open(path: Path) -> Iterator[Arrays]:
    require("numcodecs", "zarr")
    with ExitStack() as stack:
        with blame(path, _KIND):
            names, read = _folder(path) if path.is_dir() else _zip(path, stack)
            ends = [name for name in names if f"/{name}".endswith(f"/{_ENDS}")]
            if len(ends) != 1:
                raise ValueError(f"expected one {_ENDS} in zarr format 2, found {len(ends)}")
            arrays.check_count(len(names), arrays.MAX_ARRAYS, "arrays")
            data = ends[0].removesuffix(_ENDS) + "data/"  # a zip may hold the folder itself
            keys = {name.removeprefix(data): name for name in names if name.startswith(data)}
            keys["episode_ends"] = ends[0]
            found = {key: _array(path, name, read) for key, name in keys.items()}
        yield found


def _folder(path: Path) -> tuple[list[str], Read]:
    """The names of a store's arrays, and the way to read its files."""
    names = []
    for folder, subfolders, files in os.walk(path):
        name = Path(folder).relative_to(path).as_posix()
        if ".zarray" in files:
            names.append(name)
            subfolders.clear()
        elif name.startswith("data/") and any(file[0].isdigit() for file in files):
            raise ValueError(f"{name} has chunks, but no .zarray")
        elif links := [sub for sub in subfolders if Path(folder, sub).is_symlink()]:
            raise ValueError(f"{name}/{links[0]} is a link; move the folder itself here")
    locate = confined(path, _ENDS + _METADATA)
    return sorted(names), lambda name: locate(name).read_bytes()


def _zip(path: Path, stack: ExitStack) -> tuple[list[str], Read]:
    archive = stack.enter_context(open_zip(path))
    files = {name for name in archive.namelist() if name.endswith(_METADATA)}

    def read(name: str) -> bytes:
        arrays.check_count(archive.getinfo(name).file_size, _MAX_PIECE_BYTES, "bytes in a file")
        return archive.read(name)

    return sorted(name.removesuffix(_METADATA) for name in files), read


def _array(store: Path, name: str, read: Read) -> Array:
    with blame(f"{store}/{name}{_METADATA}", "description of an array"):
        meta = json.loads(read(name + _METADATA))
        dtype = np.dtype(meta["dtype"] if isinstance(meta["dtype"], str) else object)
        shape, sides = tuple(map(int, meta["shape"])), tuple(map(int, meta["chunks"]))
        if dtype.kind not in "biuf" or not shape:
            return Unread("text" if shape else "a single value")
        if len(sides) != len(shape) or min(sides) < 1 or min(shape) < 0:
            raise ValueError(f"chunks of {sides} do not fit the shape {shape}")
        arrays.check_size(name, shape, dtype.itemsize)
        piece = sides[0], *map(max, shape[1:], sides[1:])
        arrays.check_count(math.prod(piece) * dtype.itemsize, _MAX_PIECE_BYTES, "bytes in a chunk")
        order, separator = meta["order"], meta.get("dimension_separator")
        if order not in ("C", "F") or separator not in (None, ".", "/"):
            raise ValueError(f"{order!r} is no order, or {separator!r} no separator")
        codecs = list(filter(None, [meta["compressor"], *reversed(meta["filters"] or [])]))
    # Later versions of zarr, which name their separator, leave out a chunk that is all fill.
    # A run of frames is never that.
    may_omit = separator is not None and (len(shape) < 4 or sides[0] == 1)

    def chunk(index: tuple[int, ...]) -> np.ndarray:
        file = f"{name}/{(separator or '.').join(map(str, index))}"
        with blame(f"{store}/{file}", "chunk"):
            try:
                data = read(file)
            except (FileNotFoundError, KeyError):
                if may_omit:
                    return np.full(sides, float(meta["fill_value"] or 0), dtype)
                raise ValueError("it is absent; copy the dataset again") from None
            for codec in codecs:
                data = _decode(codec, data, math.prod(sides) * dtype.itemsize)
            return np.frombuffer(data, dtype).reshape(sides, order=order)

    def load(step: int) -> Piece:
        number = step // sides[0]
        if sides[1:] == shape[1:]:
            return Piece(number * sides[0], chunk((number, *[0] * len(shape[1:]))))
        values = np.empty((sides[0], *shape[1:]), dtype)
        counts = (-(-size // side) for size, side in zip(shape[1:], sides[1:], strict=True))
        for index in np.ndindex(1, *counts):
            part = values[
                tuple(slice(i * n, (i + 1) * n) for i, n in zip(index, sides, strict=True))
            ]
            part[:] = chunk((number, *index[1:]))[tuple(map(slice, part.shape))]
        return Piece(number * sides[0], values)

    array = Piecewise(shape, dtype, load)
    array.spec = _pixels(array)
    return array


def _decode(codec: Mapping[str, Any], data: bytes, nbytes: int) -> bytes:
    name = str(codec["id"])
    if (image := name.removeprefix("imagecodecs_")) in _IMAGE_CODECS:
        return getattr(require("imagecodecs", "zarr"), f"{image}_decode")(data).tobytes()
    if name not in _BYTE_CODECS:
        raise ValueError(f"its codec {name!r} is none of {_BYTE_CODECS + _IMAGE_CODECS}")
    # Blosc believes the sizes in its header, and would read beyond the end of a cut chunk.
    if name == "blosc" and (
        len(data) < 16 or struct.unpack_from("<4xI4xI", data) != (nbytes, len(data))
    ):
        raise ValueError("its size is not that in its header")
    return require("numcodecs", "zarr").get_codec(dict(codec)).decode(data)


def _pixels(array: Array) -> Image | None:
    """The spec of frames that are stored as floats, if three of them are whole and 0 to 255."""
    length, *frame = array.shape
    if array.dtype.kind != "f" or len(frame) != 3 or min(frame[0], frame[-1]) > 4 or not length:
        return None
    values = array[:: max(1, (length - 1) // 2)]
    if values.max() <= 1 or not np.array_equal(values, values.clip(0, 255).round()):
        return None
    return Image(frame, layout="HWC" if frame[-1] <= 4 else "CHW")
