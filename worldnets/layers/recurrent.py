"""Recurrent cells. The state is passed in and returned, never kept."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldnets.init import Scheme, orthogonal_, variance_scaling_
from worldnets.layers.base import Composite, as_size, check_width
from worldnets.layers.factories import ModuleType, chain_miniblocks
from worldnets.layers.gates import dreamer_gates, share_input, standard_gates
from worldnets.layers.linear import BlockLinear
from worldnets.layers.mlp import dreamer_block_args
from worldnets.layers.norm import RMSNorm


class _SequenceError(AssertionError, ValueError):
    """A ValueError that code written for SheepRL's cell, which catches AssertionError, sees too."""


def _checked_state(
    cell: "LayerNormGRUCell | GRUCell | BlockGRUCell", input: Tensor, hx: Tensor | None
) -> Tensor:
    check_width(cell, input, cell.input_size)
    shape = (*input.shape[:-1], cell.hidden_size)
    if hx is None:
        return input.new_zeros(shape)
    if hx.shape != shape:
        raise ValueError(
            f"{type(cell).__name__} expects `hx` of shape {shape} for this input, got "
            f"{tuple(hx.shape)}. Pass the previous output, or None to start from zeros."
        )
    return hx


class LayerNormGRUCell(Composite):
    """The GRU of DreamerV2 and V3 (2023), with one linear layer and one norm for all gates.

        r, c, u = split(norm(W [h, x] + b))
        g = sigmoid(u - 1)
        h' = g tanh(sigmoid(r) c) + (1 - g) h

    Args:
        input_size, hidden_size: I and H.
        bias: Whether the linear layer has one.
        batch_first: Whether a 3-D input is `(B, 1, I)` and not `(1, B, I)`.
        layer_norm_cls: The norm, built with size 3H. **The default is none**; pass `LayerNorm`.
        layer_norm_kw: Its keywords. A `normalized_shape` among them is ignored.

    Shape: `input` is `(I)`, `(B, I)`, or a sequence of one step. `hx` is `(H)`, `(B, H)`,
    `(1, B, H)`, with `batch_first` also `(B, 1, H)`, or None for zeros. The new state has the
    input's layout.

    >>> LayerNormGRUCell(3, 4, layer_norm_cls=nn.LayerNorm)(torch.zeros(2, 3)).shape
    torch.Size([2, 4])
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        batch_first: bool = False,
        layer_norm_cls: Callable[..., nn.Module] = nn.Identity,
        layer_norm_kw: Mapping[str, object] = {},
    ) -> None:
        super().__init__()
        self.input_size = as_size(input_size, "input_size")
        self.hidden_size = as_size(hidden_size, "hidden_size")
        self.bias, self.batch_first = bias, batch_first
        self.linear = nn.Linear(self.hidden_size + self.input_size, 3 * self.hidden_size, bias)
        keywords = {k: v for k, v in (layer_norm_kw or {}).items() if k != "normalized_shape"}
        self.layer_norm = layer_norm_cls(3 * self.hidden_size, **keywords)

    def _example_inputs(self) -> tuple[object, ...]:
        return (self._zeros(self.input_size),)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        time = int(self.batch_first)
        if input.dim() > 3 or (input.dim() == 3 and input.shape[time] != 1):
            layout = "(B, 1, I)" if self.batch_first else "(1, B, I)"
            raise _SequenceError(
                f"LayerNormGRUCell takes one step, as (I), (B, I) or {layout}; got "
                f"{tuple(input.shape)}. Loop over time, passing the state along."
            )
        x = input.squeeze(time) if input.dim() == 3 else input
        if hx is not None:
            if hx.dim() == 3 and (hx.shape[0] == 1 or (self.batch_first and hx.shape[1] == 1)):
                hx = hx.flatten(0, 1)
            if hx.dim() != x.dim() and hx.numel() == self.hidden_size:  # (H) and (1, H) are alike
                hx = hx.reshape(*[1] * (x.dim() - 1), self.hidden_size)
        state = _checked_state(self, x, hx)
        parts = self.layer_norm(self.linear(torch.cat((state, x), -1)))
        state = dreamer_gates(parts, state).to(state.dtype)
        return state.unsqueeze(time) if input.dim() == 3 else state


class GRUCell(nn.GRUCell):
    """`nn.GRUCell` for any leading dimensions, initialised as in DreamerV1."""

    def reset_parameters(self) -> None:
        variance_scaling_(self.weight_ih, self.input_size, 3 * self.hidden_size, "uniform_avg")
        orthogonal_(self.weight_hh)
        nn.init.zeros_(self.bias_ih)
        nn.init.zeros_(self.bias_hh)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        state = _checked_state(self, input, hx)
        from_input = F.linear(input, self.weight_ih, self.bias_ih)
        from_state = F.linear(state, self.weight_hh, self.bias_hh)
        return standard_gates(from_input, from_state, state).to(state.dtype)


class BlockGRUCell(Composite):
    """The GRU of DreamerV3 (Nature), whose block-diagonal weights make a wide state cheap.

    Each group sees its own slice of the state, followed by the whole input. That passes through
    `layers` blocks of `BlockLinear`, norm and activation, and a last `BlockLinear` gives each group
    the gates of `LayerNormGRUCell`.

    Args:
        input_size, hidden_size: I and H; `blocks` divides H.
        blocks: The number of groups.
        layers: Hidden layers before the gates.
        norm, activation: Classes for the hidden layers.
        init: See `variance_scaling_`.

    Shape: `input` `(*B, I)` and `hx` `(*B, H)`, or None for zeros, to `(*B, H)`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        blocks: int = 8,
        layers: int = 1,
        *,
        norm: ModuleType = RMSNorm,
        activation: ModuleType = nn.SiLU,
        init: Scheme = "normal_in",
    ) -> None:
        super().__init__()
        self.input_size = as_size(input_size, "input_size")
        self.hidden_size = as_size(hidden_size, "hidden_size")
        self.blocks = as_size(blocks, "blocks")
        if hidden_size % blocks:
            raise ValueError(
                f"The state's width must be a multiple of blocks={blocks}, got {hidden_size}."
            )
        sizes = [hidden_size + blocks * input_size, *[hidden_size] * as_size(layers, "layers", 0)]
        block = dreamer_block_args(norm, init)
        layer = BlockLinear, {"blocks": blocks, **block["layer_args"]}
        rest = (None, None), (norm, block["norm_args"]), (activation, None)
        self.hidden = nn.Sequential(*chain_miniblocks(sizes, layer, *rest))
        self.gates = BlockLinear(sizes[-1], 3 * hidden_size, blocks, init=init)

    def _example_inputs(self) -> tuple[object, ...]:
        return (self._zeros(self.input_size),)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        width = self.hidden_size // self.blocks
        state = _checked_state(self, input, hx).unflatten(-1, (self.blocks, width))
        x = self.hidden(share_input(state, input))
        parts = self.gates(x).unflatten(-1, (self.blocks, 3 * width))
        return dreamer_gates(parts, state).flatten(-2).to(state.dtype)
