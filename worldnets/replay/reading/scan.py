"""A first look at a recording's small arrays: where its episodes end, and how they begin."""

import itertools
from typing import NamedTuple

import numpy as np

from worldnets.replay.reading.layout import SPLITS, Layout
from worldnets.replay.reading.recording import Arrays, Headers, Reader, Recording


class Zeros(NamedTuple):
    """Where a series is all zeros, as padding is."""

    at_starts: bool  # of every episode that is known so far
    at_ends: bool
    starts: int  # how many of those there are
    elsewhere: int  # zero steps after the starts
    steps: int  # all steps after the starts


class Piece(NamedTuple):
    """An episode, or as much of one as a recording holds."""

    scan: "Scan"
    start: int
    stop: int
    skipped: int  # observations before it that have no place in the other arrays
    is_terminal: bool

    @property
    def rows(self) -> int:
        return self.stop - self.start + self.scan.has_final


def next_key(key: str) -> str:
    return f"next_{key}"


def _is_zero(block: np.ndarray) -> np.ndarray:
    return np.logical_not(block.any(tuple(range(1, block.ndim))))


def _flag(key: str, block: np.ndarray) -> np.ndarray:
    if (bad := (block != 0) & (block != 1)).any():
        raise ValueError(f"{key!r} must be from 0 to 1, and a whole number; got {block[bad][0]}")
    return block.ravel() != 0


def _no_discount(key: str, block: np.ndarray) -> np.ndarray:
    if (bad := ~np.isfinite(block)).any():
        raise ValueError(f"{key!r} must be finite, got {block[bad][0]}")
    return block.ravel() == 0


def _delayed(flags: np.ndarray) -> np.ndarray:
    return np.append(False, flags[:-1])


