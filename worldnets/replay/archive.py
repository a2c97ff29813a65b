"""The saved form of a replay: a zip of one JSON header and one `.npy` file per column."""

import json
import math
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from worldnets._base.files import PathLike, atomic_path
from worldnets.data.formats.npz import REPLAY_HEADER, array_header, skip
from worldnets.data.recording import UNREADABLE
from worldnets.replay.columns import Columns
from worldnets.replay.ring import Ring
from worldnets.spaces import Schema

FORMAT, HEADER = "worldnets.replay", REPLAY_HEADER
VERSION = 2  # which adds the column obs_missing; a replay with no use for that is saved as 1
MAX_HEADER_BYTES = 64 * 2**20


def _bytes(block: np.ndarray) -> memoryview:
    return block.reshape(-1).view(np.uint8).data


def _describe(column: np.ndarray, held: np.ndarray) -> tuple[tuple[int, ...], bool, np.dtype]:
    return (int(held.sum()), *column.shape[1:]), False, column.dtype


def write(
    path: PathLike,
    columns: Columns,
    ring: Ring,
    names: Iterable[str],
    settings: Mapping[str, object],
) -> None:
    """Save the ring's columns `names`, with `settings` in the header."""
    has_placeholders = any(block.any() for block in ring.blocks("obs_missing"))
    if has_placeholders:
        names = [*names, "obs_missing"]
    header = {
        "format": FORMAT,
        "version": VERSION if has_placeholders else 1,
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
        for name in names:
            shape, _, dtype = _describe(ring.data[name], ring.stop - ring.start)
            fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, fields)
                for block in ring.blocks(name):
                    member.write(_bytes(block))


class Reader:
    """An open save whose header has been checked. Bad contents are a ValueError naming it."""

    def __init__(self, file: IO[bytes], path: PathLike) -> None:
        self.path = Path(path)
        with self.checking("is not a saved worldnets replay, or is damaged"):
            self._archive = zipfile.ZipFile(file)
            if HEADER not in self._archive.namelist():
                raise ValueError(f"no {HEADER}; wn.replay.EpisodeFolder reads episode files")
            if self._archive.getinfo(HEADER).file_size > MAX_HEADER_BYTES:
                raise ValueError(f"its {HEADER} is over the limit of {MAX_HEADER_BYTES:,} bytes")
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
            columns = Columns(self.obs_space, self.action_space, self.extras)
            self.start, self.stop = np.array([header["start"], header["stop"]], np.int64)
            self.capacity, self.num_envs = int(header["capacity"]), len(self.start)
            held, size = self.stop - self.start, self.capacity // self.num_envs
            if held.ndim != 1 or min(size - 1, *self.start, *held, *(size - held)) < 0:
                raise ValueError("its cursors do not fit its capacity")
            for name, spec in columns.specs.items():  # before room is made for what it claims
                claimed = int(held.sum()) * math.prod(spec.shape) * np.dtype(spec.dtype).itemsize
                if self._archive.getinfo(f"{name}.npy").file_size < claimed:
                    raise ValueError(f"{name} does not match the header")
            self.prioritized = header.get("prioritized") is True
            self.queue = None if "queue" not in header else np.array(header["queue"], np.int64)
            if self.queue is not None and (self.queue.shape != held.shape or self.queue.min() < 0):
                raise ValueError("its queue does not fit its environments")
            self.rng = np.random.default_rng()
            self.rng.bit_generator.state = header["generator"]

    @contextmanager
    def checking(self, problem: str = "is a damaged replay") -> Iterator[None]:
        try:
            yield
        except UNREADABLE as error:
            raise ValueError(f"{self.path} {problem} ({error}).") from error

    def fill(self, ring: Ring, names: Iterable[str]) -> None:
        """Read these columns: as many of each lane's newest rows as the ring has room for."""
        ring.start[:], ring.stop[:] = np.maximum(self.start, self.stop - ring.size), self.stop
        if int(self.header["version"]) > 1:
            names, ring.has_placeholders[...] = [*names, "obs_missing"], True
        for name in names:
            column = ring.data[name]
            with self.checking(), self._archive.open(f"{name}.npy") as member:
                if array_header(member) != _describe(column, self.stop - self.start):
                    raise ValueError(f"{name} does not match the header")
                for lane in range(ring.lanes):
                    skip(member, int(ring.start[lane] - self.start[lane]) * column.strides[0])
                    for block in ring.blocks(name, lane):
                        _bytes(block)[:] = member.read(block.nbytes)
                        if name == "priority" and not ((block > 0) & (block < np.inf)).all():
                            raise ValueError("a priority is not a positive number")
                if member.read(1):  # reaching the end also verifies the checksum
                    raise ValueError(f"{name} is too long")

    def warn_of_gaps(self, ring: Ring, names: Iterable[str]) -> None:
        """The first release stored infinities. Its files must open, so this is no error."""
        for name in names:
            if ring.data[name].dtype.kind != "f":
                continue
            # It also took NaN for the action of a first row, which no model reads.
            is_bad = np.isinf if name.startswith("prev_action") else lambda x: ~np.isfinite(x)
            if any(is_bad(block).any() for block in ring.blocks(name)):
                warnings.warn(
                    f"{self.path}: {name} holds values that are not finite, which will spoil any "
                    "training step that samples them. Record the data again.",
                    stacklevel=4,
                )
