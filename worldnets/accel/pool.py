"""2x2 max pooling that keeps only the winners' positions for the backward pass."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from worldnets._base import private
from worldnets.accel import native
from worldnets.accel.backward import Context, needs_plain, plain_gradients
from worldnets.accel.products import convolve_same


class _ShapeContext(Context, Protocol):
    shape: torch.Size


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _ShapeContext, x: Tensor) -> Tensor:
        y, indices = F.max_pool2d(x, 2, return_indices=True)
        ctx.save_for_backward(indices)
        ctx.shape = x.shape
        return y

    @staticmethod
    def backward(ctx: _ShapeContext, grad: Tensor) -> Tensor:
        # In any other layout, torch would convert the far larger result there and back.
        layout = torch.channels_last
        grad = grad.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
        like = torch.empty(ctx.shape, dtype=grad.dtype, device=grad.device, memory_format=layout)
        return private.max_pool_backward(grad, like, *ctx.saved_tensors)


def _windows(x: Tensor) -> Tensor:
    """`(N, H, W, C)` as `(N, H / 2, 2, W / 2, 2, C)`."""
    return x.view(len(x), -1, 2, x.shape[2] // 2, 2, x.shape[3])


def _winners(x: Tensor) -> tuple[Tensor, Tensor]:
    """The largest value of each window, and which corner holds it."""
    batch, height, width, channels = x.shape
    y = x.new_empty(batch, height // 2, width // 2, channels)
    corner = torch.empty_like(y, dtype=torch.uint8)
    native.call("pool", *(t.flatten(0, 1) for t in (_windows(x.contiguous()), y, corner)))
    return y, corner


class _NativePool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        y, corner = _winners(x)
        ctx.save_for_backward(corner)
        return y

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Tensor:
        (corner,) = ctx.saved_tensors
        batch, rows, cols, channels = corner.shape
        shape = batch, 2 * rows, 2 * cols, channels
        if needs_plain(grad):
            corners = torch.arange(4, device=grad.device).view(2, 1, 2, 1)
            won = corner[:, :, None, :, None] == corners
            return torch.where(won, grad[:, :, None, :, None], 0).reshape(shape)
        to_x = grad.new_empty(shape)
        arrays = grad.contiguous(), corner, _windows(to_x)
        native.call("pool_backward", *(t.flatten(0, 1) for t in arrays))
        return to_x


class PooledConv(torch.autograd.Function):
    """A "same" convolution of 3x3 or 5x5 and then pooling, on float32 frames with even sides."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor) -> Tensor:
        y, corner = _winners(convolve_same(x, weight))
        ctx.save_for_backward(x, weight, corner)
        return y

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, corner), needed = ctx.saved_tensors, ctx.needs_input_grad
        if needs_plain(grad):

            def plain(x: Tensor, weight: Tensor) -> Tensor:
                return max_pool(convolve_same(x, weight), False)

            return (*plain_gradients(plain, (x, weight), needed, grad),)
        taps, to_x = weight.permute(0, 2, 3, 1).contiguous(), torch.empty_like(x)
        sums = taps.new_empty(min(len(x), 4 * torch.get_num_threads()), *taps.shape)
        arrays = _windows(x), taps, grad.contiguous(), corner, _windows(to_x) if needed[0] else None
        native.call("pooled_conv_backward", *arrays, sums)
        return to_x if needed[0] else None, sums.sum(0).permute(0, 3, 1, 2)


def max_pool(x: Tensor, natively: bool) -> Tensor:
    """`(N, H, W, C)` to `(N, H // 2, W // 2, C)`."""
    if natively and x.shape[1] % 2 == x.shape[2] % 2 == 0:
        return _NativePool.apply(x)
    x = x.permute(0, 3, 1, 2)
    y = F.max_pool2d(x, 2) if torch.compiler.is_compiling() else _Pool.apply(x)
    return y.permute(0, 2, 3, 1)
