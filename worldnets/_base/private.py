"""Every use of a private torch interface. Those that may vanish have a public fallback."""

import functools
import string
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

__all__ = ["pytree"]

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = tuple(f"_global{name}" for name in _HOOKS)
_PLAIN_TEXT = string.ascii_letters + string.digits + " ,.:/()[]`_-"
_MODULE_TABLES = {"_modules", "_parameters", "_buffers", *_HOOKS} <= vars(nn.Module()).keys()


def each(
    name: str, tensors: Sequence[Tensor], *args: Sequence[Tensor] | Tensor | float, **options: float
) -> list[Tensor]:
    """The tensor method `name` on all `tensors`, in few kernels. A list gives each its own."""
    batched: Callable[..., list[Tensor]] | None = getattr(torch, f"_foreach_{name}", None)
    if batched is not None and tensors:
        return batched(tensors, *args, **options)
    columns = [arg if isinstance(arg, Sequence) else [arg] * len(tensors) for arg in args]
    return [getattr(x, name)(*row, **options) for x, *row in zip(tensors, *columns, strict=True)]


def modules(module: nn.Module) -> list[nn.Module]:
    """`module.modules()`, in another order, with repeats and far faster: acting calls it often."""
    if not _MODULE_TABLES:
        return list(module.modules())
    found = [module]
    for parent in found:
        found += [child for child in parent._modules.values() if child is not None]
    return found


def tensors(module: nn.Module) -> list[Tensor]:
    """Every parameter, buffer and plain tensor attribute within `module`."""
    if not _MODULE_TABLES:
        return [*module.parameters(), *module.buffers()]
    tables = (t for m in modules(module) for t in (m._parameters, m._buffers, vars(m)))
    return [x for table in tables for x in table.values() if isinstance(x, Tensor)]


def first_parameter(module: nn.Module) -> Tensor | None:
    """Likewise for `next(module.parameters())`."""
    if not _MODULE_TABLES:
        return next(module.parameters(), None)
    for x in module._parameters.values():
        if x is not None:
            return x
    for child in module._modules.values():
        found = None if child is None else first_parameter(child)
        if found is not None:
            return found
    return None


def edits(x: Tensor) -> int:
    """How often `x` has been changed in place."""
    return getattr(x, "_version", 0)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` may run a hook of its own."""
    return not _MODULE_TABLES or any(map(module.__dict__.get, _HOOKS))


def has_global_hooks() -> bool:
    """Whether a hook is registered on all modules."""
    return any(map(vars(nn.modules.module).get, _GLOBAL_HOOKS))


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    active = getattr(torch._C, "_are_functorch_transforms_active", None)
    dual_level = getattr(torch.autograd.forward_ad, "_current_level", -1)
    return (active is not None and active()) or dual_level >= 0


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail later, on the device, if the scalar `condition` is false; the host does not wait."""
    check = getattr(torch, "_assert_async", None)
    if check is not None:
        # CUDA refuses 255 bytes even if the condition holds, and compilers paste it into code.
        check(condition, "".join([c if c in _PLAIN_TEXT else "?" for c in message[:200]]))


@contextmanager
def many_compilations() -> Iterator[None]:
    """Lets a function compile for many shapes, where `torch.compile` would stop after 8."""
    config = getattr(getattr(torch, "_dynamo", None), "config", None)
    limit = getattr(config, "recompile_limit", None)
    if config is None or limit is None:
        yield
        return
    config.recompile_limit = max(limit, 256)
    try:
        yield
    finally:
        config.recompile_limit = limit


@functools.cache
def cpu_has_bfloat16() -> bool:
    """Whether this CPU has instructions for bfloat16 products, which torch otherwise emulates."""
    checks = "_is_avx512_bf16_supported", "_is_amx_tile_supported"
    return any(getattr(torch.cpu, name, bool)() for name in checks)


def has_onednn_on_amd() -> bool:
    """Whether this is an AMD CPU on which `onednn_linear` exists and is allowed."""
    exists = torch.backends.mkldnn.enabled and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return bool(exists) and "AMD" in _cpu_name()


@functools.cache
def _cpu_name() -> str:
    return str(getattr(torch.cpu, "get_capabilities", dict[str, object])().get("cpu_name"))


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`(M, K)` times the transpose of `(N, K)`, in float32 and without gradients."""
    # A weight with gaps would get a reference kernel. Closing them need not transpose it.
    weight = weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")


def max_pool_backward(grad: Tensor, like: Tensor, indices: Tensor) -> Tensor:
    """The gradient of 2x2 max pooling of an input shaped and laid out as `like`."""
    backward = getattr(torch.ops.aten, "max_pool2d_with_indices_backward", None)
    if backward is None:
        return nn.functional.max_unpool2d(grad, indices, (2, 2), output_size=like.shape[-2:])
    return backward(grad, like, (2, 2), (2, 2), (0, 0), (1, 1), False, indices)


def tensor_rebuilders() -> dict[tuple[str, str], object]:
    """What a pickle calls to make tensors and parameters, by module and name."""
    names = "_rebuild_tensor_v2", "_rebuild_parameter"
    return {("torch._utils", name): getattr(torch._utils, name) for name in names}
