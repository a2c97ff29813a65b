"""diffusion_policy's replay buffer, in zarr format 2 or 3, as a folder or zipped."""

import functools
import itertools
import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from worldnets._base import trees
from worldnets.data import arrays
from worldnets.data.arrays import Array, Arrays, Piece, Piecewise, Unread
from worldnets.data.formats.npz import open_zip
from worldnets.data.recording import Recording, blame, check_claim, confined, require
from worldnets.spaces import Image

_KIND, _ENDS = "zarr replay buffer", "meta/episode_ends"
_DESCRIPTIONS = ".zarray", "zarr.json"
_MAX_PIECE_BYTES = 2**32


def is_store(path: Path) -> bool:
    return any((path / name).is_file() for name in (".zgroup", f"{_ENDS}/.zarray", "zarr.json"))


def recording(path: Path) -> Recording:
    return Recording(str(path), path, functools.partial(_open, path), "diffusion_policy")


@contextmanager
def _open(path: Path) -> Iterator[Arrays]:
    zarr = require("zarr", "zarr")
    with ExitStack() as stack:
        with blame(path, _KIND):
            read: Callable[[str], bytes]
            if path.is_dir():
                files, store = _files(path), str(path)
                names, read = list(files), lambda name: files[name].read_bytes()
            else:
                archive = stack.enter_context(open_zip(path))
                files, store = {"": path}, zarr.storage.ZipStore(path, mode="r")
                names, read = archive.namelist(), archive.read
                stack.callback(store.close)
            nodes = {
                key: _array(f"{path}/{file}", read, store, file)
                for key, file in _descriptions(names).items()
            }
            found = {key: x for key, x in nodes.items() if x is not None}
            check_claim([*files.values()], sum(map(_nbytes, found.values())))
        yield found


def _nbytes(array: Array) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _files(path: Path) -> dict[str, Path]:
    """By their names in the store. None may be a link that leads out of it."""
    landmark = next((x for x in _DESCRIPTIONS if (path / _ENDS / x).exists()), "")
    locate, found = confined(path, f"{_ENDS}/{landmark}"), dict[str, Path]()
    for folder, subfolders, files in os.walk(path):
        if links := [sub for sub in subfolders if Path(folder, sub).is_symlink()]:
            raise ValueError(f"{folder}/{links[0]} is a link; move the folder itself here")
        names = (Path(folder, file).relative_to(path).as_posix() for file in files)
        found |= {name: locate(name) for name in names}
    return found


def _descriptions(names: list[str]) -> dict[str, PurePosixPath]:
    """The file that describes each array or group, by its key."""
    files = [PurePosixPath(name) for name in sorted(names)]
    nodes = {str(file.parent): file for file in files if file.name in _DESCRIPTIONS}
    arrays.check_count(len(nodes), arrays.MAX_ARRAYS, "arrays")
    ends = [name for name in nodes if f"/{name}".endswith(f"/{_ENDS}")]
    if len(ends) != 1:
        raise ValueError(f"expected one {_ENDS}, found {len(ends)}")
    data = ends[0].removesuffix(_ENDS) + "data/"  # a zip may hold the folder itself
    keys = {name.removeprefix(data): file for name, file in nodes.items() if name.startswith(data)}
    homes = {file.parent for file in keys.values()}
    for file in files:
        if str(file).startswith(data) and file.name[0].isdigit() and homes.isdisjoint(file.parents):
            raise ValueError(f"{file.parent} has chunks, but no .zarray or zarr.json")
    return keys | {"episode_ends": nodes[ends[0]]}


def _array(
    label: str, read: Callable[[str], bytes], store: object, file: PurePosixPath
) -> Array | None:
    """What `file` describes, or None for a group."""
    name = str(file.parent)
    with blame(label, "description of an array"):
        meta: dict[str, Any] = json.loads(read(str(file)))
        if meta.get("node_type") == "group":
            return None
        dtype = meta.get("dtype", meta.get("data_type"))
        if not isinstance(dtype, str) or dtype.lstrip("<>|")[0] not in "biuf" or dtype == "bytes":
            return Unread("text")
        codecs = [meta.get(field) for field in ("compressor", "filters", "codecs")]
        words = {str(word) for _, word in trees.leaves(codecs)}
        if any("pickle" in word for word in words):
            raise ValueError("its codec is pickle, which would run code from the file")
        if any(word.startswith("imagecodecs_") for word in words):
            require("imagecodecs.numcodecs", "zarr").register_codecs(verbose=False)
        stored = require("zarr", "zarr").open_array(store, path=name, mode="r")
        if not stored.shape:
            return Unread("a single value")
        arrays.check_size(name, stored.shape, stored.dtype.itemsize)
        piece = stored.chunks[0], *map(max, stored.shape[1:], stored.chunks[1:])
        arrays.check_count(
            math.prod(piece) * stored.dtype.itemsize, _MAX_PIECE_BYTES, "bytes in a chunk"
        )
        # Whole chunks, and many if they are small: each read has a fixed cost.
        size = max(arrays.block_steps(4 * arrays.step_bytes(stored)) // piece[0], 1) * piece[0]

    def load(step: int) -> Piece:
        first = step - step % size
        with blame(Path(label).parent, "array"):
            if "blosc" in words and file.name == ".zarray":
                _refuse_cut_chunks(read, name, meta, first, size)
            return Piece(first, stored[first : first + size])

    array = Piecewise(stored.shape, stored.dtype, load)
    array.spec = _pixels(array)
    return array


def _refuse_cut_chunks(
    read: Callable[[str], bytes], name: str, meta: dict[str, Any], first: int, steps: int
) -> None:
    """Blosc trusts the length in a chunk's header, and would read beyond a shorter file."""
    (length, *shape), (rows, *sides) = meta["shape"], meta["chunks"]
    along = range(first // rows, -(-min(first + steps, length) // rows))
    across = (range(-(-whole // side)) for whole, side in zip(shape, sides, strict=True))
    for index in itertools.product(along, *across):
        key = f"{name}/{(meta.get('dimension_separator') or '.').join(map(str, index))}"
        with suppress(KeyError):  # zarr leaves out a chunk of zeros
            if int.from_bytes((data := read(key))[12:16], "little") != len(data):
                raise ValueError(f"its chunk {key} is cut short")


def _pixels(array: Array) -> Image | None:
    """The spec of frames that are stored as floats, if three of them are whole and 0 to 255."""
    length, *frame = array.shape
    if array.dtype.kind != "f" or len(frame) != 3 or min(frame[0], frame[-1]) > 4 or not length:
        return None
    values = array[:: max(1, (length - 1) // 2)]
    if values.max() <= 1 or not np.array_equal(values, values.clip(0, 255).round()):
        return None
    return Image(frame, layout="HWC" if frame[-1] <= 4 else "CHW")
