"""The three kinds of leaf that a space is made of."""

import math
import operator
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
import torch

# Per rank; the first is the default. T is a stack of frames.
LAYOUTS = {2: ("HW",), 3: ("HWC", "CHW"), 4: ("THWC", "TCHW")}
MAX_DISTINCT = 2**26  # elements of a leaf whose bounds or choices are not all the same

DType = npt.DTypeLike | torch.dtype


def _shape(shape: npt.ArrayLike) -> tuple[int, ...]:
    try:
        sides = tuple(map(operator.index, np.atleast_1d(np.asarray(shape, object))))
    except (TypeError, ValueError):
        raise ValueError(f"A shape is a tuple of integers, such as (6,); got {shape!r}.") from None
    if any(side < 1 for side in sides):
        raise ValueError(f"Every side of a shape must be at least 1; got {sides}.")
    return sides


def _dtype(dtype: DType, kinds: str, wanted: str) -> str:
    try:
        found = np.dtype(str(dtype)[6:] if isinstance(dtype, torch.dtype) else dtype)
    except TypeError:
        found = np.dtype(object)
    if found.kind not in kinds:
        raise ValueError(f"Expected {wanted} dtype, got {dtype!r}.")
    return found.name


def _per_element(value: npt.ArrayLike, shape: tuple[int, ...], name: str) -> tuple[float, ...]:
    """One value if all elements share it, otherwise one per element in row-major order."""
    given = array = np.asarray(value)
    if array.size != 1 and array.shape != (math.prod(shape),):
        try:
            array = np.broadcast_to(array, shape)
        except ValueError:
            raise ValueError(
                f"`{name}` must be one number or fit the shape {shape}; got shape {array.shape}."
            ) from None
    if (given == given.flat[0]).all():
        return (given.item(0),)
    if array.size > MAX_DISTINCT:
        raise ValueError(
            f"`{name}` differs among {array.size:,} elements, over the limit of {MAX_DISTINCT:,}. "
            "Give one value for all."
        )
    return tuple(array.ravel().tolist())


