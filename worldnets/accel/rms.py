"""RMS normalisation in few passes over memory. On a CPU, torch's own is a chain of six."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from worldnets.accel.backward import Context, needs_plain, plain_gradients


class _EpsContext(Context, Protocol):
    eps: float


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _EpsContext, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=1, keepdim=True)
        scale = length.square_().div_(len(gain)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, gain, scale)
        ctx.eps = eps
        return (x * scale).mul_(gain)

    @staticmethod
    def backward(ctx: _EpsContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, scale = ctx.saved_tensors
        if needs_plain(grad):

            def plain(x: Tensor, gain: Tensor) -> Tensor:
                return F.rms_norm(x, gain.shape, gain, ctx.eps)

            return *plain_gradients(plain, (x, gain), ctx.needs_input_grad[:2], grad), None
        scaled = grad * scale
        along = scaled * x
        to_gain, tilt = along.sum(0), (along @ gain)[:, None].mul_(scale).mul_(scale)
        return scaled.mul_(gain).addcmul_(x, tilt, value=-1 / len(gain)), to_gain, None


def rms_norm(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    """`F.rms_norm` over the last axis of float32 or float64 `x`."""
    small = x.numel() < 2**15  # then the call costs more than the passes
    if gain is None or not x.is_cpu or torch.compiler.is_compiling() or small:
        return F.rms_norm(x, x.shape[-1:], gain, eps)
    return _RMSNorm.apply(x.reshape(-1, len(gain)), gain, eps).view(x.shape)
