"""The one place that chooses between a plain function and its twin, and can say why."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Concatenate, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from worldnets._base import private
from worldnets._base.tensors import has_own_memory
from worldnets._base.twins import CHOICES, TWINS, Arguments, Result
from worldnets.accel import native
from worldnets.layers.base import FastModule

Owner = TypeVar("Owner", bound=FastModule)

# From this many rows on, a product is bound by arithmetic and not by reading its weights.
MANY_ROWS = 64


class Unfit(Exception):
    """Raised by a twin that cannot be right, or would not be faster. The plain function runs."""


class Choice(NamedTuple):
    """What one call of a part ran as."""

    part: nn.Module
    job: str
    path: str
    reason: str


class Plan(Generic[Result]):
    """A twin's offer: the name of its path, the reason for it, and what runs it."""

    def __init__(self, path: str, reason: str, run: Callable[[], Result]) -> None:
        self.path, self.reason, self.run = path, reason, run


@contextmanager
def watching() -> Iterator[list[Choice]]:
    """Collects the choices made within the block, and hides them from an outer one."""
    choices: list[Choice] = []
    token = CHOICES.set(choices)
    try:
        yield choices
    finally:
        CHOICES.reset(token)


def register(
    hooked: Callable[Concatenate[Owner, Arguments], Result],
    job: str,
    twin: Callable[Concatenate[Owner, Arguments], Plan[Result]],
) -> None:
    """Let `twin` plan each call of the method `hooked`."""

    def choose(
        plain: Callable[Concatenate[Owner, Arguments], Result],
        owner: Owner,
        *args: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        try:
            if not owner.fast:
                raise Unfit("wn.set_fast(model, False) was called")
            plan = twin(owner, *args, **keywords)
        except Unfit as reason:
            plan = Plan("plain", str(reason), functools.partial(plain, owner, *args, **keywords))
        if (choices := CHOICES.get()) is not None:
            choices.append(Choice(owner, job, plan.path, plan.reason))
        return plan.run()

    TWINS[hooked] = choose


def require_eager(x: Tensor) -> None:
    """`x` must be real data that no tracer, transform or global hook is watching."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or private.is_transformed():
        raise Unfit("a compiler or a torch.func transform is at work")
    if not (x.is_cpu or x.is_cuda) or not has_own_memory(x) or not x.numel():
        raise Unfit("the input is empty, or no ordinary tensor on a CPU or on CUDA")
    if private.has_global_hooks():
        raise Unfit("a hook is registered on all modules")


_COMPUTING = {"forward", "_conv_forward", "prior", "posterior", "draw", "_compiled_call_impl"}
_HARMLESS = {"__init__", "extra_repr", "reset_parameters", "distribution", "noise"}


@functools.cache
def _stock_class(kind: type) -> type | None:
    """The nearest class of torch's or ours, if no subclass of it computes something else."""
    own: dict[str, object] = {}
    for base in kind.__mro__:
        if base.__module__.startswith(("worldnets.", "torch.nn.modules.")):
            overrides = any(callable(own[name]) and hasattr(base, name) for name in own)
            return None if overrides or property in map(type, own.values()) else base
        own |= {name: value for name, value in vars(base).items() if name not in _HARMLESS}
    return None


def stock_class(module: nn.Module) -> type:
    """The class whose maths `module` computes, so that a twin may skip its `forward`."""
    own: type = type(module)
    kind = _stock_class(own)
    if kind is None or not _COMPUTING.isdisjoint(vars(module)):
        raise Unfit(f"its {type(module).__name__} is your own, changed or reparametrised")
    if private.has_hooks(module):
        raise Unfit(f"its {type(module).__name__} has a hook")
    return kind


def require_stock(*roots: nn.Module) -> None:
    """`stock_class` for these modules and all within them."""
    for root in roots:
        for module in private.modules(root):
            stock_class(module)


def weights_of(layer: nn.Module) -> tuple[Tensor, Tensor | None]:
    """A layer's weight and bias, be they parameters, buffers or plain attributes."""
    weight, bias = getattr(layer, "weight", None), getattr(layer, "bias", None)
    if not isinstance(weight, Tensor) or not isinstance(bias, Tensor | None):
        raise Unfit(f"its {type(layer).__name__} has no weight")
    return weight, bias


def require_ordinary(weights: Iterable[Tensor], dtype: torch.dtype, device: torch.device) -> None:
    """Each weight must be plain numbers of that dtype, on that device."""
    for weight in weights:
        if not has_own_memory(weight) or (weight.dtype, weight.device) != (dtype, device):
            raise Unfit(f"a weight is not an ordinary {dtype} tensor on {device}")


class Engine(NamedTuple):
    """How a twin computes."""

    path: str  # "default" for torch's operators, "native" or "compiled"
    reason: str
    dtype: torch.dtype  # of torch's products
    output_dtype: torch.dtype  # what the plain path's layers would return
    rounds: bool = False  # whether the native product reads its float32 sides as bfloat16

    @property
    def native(self) -> bool:
        return self.path == "native"

    @property
    def native_products(self) -> bool:
        return self.native and (self.rounds or self.dtype == torch.float32)


def choose_engine(owner: FastModule, x: Tensor, weights: Iterable[Tensor], rows: int) -> Engine:
    """The engine for products of `rows` rows of `x`, with `weights`."""
    autocast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    stored = torch.float32 if autocast else x.dtype
    require_ordinary(weights, stored, x.device)
    if not x.is_floating_point():
        raise Unfit(f"the input is {x.dtype}")
    dtype = output_dtype = torch.get_autocast_dtype(x.device.type) if autocast else stored
    if autocast and x.is_cpu:
        # Without instructions for it, or on few rows, a narrower product is only slower.
        pays = dtype == torch.bfloat16 and private.cpu_has_bfloat16() and rows >= MANY_ROWS
        dtype = dtype if pays else stored
    if not owner.accelerated:
        return Engine("default", "wn.accelerate was not called", dtype, output_dtype)
    if x.is_cuda:
        return Engine("compiled", "", dtype, output_dtype)
    if stored != torch.float32:
        return Engine(
            "default", f"the native kernels take no {stored} weights", dtype, output_dtype
        )
    if native.library() is None:
        return Engine("default", "there is no C++ compiler", dtype, output_dtype)
    # Intel's CPUs are fast in bfloat16 only with AMX, which oneDNN uses and our kernel does not.
    rounds = output_dtype == torch.bfloat16 and private.has_onednn_on_amd()
    rounds = rounds and native.multiplies_bfloat16()
    reason = f"{output_dtype if rounds else dtype} products" * autocast
    return Engine("native", reason, dtype, output_dtype, rounds)


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    """A twin casts for itself, to its engine's dtype."""
    device = x.device.type
    return (
        torch.autocast(device, enabled=False)
        if torch.is_autocast_enabled(device)
        else nullcontext()
    )
