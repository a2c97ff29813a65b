"""Matrix products: torch's, in its fastest layouts, and the native one."""

import torch
from torch import Tensor

from worldnets._tensors import has_own_memory
from worldnets.accel import native
from worldnets.accel.backward import Context
from worldnets.accel.gate import Engine

# MKL is up to twice as fast on so few rows when the weight is the left side.
_FLIPPED_ROWS = 32
# From here on, packing a transposed weight once beats packing it for each share of the rows.
_PACKED_ROWS = 256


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
        y = x @ weight[0]
    else:
        y = torch.bmm(grouped(x, groups), weight).transpose(0, 1).flatten(1)
    for extra in (bias, addend):
        y = y if extra is None else y + extra.to(y.dtype)
    return y


def pack(weight: Tensor) -> Tensor:
    """`(G, K, N)` in the panels that the native product reads."""
    panels, width = native.panel_shape(weight.shape[2])
    packed = weight.new_empty(weight.shape[0], panels, weight.shape[1], width)
    native.call("pack", weight, packed)
    return packed


class _NativeBmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        for_a, for_b, _ = ctx.needs_input_grad
        ctx.save_for_backward(a if for_b else None, b if for_a else None)
        out = a.new_empty(*a.shape[:2], b.shape[2])
        if b.stride(2) != 1 and a.shape[1] > _PACKED_ROWS:
            native.call("matmul_packed", a, pack(b), out, None, bias)
        else:
            native.call("matmul", a, b, out, None, bias)
        return out

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), fits = ctx.saved_tensors, has_own_memory(grad)
        return (
            None if b is None else bmm(grad, b.mT, fits),
            None if a is None else bmm(a.mT, grad, fits),
            grad.sum(1) if ctx.needs_input_grad[2] else None,
        )


def bmm(a: Tensor, b: Tensor, natively: bool) -> Tensor:
    """`(G, M, K)` times `(G, K, N)`, with any strides. Differentiable any number of times."""
    return _NativeBmm.apply(a, b, None) if natively else torch.bmm(a, b)


def dense(x: Tensor, weight: Tensor, bias: Tensor | None, engine: Engine) -> Tensor:
    """`(M, K)` times `(K, N)`, plus `bias`."""
    x, weight = x.to(engine.dtype), weight.to(engine.dtype)
    if engine.native_products:
        return _NativeBmm.apply(
            x[None], weight[None], bias if bias is None else bias[None]
        ).squeeze(0)
    return x @ weight if bias is None else torch.addmm(bias.to(engine.dtype), x, weight)


def weight_gradient(x: Tensor, grad: Tensor, weight: Tensor, natively: bool) -> Tensor:
    """That of `multiply`, from all steps' `(..., M, width)` at once, laid out as `weight` is."""
    a, b = (grouped(rows.flatten(0, -2), weight.shape[0]) for rows in (x, grad))
    return bmm(b.mT, a, natively).mT if weight.stride(1) == 1 else bmm(a.mT, b, natively)
