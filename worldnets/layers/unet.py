"""A U-Net whose every block reads a condition, as in diffusion models."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from worldnets._base.twins import has_twin
from worldnets.layers.base import (
    Composite,
    FastModule,
    as_size,
    as_sizes,
    check_image,
    fold_images,
    unfold_images,
)
from worldnets.layers.conditioning import AdaptiveGroupNorm, FiLM, groups_of
from worldnets.layers.factories import ModuleType, create_layer_with_args, per_layer
from worldnets.layers.patches import cropped, padded

Norm = Callable[[int, int], nn.Module]  # from the channels and the condition's width


class _Conv(nn.Conv2d, FastModule):
    @has_twin
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)


class ZeroConv2d(_Conv):
    """A convolution whose weights start at 0, so that its branch starts silent."""

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.weight)


class _Down(nn.Conv2d):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, stride=2, padding=1)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.orthogonal_(self.weight)


class _Attention(Composite):
    """Over all positions, in heads of 8 channels. As in DIAMOND, it adds to a *normalised* x."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.heads = max(n for n in range(1, max(channels // 8, 1) + 1) if channels % n == 0)
        self.norm = nn.GroupNorm(groups_of(channels), channels)
        self.qkv, self.out = _Conv(channels, 3 * channels, 1), ZeroConv2d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        qkv = rearrange(self.qkv(x), "n (s a d) h w -> s n a (h w) d", s=3, a=self.heads)
        mixed = F.scaled_dot_product_attention(*qkv.contiguous().unbind())
        return x + self.out(rearrange(mixed, "n a (h w) d -> n (a d) h w", h=x.shape[2]))


