"""Linear layers. Each knows its own initialisation, so `reset_parameters` restores it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from worldnets._base.twins import has_twin
from worldnets.init import Scheme, variance_scaling_
from worldnets.layers.base import Composite, as_size, check_width
from worldnets.layers.norm import LayerNorm
from worldnets.spaces.values import Device


class Linear(nn.Linear):
    """`nn.Linear` with zero biases and `variance_scaling_` weights, multiplied by `scale`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        init: Scheme = "normal_in",
        scale: float = 1.0,
    ) -> None:
        self.init, self.scale = init, scale
        super().__init__(in_features, out_features, bias)

    @property
    def _output_scale(self) -> float:
        return self.scale

    def reset_parameters(self) -> None:
        variance_scaling_(self.weight, self.in_features, self.out_features, self.init, self.scale)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


@has_twin
def block_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`(*B, G * I)` times the diagonal blocks `(G, I, O)`, plus `bias` `(G * O)`."""
    blocks, inputs, outputs = weight.shape
    groups = x.reshape(-1, blocks, inputs).transpose(0, 1)
    if bias is None:
        y = torch.bmm(groups, weight)
    else:  # torch.compile would turn a bmm of one row into a slow loop, but leaves this alone
        y = torch.baddbmm(bias.reshape(blocks, 1, -1), groups, weight)
    return y.transpose(0, 1).reshape(*x.shape[:-1], blocks * outputs)


class BlockLinear(nn.Module):
    """A block-diagonal linear layer: output group g depends on input group g alone.

    Args:
        in_features, out_features: The whole widths; `blocks` divides both.
        blocks: The number of groups.
        init: See `variance_scaling_`. As in DreamerV3, the fans are the whole widths.

    Shape: `(*B, in_features)` to `(*B, out_features)`. `weight` is
    `(blocks, in_features / blocks, out_features / blocks)`.
    """

    _stacks_matrices = True

    def __init__(
        self,
        in_features: int,
        out_features: int,
        blocks: int,
        bias: bool = True,
        *,
        init: Scheme = "normal_in",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = as_size(in_features, "in_features")
        self.out_features = as_size(out_features, "out_features")
        self.blocks, self.init = as_size(blocks, "blocks"), init
        if in_features % blocks or out_features % blocks:
            raise ValueError(
                f"BlockLinear needs widths that are multiples of blocks={blocks}, got "
                f"{in_features} and {out_features}. Change the widths or `blocks`."
            )
        shape = (blocks, in_features // blocks, out_features // blocks)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(out_features)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        variance_scaling_(self.weight, self.in_features, self.out_features, self.init)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _example_inputs(self) -> tuple[object, ...]:
        return (self.weight.new_zeros(1, self.in_features),)

    def forward(self, x: Tensor) -> Tensor:
        check_width(self, x, self.in_features)
        return block_linear(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, blocks={self.blocks}"


class EnsembleLinear(nn.Module):
    """Independent linear layers in one product: `(members, N, in)` to `(members, N, out)`."""

    _stacks_matrices = True

    def __init__(self, in_features: int, out_features: int, members: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(members, in_features, out_features))
        self.bias = nn.Parameter(torch.empty(members, out_features))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.weight.shape[1])  # as nn.Linear
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, x: Tensor, view: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        return torch.baddbmm(view(self.bias)[:, None], x, view(self.weight))

    def extra_repr(self) -> str:
        members, in_features, out_features = self.weight.shape
        return f"{in_features}, {out_features}, members={members}"


class NormedLinear(Composite):
    """Linear, dropout, LayerNorm, activation: the layer of TD-MPC2 (Hansen et al. 2024).

    Args:
        dropout: The probability of dropping a unit while training.
        activation: A class, such as `SimNorm` for the last layer of an encoder, or None.

    Shape: `(*B, in_features)` to `(*B, out_features)`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        dropout: float = 0.0,
        activation: Callable[[], nn.Module] | None = nn.Mish,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.input_dim = as_size(in_features, "in_features")
        self.output_dim = as_size(out_features, "out_features")
        self.linear = nn.Linear(in_features, out_features, bias, device, dtype)
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()
        self.norm = LayerNorm(out_features, device=device, dtype=dtype)
        self.activation = nn.Identity() if activation is None else activation()

    def forward(self, x: Tensor) -> Tensor:
        check_width(self, x, self.input_dim)
        return self.activation(self.norm(self.dropout(self.linear(x))))
