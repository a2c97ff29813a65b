"""Matrix products: torch's, by its fastest library and layout, and the native one."""

import functools
from typing import Protocol

import torch
from torch import Tensor

from worldnets._base import private
from worldnets._base.tensors import has_own_memory
from worldnets.accel import native
from worldnets.accel.backward import Context
from worldnets.accel.gate import MANY_ROWS, Engine

# MKL is up to twice as fast on so few rows when the weight is the left side.
_FLIPPED_ROWS = 32
# From here on, packing a transposed weight once beats packing it for each share of the rows.
_PACKED_ROWS = 256
# Multiplications that repay a call of oneDNN, which first rearranges the right side.
ONEDNN_WORK = 2**22
_NARROW = 128


def grouped(x: Tensor, groups: int) -> Tensor:
    """`(..., M, G * K)` as `(..., G, M, K)`."""
    return x.unflatten(-1, (groups, -1)).transpose(-3, -2)


def _flips(weight: Tensor, rows: int) -> bool:
    return weight.is_cpu and 1 < rows <= _FLIPPED_ROWS


def laid_out(weight: Tensor, rows: int) -> Tensor:
    """`weight` `(G, K, N)`, in the layout in which `multiply` is fastest on `rows` rows."""
    return weight.mT.contiguous().mT if _flips(weight, rows) else weight


def multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, addend: Tensor | None = None
) -> Tensor:
    """`(M, G * K)` times the diagonal blocks `(G, K, N)`, plus `bias` and `addend`."""
    x, groups = x.to(weight.dtype), weight.shape[0]
    if _flips(weight, x.shape[0]):
        y = torch.bmm(weight.mT, grouped(x, groups).mT).flatten(0, 1).T.contiguous()
    elif groups == 1:
        y = _product(x, weight[0])
    else:
        y = library_bmm(grouped(x, groups), weight).transpose(0, 1).flatten(1)
    for extra in (bias, addend):
        y = y if extra is None else y.add_(extra.to(y.dtype))
    return y


def pack(weight: Tensor, rounds: bool = False) -> Tensor:
    """`(G, K, N)` in the panels that the native product reads, in bfloat16 if that `rounds`."""
    panels, width = native.panel_shape(weight.shape[2])
    packed = weight.new_empty(weight.shape[0], panels, weight.shape[1], width)
    native.call("pack", weight, packed, options=(rounds,))
    return packed


def native_bmm(a: Tensor, b: Tensor, bias: Tensor | None = None, rounds: bool = False) -> Tensor:
    """`(G, M, K)` times `(G, K, N)`, plus `bias` `(G, N)`. It has no gradient.

    All are float32. If it `rounds`, the two sides are read as bfloat16.
    """
    out, name = a.new_empty(*a.shape[:2], b.shape[2]), "matmul"
    if b.stride(2) != 1 and a.shape[1] > _PACKED_ROWS:
        b, name = pack(b, rounds), "matmul_packed"
    native.call(name, a, b, out, None, bias, options=(rounds,))
    return out


def _by_onednn(a: Tensor, b: Tensor) -> Tensor:
    if a.stride(2) != 1 and b.numel() < a.numel() and b[0].T.stride(1) != 1:
        return _by_onednn(b.mT, a.mT).mT  # it transposes such a left side: take the smaller one
    products = [private.onednn_linear(x, y.T) for x, y in zip(a, b, strict=True)]
    return products[0][None] if len(a) == 1 else torch.stack(products, 1).transpose(0, 1)


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    """On AMD's CPUs, MKL makes no use of AVX-512, and is slow on narrow layers even without it."""
    if torch.compiler.is_compiling() or not private.has_onednn_on_amd():
        return False
    rows, (inputs, outputs) = a.shape[-2], b.shape[-2:]
    is_narrow = min(inputs, outputs) <= _NARROW and a.is_contiguous()
    return (
        rows >= MANY_ROWS
        and rows * inputs * outputs >= ONEDNN_WORK
        and (is_narrow or torch.backends.cpu.get_cpu_capability() == "AVX512")
        and all(x.is_cpu and x.dtype == torch.float32 and has_own_memory(x) for x in (a, b))
    )


class _BmmContext(Context, Protocol):
    natively: bool


class _Bmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _BmmContext, a: Tensor, b: Tensor, natively: bool) -> Tensor:
        for_a, for_b, _ = ctx.needs_input_grad
        ctx.save_for_backward(a if for_b else None, b if for_a else None)
        ctx.natively = natively
        # Detached, because autograd forbids editing a view that a function returns.
        return native_bmm(a, b) if natively else _by_onednn(a, b).detach()

    @staticmethod
    def backward(ctx: _BmmContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), natively = ctx.saved_tensors, has_own_memory(grad)
        product = functools.partial(bmm, natively=natively) if ctx.natively else library_bmm
        return (
            None if b is None else product(grad, b.mT),
            None if a is None else product(a.mT, grad),
            None,
        )


def bmm(a: Tensor, b: Tensor, natively: bool) -> Tensor:
    """`(G, M, K)` times `(G, K, N)`, with any strides. Differentiable any number of times."""
    return _Bmm.apply(a, b, True) if natively else torch.bmm(a, b)


def library_bmm(a: Tensor, b: Tensor) -> Tensor:
    """`bmm` by the faster of torch's libraries. The result need not be contiguous."""
    return _Bmm.apply(a, b, False) if _suits_onednn(a, b) else torch.bmm(a, b)


def _product(a: Tensor, b: Tensor) -> Tensor:
    return _Bmm.apply(a[None], b[None], False).squeeze(0) if _suits_onednn(a, b) else a @ b


def dense(x: Tensor, weight: Tensor, bias: Tensor | None, engine: Engine) -> Tensor:
    """`(M, K)` times `(K, N)`, plus `bias`."""
    y = _product(x.to(engine.dtype), weight.to(engine.dtype))
    return y if bias is None else y.add_(bias.to(engine.dtype))


def convolve_same(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`(N, H, W, C)` to `(N, H, W, O)`, by torch."""
    y = torch.conv2d(x.permute(0, 3, 1, 2), weight, bias, padding=weight.shape[3] // 2)
    return y.permute(0, 2, 3, 1)


def weight_gradient(
    x: Tensor, grad: Tensor, weight: Tensor, natively: bool = False, rounds: bool = False
) -> Tensor:
    """That of `multiply`, from all steps' `(..., M, width)` at once, laid out as `weight` is."""
    a, b = (grouped(rows.flatten(0, -2), weight.shape[0]) for rows in (x, grad))
    # On Intel's CPUs, MKL is the faster with a transposed left side.
    is_native = natively and private.has_onednn_on_amd()
    product = functools.partial(native_bmm, rounds=rounds) if is_native else library_bmm
    return product(b.mT, a).mT if weight.stride(1) == 1 else product(a.mT, b)
