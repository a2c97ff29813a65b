"""One block of a convolutional stack, on `(N, H, W, C)` views in any layout."""

import math
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldnets.accel import gate, spectral, winograd
from worldnets.accel.backward import Watched
from worldnets.accel.blocks import Block, Tail, read_blocks
from worldnets.accel.gate import Engine, Unfit
from worldnets.accel.pool import PooledConv, max_pool
from worldnets.accel.products import bmm
from worldnets.accel.trace import vector
from worldnets.layers.norm import ChannelLayerNorm, ChannelRMSNorm, LayerNormChannelLast
from worldnets.layers.resample import Conv2d, ConvTranspose2d, PooledConv2d, UpsampleConv2d

_LAYERS = (nn.Conv2d, nn.ConvTranspose2d, Conv2d, ConvTranspose2d, PooledConv2d, UpsampleConv2d)
_NORMS = {ChannelLayerNorm: "layer", LayerNormChannelLast: "layer", ChannelRMSNorm: "rms"}

Size = tuple[int, int]


class Weights(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    gain: Tensor | None
    shift: Tensor | None


class Geometry(NamedTuple):
    """A convolution's settings."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    output_padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    transposed: bool

    @property
    def is_same(self) -> bool:
        """Whether it is square, dense, and keeps the image's size."""
        size = self.kernel[0]
        same = Geometry((size, size), (1, 1), (size // 2,) * 2, (0, 0), (1, 1), 1, False)
        return size % 2 == 1 and self == same

    @property
    def is_linear_on_one_pixel(self) -> bool:
        """Whether a 1x1 input gives the whole kernel, weighted by its channels."""
        uncropped = self.padding == self.output_padding == (0, 0)
        return self.transposed and uncropped and self.dilation == (1, 1) and self.groups == 1

    def output_side(self, axis: int, side: int) -> int:
        span = self.dilation[axis] * (self.kernel[axis] - 1) - 2 * self.padding[axis]
        if self.transposed:
            return (side - 1) * self.stride[axis] + span + self.output_padding[axis] + 1
        return (side - span - 1) // self.stride[axis] + 1

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        _, stride, padding, extra, dilation, groups, transposed = self
        if transposed:
            return F.conv_transpose2d(x, weight, None, stride, padding, extra, groups, dilation)
        return F.conv2d(x, weight, None, stride, padding, dilation, groups)


class Stage(NamedTuple):
    """A block without its weights."""

    geometry: Geometry
    resampling: Literal["pool", "upsample", None]
    tail: Tail
    size: Size
    output_size: Size
    elements: int  # of one frame's largest activation
    method: Literal["direct", "spectral", "linear", "sparse", "winograd"] = "direct"

    def run(self, x: Tensor, weights: Weights, natively: bool, frames_inside: bool) -> Tensor:
        """With `frames_inside`, the result lies in memory as `(H, W, N, C)` if that is free."""
        frames, weight, pools = x.shape[0], weights.weight, self.resampling == "pool"
        if self.method == "spectral":
            y = spectral.convolve(x.permute(1, 2, 0, 3), weight, self.geometry.kernel[0], natively)
            if pools:  # frames and channels together act as the channels of one image
                y = max_pool(y.flatten(2)[None], natively).reshape(*self.output_size, frames, -1)
        elif self.method == "linear":
            in_float32 = natively and x.dtype == torch.float32
            y = bmm(x.reshape(1, frames, -1), weight.flatten(1)[None], in_float32)
            y = y.view(frames, *weight.shape[1:]).permute(0, 2, 3, 1)
        elif self.method == "winograd":
            y = winograd.convolve(x, weight)
        elif self.method == "sparse":
            y = PooledConv.apply(x.contiguous(), weight)
        else:
            y = self.geometry.convolve(x.contiguous().permute(0, 3, 1, 2), weight)
            y = y.permute(0, 2, 3, 1)
            y = max_pool(y, natively) if pools else y
        y = y.unflatten(-1, (2, 2, -1)) if self.resampling == "upsample" else y
        y = self.tail.run(natively, y, *weights[1:])
        y = y.movedim(2, 0) if self.method == "spectral" else y
        if self.resampling != "upsample":
            return y
        y = y.transpose(2, 3)  # depth to space
        if frames_inside:
            return y.movedim(0, 4).reshape(*self.output_size, frames, -1).movedim(2, 0)
        return y.reshape(frames, *self.output_size, -1)


def upsamples(layers: nn.Sequential) -> bool:
    return any(isinstance(layer, UpsampleConv2d) for layer in layers)


def read(layers: nn.Sequential, channels: int, size: Size) -> list[tuple[Stage, Weights]]:
    """The stages for an input of that many channels and that size."""
    found = []
    for block in read_blocks(layers, _LAYERS, _NORMS):
        conv = _convolution(block)
        weight, bias = gate.weights_of(conv)
        if weight.dim() != 4 or conv.padding_mode != "zeros" or isinstance(conv.padding, str):
            raise Unfit("a convolution has a padding that is not a number of zeros")
        settings = conv.stride, conv.padding, conv.output_padding, conv.dilation, conv.groups
        geometry = Geometry(tuple(weight.shape[2:]), *settings, conv.transposed)
        whole, shared = weight.shape[0], weight.shape[1] * conv.groups
        inputs, outputs = (whole, shared) if conv.transposed else (shared, whole)
        upsample, pool = block.kind is UpsampleConv2d, block.kind is PooledConv2d
        height, width = (geometry.output_side(i, n * (1 + upsample)) for i, n in enumerate(size))
        after = (height // 2, width // 2) if pool else (height, width)
        if inputs != channels or min(after) < 1 or (upsample and not geometry.is_same):
            raise Unfit(f"a weight of shape {tuple(weight.shape)} is given {(channels, *size)}")
        if (upsample or pool) and conv.in_channels != channels:
            raise Unfit(f"a layer for {conv.in_channels} channels is given {channels}")
        resampling: Literal["pool", "upsample", None]
        resampling = "upsample" if upsample else "pool" if pool else None
        stage = Stage(geometry, resampling, block.tail, size, after, height * width * outputs)
        found.append((stage, Weights(weight, vector(bias, outputs), *block.affine(outputs))))
        channels, size = outputs, after
    return found


def _convolution(block: Block) -> nn.Conv2d | nn.ConvTranspose2d:
    layer = block.layer
    if isinstance(layer, PooledConv2d):
        pool = layer.pool
        layer = layer.conv
        if (gate.stock_class(layer), gate.stock_class(pool)) != (Conv2d, nn.MaxPool2d):
            raise Unfit("a PooledConv2d has other parts than its own")
        settings = pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode
        if settings != (2, 2, 0, 1, False):
            raise Unfit("a PooledConv2d does not pool 2x2")
    if not isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
        raise Unfit(f"there is no kernel for its {type(layer).__name__}")
    return layer


def prepare(
    stage: Stage, weights: Weights, engine: Engine, frames: int, tile: int
) -> tuple[Stage, Weights]:
    """The cheapest method for `frames`, taken `tile` at a time, and the weight that it reads."""
    weight, geometry = Watched.apply(weights.weight), stage.geometry
    if stage.resampling == "upsample":
        weight = spectral.fold_upsampling(weight)
        size = weight.shape[-1]
        geometry = geometry._replace(kernel=(size, size), padding=(size // 2,) * 2)
    weight, stage = weight.to(engine.dtype), stage._replace(geometry=geometry)
    is_exact = weight.is_cpu and engine.dtype in (torch.float32, torch.float64)
    is_native, pools = engine.native and is_exact and geometry.is_same, stage.resampling == "pool"
    is_sparse = (
        is_native and pools and geometry.kernel[0] in (3, 5) and math.gcd(*stage.size) % 2 == 0
    )
    if is_native and not pools and winograd.pays(weight, tile, stage.size):
        stage = stage._replace(method="winograd")
    elif is_exact and geometry.is_same and spectral.pays(weight, stage.size, frames, tile):
        weight = spectral.spectrum_of(weight, stage.size, engine.native)
        stage = stage._replace(method="spectral")
    elif math.prod(stage.size) == 1 and geometry.is_linear_on_one_pixel:
        stage = stage._replace(method="linear")
    elif is_sparse:
        stage = stage._replace(method="sparse")
    elif frames > tile:
        weight = weight.contiguous(memory_format=torch.channels_last)
    return stage, weights._replace(weight=weight)
