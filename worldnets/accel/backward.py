"""What hand-written backward passes share."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from worldnets._base.tensors import has_own_memory


class Context(Protocol):
    """The `ctx` of an autograd function."""

    @property
    def saved_tensors(self) -> tuple[Tensor, ...]: ...

    @property
    def needs_input_grad(self) -> tuple[bool, ...]: ...

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...


def needs_plain(*grads: Tensor) -> bool:
    """Whether a backward pass is itself differentiated or batched, which C++ cannot serve."""
    return torch.is_grad_enabled() or not all(map(has_own_memory, grads))


def plain_gradients(
    plain: Callable[..., Tensor | Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    needed: Sequence[bool],
    *grads: Tensor,
) -> list[Tensor | None]:
    """The gradients of the `needed` inputs, by running `plain(*inputs)` again under autograd."""
    again = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(grads[0].device.type, enabled=False):
        fresh = [
            x if x is None else _fresh(x, need) for x, need in zip(inputs, needed, strict=True)
        ]
        outputs = plain(*fresh)
        pairs = zip([outputs] if isinstance(outputs, Tensor) else outputs, grads, strict=True)
        ends, upstream = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
    wanted = [x for x, need in zip(fresh, needed, strict=True) if x is not None and need]
    found = iter(torch.autograd.grad(ends, wanted, upstream, create_graph=again, allow_unused=True))
    return [next(found) if need else None for need in needed]


def _fresh(x: Tensor, need: bool) -> Tensor:
    """A view, so that no path from one input to another counts; as it was in the forward pass."""
    return x.view_as(x) if need and x.requires_grad else x.detach().requires_grad_(need)


class Watched(torch.autograd.Function):
    """Weights that a twin only reads a copy of. Editing them too early stays autograd's error."""

    @staticmethod
    def forward(ctx: Context, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Tensor:
        _ = ctx.saved_tensors  # reading them checks their version
        return grad
