"""Read `.npz` files piece by piece, without running their code."""

import math
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from worldnets.replay.archive import HEADER, array_header, skip
from worldnets.replay.columns import Rows
from worldnets.replay.reading.recording import Arrays, Headers, Recording, check_count, readable

_KIND = ".npz episode"
# DreamerV3 names a chunk by its time, its id, the id of its successor, and its length.
_CHUNK = re.compile(r"\d{8}T\d{6}(?:F\d+)?-(\w+)-(\w+)-\d+")
# Its predecessors name an episode by its time, its id and its length.
_EPISODE = re.compile(r"\d{8}T\d{6}-[0-9a-f]{32}-\d+")


def chunk_ids(file: Path | None) -> tuple[str, str] | None:
    """The id of a DreamerV3 chunk, and that of its successor."""
    match = _CHUNK.fullmatch(file.stem) if file else None
    return (match[1], match[2]) if match else None


def is_dreamer_episode(file: Path | None) -> bool:
    return file is not None and _EPISODE.fullmatch(file.stem) is not None


def write(path: Path, arrays: Rows) -> None:
    """As `np.savez`, which does not take every name."""
    with zipfile.ZipFile(path, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)


class NpzFile(Recording):
    """With a `label`, it is a stand-in for something that is no file of the user's."""

    def __init__(self, path: Path, label: str | None = None) -> None:
        super().__init__(label or str(path), None if label else path)
        self._path = path

    @contextmanager
    def open(self) -> Iterator[Arrays]:
        with open(self._path, "rb") as file, ExitStack() as stack:
            with readable(self.label, _KIND):
                archive = stack.enter_context(zipfile.ZipFile(file))
                if HEADER in archive.namelist():
                    raise ValueError("it is a saved replay, which SequenceReplay.load opens")
            yield _Archive(archive, self.label, stack)


class _Archive:
    def __init__(self, archive: zipfile.ZipFile, label: str, stack: ExitStack) -> None:
        self._archive, self._label, self._stack = archive, label, stack
        self._members: dict[str, _Member] = {}

    def headers(self) -> Headers:
        found = {}
        with readable(self._label, _KIND):
            entries = [entry for entry in self._archive.infolist() if entry.filename[-4:] == ".npy"]
            check_count(len(entries))
            for entry in entries:
                with self._archive.open(entry) as member:
                    shape, _, dtype = array_header(member)
                    size = member.tell() + math.prod(shape) * dtype.itemsize
                is_whole = size == entry.file_size and min(shape, default=0) >= 0
                if dtype.kind in "biuf" and not is_whole:
                    raise ValueError(f"the size of {entry.filename} does not fit its shape {shape}")
                found[entry.filename[:-4]] = shape, dtype
        return found

    def read(self, key: str, start: int, stop: int) -> np.ndarray:
        with readable(self._label, _KIND):
            member = self._members.get(key)
            if member is None or start < member.position:
                is_new, member = member is None, _Member(self._open(key))
                self._members[key] = member
                if is_new and stop - start < member.length:
                    # The checksum comes at the end, too late for the episodes before it.
                    skip(self._open(key), self._archive.getinfo(f"{key}.npy").file_size)
            return member.read(start, stop)

    def _open(self, key: str) -> IO[bytes]:
        return self._stack.enter_context(self._archive.open(f"{key}.npy"))


class _Member:
    """An `.npy` stream, which can only move forward."""

    def __init__(self, stream: IO[bytes]) -> None:
        shape, is_fortran, self._dtype = array_header(stream)
        self.length, *self._shape = shape or (1,)
        self.position, self._stream, self._whole = 0, stream, None
        if is_fortran:  # a row is spread over the whole stream
            self._whole = np.frombuffer(stream.read(), self._dtype).reshape(shape, order="F")

    def read(self, start: int, stop: int) -> np.ndarray:
        if self._whole is not None:
            return self._whole[start:stop]
        size = math.prod(self._shape) * self._dtype.itemsize
        skip(self._stream, (start - self.position) * size)
        self.position, data = stop, self._stream.read((stop - start) * size)
        return np.frombuffer(data, self._dtype).reshape(stop - start, *self._shape)