class Scan:
    """What a recording's headers, actions, rewards and flags say.

    Attributes:
        length: Of the observations.
        short: The columns and fields that have fewer entries, each of which follows an observation.
        extremes: By action column, rows among which are the lowest and highest finite values.
        idle, unpaid: Where the actions and the rewards are zero, if there are as many as steps.
        has_next: Whether `next_*` arrays hold the observation after each step.
        alignment, has_final, keeps_ends, pieces, opens, closes, doubt: See `settle`.
    """

    def __init__(
        self, recording: Recording, arrays: Arrays, found: Headers, layout: Layout
    ) -> None:
        self.recording, self.layout, self.length = recording, layout, layout.length(found)
        keys = {*layout.sources.values(), *map(next_key, layout.obs.values())}
        self.headers = {key: header for key, header in found.items() if key in keys}
        self.has_step_ids = "stepid" in found
        small = {**layout.actions, **layout.scalars}
        shapes = {field: found[key][0] for field, key in small.items()}
        self.short = {field for field, shape in shapes.items() if shape and shape[0] < self.length}
        reader = Reader(arrays, found, small.values())
        flags = [field for field in layout.scalars if field != "reward"]
        self._flags = {field: self._read_flags(field, arrays, reader) for field in flags}
        self._starts = self._any("is_first")
        if layout.is_split:
            self._starts[self._read_splits(reader)] = True

        self.extremes: dict[str, np.ndarray] = {}
        idle = [self._read_actions(column, reader) for column in layout.actions]
        self.idle = self.unpaid = None
        if idle and not self.short & set(layout.actions):
            self.idle = self._zeros(np.all(idle, 0))
        if "reward" in layout.scalars and "reward" not in self.short:
            blocks = reader.blocks(layout.scalars["reward"])
            self.unpaid = self._zeros(np.concatenate([*map(_is_zero, blocks)]))
        followed = all(found.get(next_key(key)) == found[key] for key in layout.obs.values())
        self.has_next = followed and not self.short
        self._has_last_obs = self.has_next and not self._is_next_a_copy(arrays)

    def _read_flags(self, field: str, arrays: Arrays, reader: Reader) -> np.ndarray:
        """`(length,)`, with those of a short array moved to the observation that they came with."""
        key = self.layout.scalars[field]
        convert = _no_discount if field == "discount" else _flag
        blocks = reader.blocks(key) if self.headers[key][0] else [arrays.read(key, 0, 1)]
        flags = np.concatenate([convert(key, block) for block in blocks])
        return np.concatenate([np.zeros(self.length - len(flags), bool), flags])

    def _read_splits(self, reader: Reader) -> np.ndarray:
        splits = np.concatenate([*reader.blocks(SPLITS)])
        edges = np.concatenate([[0], splits.ravel(), [self.length - len(splits) - 1]])
        if splits.ndim != 1 or (edges % 1 != 0).any() or (np.diff(edges) < 0).any():
            raise ValueError(f"{SPLITS!r} must be rising places among the actions, got {splits}")
        return splits.astype(np.int64) + np.arange(1, len(splits) + 1)

    def _read_actions(self, column: str, reader: Reader) -> np.ndarray:
        """Note the extremes, and give the steps at which the action is zero."""
        extremes, idle = [], []
        for block in reader.blocks(self.layout.actions[column]):
            idle.append(_is_zero(block))
            finite = np.nan_to_num(block, posinf=0, neginf=0)  # the rest is refused when stored
            extremes.append(np.stack([finite.min(0), finite.max(0)]) if len(block) else block)
        self.extremes[column] = np.concatenate(extremes)
        return np.concatenate(idle)

    def _zeros(self, zero: np.ndarray) -> Zeros:
        starts = np.append(True, self._starts[1:])
        at_starts, at_ends = zero[starts].all(), zero[np.append(starts[1:], True)].all()
        rest = zero[~starts]
        return Zeros(bool(at_starts), bool(at_ends), int(starts.sum()), int(rest.sum()), len(rest))

    def _any(self, *fields: str) -> np.ndarray:
        present = [self._flags[field] for field in fields if field in self._flags]
        return np.any([np.zeros(self.length, bool), *present], 0)

    def _is_next_a_copy(self, arrays: Arrays) -> bool:
        """Whether, after an episode, `next_*` merely shows the start of the one that follows."""
        ends = self._any("is_last", "is_terminal", "truncated")
        lasts = np.flatnonzero(self._starts[1:] | (ends[:-1] & ~ends[1:]))
        if self.recording.is_episode or not len(lasts):
            return False
        return all(
            np.array_equal(arrays.read(next_key(key), t, t + 1), arrays.read(key, t + 1, t + 2))
            for t in lasts[:8].tolist()
            for key in self.layout.obs.values()
        )

    def settle(self, alignment: str) -> None:
        """Find the episodes, now that it is known what an entry means.

        This sets `has_final` (each episode gains its last observation from `next_*`), `keeps_ends`
        (true ends have a row to go to), `pieces`, `opens` and `closes` (the first and the last
        piece are flagged as doing so), and `doubt` (a guess to tell the user of).
        """
        flags, starts = self._flags, self._starts
        self.alignment, self.doubt = alignment, ""
        self.has_final = self._has_last_obs and alignment == "after"
        ends = self._any("is_last", "is_terminal", "truncated")
        if "discount" in flags:
            if alignment == "rlds" and "discount" not in self.short:
                flags["discount"] = _delayed(flags["discount"])
            if alignment != "after":  # no step leads to a first row, so a zero there is padding
                flags["discount"] &= ~(starts | np.append(True, (ends | flags["discount"])[:-1]))
            ends |= flags["discount"]
        field = "is_terminal" if "is_terminal" in flags else "discount"
        has_row = alignment != "after" or self.has_final or bool(self.short)
        self.keeps_ends = field in flags and has_row

        cuts = starts[1:] | self._last_of_runs(ends)[:-1]
        inner = [] if self.recording.is_episode else (np.flatnonzero(cuts) + 1).tolist()
        self.pieces = []
        for number, (start, stop) in enumerate(itertools.pairwise([0, *inner, self.length])):
            is_terminal = self.keeps_ends and bool(flags[field][stop - 1])
            self.pieces.append(Piece(self, start, stop, number * self.layout.is_split, is_terminal))
        self.opens, self.closes = bool(starts[0]), bool(ends[-1])
        del self._flags, self._starts

    def _last_of_runs(self, ends: np.ndarray) -> np.ndarray:
        """`ends`, less those that are repeated on the next step, as after a task's success."""
        repeated = ends & np.append(ends[1:], False)
        if "is_first" in self._flags or self.recording.is_episode or ends.all():
            return ends
        if ends[-1] and (ends & ~repeated).sum() == 1:  # one episode, and its tail
            return ends & ~repeated
        keys = [key.lower() for field, key in self.layout.scalars.items() if field != "reward"]
        if keys not in (["done"], ["dones"]) or not repeated.any():
            return ends
        self.doubt = (
            f"{self.recording.label}: {keys[0]!r} is set on several steps in a row, which are "
            "taken for the tail of one episode. If each ends one, call that array 'is_last'."
        )
        return ends & ~repeated
