"""How far back a sequence model may look, given the sequences that it has trained on."""

from typing import Any

import torch
from torch import Tensor, nn

from worldnets._base.private import is_transformed
from worldnets.layers.base import Upgrading, learns

UNLIMITED = 2**31
_OLD_FADING = 3.0  # as the layers have it, and weights that were stored without one


class _Raising(torch.autograd.Function):
    """The identity, whose backward pass raises `record` to `floor`."""

    @staticmethod
    def forward(x: Tensor, record: Tensor, floor: Tensor | int) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(
        ctx: Any, inputs: tuple[Tensor, Tensor, Tensor | int], output: Tensor
    ) -> None:
        _, ctx.record, ctx.floor = inputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        ctx.record.clamp_(min=ctx.floor)
        return grads[0], None, None


class TrainedLength(Upgrading):
    """The longest sequence that a loss has sent gradients back through, in training mode.

    Models train on short windows and then act for whole episodes. A layer that then looked further
    back would meet distances and sums that it has never seen.

    Args:
        fading: For linear recurrences: e to the minus this is left of an input after that length.
        cut_fading: What it becomes once a window was cut from a longer episode, without its state.
            Such windows never show the model a full state, so little may be left beyond them.

    Attributes:
        steps: That length, as a buffer. It is 0 before training, which sets no limit.
    """

    steps: Tensor
    _fading: float | None = None

    def __init__(self, fading: float | None = None, cut_fading: float = _OLD_FADING) -> None:
        super().__init__()
        self._fading, self._cut_fading = fading, cut_fading
        if fading is not None:  # a buffer, so that stored weights keep theirs
            self.register_buffer("fading", torch.tensor(fading))
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))

    def reset_parameters(self) -> None:
        self.steps.zero_()
        if self._fading is not None:
            self.get_buffer("fading").fill_(self._fading)

    def note(
        self, x: Tensor, length: int, learner: nn.Module, first: Tensor | None = None
    ) -> Tensor:
        """`x`, whose backward pass counts as training on `length` steps, if `learner` learns.

        `first` `(*B, T)` are the `is_first` flags of windows that began without a state.
        """
        if not (self.training and learns(learner)) or is_transformed():
            return x
        if first is not None and self._fading is not None:
            fading = self.get_buffer("fading")
            tightens = ~first.any(-1).all() & (fading < _OLD_FADING)
            x = _Raising.apply(x, fading, self._cut_fading * tightens.to(fading.dtype))
        return _Raising.apply(x, self.steps, length)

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
