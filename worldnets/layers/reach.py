"""How far back a sequence model may look, given the sequences that it has trained on."""

from typing import Any

import torch
from torch import Tensor, nn

from worldnets.layers.base import Upgrading

UNLIMITED = 2**31


class TrainedLength(Upgrading):
    """The longest sequence that a loss was computed on, in training mode and with gradients.

    Models train on short windows and then act for whole episodes. A layer that then looked further
    back would meet distances and sums that it has never seen.

    Attributes:
        steps: That length, as a buffer. It is 0 before training, which sets no limit.
    """

    steps: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))

    def reset_parameters(self) -> None:
        self.steps.zero_()

    def note(self, length: int, learner: nn.Module) -> None:
        """Count a loss on sequences of `length` steps, unless `learner` is frozen."""
        learns = any(weight.requires_grad for weight in learner.parameters())
        if learns and self.training and torch.is_grad_enabled():
            self.steps.clamp_(min=length)

    def forward(self) -> Tensor:
        """The limit, as a scalar on the device."""
        return torch.where(self.steps > 0, self.steps, UNLIMITED)

    def upgrade(self, state: dict[str, Any], prefix: str) -> None:
        """Weights that were stored without a length go on computing what they did."""
        state.setdefault(f"{prefix}steps", torch.tensor(UNLIMITED))