class UNetBlock(FastModule):
    """A residual block of twice norm, activation and 3x3 convolution, and then perhaps attention.

    Args:
        norm: `AdaptiveGroupNorm`, `FiLM`, or another class of `(channels, condition_dim)`.

    Shape: `(*B, in_channels, H, W)` and `(*B, condition_dim)` to `(*B, out_channels, H, W)`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        condition_dim: int,
        *,
        attention: bool = False,
        norm: Norm = AdaptiveGroupNorm,
        activation: ModuleType = nn.SiLU,
    ) -> None:
        super().__init__()
        self.in_channels, self.condition_dim = in_channels, condition_dim
        is_level = in_channels == out_channels
        self.skip = nn.Identity() if is_level else _Conv(in_channels, out_channels, 1)
        self.norm1 = norm(in_channels, condition_dim)
        self.conv1 = _Conv(in_channels, out_channels, 3, 1, 1)
        self.norm2 = norm(out_channels, condition_dim)
        self.conv2 = ZeroConv2d(out_channels, out_channels, 3, 1, 1)
        self.activation = create_layer_with_args(activation or nn.Identity, None)
        self.attention = _Attention(out_channels) if attention else nn.Identity()

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        check_image(self, x, self.in_channels)
        y = self._residual(fold_images(x), condition.reshape(-1, condition.shape[-1]))
        return unfold_images(self.attention(y), x)

    @has_twin
    def _residual(self, x: Tensor, condition: Tensor) -> Tensor:
        y = self.conv1(self.activation(self.norm1(x, condition)))
        return self.skip(x) + self.conv2(self.activation(self.norm2(y, condition)))

    def _example_inputs(self) -> tuple[object, ...]:
        return self._zeros((self.in_channels, 8, 8)), self._zeros(self.condition_dim)


class UNet(Composite):
    """Levels of `UNetBlock`s, each at half the size of the one before, down and up again.

    Args:
        in_channels, condition_dim: Of the inputs.
        channels: The width of each level.
        depths, attention: The blocks on the way down, and whether they attend: for all levels, or a
            list for each. The way up has one more block, and reads all that the way down gave.
        middle, middle_attention: The blocks at the bottom, and whether they attend.
        up: False leaves out the way up, to make an encoder.
        norm, activation: Of the blocks.

    Shape: `(*B, in_channels, H, W)` of any size and `(*B, condition_dim)` to
    `(*B, channels[0], H, W)`, or without the way up to the last level's width and size.

    >>> UNet(3, 16, [8, 16])(torch.zeros(5, 3, 10, 13), torch.zeros(5, 16)).shape
    torch.Size([5, 8, 10, 13])
    """

    def __init__(
        self,
        in_channels: int,
        condition_dim: int,
        channels: Sequence[int] = (64, 64, 64, 64),
        depths: int | Sequence[int] = 2,
        attention: bool | Sequence[bool] = False,
        *,
        middle: int = 2,
        middle_attention: bool = True,
        up: bool = True,
        norm: Norm = AdaptiveGroupNorm,
        activation: ModuleType = nn.SiLU,
    ) -> None:
        super().__init__()
        self.in_channels, self.condition_dim = as_size(in_channels, "in_channels"), condition_dim
        widths = as_sizes(channels, "channels")
        counts = [as_size(n, "depths", 0) for n in per_layer(depths, len(widths), "depths", True)]
        flags = per_layer(attention, len(widths), "attention", True)

        def block(width: int, output: int, attends: bool) -> nn.Module:
            return UNetBlock(
                width, output, condition_dim, attention=attends, norm=norm, activation=activation
            )

        self.stem = _Conv(in_channels, width := widths[0], 3, 1, 1)
        self.downs, self.descent = nn.ModuleList(), nn.ModuleList()
        skips: list[int] = []
        for level, (output, count, attends) in enumerate(zip(widths, counts, flags, strict=True)):
            self.downs.append(_Down(width) if level else nn.Identity())
            sides = [width, *[output] * count]
            self.descent.append(nn.ModuleList(block(x, output, attends) for x in sides[:-1]))
            skips, width = skips + sides, sides[-1]
        self.middle = nn.ModuleList(block(width, width, middle_attention) for _ in range(middle))
        self.ups, self.ascent = nn.ModuleList(), nn.ModuleList()
        for level in reversed(range(len(widths) if up else 0)):
            doubling = nn.Sequential(nn.Upsample(scale_factor=2), _Conv(width, width, 3, 1, 1))
            self.ups.append(doubling if level < len(widths) - 1 else nn.Identity())
            self.ascent.append(blocks := nn.ModuleList())
            for output in [*[widths[level]] * counts[level], widths[max(level - 1, 0)]]:
                blocks.append(block(width + skips.pop(), output, flags[level]))
                width = output
        self.output_channels = width

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        check_image(self, x, self.in_channels)
        y = self.stem(fold_images(x).contiguous(memory_format=torch.channels_last))
        y, skips = padded(y, 2 ** max(len(self.ups) - 1, 0)), []
        condition = condition.reshape(-1, condition.shape[-1])
        for down, blocks in zip(self.downs, self.descent, strict=True):
            skips.append(y := down(y))
            for block in blocks.children():
                skips.append(y := block(y, condition))
        for block in self.middle:
            y = block(y, condition)
        for up, blocks in zip(self.ups, self.ascent, strict=True):
            y = up(y)
            for block in blocks.children():
                y = block(torch.cat((y, skips.pop()), 1), condition)
        return unfold_images(cropped(y, x.shape[-2:]) if self.ups else y, x)

    def _example_inputs(self) -> tuple[object, ...]:
        return self._zeros((self.in_channels, 64, 64)), self._zeros(self.condition_dim)


class _Stage(Composite):
    def __init__(self, channels: int, output: int, condition_dim: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = _Conv(channels, output, 3, stride, 1)
        self.film = FiLM(output, condition_dim)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return F.silu(self.film(self.conv(x), condition))


class Hourglass(Composite):
    """A U-Net with one convolution for each level, lean enough to run at every step of a rollout.

    Args:
        channels: The width of each level, of which the first already has half the input's size.
        middle: The `UNetBlock`s at the bottom.

    Shape: `(*B, in_channels, H, W)` and `(*B, condition_dim)` to `(*B, channels[0], H / 2, W / 2)`,
    rounded up.

    >>> Hourglass(3, 16, [8, 16])(torch.zeros(5, 3, 10, 13), torch.zeros(5, 16)).shape
    torch.Size([5, 8, 5, 7])
    """

    def __init__(
        self, in_channels: int, condition_dim: int, channels: Sequence[int], middle: int = 1
    ) -> None:
        super().__init__()
        self.in_channels, self.condition_dim = as_size(in_channels, "in_channels"), condition_dim
        widths = as_sizes(channels, "channels")
        downward, upward = pairwise((in_channels, *widths)), pairwise(widths[::-1])
        self.downs = nn.ModuleList(_Stage(a, b, condition_dim, 2) for a, b in downward)
        self.middle = nn.ModuleList(
            UNetBlock(widths[-1], widths[-1], condition_dim, norm=FiLM) for _ in range(middle)
        )
        self.ups = nn.ModuleList(_Stage(a + b, b, condition_dim) for a, b in upward)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        check_image(self, x, self.in_channels)
        condition = condition.reshape(-1, condition.shape[-1])
        *skips, bottom = self.descend(fold_images(x), condition)
        return unfold_images(self.ascend(self.think(bottom, condition), skips, condition), x)

    def descend(self, x: Tensor, condition: Tensor) -> list[Tensor]:
        """Each level's features, from `(N, in_channels, H, W)`."""
        x = x.contiguous(memory_format=torch.channels_last)
        return [x := down(x, condition) for down in self.downs]

    def think(self, bottom: Tensor, condition: Tensor) -> Tensor:
        """The last level's features, after the middle blocks."""
        for block in self.middle:
            bottom = block(bottom, condition)
        return bottom

    def ascend(self, x: Tensor, skips: Sequence[Tensor], condition: Tensor) -> Tensor:
        """From the last level's features, and those of the levels above it."""
        for up, skip in zip(self.ups, reversed(skips), strict=True):
            x = up(torch.cat((F.interpolate(x, skip.shape[-2:]), skip), 1), condition)
        return x

    def _example_inputs(self) -> tuple[object, ...]:
        return self._zeros((self.in_channels, 64, 64)), self._zeros(self.condition_dim)
