"""`.npz` files, read piece by piece and without their pickles."""

import dataclasses
import functools
import math
import re
import string
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from worldnets.data import arrays
from worldnets.data.arrays import Array, Arrays, Piecewise, Rows, Unread
from worldnets.data.recording import Recording, blame

REPLAY_HEADER = "header.json"  # the member by which a saved replay is known
_KIND = ".npz episode"
_DREAMER_EPISODE = re.compile(r"\d{8}T\d{6}-[0-9a-f]{32}-\d+")  # its time, its id and its length


def recording(path: Path) -> Recording:
    writer = "DreamerV1 or V2" if _DREAMER_EPISODE.fullmatch(path.stem) else None
    return Recording(str(path), path, functools.partial(_open, path), writer)


def stand_in(path: Path, episode: Rows, label: str) -> Recording:
    """An episode from memory, which waits in the file `path`."""
    with zipfile.ZipFile(path, "w") as archive:  # `np.savez` does not take every name
        for key, array in episode.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
    return dataclasses.replace(recording(path), label=label, file=None)


def array_header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, Fortran order and dtype at the start of an `.npy` stream."""
    if np.lib.format.read_magic(member) == (1, 0):
        return np.lib.format.read_array_header_1_0(member)
    return np.lib.format.read_array_header_2_0(member)


def skip(member: IO[bytes], nbytes: int) -> None:
    """Read past bytes of a zip member. Seeking would switch off its checksum."""
    for done in range(0, nbytes, 2**22):
        member.read(min(2**22, nbytes - done))


def open_zip(path: Path) -> zipfile.ZipFile:
    """A zip's directory has no checksum, and damage there can rename a member or hide the next."""
    with ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(path))
        for entry in archive.infolist():
            if b"PK\1\2" in entry.extra + entry.comment:
                raise ValueError("its directory is damaged")
            if not entry.filename.endswith((".npy", *string.digits)):  # as data is, when it is read
                archive.open(entry).close()  # which compares the name with the member's own
        stack.pop_all()
    return archive


@contextmanager
def _open(path: Path) -> Iterator[Arrays]:
    begun: dict[zipfile.ZipInfo, IO[bytes]] = {}
    with blame(path, _KIND):
        archive = open_zip(path)
    with archive:
        with blame(path, _KIND):
            if REPLAY_HEADER in archive.namelist():
                raise ValueError("it is a saved replay, which SequenceReplay.load opens")
            entries = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
            arrays.check_count(len(entries), arrays.MAX_ARRAYS, "arrays")
            found = {entry.filename[:-4]: _array(archive, entry, begun) for entry in entries}
        yield found
        with blame(path, _KIND):
            for entry, member in begun.items():  # a checksum is verified at its member's end
                skip(member, entry.file_size - member.tell())


def _array(
    archive: zipfile.ZipFile, entry: zipfile.ZipInfo, begun: dict[zipfile.ZipInfo, IO[bytes]]
) -> Array:
    with archive.open(entry) as member:
        shape, is_fortran, dtype = array_header(member)
        if dtype.kind not in "biuf":
            return Unread("Python objects" if dtype.hasobject else "text")
        offset, nbytes = member.tell(), math.prod(shape) * dtype.itemsize
        if offset + nbytes != entry.file_size or min(shape, default=0) < 0:
            raise ValueError(f"the size of {entry.filename} does not fit its shape {shape}")
        if not shape or not nbytes:
            return np.frombuffer(member.read(), dtype).reshape(shape)

    def pieces() -> Iterator[np.ndarray]:
        member = begun[entry] = archive.open(entry)
        skip(member, offset)
        each = nbytes // shape[0]
        # In Fortran order, each step is spread over the whole stream.
        size = nbytes if is_fortran else arrays.block_steps(4 * each) * each
        while data := member.read(size):
            values = np.frombuffer(data, dtype)
            yield values.reshape((-1, *shape[1:]), order="F" if is_fortran else "C")

    return Piecewise(shape, dtype, arrays.in_order(pieces))
