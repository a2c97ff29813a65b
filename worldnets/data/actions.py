"""The space of recorded actions, and the codes in which other programs store them."""

import math
from typing import Literal, NamedTuple

import numpy as np

from worldnets.data.arrays import Array
from worldnets.data.sample import Sample
from worldnets.spaces import Discrete, Vector
from worldnets.spaces.specs import Spec

_UNBOUNDED = 1e30  # environments often spell an open bound as the largest float
# In half-widths from the centre. A Gaussian policy with a spread of one stays below both.
_FARTHEST, _FARTHEST_TYPICAL = 8, 1.5
_MOST_CHOICES = 32  # more distinct integers than a game has buttons may well be positions
_STRAY = 10  # widths of the usual range, beyond it

Kind = Literal["continuous", "discrete"]


class Bounds(NamedTuple):
    """Of each element of an action. Where it is open, the half-width is infinite."""

    centre: np.ndarray
    half: np.ndarray

    def are_unit(self) -> bool:
        return bool((np.isinf(self.half) | ((self.centre == 0) & (self.half == 1))).all())

    def are_far_from(self, values: np.ndarray) -> bool:
        """Whether any of `values` is further out than a policy overshoots."""
        return bool(np.count_nonzero(np.abs(values - self.centre) > _FARTHEST * self.half))

    def refusal(self, label: str, values: np.ndarray) -> ValueError:
        low, high = (self.centre - self.half).min(), (self.centre + self.half).max()
        return ValueError(
            f"{label} runs from {values.min():g} to {values.max():g}, far beyond its bounds of "
            f"{low:g} to {high:g}, to which a model would clip it. Declare the action space in "
            "these units, or pass scaled_actions=True for files that store actions scaled to ±1."
        )


def bounds(spec: Spec) -> Bounds | None:
    """None unless some element is bounded on both sides."""
    if not isinstance(spec, Vector):
        return None
    low, high = (np.resize(bound, spec.shape) for bound in (spec.low, spec.high))
    is_closed = (low > -_UNBOUNDED) & (low < high) & (high < _UNBOUNDED)
    low, high = np.where(is_closed, low, 0), np.where(is_closed, high, 0)
    half = np.where(is_closed, (high - low) / 2, np.inf)
    return Bounds((low + high) / 2, half) if is_closed.any() else None


