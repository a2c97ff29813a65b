"""DreamerV3's replay, whose episodes go on from one `.npz` chunk into the next."""

import bisect
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from worldnets.data.arrays import Arrays, Piece, Piecewise, is_series
from worldnets.data.recording import Recording, blame

_NAME = re.compile(r"\d{8}T\d{6}(?:F\d+)?-(\w+)-(\w+)-(\d+)\.npz")


class _Chunk(NamedTuple):
    recording: Recording
    successor: str
    length: int  # the arrays of 2023 go on beyond it, with whatever was in memory


def joined(recordings: Sequence[Recording]) -> list[Recording]:
    """`recordings`, with one for each run of chunks that continue one another."""
    others, chunks = [], dict[str, _Chunk]()
    for recording in recordings:
        if not (match := recording.file and _NAME.fullmatch(recording.file.name)):
            others.append(recording)
            continue
        name, successor, length = match.groups()
        if name not in chunks or int(length) >= chunks[name].length:  # it was saved as it grew
            chunks[name] = _Chunk(recording, successor, int(length))
    continued = {chunk.successor for chunk in chunks.values()}
    for name in sorted(chunks, key=continued.__contains__):
        run = []
        while chunk := chunks.pop(name, None):
            run.append(chunk)
            name = chunk.successor
        if run:
            first, open_run = run[0].recording, functools.partial(_open, run)
            label = f"{first.label} and its successors" if run[1:] else first.label
            others.append(Recording(label, first.file, open_run, "DreamerV3"))
    return others


@contextmanager
def _open(run: list[_Chunk]) -> Iterator[Arrays]:
    *starts, length = itertools.accumulate((chunk.length for chunk in run), initial=0)

    def load(key: str, step: int) -> Piece:
        number = bisect.bisect(starts, step) - 1
        with blame(run[number].recording.label), run[number].recording.open() as arrays:
            return Piece(starts[number], arrays[key][: run[number].length])

    with run[0].recording.open() as first:
        yield {
            key: Piecewise((length, *array.shape[1:]), array.dtype, functools.partial(load, key))
            if is_series(array)
            else array
            for key, array in first.items()
        }
