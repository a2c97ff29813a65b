"""The convolutional encoder and decoder of all image keys, with one network per size."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from typing_extensions import Unpack

from worldnets.functional import upcast
from worldnets.init import Scheme, output_scheme
from worldnets.layers.base import Composite, fold_images, placement, unfold_images
from worldnets.layers.cnn import CNN, DeCNN
from worldnets.layers.factories import ModuleType, miniblock
from worldnets.layers.linear import BlockLinear, Linear
from worldnets.layers.mlp import DreamerMLP, Style, dreamer_block_args
from worldnets.layers.resample import Conv2d, ConvTranspose2d, PooledConv2d, UpsampleConv2d
from worldnets.observations import keys
from worldnets.observations.geometry import Stages
from worldnets.spaces import Image

HALVING: dict[str, Any] = {"kernel_size": 4, "stride": 2, "padding": 1}


def _order(source: str, target: str, rank: int) -> list[int]:
    lead = rank - len(source)
    return [*range(lead), *(lead + source.index(axis) for axis in target)]


def _channels_last(spec: Image) -> str:
    return "".join(axis for axis in "HWTC" if axis in spec.layout)


def to_hwc(spec: Image, x: Tensor) -> Tensor:
    """`(*B, *spec.shape)` to `(*B, H, W, spec.channels)`."""
    lead = x.shape[: x.dim() - len(spec.shape)]
    x = x.permute(_order(spec.layout, _channels_last(spec), x.dim()))
    return x.reshape(*lead, *spec.size, spec.channels)


def from_hwc(spec: Image, x: Tensor) -> Tensor:
    """The inverse of `to_hwc`."""
    axes = _channels_last(spec)
    x = x.reshape(*x.shape[:-3], *(spec.shape[spec.layout.index(axis)] for axis in axes))
    return x.permute(_order(axes, spec.layout, x.dim()))


def as_pictures(spec: Image, raw: Tensor, dtype: torch.dtype, side: int | None) -> Tensor:
    """Raw `(*B, *spec.shape)` to floats `(*B, C, side, side)`, from 0 to 1 if they were pixels."""
    x = keys.scaling(spec, False).encode(to_hwc(spec, raw), dtype).movedim(-1, -3)
    return x if side is None else resized(x, (side, side))


def resized(x: Tensor, size: Sequence[int]) -> Tensor:
    """`(*B, C, H, W)` at another height and width, by bilinear averaging."""
    if x.shape[-2:] == tuple(size):
        return x
    y = F.interpolate(upcast(fold_images(x)), tuple(size), mode="bilinear", antialias=True)
    return unfold_images(y.to(x.dtype), x)


class ImageEncoder(Composite):
    """Raw images to `(*B, output_dim)`: each size's grid, flattened as height, width, channel."""

    def __init__(
        self,
        groups: list[Stages],
        kernel: int,
        symlog: bool,
        norm: ModuleType,
        activation: ModuleType,
        init: Scheme,
    ) -> None:
        super().__init__()
        self.groups, self.symlog = groups, symlog
        self.keys = [key for group in groups for key in group.specs]
        self.input_dim = [(sum(group.image_channels), *group.size) for group in groups]
        self.output_dim = sum(group.width for group in groups)
        self.cnns = nn.ModuleList()
        for group in groups:
            block = dreamer_block_args(norm, init)
            block["layer_args"] |= {
                "pooled": {"kernel_size": kernel},
                "strided": HALVING,
                "valid": HALVING | {"padding": 0},
            }[group.net]
            layer = PooledConv2d if group.net == "pooled" else Conv2d
            width = sum(group.image_channels)
            self.cnns.append(CNN(width, group.channels, layer, activation=activation, **block))

    def _scaled(self, spec: Image, raw: Tensor, dtype: torch.dtype) -> Tensor:
        x = keys.scaling(spec, self.symlog).encode(to_hwc(spec, raw), dtype)
        return x.sub_(0.5) if keys.is_unit_range(spec) else x  # a copy by now: raw is not float

    def forward(self, obs: Mapping[str, Tensor]) -> Tensor:
        _, dtype = placement(self)
        embeddings = []
        for group, cnn in zip(self.groups, self.cnns, strict=True):
            images = [self._scaled(spec, obs[key], dtype) for key, spec in group.specs.items()]
            x = images[0] if len(images) == 1 else torch.cat(images, -1)
            if group.padded_size != group.size:
                below, right = (a - b for a, b in zip(group.padded_size, group.size, strict=True))
                x = F.pad(x, (0, 0, 0, right, 0, below))
            embeddings.append(rearrange(cnn(x.movedim(-1, -3)), "... c h w -> ... (h w c)"))
        return embeddings[0] if len(embeddings) == 1 else torch.cat(embeddings, -1)

    def extra_repr(self) -> str:
        return "\n".join(
            f"{keys.describe(key, spec, self.symlog)} -> cnns[{i}], {len(group.channels)} "
            f"{group.net} stages to {(*group.grid, group.channels[-1])}"
            for i, group in enumerate(self.groups)
            for key, spec in group.specs.items()
        )


