"""Cores: the deterministic step of an RSSM.

A core is any module with a `deter_dim` attribute that maps `deter` `(N, deter_dim)`, `stoch`
`(N, stoch_dim)` and a coded `action` `(N, action_dim)` to the next `deter`.
"""

import torch
from torch import Tensor, nn

from worldnets.init import Scheme
from worldnets.layers.base import Composite
from worldnets.layers.factories import ModuleType
from worldnets.layers.linear import Linear
from worldnets.layers.mlp import DreamerMLP, Style, has_shift
from worldnets.layers.norm import LayerNorm, RMSNorm
from worldnets.layers.recurrent import BlockGRUCell, GRUCell, LayerNormGRUCell


class BlockGRUCore(Composite):
    """DreamerV3 (Nature): deter, stoch and action are projected apart, then a `BlockGRUCell`.

    Args:
        deter_dim, stoch_dim, action_dim: The widths of the three inputs.
        hidden: The width of each projection.
        blocks, layers, norm, activation, init: As for `BlockGRUCell`.

    Shape: three `(*B, width)` inputs to `(*B, deter_dim)`.
    """

    def __init__(
        self,
        deter_dim: int,
        stoch_dim: int,
        action_dim: int,
        hidden: int,
        *,
        blocks: int = 8,
        layers: int = 1,
        norm: ModuleType = RMSNorm,
        activation: ModuleType = nn.SiLU,
        init: Scheme = "normal_in",
    ) -> None:
        super().__init__()
        self.deter_dim, self.stoch_dim, self.action_dim = deter_dim, stoch_dim, action_dim
        style = Style(norm=norm, activation=activation, init=init)
        self.deter_in = DreamerMLP(deter_dim, None, [hidden], **style)
        self.stoch_in = DreamerMLP(stoch_dim, None, [hidden], **style)
        self.action_in = DreamerMLP(action_dim, None, [hidden], **style)
        self.cell = BlockGRUCell(3 * hidden, deter_dim, blocks, layers, **style)

    def forward(self, deter: Tensor, stoch: Tensor, action: Tensor) -> Tensor:
        inputs = self.deter_in(deter), self.stoch_in(stoch), self.action_in(action)
        return self.cell(torch.cat(inputs, -1), deter)


class GRUCore(Composite):
    """DreamerV1, V2 and V3 (2023): one layer on [stoch, action], then a GRU.

    Args:
        deter_dim, stoch_dim, action_dim: The widths of the three inputs.
        hidden: The width of that layer.
        layer_norm: Use a `LayerNormGRUCell` (V2, V3), not the standard GRU (V1).
        norm, activation: Classes for that layer.
        init: See `wn.init.variance_scaling_`.

    Shape: three `(*B, width)` inputs to `(*B, deter_dim)`.
    """

    def __init__(
        self,
        deter_dim: int,
        stoch_dim: int,
        action_dim: int,
        hidden: int,
        *,
        layer_norm: bool = True,
        norm: ModuleType = None,
        activation: ModuleType = nn.ELU,
        init: Scheme = "uniform_avg",
    ) -> None:
        super().__init__()
        self.deter_dim, self.stoch_dim, self.action_dim = deter_dim, stoch_dim, action_dim
        self.input = DreamerMLP(
            stoch_dim + action_dim, None, [hidden], norm=norm, activation=activation, init=init
        )
        self.cell: GRUCell | LayerNormGRUCell
        if layer_norm:
            bias = not has_shift(norm)
            self.cell = LayerNormGRUCell(hidden, deter_dim, bias, False, LayerNorm, {"eps": 1e-3})
            self.cell.linear = Linear(deter_dim + hidden, 3 * deter_dim, bias, init=init)
        else:
            self.cell = GRUCell(hidden, deter_dim)

    def forward(self, deter: Tensor, stoch: Tensor, action: Tensor) -> Tensor:
        x = self.input(torch.cat((stoch, action), -1))
        rows = x.reshape(-1, x.shape[-1]), deter.reshape(-1, self.deter_dim)
        return self.cell(*rows).reshape(deter.shape)
