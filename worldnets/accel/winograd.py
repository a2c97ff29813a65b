"""A "same" 3x3 convolution in a quarter of the products, on float32 frames, channels last."""

import math

import torch
from torch import Tensor

from worldnets.accel import native
from worldnets.accel.backward import Context, needs_plain, plain_gradients
from worldnets.accel.products import convolve_same

LEAST_WORK = 2**21  # multiplications of the direct convolution
_MOST_PAIRS = 2**18  # of channels; each thread keeps 36 floats for a pair


def pays(weight: Tensor, frames: int, size: tuple[int, ...]) -> bool:
    """Whether enough channels repay transforming the pixels, and enough pixels the weight."""
    (outputs, inputs, *kernel), pixels = weight.shape, frames * math.prod(size)
    fits = kernel == [3, 3] and min(inputs, outputs) >= native.lanes() and min(size) > 2
    is_wide = 7 * (inputs + outputs) <= inputs * outputs <= _MOST_PAIRS
    return fits and is_wide and pixels >= max(inputs, outputs, LEAST_WORK / weight.numel())


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, flipped: bool = False) -> Tensor:
    if min(weight.shape[:2]) < native.lanes():
        raise RuntimeError(f"The kernel cannot take a weight as narrow as {tuple(weight.shape)}.")
    y = x.new_empty(*x.shape[:3], weight.shape[0])
    native.call("winograd", x, weight, bias, y, options=(flipped,))
    return y


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        return _forward(x, weight, bias)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, bias), needed = ctx.saved_tensors, ctx.needs_input_grad
        if needs_plain(grad):
            return (*plain_gradients(convolve_same, (x, weight, bias), needed, grad),)
        grad, to_weight = grad.contiguous(), None
        if needed[1]:
            parts = x.new_empty(torch.get_num_threads(), 3, 3, x.shape[3], grad.shape[3])
            native.call("winograd_backward", x, grad, parts)
            to_weight = parts.sum(0).permute(3, 2, 0, 1)
        to_x = _forward(grad, weight.transpose(0, 1), None, flipped=True) if needed[0] else None
        return to_x, to_weight, grad.flatten(0, 2).sum(0) if needed[2] else None


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`(N, H, W, C)` to `(N, H, W, O)`, where it `pays`."""
    inputs = x.contiguous(), weight, bias
    return _Convolve.apply(*inputs) if torch.is_grad_enabled() else _forward(*inputs)
