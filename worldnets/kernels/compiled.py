"""`torch.compile`, started on first use, for a function that must work without it too."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from worldnets.kernels import private


class Compiled:
    """Calls the pure `function` compiled, once per shape. If that fails, it warns once.

    A failure is charged to the first argument if that is a module, so other models still compile.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._failed: weakref.WeakSet[Any] = weakref.WeakSet()
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, *args: Any) -> Any:
        culprit = args[0] if isinstance(args[0], torch.nn.Module) else self
        if culprit in self._failed:
            return self.function(*args)
        try:
            if self._compiled is None:
                self._compiled = torch.compile(
                    self.function,
                    fullgraph=True,
                    dynamic=False,
                    options={"layout_optimization": False},  # it would copy weights on every call
                )
            return private.call_compiled(self._compiled, *args)
        except Exception as error:  # the compiler's errors share no base class
            reason = str(error)[:300]
        result = self.function(*args)  # if the input was at fault, this raises the clear error
        self._failed.add(culprit)
        warnings.warn(
            f"wn.accelerate could not compile a step, which now runs uncompiled: {reason}",
            RuntimeWarning,
            stacklevel=2,
        )
        return result
