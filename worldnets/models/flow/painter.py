"""The network that draws one camera's next frame."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldnets.layers.base import Carry, Composite
from worldnets.layers.conditioning import pixel_grid, pixels, warp
from worldnets.layers.unet import Hourglass, ZeroConv2d
from worldnets.models.flow.config import Config
from worldnets.models.flow.keypoints import Keypoints
from worldnets.observations.keys import is_unit_range
from worldnets.spaces import Image

Drop = Callable[[Tensor], Tensor]
_MOTIONS = 8  # fields of flow, which a linear map of the actions and the joints mixes


class Painting(NamedTuple):
    frame: Tensor  # (N, C, H, W)
    origin: Tensor  # (N, 2, H, W): the flow from it back to the last real frame
    memory: Tensor  # the bottom of the U-Net
    spots: Tensor  # (N, keypoints, H, W)
    summary: Tensor  # (N, channels[0])


class Painter(Composite):
    """It predicts a flow, and mixes three pictures by it, to which it adds paint.

    They are the last frame, moved; the last *real* frame, moved by all flows since, which keeps it
    sharp; and that frame unmoved, which keeps what has been hidden.
    """

    def __init__(self, spec: Image, input_dim: int, config: Config) -> None:
        super().__init__()
        self.spec, self.limit = spec, 1 if is_unit_range(spec) else 20
        read = (config.history + 1) * spec.channels + config.keypoints + 2
        width, bottom = config.channels[0], config.channels[-1]
        self.keypoints = Keypoints(input_dim + config.width, config.keypoints)
        self.net = Hourglass(read, config.width, config.channels, config.middle)
        self.recall = ZeroConv2d(bottom, bottom, 1, bias=False)
        self.out = ZeroConv2d(width, (4 + spec.channels) * 4, 1, bias=False)
        self.motions = ZeroConv2d(width, 2 * _MOTIONS, 1, bias=False)
        self.speeds = nn.Linear(input_dim, _MOTIONS, bias=False)
        self.stamps = nn.Linear(config.width + width, (4 + spec.channels) * config.keypoints)

    def forward(
        self, frames: Tensor, kept: Carry, inputs: Tensor, condition: Tensor, drop: Drop
    ) -> Painting:
        """From `frames` `(N, K, C, H, W)`. `kept` is the real frame, the origin and the memory."""
        (real, origin, memory), last = kept, frames[:, -1]
        spots = self.keypoints(torch.cat((inputs, 0.2 * condition.detach()), -1), last)
        with torch.no_grad():  # the memory is the cheaper way back through time
            motion = 4 * frames.diff(dim=1).flatten(1, 2), 2 * (real - last)
            grid = pixel_grid(last).expand(last.shape[0], -1, -1, -1)
            x = torch.cat((last, *motion, spots, grid), 1)
        *skips, x = self.net.descend(x, condition)
        bottom = self.net.think(x + self.recall(memory), condition)
        x = self.net.ascend(drop(bottom), skips, condition)

        summary = x.mean((-2, -1)).to(last.dtype)
        stamps = 0.3 * self.stamps(torch.cat((condition, summary), -1))  # what each spot adds
        stamped = torch.einsum("nck,nkhw->nchw", stamps.unflatten(-1, (-1, spots.shape[1])), spots)
        outputs = (pixels(self.out(x), 2, last) + stamped).to(last.dtype)
        flow, is_sharp, is_still, paint = outputs.split([2, 1, 1, self.spec.channels], 1)
        driven = self.motions(x).unflatten(1, (2, -1)) * self.speeds(inputs)[:, None, :, None, None]
        flow = 2 * (flow + F.interpolate(driven.sum(2).to(flow), self.spec.size, mode="bilinear"))

        carried = warp(torch.cat((last, origin), 1), flow)
        moved, origin = carried[:, :-2], carried[:, -2:] + flow
        frame = moved.lerp(warp(real, origin), (2 * is_sharp - 1).sigmoid())
        frame = frame.lerp(real, (2 * is_still - 3).sigmoid()) + 0.1 * paint
        frame = frame.clamp(-self.limit, self.limit)
        return Painting(frame, origin, bottom.tanh().to(last.dtype), spots, summary)