class _BlockProjection(Composite):
    """[deter, stoch] to a flat grid: block-diagonal from deter, and through an MLP from stoch."""

    def __init__(
        self,
        input_dim: int,
        deter_dim: int,
        group: Stages,
        blocks: int,
        units: int,
        **style: Unpack[Style],
    ) -> None:
        super().__init__()
        if group.channels[-1] % blocks or not 0 < deter_dim < input_dim:
            raise ValueError(
                f"The decoder's {blocks} blocks must divide its {group.channels[-1]} channels, "
                f"and deter_dim={deter_dim} must be a part of input_dim={input_dim}. Change "
                "`depth`, or use 0 blocks for a dense projection."
            )
        self.widths = [deter_dim, input_dim - deter_dim]
        self.block_shape = (blocks, math.prod(group.grid), group.channels[-1] // blocks)
        self.deter = BlockLinear(deter_dim, group.width, blocks, init=style["init"])
        self.stoch = DreamerMLP(self.widths[1], group.width, [2 * units], **style)

    def forward(self, x: Tensor) -> Tensor:
        deter, stoch = x.split(self.widths, -1)
        blocks, cells, channels = self.block_shape
        pattern = "... (block cell channel) -> ... (cell block channel)"
        by_cell = rearrange(self.deter(deter), pattern, block=blocks, cell=cells, channel=channels)
        return by_cell + self.stoch(stoch)


class _GridDecoder(Composite):
    """`(*B, input_dim)` to `(*B, H, W, C)` for the images of one size."""

    def __init__(
        self,
        group: Stages,
        input_dim: int,
        deter_dim: int | None,
        blocks: int,
        units: int,
        kernel: int,
        **style: Unpack[Style],
    ) -> None:
        super().__init__()
        norm, activation, init = style["norm"], style["activation"], style["init"]
        block = dreamer_block_args(norm, init)
        self.size = group.size
        self.grid_shape = (*group.grid, group.channels[-1])
        if group.net == "valid":
            self.grid_shape = (1, 1, group.width)
        self.projection: nn.Module
        if group.net == "pooled" and deter_dim is not None and blocks:
            self.projection = _BlockProjection(input_dim, deter_dim, group, blocks, units, **style)
        else:
            self.projection = Linear(input_dim, group.width, init=output_scheme(init))
        width = self.grid_shape[-1]
        self.grid_norm = nn.Sequential()
        if group.net == "pooled":
            extras = None, None, None, norm, block["norm_args"], activation
            self.grid_norm.extend(miniblock(width, width, nn.Identity, *extras)[1:])

        channels = [*reversed(group.channels[:-1]), sum(group.image_channels)]
        hidden = len(channels) - 1
        geometry = {
            "pooled": [{"kernel_size": kernel}] * len(channels),
            "strided": [HALVING] * len(channels),
            "valid": [{"kernel_size": size, "stride": 2} for size in (5, 5, 6, 6)],
        }[group.net]
        layer_args = [block["layer_args"] | args for args in geometry]
        layer_args[-1] |= {"bias": True, "init": output_scheme(init)}
        self.decnn = DeCNN(
            width,
            channels,
            UpsampleConv2d if group.net == "pooled" else ConvTranspose2d,
            layer_args,
            norm_layer=[*[norm] * hidden, None],
            norm_args=block["norm_args"],
            activation=[*[activation] * hidden, None],
        )

    def forward(self, x: Tensor) -> Tensor:
        grid = self.grid_norm(self.projection(x).unflatten(-1, self.grid_shape))
        image = self.decnn(grid.movedim(-1, -3)).movedim(-3, -1)
        if image.shape[-3:-1] == self.size:
            return image
        return image[..., : self.size[0], : self.size[1], :]


class ImageDecoder(Composite):
    """`(*B, input_dim)` to each key's `(*B, *shape)`: scaled values, or logits for a bool image."""

    def __init__(
        self,
        groups: list[Stages],
        input_dim: int,
        deter_dim: int | None,
        *sizes: int,
        **style: Unpack[Style],
    ) -> None:
        super().__init__()
        self.groups = groups
        self.keys = [key for group in groups for key in group.specs]
        self.nets = nn.ModuleList(
            _GridDecoder(group, input_dim, deter_dim, *sizes, **style) for group in groups
        )

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        outputs = {}
        for group, net in zip(self.groups, self.nets, strict=True):
            joined = net(x)
            pieces = joined.split(group.image_channels, -1) if len(group.specs) > 1 else [joined]
            for (key, spec), piece in zip(group.specs.items(), pieces, strict=True):
                if spec.dtype == "uint8":
                    piece = piece.sigmoid() if group.net == "pooled" else piece + 0.5
                outputs[key] = from_hwc(spec, piece)
        return outputs
