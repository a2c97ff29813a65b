"""How far back a sequence model may look, given the sequences that it has trained on."""

from typing import Any

import torch
from torch import Tensor, nn

from worldnets._base.private import is_transformed
from worldnets.layers.base import Upgrading, learns

UNLIMITED = 2**31
_OLD_FADING = 3.0  # as the layers have it, and weights that were stored without one


class _Noting(torch.autograd.Function):
    """The identity, whose backward pass raises `steps` to `length`."""

    @staticmethod
    def forward(x: Tensor, steps: Tensor, length: int) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
        _, ctx.steps, ctx.length = inputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        ctx.steps.clamp_(min=ctx.length)
        return grads[0], None, None


class TrainedLength(Upgrading):
    """The longest sequence that a loss has sent gradients back through, in training mode.

    Models train on short windows and then act for whole episodes. A layer that then looked further
    back would meet distances and sums that it has never seen.

    Args:
        fading: For linear recurrences: e to the minus this is left of an input after that length.

    Attributes:
        steps: That length, as a buffer. It is 0 before training, which sets no limit.
    """

    steps: Tensor
    _fading: float | None = None

    def __init__(self, fading: float | None = None) -> None:
        super().__init__()
        self._fading = fading
        if fading is not None:  # a buffer, so that stored weights keep theirs
            self.register_buffer("fading", torch.tensor(fading))
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))

    def reset_parameters(self) -> None:
        self.steps.zero_()
        if self._fading is not None:
            self.get_buffer("fading").fill_(self._fading)

    def note(self, x: Tensor, length: int, learner: nn.Module) -> Tensor:
        """`x`, whose backward pass counts as training on `length` steps, if `learner` learns."""
        is_counted = self.training and learns(learner) and not is_transformed()
        return _Noting.apply(x, self.steps, length) if is_counted else x

    def forward(self) -> Tensor:
        """The limit, as a scalar on the device."""
        return torch.where(self.steps > 0, self.steps, UNLIMITED)

    def for_recurrence(self) -> Tensor:
        """The steps after which 5% of an input is left."""
        return (
            self()
            if self._fading is None
            else self() * (_OLD_FADING / self.get_buffer("fading").float())
        )

    def upgrade(self, state: dict[str, Any], prefix: str) -> None:
        """Weights that were stored without a length go on computing what they did."""
        state.setdefault(f"{prefix}steps", torch.tensor(UNLIMITED))
        if self._fading is not None:
            state.setdefault(f"{prefix}fading", torch.tensor(_OLD_FADING))
