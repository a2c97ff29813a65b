"""The network that draws one camera's next frame."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldnets.layers.base import Composite
from worldnets.layers.conditioning import FiLM, patches, pixel_grid, pixels, warp
from worldnets.layers.unet import UNet, ZeroConv2d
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
        self.channels, self.patch = spec.channels, config.patch
        self.limit = 1 if is_unit_range(spec) else 20
        read = (config.history + 1) * spec.channels * config.patch**2 + config.keypoints + 2
        depths = [config.depth - 1, *[config.depth] * (len(config.channels) - 1)]
        self.keypoints = Keypoints(input_dim + config.width, config.keypoints)
        self.net = UNet(
            read,
            config.width,
            config.channels,
            depths,
            middle=config.middle,
            middle_attention=False,
            norm=FiLM,
        )
        self.norm = nn.GroupNorm(1, width := config.channels[0])
        self.out = ZeroConv2d(width, (4 + spec.channels) * config.patch**2, 1, bias=False)
        self.stamps = nn.Linear(config.width, (4 + spec.channels) * config.keypoints)

    def forward(
        self, frames: Tensor, real: Tensor, origin: Tensor, inputs: Tensor, condition: Tensor
    ) -> Painting:
        """From `frames` `(N, K, C, H, W)`, the last `real` one, and the last one's `origin`."""
        last = frames[:, -1]
        spots = self.keypoints(torch.cat((inputs, 0.2 * condition.detach()), -1), last)
        motion = 4 * frames.diff(dim=1).flatten(1, 2), 2 * (real - last)
        x = patches(torch.cat((last, *motion), 1), self.patch)
        coarse = F.avg_pool2d(spots, self.patch, ceil_mode=True)
        x = torch.cat((x, coarse, pixel_grid(x).expand(x.shape[0], -1, -1, -1)), 1)
        x = F.silu(self.norm(self.net(x, condition)))

        outputs = pixels(self.out(x), self.patch, last)
        stamps = self.stamps(condition).unflatten(-1, (4 + self.channels, -1))
        outputs = (outputs + torch.einsum("nck,nkhw->nchw", stamps, spots)).to(last.dtype)
        flow, is_sharp, is_still, paint = outputs.split([2, 1, 1, self.channels], 1)
        carried = warp(torch.cat((last, origin), 1), flow := 2 * flow)
        moved, origin = carried[:, :-2], carried[:, -2:] + flow
        frame = moved.lerp(warp(real, origin), (2 * is_sharp).sigmoid())
        frame = frame.lerp(real, (2 * is_still - 3).sigmoid()) + 0.3 * paint
        summary = x.mean((-2, -1)).to(last.dtype)
        return Painting(frame.clamp(-self.limit, self.limit), origin, spots, summary)
