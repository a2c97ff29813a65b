"""The fast path of a convolutional stack: channels last, a tile of frames at a time."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from worldnets.kernels.conv import SpectralConv, fold_upsampling
from worldnets.kernels.matmul import bmm
from worldnets.kernels.pool import max_pool
from worldnets.kernels.tape import Eager
from worldnets.layers.fast_blocks import (
    FastModule,
    Finish,
    is_eager,
    is_untouched,
    read_blocks,
    use_native,
)
from worldnets.layers.norm import ChannelLayerNorm, ChannelRMSNorm, LayerNormChannelLast
from worldnets.layers.resample import Conv2d, ConvTranspose2d, PooledConv2d, UpsampleConv2d

_LAYERS = (nn.Conv2d, nn.ConvTranspose2d, Conv2d, ConvTranspose2d, PooledConv2d, UpsampleConv2d)
_NORMS = {ChannelLayerNorm: "layer", LayerNormChannelLast: "layer", ChannelRMSNorm: "rms"}

# The largest activation of a tile, in elements: on a CPU it should stay in the last-level cache.
# A GPU is tiled only to recompute.
CPU_TILE, GPU_TILE = 2**22, 2**25

Size = tuple[int, int]


class _Stage:
    """One block, prepared for one pass. Activations are `(N, H, W, C)` views in any layout."""

    def __init__(self, layer: Any, finish: Finish, size: Size) -> None:
        self.pooled, self.folded = type(layer) is PooledConv2d, type(layer) is UpsampleConv2d
        self.conv = conv = layer.conv if self.pooled else layer
        self.finish, self.size = finish, size
        self.spectral: SpectralConv | None = None
        self.native, self.dense = False, size == (1, 1) and _stamps_kernel(conv)
        sides = []
        for i, side in enumerate(size):
            side *= 2 if self.folded else 1
            span = conv.dilation[i] * (conv.kernel_size[i] - 1) - 2 * conv.padding[i]
            if conv.transposed:
                sides.append((side - 1) * conv.stride[i] + span + conv.output_padding[i] + 1)
            else:
                sides.append((side - span - 1) // conv.stride[i] + 1)
        self.elements = math.prod(sides) * conv.out_channels
        self.output_size = (sides[0] // 2, sides[1] // 2) if self.pooled else (sides[0], sides[1])

    def prepare(self, x: Tensor, tile: int, use_native: bool) -> None:
        conv, self.native = self.conv, use_native
        self.weight = fold_upsampling(conv.weight) if self.folded else conv.weight
        self.padding = (self.weight.shape[-1] // 2,) * 2 if self.folded else conv.padding
        exact = x.dtype in (torch.float32, torch.float64) and not torch.is_autocast_enabled("cpu")
        possible = x.is_cpu and exact and _is_same(conv)
        if possible and SpectralConv.pays(self.weight, self.size, len(x), tile):
            self.spectral = SpectralConv(self.weight, self.size, use_native)
        if self.spectral is None and not self.dense and len(x) > tile:
            self.weight = self.weight.contiguous(memory_format=torch.channels_last)

    def __call__(self, x: Tensor, spectral_next: bool) -> Tensor:
        conv, frames = self.conv, len(x)
        if self.spectral is not None:
            y = self.spectral(x.permute(1, 2, 0, 3))
            if self.pooled:  # frames and channels together act as the channels of one image
                y = max_pool(y.flatten(2)[None], self.native).reshape(*self.output_size, frames, -1)
        elif self.dense:
            y = bmm(x.reshape(1, frames, -1), self.weight.flatten(1)[None], self.native)
            y = y.view(frames, *self.weight.shape[1:]).permute(0, 2, 3, 1)
        else:
            x = x.contiguous().permute(0, 3, 1, 2)
            geometry = conv.stride, self.padding
            if conv.transposed:
                rest = conv.output_padding, conv.groups, conv.dilation
                y = F.conv_transpose2d(x, self.weight, None, *geometry, *rest)
            else:
                y = F.conv2d(x, self.weight, None, *geometry, conv.dilation, conv.groups)
            y = y.permute(0, 2, 3, 1)
            y = max_pool(y, self.native) if self.pooled else y
        y = y.unflatten(-1, (2, 2, -1)) if self.folded else y
        y = self.finish(Eager(self.native), y, conv.bias)
        y = y if self.spectral is None else y.movedim(2, 0)
        if not self.folded:
            return y
        # Depth to space, copied straight into the layout that the next stage reads.
        y = y.transpose(2, 3)
        if spectral_next:
            return y.movedim(0, 4).reshape(*self.output_size, frames, -1).movedim(2, 0)
        return y.reshape(frames, *self.output_size, -1)


def _is_same(conv: Any) -> bool:
    size = conv.kernel_size[0]
    square = conv.kernel_size == (size, size) and size % 2 and conv.padding == (size // 2,) * 2
    return (
        square
        and conv.stride == conv.dilation == (1, 1)
        and conv.groups == 1
        and not conv.transposed
    )


def _stamps_kernel(conv: Any) -> bool:
    """Whether one input pixel becomes the whole kernel, which makes the layer a linear one."""
    uncropped = conv.padding == conv.output_padding == (0, 0)
    return conv.transposed and uncropped and conv.dilation == (1, 1) and conv.groups == 1


def _is_known(layer: Any) -> bool:
    conv = layer
    if type(layer) is PooledConv2d:
        conv, pool = layer.conv, layer.pool
        if (
            type(conv) is not Conv2d
            or type(pool) is not nn.MaxPool2d
            or not is_untouched(conv, pool)
        ):
            return False
        if (pool.kernel_size, pool.stride, pool.padding, pool.ceil_mode) != (2, 2, 0, False):
            return False
    if type(layer) is UpsampleConv2d and not _is_same(layer):
        return False
    return conv.padding_mode == "zeros" and not isinstance(conv.padding, str)


def _read_stages(layers: nn.Sequential, x: Tensor) -> list[_Stage] | None:
    if not is_eager(x) or x.dim() != 4 or not is_untouched(layers):
        return None
    if len(x) == 1 and x.numel() < 2**15 and UpsampleConv2d not in map(type, layers):
        return None  # one small frame, as in acting: preparing takes longer than it saves
    stages, size = [], (x.shape[2], x.shape[3])
    for layer, finish in read_blocks(layers, _LAYERS, _NORMS) or ():
        if not _is_known(layer):
            return None
        stages.append(_Stage(layer, finish, size))
        size = stages[-1].output_size
        if min(size) < 1:  # the plain path raises the error
            return None
    return stages


def run_stack(owner: FastModule, layers: nn.Sequential, x: Tensor) -> Tensor:
    """`layers(x)` for `x` `(N, C, H, W)`. The result is channels-last only if `x` was."""
    recompute = owner.recompute and torch.is_grad_enabled()
    stages = _read_stages(layers, x) if owner.fast else None
    if not stages:
        return layers(x)
    tile = len(x)
    if x.is_cpu or recompute:
        most = (CPU_TILE if x.is_cpu else GPU_TILE) // max(stage.elements for stage in stages)
        tile = math.ceil(len(x) / math.ceil(len(x) / max(most, 4)))
    native = use_native(owner, x)
    for stage in stages:
        stage.prepare(x, tile, native)
    spectral_next = [stage.spectral is not None for stage in stages[1:]] + [False]

    def run(frames: Tensor) -> Tensor:
        for stage, layout in zip(stages, spectral_next, strict=True):
            frames = stage(frames, layout)
        return frames

    tiles = [
        checkpoint(run, part, use_reentrant=False, preserve_rng_state=False)
        if recompute
        else run(part)
        for part in x.permute(0, 2, 3, 1).split(tile)
    ]
    y = (tiles[0] if len(tiles) == 1 else torch.cat(tiles)).permute(0, 3, 1, 2)
    channels_last = x.stride(1) == 1 and not x.is_contiguous()
    return y if channels_last else y.contiguous()
