"""What the flags of a recording say: where its episodes end, and which ends are true ones."""

import math

import numpy as np

from worldnets.data import naming, writers
from worldnets.data.arrays import Arrays, where
from worldnets.data.writers import Rule, Spans

_NONE = np.zeros(0, np.int64)


class Flags:
    """Each flag is given as the observations at which it is set.

    Attributes:
        keys: The array of each flag, by its field in `naming.SCALARS`.
        terminals: The true ends, or None if the recording does not tell them from others.
    """

    def __init__(self, arrays: Arrays, length: int, rule: Rule) -> None:
        self._arrays, self._length, self._rule = arrays, length, rule
        self.keys = naming.scalar_keys(filter(rule.uses, arrays))
        self.keys.pop("reward", None)
        self.terminals = self._find_terminals()

    def __getitem__(self, field: str) -> np.ndarray:
        """For "discount", that is where it is zero."""
        if field not in self.keys:
            return _NONE
        key, length = self.keys[field], self._length
        array = self._arrays[key]
        if not array.shape and array.dtype.kind in "biuf":
            array = np.asarray(array)[None]  # a single flag is that of the last step
        elif array.shape[:1] not in ((length,), (length - 1,)) or math.prod(array.shape[1:]) != 1:
            raise ValueError(f"{key!r} has shape {array.shape}, but there are {length} steps")
        test = _is_zero if field == "discount" else _is_set
        steps, lacking = where(array, lambda values: test(key, values)), length - array.shape[0]
        if lacking == 1 and (steps < length - 2).any() and not self._rule.spans:
            if self._rule.alignment is None:  # what follows that end may be the next start
                raise writers.ambiguous(f"{key!r} ends an episode among the observations")
            if self._rule.alignment == "after":
                return np.where(steps == length - 2, length - 1, steps)
        return steps + lacking

    def _find_terminals(self) -> np.ndarray | None:
        if "is_terminal" in self.keys:
            return self["is_terminal"]
        if "discount" in self.keys:
            is_short = self._arrays[self.keys["discount"]].shape[:1] != (self._length,)
            if is_short or self._rule.alignment == "after":
                return self["discount"]
            zeros = self["discount"] + 1 if self._rule.alignment == "rlds" else self["discount"]
            # No step leads to a first observation, so a zero there is padding.
            ends = np.concatenate([[-1], zeros, self["is_last"], self["truncated"]])
            return np.setdiff1d(zeros, np.append(ends + 1, self["is_first"]))
        if "is_last" in self.keys and "truncated" in self.keys:
            return np.setdiff1d(self["is_last"], self["truncated"])
        return None

    def spans(self) -> Spans:
        """The episodes, by the writer's own marks or else by the most direct that there are."""
        keys, length = self.keys, self._length
        if self._rule.spans:
            return self._rule.spans(self._arrays, length)
        if "ends" in keys:
            return writers.by_ends(self._arrays, length, keys["ends"])
        if (numbers := self._counter("episode")) is not None:
            cuts = np.flatnonzero(numbers[1:] != numbers[:-1]) + 1
        elif (steps := self._counter("step")) is not None:
            cuts = np.flatnonzero(steps[1:] < steps[:-1]) + 1
        else:
            cuts = self._ends() + 1
        return writers.between(np.union1d(cuts, self["is_first"]), length)

    def _counter(self, field: str) -> np.ndarray | None:
        array = self._arrays[self.keys[field]] if field in self.keys else None
        return array[:].reshape(self._length) if array is not None and array.shape else None

    def _ends(self) -> np.ndarray:
        lasts, key = self["is_last"], self.keys.get("is_last")
        if key != "is_last" and "is_first" not in self.keys and 1 in np.diff(lasts):
            raise ValueError(
                f"{key!r} is set on several steps in a row. If each ends an episode, call that "
                "array 'is_last'. If they mark success, as in robomimic, leave it out, and give "
                "each episode by itself or mark the starts in an array 'is_first'"
            )
        terminals = _NONE if self.terminals is None else self.terminals
        return np.concatenate([lasts, terminals, self["truncated"]])


def _is_set(key: str, values: np.ndarray) -> np.ndarray:
    if (bad := (values != 0) & (values != 1)).any():
        raise ValueError(f"{key!r} must be from 0 to 1, and a whole number; got {values[bad][0]}")
    return values != 0


def _is_zero(key: str, values: np.ndarray) -> np.ndarray:
    if (bad := ~np.isfinite(values)).any():
        raise ValueError(f"{key!r} must be finite; got {values[bad][0]}")
    return values == 0
