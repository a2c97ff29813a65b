"""Normalisation layers. Each returns the dtype it was given."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldnets.functional import upcast
from worldnets.layers.base import Composite, as_size
from worldnets.spaces.values import Device


class LayerNorm(nn.LayerNorm):
    """`nn.LayerNorm` that returns its input's dtype, also under autocast.

    Shape: `(*B, *normalized_shape)` in and out.
    """

    def forward(self, x: Tensor) -> Tensor:
        wide = upcast(x)
        weight, bias = (p if p is None else p.to(wide.dtype) for p in (self.weight, self.bias))
        return F.layer_norm(wide, self.normalized_shape, weight, bias, self.eps).to(x.dtype)


class ChannelLayerNorm(LayerNorm):
    """`LayerNorm` over axis 1 of `(N, C, *spatial)`."""

    def forward(self, x: Tensor) -> Tensor:
        _check_channels(self, x)
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class LayerNormChannelLast(ChannelLayerNorm):
    """`LayerNorm` over the channels of each pixel. Despite the name, it takes **NCHW**.

    Shape: `(N, C, H, W)` in and out, with `normalized_shape` = C.
    """

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() != 4:
            raise ValueError(
                f"LayerNormChannelLast expects a 4-D (N, C, H, W) tensor, got {tuple(x.shape)}. "
                "For other leading dimensions, put it in a CNN or call it through cnn_forward."
            )
        return super().forward(x)


class RMSNorm(nn.RMSNorm):
    """DreamerV3's norm: x / sqrt(mean(x^2) + eps) times a learned scale, computed in float32.

    Shape: `(*B, *normalized_shape)` in and out.
    """

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float | None = 1e-4,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        wide = upcast(x)
        weight = None if self.weight is None else self.weight.to(wide.dtype)
        return F.rms_norm(wide, self.normalized_shape, weight, self.eps).to(x.dtype)


class ChannelRMSNorm(RMSNorm):
    """`RMSNorm` over the channels of each pixel.

    Shape: `(N, C, *spatial)` in and out, with `normalized_shape` = C.
    """

    def forward(self, x: Tensor) -> Tensor:
        _check_channels(self, x)
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


def _check_channels(norm: LayerNorm | RMSNorm, x: Tensor) -> None:
    channels = norm.normalized_shape[-1]
    if x.dim() < 2 or x.shape[1] != channels:
        raise ValueError(
            f"{type(norm).__name__} expects shape (N, {channels}, ...), got {tuple(x.shape)}. "
            "Put the channels on axis 1."
        )


class SimNorm(Composite):
    """Simplicial normalisation (TD-MPC2, Hansen et al. 2024): a softmax over each group.

    Shape: `(*B, D)` in and out, where `group_size` divides D.

    >>> SimNorm(2)(torch.zeros(4))
    tensor([0.5000, 0.5000, 0.5000, 0.5000])
    """

    def __init__(self, group_size: int = 8) -> None:
        super().__init__()
        self.group_size = as_size(group_size, "group_size")

    def forward(self, x: Tensor) -> Tensor:
        groups, rest = divmod(x.shape[-1], self.group_size)
        if rest:
            raise ValueError(
                f"SimNorm expects a width that is a multiple of {self.group_size}, got "
                f"{x.shape[-1]}. Change the width or `group_size`."
            )
        return (
            upcast(x).unflatten(-1, (groups, self.group_size)).softmax(-1).flatten(-2).to(x.dtype)
        )

    def extra_repr(self) -> str:
        return f"group_size={self.group_size}"
