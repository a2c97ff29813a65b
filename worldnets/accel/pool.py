"""2x2 max pooling that keeps only the winners' positions for the backward pass."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from worldnets import _private
from worldnets.accel import native
from worldnets.accel.backward import Context, needs_plain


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
        return _private.max_pool_backward(grad, like, *ctx.saved_tensors)


class _NativePool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        batch, height, width, channels = x.shape
        y = x.new_empty(batch, height // 2, width // 2, channels)
        corner = torch.empty_like(y, dtype=torch.uint8)
        windows = x.contiguous().view(-1, 2, width // 2, 2, channels)
        native.call("pool", windows, y.flatten(0, 1), corner.flatten(0, 1))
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
        windows = to_x.view(-1, 2, cols, 2, channels)
        native.call("pool_backward", grad.contiguous().flatten(0, 1), corner.flatten(0, 1), windows)
        return to_x


def max_pool(x: Tensor, natively: bool) -> Tensor:
    """`(N, H, W, C)` to `(N, H // 2, W // 2, C)`."""
    if natively and x.shape[1] % 2 == x.shape[2] % 2 == 0:
        return _NativePool.apply(x)
    x = x.permute(0, 3, 1, 2)
    y = F.max_pool2d(x, 2) if torch.compiler.is_compiling() else _Pool.apply(x)
    return y.permute(0, 2, 3, 1)
