"""The network that draws one camera's next frame."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from worldnets.layers.base import Composite
from worldnets.layers.conditioning import pixel_grid, pixels, warp
from worldnets.layers.unet import Hourglass, ZeroConv2d
from worldnets.models.flow.config import Config
from worldnets.models.flow.keypoints import Keypoints
from worldnets.observations.keys import is_unit_range
from worldnets.spaces import Image


class Painting(NamedTuple):
    frame: Tensor  # (N, C, H, W)
    origin: Tensor  # (N, 2, H, W): the flow from it back to the last real frame
    spots: Tensor  # (N, keypoints, H, W)
    summary: Tensor  # (N, channels[0])


class Painter(Composite):
    """It predicts a flow, and mixes three pictures by it, to which it adds paint.

    They are the last frame, moved; the last *real* frame, moved by all flows since, which keeps it
    sharp; and that frame unmoved, which keeps what has been hidden.
    """

    def __init__(self, spec: Image, input_dim: int, config: Config) -> None:
        super().__init__()
        self.channels = spec.channels
        self.limit = 1 if is_unit_range(spec) else 20
        read = (config.history + 1) * spec.channels + config.keypoints + 2
        self.keypoints = Keypoints(input_dim + config.width, config.keypoints)
        self.net = Hourglass(read, config.width, config.channels, config.middle)
        self.norm = nn.GroupNorm(1, width := config.channels[0])
        self.out = ZeroConv2d(width, (4 + spec.channels) * 4, 1, bias=False)
        self.stamps = nn.Linear(config.width + width, (4 + spec.channels) * config.keypoints)

    def forward(
        self, frames: Tensor, real: Tensor, origin: Tensor, inputs: Tensor, condition: Tensor
    ) -> Painting:
        """From `frames` `(N, K, C, H, W)`, the last `real` one, and the last one's `origin`."""
        last = frames[:, -1]
        spots = self.keypoints(torch.cat((inputs, 0.2 * condition.detach()), -1), last)
        motion = 4 * frames.diff(dim=1).flatten(1, 2), 2 * (real - last)
        x = torch.cat((last, *motion, spots, pixel_grid(last).expand(last.shape[0], -1, -1, -1)), 1)
        x = self.norm(self.net(x, condition))

        outputs = pixels(self.out(x), 2, last)
        summary = x.mean((-2, -1)).to(last.dtype)
        stamps = self.stamps(torch.cat((condition, summary), -1))
        stamps = stamps.unflatten(-1, (4 + self.channels, -1))  # what each spot adds to the outputs
        outputs = (outputs + torch.einsum("nck,nkhw->nchw", stamps, spots)).to(last.dtype)
        flow, is_sharp, is_still, paint = outputs.split([2, 1, 1, self.channels], 1)
        carried = warp(torch.cat((last, origin), 1), flow := 2 * flow)
        moved, origin = carried[:, :-2], carried[:, -2:] + flow
        frame = moved.lerp(warp(real, origin), (2 * is_sharp).sigmoid())
        frame = frame.lerp(real, (2 * is_still - 3).sigmoid()) + 0.3 * paint
        return Painting(frame.clamp(-self.limit, self.limit), origin, spots, summary)
