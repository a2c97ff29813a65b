"""`torch.compile`, started on first use, for a function that must work without it too."""

import warnings
import weakref
from collections.abc import Callable
from typing import Generic

import torch
from torch import nn

from worldnets._base import private
from worldnets._base.twins import Arguments, Result
from worldnets.accel.gate import Unfit

_FAILED: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()


def require_compilable(owner: nn.Module) -> None:
    """A part is not compiled again once that has failed."""
    if owner in _FAILED:
        raise Unfit(f"compiling it failed: {_FAILED[owner]}")


class Compiled(Generic[Arguments, Result]):
    """Calls the pure `function` compiled, once per shape. A failure warns once for each owner."""

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        self.function = function
        self._compiled: Callable[Arguments, Result] | None = None

    def __call__(
        self, owner: nn.Module, *args: Arguments.args, **keywords: Arguments.kwargs
    ) -> Result:
        if owner in _FAILED:
            return self.function(*args, **keywords)
        try:
            if self._compiled is None:
                self._compiled = torch.compile(
                    self.function,
                    fullgraph=True,
                    dynamic=False,
                    options={"layout_optimization": False},  # it would copy weights on every call
                )
            with private.many_compilations():
                return self._compiled(*args, **keywords)
        except Exception as error:  # the compiler's errors share no base class
            reason = str(error)[:300]
        result = self.function(*args, **keywords)  # if the input was at fault, this says how
        _FAILED[owner] = reason.partition("\n")[0]
        warnings.warn(
            f"wn.accelerate could not compile a {type(owner).__name__}, which now runs "
            f"uncompiled: {reason}",
            RuntimeWarning,
            stacklevel=2,
        )
        return result