class Tally:
    """The range, the first two moments and an even sample of each element of an action."""

    def __init__(self, array: Array, has_choice_column: bool) -> None:
        self._dtype, self._shape, self._count = array.dtype, array.shape[1:], 0
        if has_choice_column and array.dtype.kind != "f" and self._shape == (1,):
            self._shape = ()
        size = math.prod(self._shape)
        self.low, self.high = np.full(size, np.inf), np.full(size, -np.inf)
        self._sum, self._squares = np.zeros((2, size))
        self._sample = Sample()

    def add(self, values: np.ndarray) -> None:
        values = values.reshape(len(values), -1).astype(np.float64)
        values = values[np.isfinite(values).all(1)]  # the rest is refused if it is stored
        if not len(values):
            return
        self.low = np.minimum(self.low, values.min(0))
        self.high = np.maximum(self.high, values.max(0))
        self._sum += values.sum(0)
        self._squares += np.square(values).sum(0)
        self._count += len(values)
        self._sample.add(values)

    def spec(self, is_scaled: bool, kind: Kind | None) -> Vector | Discrete:
        """Floats are bounded by their range; integers are choices, up to the largest."""
        shape, dtype = self._shape, self._dtype
        if dtype.kind == "b" and kind != "continuous":
            return Discrete(2, shape=shape, dtype=bool)
        if kind == "discrete" or (dtype.kind != "f" and kind is None):
            start = self.low.clip(max=0).astype(np.int64)
            return Discrete(self.high.clip(min=0).astype(np.int64) - start + 1, start, shape=shape)
        name = dtype.name if dtype.kind == "f" else "float32"
        if is_scaled or not self._count:
            return Vector(shape, name, low=-1, high=1)
        return Vector(shape, name, low=self.low, high=self.high)

    def refuse_doubts(self, label: str) -> None:
        """Raise where the data's range would make a space that no model learns from."""
        if not self._count:
            return
        low, high = self.low.min(), self.high.max()
        if self._dtype.kind != "f" and max(high, 0) - min(low, 0) >= _MOST_CHOICES:
            raise ValueError(
                f"{label} holds integers from {low:g} to {high:g}, which may be positions or "
                "unordered choices. Pass action_space='continuous' or action_space='discrete'"
            )
        usual = self._sample.usual_range()
        widths, beyond = usual[1] - usual[0], np.stack([usual[0] - self.low, self.high - usual[1]])
        # A joint that is mostly at rest may move as far as the others do.
        is_stray = (beyond > _STRAY * widths) & (beyond > _STRAY / 4 * widths.max())
        if self._dtype.kind == "f" and (is_stray := is_stray & (widths > 0)).any():
            side, element = np.argwhere(is_stray)[0]
            raise ValueError(
                f"{label} holds {(self.low, self.high)[side][element]:g}, where nearly all its "
                f"values lie from {usual[0, element]:g} to {usual[1, element]:g}. In bounds that "
                "wide, a model could not tell the others apart. Correct it or leave its episode "
                "out; if it is real, pass action_space='continuous'"
            )

    def is_within(self, spec: Spec) -> bool:
        """Whether a replay of `spec`, which may be that of a stack, takes all these actions."""
        extremes = np.stack([np.resize(x, spec.shape) for x in (self.low, self.high)])
        if isinstance(spec, Discrete):
            start, n = (np.resize(x, spec.shape) for x in (spec.start, spec.n))
            return not self._count or bool(((start <= extremes) & (extremes < start + n)).all())
        return (
            (found := bounds(spec)) is None or not self._count or not found.are_far_from(extremes)
        )

    def check(self, label: str, spec: Spec) -> None:
        """Refuse actions that cannot be in the units of `spec`, which may be that of a stack."""
        if (found := bounds(spec)) is None or not self._count or found.half.size % self.low.size:
            return
        own = Bounds(*(np.ravel(part)[: self.low.size] for part in found))
        mean_square = (self._squares - 2 * own.centre * self._sum) / self._count + own.centre**2
        extremes = np.stack([self.low, self.high])
        if (mean_square > (_FARTHEST_TYPICAL * own.half) ** 2).any() or own.are_far_from(extremes):
            raise own.refusal(label, extremes)

    def may_be_scaled(self, spec: Spec) -> bool:
        """Whether they lie within ±1, and the bounds of `spec` are other than that."""
        has_own_bounds = (found := bounds(spec)) is not None and not found.are_unit()
        return has_own_bounds and bool(np.abs([self.low, self.high]).max() <= 1)


def unscaled(action: np.ndarray, spec: Spec) -> np.ndarray:
    """From ±1 to the bounds. A draw beyond ±1 is stored so, but was clipped when it was used."""
    if (found := bounds(spec)) is None or found.are_unit() or action.dtype.kind != "f":
        return action
    raw = found.centre + action.clip(-1, 1) * np.nan_to_num(found.half, posinf=0)
    return np.where(np.isfinite(found.half) & np.isfinite(action), raw, action)


def from_one_hot(action: np.ndarray, spec: Spec) -> np.ndarray:
    """Undo the coding in which earlier Dreamers store a discrete action."""
    if not isinstance(spec, Discrete) or action.shape[1:] != (*spec.shape, *spec.n):
        return action
    if not (np.isin(action, (0, 1)).all() and (action.sum(-1) <= 1).all()):
        raise ValueError(f"the actions have shape {action.shape}, but are not one-hot codes")
    return action.argmax(-1) + spec.start[0]


def stacked(spec: Spec, count: int) -> Spec:
    """The spec of `count` actions along a new first axis."""
    shape = count, *spec.shape
    if isinstance(spec, Discrete):
        n, start = (np.resize(values, shape) for values in (spec.n, spec.start))
        return Discrete(n, start, shape=shape, dtype=spec.dtype)
    low, high = (np.resize(getattr(spec, name), shape) for name in ("low", "high"))
    return Vector(shape, spec.dtype, low=low, high=high, symlog=spec.symlog)
