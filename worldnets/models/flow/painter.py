"""The network that draws one camera's next frame."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldnets.layers.base import Composite
from worldnets.layers.conditioning import FiLM, patches, pixel_grid, warp
from worldnets.layers.unet import UNet, ZeroConv2d
from worldnets.models.flow.config import Config
from worldnets.observations.keys import is_unit_range
from worldnets.spaces import Image


class Painter(Composite):
    """It predicts a flow, and mixes three pictures by it, to which it adds paint.

    They are the last frame, moved; the last *real* frame, moved by all flows since, which keeps it
    sharp; and that frame unmoved, which keeps what has been hidden.
    """

    def __init__(self, spec: Image, config: Config) -> None:
        super().__init__()
        self.channels, self.patch = spec.channels, config.patch
        self.limit = 1 if is_unit_range(spec) else 20
        read = (config.history + 1) * spec.channels * config.patch**2 + 2
        depths = [config.depth - 1, *[config.depth] * (len(config.channels) - 1)]
        self.net = UNet(
            read,
            config.width,
            config.channels,
            depths,
            middle=config.middle,
            middle_attention=False,
            norm=FiLM,
        )
        self.norm = nn.GroupNorm(1, config.channels[0])
        self.out = ZeroConv2d(
            config.channels[0], (4 + spec.channels) * config.patch**2, 1, bias=False
        )

    def forward(
        self, frames: Tensor, real: Tensor, origin: Tensor, condition: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The next frame, its `origin`, and a summary of the scene.

        Args:
            frames, real: `(N, K, C, H, W)` and `(N, C, H, W)`.
            origin: `(N, 2, H, W)`: the flow from the last frame back to the real one.
        """
        last, (height, width) = frames[:, -1], frames.shape[-2:]
        x = patches(
            torch.cat((last, 4 * frames.diff(dim=1).flatten(1, 2), 2 * (real - last)), 1),
            self.patch,
        )
        x = F.silu(
            self.norm(
                self.net(torch.cat((x, pixel_grid(x).expand(x.shape[0], -1, -1, -1)), 1), condition)
            )
        )
        outputs = F.pixel_shuffle(self.out(x), self.patch)[..., :height, :width].to(last.dtype)
        flow, is_sharp, is_still, paint = outputs.split([2, 1, 1, self.channels], 1)
        moved, origin = warp(torch.cat((last, origin), 1), flow := 2 * flow).split(
            [self.channels, 2], 1
        )
        frame = moved.lerp(warp(real, origin := origin + flow), (2 * is_sharp).sigmoid())
        frame = frame.lerp(real, (2 * is_still - 3).sigmoid()) + 0.1 * paint
        return frame.clamp(-self.limit, self.limit), origin, x.mean((-2, -1))
