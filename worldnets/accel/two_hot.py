"""The twin of a head's two-hot prediction, which never stores the softmax."""

from typing import Literal

import torch
from torch import Tensor

from worldnets._base.tensors import is_on_host
from worldnets.accel import gate, native
from worldnets.accel.backward import Context, needs_plain, plain_gradients
from worldnets.accel.gate import MANY_ROWS, Plan, Unfit
from worldnets.distributions.regression import TwoHot
from worldnets.layers.heads import Binned


def _rows(*tensors: Tensor) -> list[Tensor]:
    return [x.reshape(-1, x.shape[-1]).contiguous() for x in tensors]


def _fits(logits: Tensor) -> bool:
    """Checked on each use, since a prediction can be sliced, moved or passed to a transform."""
    return is_on_host(logits) and logits.dtype == torch.float32 and logits.numel() > 0


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, logits: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(logits, index, weights)
        loss = logits.new_empty(logits.shape[:-1])
        native.call("two_hot_loss", *_rows(logits, index, weights), loss.view(-1))
        return loss

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        if needs_plain(grad):
            return (*plain_gradients(TwoHot._cross_entropy, inputs, ctx.needs_input_grad, grad),)
        found = grad.new_empty(inputs[0].shape)
        arrays = *_rows(*inputs), grad.contiguous().view(-1), *_rows(found)
        native.call("two_hot_loss_backward", *arrays)
        return found, None, None


class _NativeTwoHot(TwoHot):
    def _mean_of(self, logits: Tensor) -> Tensor:
        if not _fits(logits) or (logits.requires_grad and torch.is_grad_enabled()):
            return super()._mean_of(logits)
        mean = logits.new_empty(logits.shape[:-1])
        native.call("two_hot_mean", *_rows(logits), self._bins(logits), mean.view(-1))
        return mean

    @staticmethod
    def _cross_entropy(logits: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        loss = _CrossEntropy.apply if _fits(logits) else TwoHot._cross_entropy
        return loss(logits, index, weights)


def _plan(
    head: Binned, logits: Tensor, space: Literal["raw", "symlog"], limit: float = 20.0
) -> Plan[TwoHot]:
    gate.require_eager(logits)
    if not (head.accelerated and logits.is_cpu and native.library()):
        raise Unfit("only the native kernels have a twin")
    if logits.numel() < MANY_ROWS * logits.shape[-1]:
        raise Unfit(f"torch is as fast on fewer than {MANY_ROWS} rows")
    return Plan("native", "", lambda: _NativeTwoHot(logits, space, limit))


gate.register(Binned.two_hot, "two-hot", _plan)
