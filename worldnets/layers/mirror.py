"""Read a convolutional stack backwards."""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from worldnets.layers.base import Module
from worldnets.layers.factories import ModuleType, spatial_rank
from worldnets.layers.resample import PooledConv2d, UpsampleConv2d

_TRANSPOSED: dict[int, Callable[..., nn.Module]] = {
    1: nn.ConvTranspose1d,
    2: nn.ConvTranspose2d,
    3: nn.ConvTranspose3d,
}


class Block(NamedTuple):
    """The arguments of one `miniblock`."""

    channels: int
    layer: Callable[..., nn.Module]
    dropout: ModuleType = None
    norm: ModuleType = None
    activation: ModuleType = None


def ghost(module: Module) -> Module:
    """A copy on the meta device, which gives shapes without computing."""
    tensors = *module.parameters(), *module.buffers()
    blanks = {id(x): nn.Parameter(torch.empty_like(x, device="meta"), False) for x in tensors}
    return copy.deepcopy(module, blanks).eval().float()


def mirrored_blocks(
    layers: nn.Sequential, shape: tuple[int, ...]
) -> tuple[tuple[int, ...], list[Block]]:
    """The output's shape for one input of `shape`, and the blocks that lead back from it."""
    blocks: list[Block] = []
    after_last: list[ModuleType] = []
    x = torch.empty(1, *shape, device="meta")
    for layer, weightless in zip(layers, ghost(layers), strict=True):
        before, x = x.shape[1:], weightless(x)
        if spatial_rank(layer):
            blocks.append(Block(before[0], _inverse(layer, before[1:], x.shape[2:]), *after_last))
            after_last = []
        else:
            after_last.append(functools.partial(_fresh_copy, layer))
    return tuple(x.shape[1:]), blocks[::-1]


def _fresh_copy(layer: nn.Module) -> nn.Module:
    fresh = copy.deepcopy(layer)
    getattr(fresh, "reset_parameters", lambda: None)()
    return fresh


def _inverse(layer: nn.Module, before: torch.Size, after: torch.Size) -> Callable[..., nn.Module]:
    """What builds a layer from the size `after` back to the size `before`."""
    if isinstance(layer, PooledConv2d):
        size = layer.kernel_size[0]
        if not any(side % 2 for side in before):
            return functools.partial(UpsampleConv2d, kernel_size=size)
        kernel = tuple(size + 1 + side % 2 for side in before)
        return functools.partial(_TRANSPOSED[2], kernel_size=kernel, stride=2, padding=size // 2)
    if not isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        raise ValueError(f"Cannot mirror a {type(layer).__name__}; build the DeCNN yourself.")
    # The kernel grows by the pixels that the stride left over, so that weights reach those too.
    spans = [d * (k - 1) + 1 for d, k in zip(layer.dilation, layer.kernel_size, strict=True)]
    sides = zip(before, after, layer.stride, spans, strict=True)
    excess = [(small - 1) * stride + span - large for large, small, stride, span in sides]
    padding = [max(0, -(-n // 2)) for n in excess]
    missing = [2 * pad - n for pad, n in zip(padding, excess, strict=True)]
    kernel = tuple(span + n for span, n in zip(spans, missing, strict=True))
    geometry = {"kernel_size": kernel, "stride": layer.stride, "padding": tuple(padding)}
    return functools.partial(_TRANSPOSED[len(spans)], **geometry)
