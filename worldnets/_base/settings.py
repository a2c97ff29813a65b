"""The base of every config: numbers and names, checked against their annotations."""

import dataclasses
import difflib
import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal, TypeVar, get_args, get_origin

import numpy as np
from typing_extensions import Self, dataclass_transform

from worldnets._base.containers import plain

Row = TypeVar("Row")


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Settings:
    """A subclass is a frozen dataclass of keywords that fits in JSON.

    An `int` is at least 1 unless `_may_be_zero` names it, and a `float` is finite and at least 0.

    >>> class Mine(Settings):
    ...     width: int = 8
    >>> Mine(widht=4)
    Traceback (most recent call last):
    TypeError: Mine has no field `widht`. Did you mean `width`?
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    _may_be_zero: ClassVar[Collection[str]] = ()

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, kw_only=True, unsafe_hash=True)

    def __new__(cls, *_: object, **values: object) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in values:
            if name not in known:
                hint = suggestion(name, known)
                raise TypeError(f"{cls.__name__} has no field `{name}`. {hint}")
        return super().__new__(cls)

    def __setattr__(self, name: str, value: object) -> None:
        value = _as_field(plain(value))
        # Loggers such as Lightning's write each field back, which `frozen=True` would refuse.
        is_changed = name in vars(self) and vars(self)[name] != value
        if name not in self.__dataclass_fields__ or is_changed:
            raise dataclasses.FrozenInstanceError(
                f"A config cannot change; use dataclasses.replace(config, {name}={value!r})."
            )
        least = 0 if name in self._may_be_zero else 1
        if wanted := _fault(self.__dataclass_fields__[name].type, value, least):
            raise ValueError(f"`{name}` must be {wanted}, got {value!r}.")
        vars(self)[name] = value


def by_size(table: Mapping[str, Row], size: str) -> Row:
    """The entry of a family's table of sizes, in any letter case."""
    for name, row in table.items():
        if name.lower() == str(size).lower():
            return row
    raise ValueError(f"`size` must be one of {list(table)}, got {size!r}.")


def suggestion(name: object, known: Collection[str]) -> str:
    """A sentence with the nearest of the `known` names, or else all of them."""
    nearest = difflib.get_close_matches(str(name), known, 1, 0.7)
    return f"Did you mean `{nearest[0]}`?" if nearest else f"Choose from {', '.join(known)}."


def _as_field(value: object) -> object:
    """Lists, as JSON gives them, become tuples; NumPy's values, as sweeps give them, plain ones."""
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    return tuple(map(_as_field, value)) if isinstance(value, list | tuple) else value


def _fault(kind: object, value: object, least: int) -> str | None:
    """What `value` should have been, or None if it fits the annotation `kind`."""
    options = get_args(kind)
    if type(None) in options:
        return None if value is None else _fault(options[0], value, least)
    if get_origin(kind) is Literal:
        return None if value in options else f"one of {options}"
    if get_origin(kind) is tuple:
        fits = isinstance(value, tuple) and value and not any(_fault(int, x, 1) for x in value)
        return None if fits else "a tuple of positive integers"
    if kind is bool:
        return None if isinstance(value, bool) else "True or False"
    if kind is str:
        return None if isinstance(value, str) else "a string"
    if kind is int:
        return None if type(value) is int and value >= least else f"an int of at least {least}"
    fits = isinstance(value, int | float) and 0 <= value < math.inf
    return None if fits else "a finite number of at least 0"
