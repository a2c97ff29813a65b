"""A stack of dense layers as one autograd node of native calls, on float32 tensors on the CPU."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from worldnets.accel.backward import Context, needs_plain, plain_gradients
from worldnets.accel.blocks import Tail
from worldnets.accel.products import native_bmm, weight_gradient


class Layer(NamedTuple):
    """A product with `weight` `(N, K)`, and what follows it."""

    tail: Tail
    weight: Tensor
    bias: Tensor | None
    gain: Tensor | None
    shift: Tensor | None

    def forward(self, x: Tensor, rounds: bool) -> tuple[Tensor | None, Tensor]:
        """The product, if `backward` needs it, and the output."""
        sides = x[None], self.weight.T[None]
        if self.tail == Tail():
            bias = None if self.bias is None else self.bias[None]
            return None, native_bmm(*sides, bias, rounds)[0]
        product = native_bmm(*sides, rounds=rounds)[0]
        return product, self.tail.kernel.forward((product, *self[2:]))

    def backward(self, product: Tensor | None, grad: Tensor) -> tuple[Tensor, list[Tensor | None]]:
        """The gradient of the product, and those of the three vectors."""
        if product is None:
            return grad, [grad.sum(0), None, None]
        (grad,), vectors = self.tail.kernel.backward((product, *self[2:]), grad)
        return grad, [*vectors]


_TENSORS = len(Layer._fields) - 1


def _layers(tails: Sequence[Tail], tensors: Sequence[Tensor]) -> list[Layer]:
    return [
        Layer(tail, *tensors[i * _TENSORS : (i + 1) * _TENSORS]) for i, tail in enumerate(tails)
    ]


class _StackContext(Context, Protocol):
    tails: Sequence[Tail]
    rounds: bool


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _StackContext, tails: Sequence[Tail], rounds: bool, x: Tensor, *tensors: Tensor
    ) -> Tensor:
        recorded: list[Tensor | None] = []
        for layer in _layers(tails, tensors):
            product, y = layer.forward(x, rounds)
            recorded, x = [*recorded, x, product], y
        ctx.tails, ctx.rounds = tails, rounds
        ctx.save_for_backward(*tensors, *recorded)
        return x.detach()  # autograd forbids editing a view that a function returns

    @staticmethod
    def backward(ctx: _StackContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        needed, saved = ctx.needs_input_grad[2:], ctx.saved_tensors
        tensors, recorded = saved[: len(needed) - 1], saved[len(needed) - 1 :]
        if needs_plain(grad):

            def plain(x: Tensor, *tensors: Tensor) -> Tensor:
                for tail, weight, *vectors in _layers(ctx.tails, tensors):
                    x = tail.run(False, F.linear(x, weight), *vectors)
                return x

            return None, None, *plain_gradients(plain, (recorded[0], *tensors), needed, grad)
        found: list[Tensor | None] = []
        for i, layer in reversed(list(enumerate(_layers(ctx.tails, tensors)))):
            x, product = recorded[2 * i : 2 * i + 2]
            grad, vectors = layer.backward(product, grad)
            to_weight = None
            if needed[1 + i * _TENSORS]:
                like = layer.weight.T[None]
                to_weight = weight_gradient(x, grad, like, natively=True, rounds=ctx.rounds)[0].T
            found = [to_weight, *vectors, *found]
            if i or needed[0]:
                grad = native_bmm(grad[None], layer.weight[None], rounds=ctx.rounds)[0]
        pairs = zip((grad, *found), needed, strict=True)
        return None, None, *(x if need else None for x, need in pairs)


def run(layers: Sequence[Layer], x: Tensor, rounds: bool) -> Tensor:
    """`(M, K)` through `layers`, whose activations must all have a kernel."""
    if torch.is_grad_enabled():
        tensors = (tensor for layer in layers for tensor in layer[1:])
        return _Stack.apply([layer.tail for layer in layers], rounds, x, *tensors)
    for layer in layers:
        x = layer.forward(x, rounds)[1]
    return x