def evident_layout(shape: tuple[int, ...]) -> str | None:
    """The layout that the sides of an image of 2 to 4 axes give away, if they do."""
    if len(shape) == 2:
        return "HW"
    (channels_last, channels_first), (first, middle, last) = LAYOUTS[len(shape)], shape[-3:]

    def narrow(side: int, other: int) -> bool:
        return side < other and side <= max(4, min(middle, other) // 2)

    if first != last:
        if first == middle > 4 or (narrow(last, first) and middle != last):
            return channels_last
        if last == middle > 4 or (narrow(first, last) and middle != first):
            return channels_first
    return None


def _default_layout(shape: tuple[int, ...]) -> str:
    usual, *others = LAYOUTS[len(shape)]
    if others and shape[-3] <= 4 < min(shape[-2:]):
        return others[0]
    if shape[-1] > 4 and evident_layout(shape) in others:
        raise ValueError(
            f"Image({shape}) could have {shape[-3]} channels or {shape[-1]}. Pass "
            f"layout={others[0]!r} or layout={usual!r}."
        )
    return usual


def _choice(symlog: object) -> bool | None:
    if symlog is not None and not isinstance(symlog, bool):
        raise ValueError(f"`symlog` must be True, False or None, got {symlog!r}.")
    return symlog


def _assign(spec: object, **fields: object) -> None:
    for name, value in fields.items():
        object.__setattr__(spec, name, value)


@dataclass(frozen=True, init=False)
class Image:
    """A picture or grid, handled by a convolutional network.

    Args:
        shape: Of one observation, in the order of `layout`.
        dtype: uint8 is divided by `high`, bool is a Bernoulli variable per cell, and any other
            number (depth, say) keeps its units, up to `symlog`.
        layout: "HW", "HWC", "CHW", or for a stack of frames "THWC" or "TCHW". By default the
            channels are last, unless the shape is one like `(3, 64, 64)`.
        high: The largest uint8 value.
        symlog: Whether values other than uint8 and bool go through symlog. None follows the model.
    """

    shape: tuple[int, ...]
    dtype: str
    layout: str
    high: int
    symlog: bool | None
    _may_be_codes = False  # see codes.py; not a field, so neither compared nor saved

    def __init__(
        self,
        shape: npt.ArrayLike,
        dtype: DType = "uint8",
        layout: str | None = None,
        *,
        high: int = 255,
        symlog: bool | None = None,
    ) -> None:
        shape = _shape(shape)
        if len(shape) not in LAYOUTS:
            raise ValueError(f"An Image has 2 to 4 axes, got shape {shape}. Use Vector instead.")
        layouts = LAYOUTS[len(shape)]
        if layout is not None and layout not in layouts:
            raise ValueError(
                f"An Image of shape {shape} has a layout in {layouts}, got {layout!r}."
            )
        if not 1 <= high <= 255:
            raise ValueError(f"`high` is the largest uint8 value, from 1 to 255; got {high}.")
        dtype, layout = _dtype(dtype, "biuf", "a numeric or bool"), layout or _default_layout(shape)
        symlog = _choice(symlog)
        _assign(self, shape=shape, dtype=dtype, layout=layout, high=int(high), symlog=symlog)

    @property
    def size(self) -> tuple[int, int]:
        """Height and width."""
        return self.shape[self.layout.index("H")], self.shape[self.layout.index("W")]

    @property
    def channels(self) -> int:
        """Channels, over all frames of a stack."""
        return math.prod(self.shape) // math.prod(self.size)


@dataclass(frozen=True, init=False)
class Vector:
    """Numbers of any shape, flattened into an MLP. A scalar has the shape `()`.

    Args:
        shape: Of one observation or action.
        dtype: DType float or integer type.
        low, high: Bounds, as one number or one per element. They matter for actions only.
        symlog: Whether observed values go through symlog. None follows the model.
        mean, std: Observed values are first standardised by these. Equality ignores them.
    """

    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]
    symlog: bool | None
    mean: tuple[float, ...] = field(default=(0.0,), compare=False, repr=False)
    std: tuple[float, ...] = field(default=(1.0,), compare=False, repr=False)

    def __init__(
        self,
        shape: npt.ArrayLike,
        dtype: DType = "float32",
        *,
        low: npt.ArrayLike = -math.inf,
        high: npt.ArrayLike = math.inf,
        symlog: bool | None = None,
        mean: npt.ArrayLike = 0.0,
        std: npt.ArrayLike = 1.0,
    ) -> None:
        shape, dtype = _shape(shape), _dtype(dtype, "iuf", "a float or integer")
        low = _per_element(np.asarray(low, float), shape, "low")
        high = _per_element(np.asarray(high, float), shape, "high")
        if not np.less_equal(low, high).all():
            raise ValueError(f"`low` must not exceed `high`; got {low} and {high}.")
        _assign(self, shape=shape, dtype=dtype, low=low, high=high, symlog=_choice(symlog))
        mean, std = (_per_element(np.asarray(x, float), shape, "mean and std") for x in (mean, std))
        if not (np.isfinite((*mean, *std)).all() and min(std) > 0):
            raise ValueError(f"`mean` must be finite, and `std` positive; got {mean} and {std}.")
        _assign(self, mean=mean, std=std)

    def standardized(self, mean: npt.ArrayLike, std: npt.ArrayLike) -> "Vector":
        """The same spec, with these statistics."""
        bounds = {"low": self.low, "high": self.high}
        return Vector(self.shape, self.dtype, **bounds, symlog=self.symlog, mean=mean, std=std)

    @property
    def width(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)


@dataclass(frozen=True, init=False)
class Discrete:
    """Integers from `start` to `start + n - 1`, encoded one-hot.

    `Discrete(17)` is one choice, `Discrete([3, 4])` two choices of unequal sizes, and
    `Discrete(2, shape=(5,), dtype=bool)` five flags. The attributes `n` and `start` are tuples:
    of one value if all elements share it, otherwise of one per element.
    """

    n: tuple[int, ...]
    start: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str

    def __init__(
        self,
        n: npt.ArrayLike,
        start: npt.ArrayLike = 0,
        *,
        shape: npt.ArrayLike | None = None,
        dtype: DType = "int64",
    ) -> None:
        if any(np.asarray(value).dtype.kind not in "iu" for value in (n, start)) or np.min(n) < 1:
            raise ValueError(f"Discrete needs integers, with n >= 1; got n={n!r}, start={start!r}.")
        shape = _shape(np.shape(n) if shape is None else shape)
        n, start = _per_element(n, shape, "n"), _per_element(start, shape, "start")
        dtype = _dtype(dtype, "biu", "an integer or bool")
        if dtype == "bool" and (min(start) < 0 or np.add(start, n).max() > 2):
            raise ValueError(
                f"A bool holds only 0 and 1, not {n} choices starting at {start}; use an integer "
                "dtype."
            )
        _assign(self, n=n, start=start, shape=shape, dtype=dtype)

    @property
    def width(self) -> int:
        """The length of all one-hot codes together."""
        return sum(self.n) * math.prod(self.shape) // len(self.n)


Spec = Image | Vector | Discrete
