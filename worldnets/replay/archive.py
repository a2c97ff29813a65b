"""The saved form of a replay: a zip of one JSON header and one `.npy` file per column."""

import json
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from worldnets._files import PathLike, atomic_path
from worldnets.replay.columns import Columns
from worldnets.replay.ring import Ring
from worldnets.spaces import Schema

FORMAT, VERSION, HEADER = "worldnets.replay", 1, "header.json"
_BLOCK = 1 << 22  # bytes moved at a time, so that saving needs no second copy of the data

# What the zip, JSON and NumPy readers raise on bad bytes.
UNREADABLE = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    ArithmeticError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)


def array_header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, Fortran order and dtype at the start of an `.npy` stream."""
    if np.lib.format.read_magic(member) == (1, 0):
        return np.lib.format.read_array_header_1_0(member)
    return np.lib.format.read_array_header_2_0(member)


def _blocks(ring: Ring, name: str) -> Iterator[np.ndarray]:
    """A column's bytes as views: lane by lane, oldest row first."""
    for lane in range(ring.lanes):
        for span in ring.spans(lane):
            flat = ring.data[name][span].reshape(-1).view(np.uint8)
            yield from (flat[i : i + _BLOCK] for i in range(0, len(flat), _BLOCK))


def _describe(ring: Ring, name: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    column = ring.data[name]
    return (int((ring.stop - ring.start).sum()), *column.shape[1:]), False, column.dtype


def write(path: PathLike, columns: Columns, ring: Ring, settings: dict[str, Any]) -> None:
    header = {
        "format": FORMAT,
        "version": VERSION,
        "obs_space": columns.obs.to_json(),
        "action_space": columns.action.to_json(),
        "extras": columns.extras and columns.extras.to_json(),
        "capacity": ring.lanes * ring.size,
        "start": ring.start.tolist(),
        "stop": ring.stop.tolist(),
        **settings,
    }
    with atomic_path(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        archive.writestr(zipfile.ZipInfo(HEADER), json.dumps(header))
        for name in columns.specs:
            shape, _, dtype = _describe(ring, name)
            fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, fields)
                for block in _blocks(ring, name):
                    member.write(block.data)


class Reader:
    """An open save whose header has been checked. Bad contents are a ValueError naming it."""

    def __init__(self, file: IO[bytes], path: PathLike) -> None:
        self.path = Path(path)
        with self.checking("is not a saved worldnets replay, or is damaged"):
            self._archive = zipfile.ZipFile(file)
            if HEADER not in self._archive.namelist():
                raise ValueError(f"no {HEADER}; wn.replay.EpisodeFolder reads episode files")
            self.header = header = json.loads(self._archive.read(HEADER))
            if header["format"] != FORMAT or int(header["version"]) < 1:
                raise ValueError(f"its format is {header['format']!r} {header['version']!r}")
        if int(header["version"]) > VERSION:
            raise ValueError(
                f"{path} has replay format {header['version']}, and this worldnets reads up to "
                f"{VERSION}. Upgrade worldnets to open it."
            )
        with self.checking():
            self.obs_space = Schema.from_json(header["obs_space"], "obs")
            self.action_space = Schema.from_json(header["action_space"], "prev_action")
            extras = header["extras"] and Schema.from_json(header["extras"], "extras")
            self.extras = extras.unflatten(extras.leaves) if extras else None
            Columns(self.obs_space, self.action_space, self.extras)
            self.start, self.stop = np.array([header["start"], header["stop"]], np.int64)
            self.capacity, self.num_envs = int(header["capacity"]), len(self.start)
            held, size = self.stop - self.start, self.capacity // self.num_envs
            if held.ndim != 1 or min(size - 1, *self.start, *held, *(size - held)) < 0:
                raise ValueError("its cursors do not fit its capacity")
            self.rng = np.random.default_rng()
            self.rng.bit_generator.state = header["generator"]

    @contextmanager
    def checking(self, problem: str = "is a damaged replay") -> Iterator[None]:
        try:
            yield
        except UNREADABLE as error:
            raise ValueError(f"{self.path} {problem} ({error}).") from error

    def fill(self, columns: Columns, ring: Ring) -> None:
        ring.start[:], ring.stop[:] = self.start, self.stop
        with self.checking():
            for name in columns.specs:
                with self._archive.open(f"{name}.npy") as member:
                    if array_header(member) != _describe(ring, name):
                        raise ValueError(f"{name} does not match the header")
                    for block in _blocks(ring, name):
                        block.data[:] = member.read(len(block))
                    if member.read(1):  # reaching the end also verifies the checksum
                        raise ValueError(f"{name} is too long")
