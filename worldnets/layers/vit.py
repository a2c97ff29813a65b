"""The vision transformer, its block, and that block conditioned on a vector."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from worldnets.layers.attention import Attention
from worldnets.layers.base import Composite, as_size, check_image, check_sequence, check_width
from worldnets.layers.linear import Linear
from worldnets.layers.mlp import MLP
from worldnets.layers.norm import LayerNorm
from worldnets.layers.patches import patchify


class ViTBlock(Composite):
    """Plain attention, then a GELU MLP, each after a LayerNorm and added to its input.

    Args:
        width, heads, head_dim: See `Attention`.
        hidden: Of the MLP; by default four times `width`.
        dropout: Of the attention's weights, the MLP's hidden units and both outputs.
        qkv_bias: Whether queries, keys and values have a bias.
        eps: Of the norms.

    Shape: `(*B, T, width)` in and out. A bool `mask` `(T, T)` tells which tokens each one sees.
    """

    def __init__(
        self,
        width: int,
        heads: int = 8,
        *,
        head_dim: int | None = None,
        hidden: int | None = None,
        dropout: float = 0.0,
        qkv_bias: bool = True,
        eps: float = 1e-5,
    ) -> None:
        super().__init__()
        self.input_dim = self.output_dim = width = as_size(width, "width")
        self.attention_norm, self.mlp_norm = LayerNorm(width, eps), LayerNorm(width, eps)
        self.attention = Attention(
            width, heads, head_dim=head_dim, plain=True, qkv_bias=qkv_bias, dropout=dropout
        )
        # Dropout after the activation, where `MLP`'s own would come before it.
        activation = (lambda: nn.Sequential(nn.GELU(), nn.Dropout(dropout))) if dropout else nn.GELU
        self.mlp = MLP(width, width, [hidden or 4 * width], activation=activation)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        check_sequence(self, x, self.input_dim)
        x = x + self._mix(x, mask)
        return x + self._feed(x)

    def _mix(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return self.dropout(self.attention(self.attention_norm(x), mask=mask)[0])

    def _feed(self, x: Tensor) -> Tensor:
        return self.dropout(self.mlp(self.mlp_norm(x)))

    def _example_inputs(self) -> tuple[object, ...]:
        return (self._zeros((1, self.input_dim)),)


class AdaLNBlock(Composite):
    """A `ViTBlock` whose two halves a condition shifts, scales and gates (Peebles and Xie 2023).

    Each half is x + gate f(norm(x) (1 + scale) + shift). The gates start at 0, and so the block as
    the identity. The arguments are those of `ViTBlock`.

    Shape: `x` and `condition`, both `(*B, T, width)`, to the same.
    """

    def __init__(
        self,
        width: int,
        heads: int = 8,
        *,
        head_dim: int | None = None,
        hidden: int | None = None,
        dropout: float = 0.0,
        qkv_bias: bool = False,
    ) -> None:
        super().__init__()
        self.block = ViTBlock(
            width, heads, head_dim=head_dim, hidden=hidden, dropout=dropout, qkv_bias=qkv_bias
        )
        self.input_dim = self.output_dim = self.block.input_dim
        self.modulation = Linear(width, 6 * width, scale=0.0)

    def forward(self, x: Tensor, condition: Tensor, mask: Tensor | None = None) -> Tensor:
        check_sequence(self, x, self.input_dim)
        check_width(self, condition, self.input_dim, "condition")
        mixing, feeding = self.modulation(F.silu(condition)).chunk(2, -1)
        x = torch.addcmul(x, gate_of(mixing), self.block._mix(modulated(x, mixing), mask))
        return torch.addcmul(x, gate_of(feeding), self.block._feed(modulated(x, feeding)))

    def _example_inputs(self) -> tuple[object, ...]:
        return self.block._example_inputs() * 2


def modulated(x: Tensor, modulation: Tensor) -> Tensor:
    """norm(x) (1 + scale) + shift, from one half's shift, scale and gate."""
    shift, scale, _ = modulation.chunk(3, -1)
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=1e-6), 1 + scale)


def gate_of(modulation: Tensor) -> Tensor:
    """The last third."""
    return modulation.chunk(3, -1)[2]


class ViT(Composite):
    """The vision transformer (Dosovitskiy et al. 2021). Pixels are not scaled.

    Args:
        in_channels: C of the input.
        screen_size: The side that the positions are learnt for. Others get them interpolated.
        patch: The side of a patch. Pixels beyond the last whole one are left out.
        width, heads, hidden, eps: Of each `ViTBlock`.
        layers: The number of blocks.
        offset: DINOv2's own code adds 0.1 to the size to which it scales the positions.

    Shape: `(*B, C, H, W)` to `(*B, 1 + patches, width)`, with the class token first.

    >>> ViT(3, 32, patch=8, width=24, layers=1)(torch.zeros(2, 3, 32, 32)).shape
    torch.Size([2, 17, 24])
    """

    offset = 0.0

    def __init__(
        self,
        in_channels: int,
        screen_size: int = 224,
        *,
        patch: int = 14,
        width: int = 192,
        layers: int = 12,
        heads: int = 3,
        hidden: int | None = None,
        eps: float = 1e-12,
        offset: float = 0.0,
    ) -> None:
        super().__init__()
        self.offset = offset
        self.patch, self.output_dim = as_size(patch, "patch"), as_size(width, "width")
        side = as_size(screen_size, "screen_size", self.patch)
        self.input_dim = as_size(in_channels, "in_channels"), side, side
        self.embed = nn.Linear(in_channels * patch**2, width)
        self.class_token = nn.Parameter(torch.empty(width))
        self.positions = nn.Parameter(torch.empty(1 + (side // patch) ** 2, width))
        self.blocks = nn.Sequential(
            *(
                ViTBlock(width, heads, hidden=hidden, eps=eps)
                for _ in range(as_size(layers, "layers"))
            )
        )
        self.norm = LayerNorm(width, eps)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for name, weight in self.named_parameters():
            if weight.dim() > 1 or weight is self.class_token:
                nn.init.normal_(weight, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(weight)

    def forward(self, images: Tensor) -> Tensor:
        check_image(self, images, self.input_dim[0])
        rows, columns = (side // self.patch for side in images.shape[-2:])
        if not rows * columns:
            raise ValueError(
                f"A ViT needs sides of at least {self.patch}, got {tuple(images.shape)}."
            )
        patches = patchify(images[..., : rows * self.patch, : columns * self.patch], self.patch)
        tokens = self.embed(patches) + self._patch_positions(rows, columns)
        first = (self.class_token + self.positions[0]).expand(*tokens.shape[:-2], 1, -1)
        return self.norm(self.blocks(torch.cat((first.to(tokens.dtype), tokens), -2)))

    def _patch_positions(self, rows: int, columns: int) -> Tensor:
        side = math.isqrt(len(self.positions) - 1)
        if (rows, columns) == (side, side):
            return self.positions[1:]
        grid = rearrange(self.positions[1:], "(h w) d -> 1 d h w", h=side)
        factors = [(count + self.offset) / side for count in (rows, columns)]
        size: Any = {"scale_factor": factors} if self.offset else {"size": (rows, columns)}
        return rearrange(F.interpolate(grid, **size, mode="bicubic"), "1 d h w -> (h w) d")
