"""The one hook through which `accel/` replaces a function with a faster twin."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# By hooked function: what to call in its place, with the plain function as the first argument.
TWINS: dict[Callable[..., object], Callable] = {}
# While someone watches, the list to which each call adds the path that it took.
CHOICES: ContextVar[list[Any] | None] = ContextVar("choices", default=None)


def has_twin(plain: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Marks a function that `accel/` may compute in another way, with the same results."""

    @functools.wraps(plain)
    def hooked(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        # A method's twin serves a fast module, and a function's twin a tensor that traces.
        if torch.compiler.is_compiling() or hooked not in TWINS or type(args[0]) is torch.Tensor:
            return plain(*args, **keywords)
        if not getattr(args[0], "fast", True) and CHOICES.get() is None:
            return plain(*args, **keywords)
        return TWINS[hooked](plain, *args, **keywords)

    return hooked
