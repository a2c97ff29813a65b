"""The one hook through which `accel/` replaces a function with a faster twin."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# By hooked function: what to call in its place, with the plain function as the first argument.
TWINS: dict[Callable[..., object], Callable] = {}


def has_twin(plain: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Marks a function that `accel/` may compute in another way, with the same results."""

    @functools.wraps(plain)
    def hooked(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling() or hooked not in TWINS:
            return plain(*args, **keywords)
        return TWINS[hooked](plain, *args, **keywords)

    return hooked
