"""Where in a frame the actions point."""

import torch
from torch import Tensor, nn

from worldnets.functional import upcast
from worldnets.layers.base import Composite
from worldnets.layers.conditioning import pixel_grid

_PACE = 20.0  # of the log sharpness, which must cross a factor of 100 in a short run


class Keypoints(Composite):
    """Gaussian spots whose places follow a vector, as a gripper's follows the joints.

    Convolutions are slow to learn that. A loss of its own draws each spot to where things move.
    """

    def __init__(self, input_dim: int, count: int) -> None:
        super().__init__()
        self.place = nn.Linear(input_dim, 2 * count)
        self.log_sharpness = nn.Parameter(torch.empty(count, 1, 1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        spread = torch.linspace(1, 3, len(self.log_sharpness)) / _PACE
        with torch.no_grad():
            self.log_sharpness.copy_(spread[:, None, None])

    @property
    def sharpness(self) -> Tensor:
        return (_PACE * upcast(self.log_sharpness)).clamp(max=8).exp()

    def forward(self, x: Tensor, frame: Tensor) -> Tensor:
        """`(N, input_dim)` to `(N, count, H, W)` in [0, 1], at the size of `frame`."""
        column, row = upcast(self.place(x)).unflatten(-1, (2, -1, 1, 1)).unbind(1)
        (columns, rows), sharpness = pixel_grid(upcast(frame)), self.sharpness
        across = (-sharpness * (columns[:1] - column) ** 2).exp()
        return (across * (-sharpness * (rows[:, :1] - row) ** 2).exp()).to(frame.dtype)

    def loss(self, spots: Tensor, change: Tensor) -> Tensor:
        """`(*B)`: the cross-entropy of `spots`, as a mixture, with a frame's squared `change`."""
        density = (spots * (self.sharpness / spots.shape[-3])).sum(-3) + 0.05
        motion = upcast(change).square().sum(-3)
        return -(motion * density.log()).sum((-2, -1)) / (motion.sum((-2, -1)) + 1e-3)
