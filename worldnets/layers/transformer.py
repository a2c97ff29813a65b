"""The transformer block, and its feed-forward layer."""

import torch.nn.functional as F
from torch import Tensor

from worldnets.layers.attention import Attention
from worldnets.layers.base import Carry, Composite, as_size, check_sequence, check_width
from worldnets.layers.linear import Linear
from worldnets.layers.norm import RMSNorm


class SwiGLU(Composite):
    """A gated feed-forward layer (Shazeer 2020): `out(silu(a) * b)`, where a and b are linear.

    Args:
        width: Of the input and the output.
        hidden: Of a and b. By default about 8/3 of `width`, for the size of a fourfold MLP.

    Shape: `(*B, width)` in and out.
    """

    def __init__(self, width: int, hidden: int | None = None) -> None:
        super().__init__()
        self.input_dim = self.output_dim = width = as_size(width, "width")
        hidden = 16 * -(-width // 6) if hidden is None else as_size(hidden, "hidden")
        self.gates = Linear(width, 2 * hidden, bias=False)
        self.out = Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        check_width(self, x, self.input_dim)
        gate, value = self.gates(x).chunk(2, -1)
        return self.out(F.silu(gate) * value)


class TransformerBlock(Composite):
    """`Attention`, then `SwiGLU`, each after an RMSNorm and added to its input.

    Args:
        width, heads, kv_heads, window, soft_cap: See `Attention`.
        hidden: See `SwiGLU`.

    Shape: `(*B, T, width)` to the same, and a carry. See `Attention.forward`.

    >>> import torch
    >>> y, cache = TransformerBlock(32, 4, window=16)(torch.zeros(2, 100, 32))
    >>> y.shape, cache[0].shape
    (torch.Size([2, 100, 32]), torch.Size([2, 15, 4, 8]))
    """

    def __init__(
        self,
        width: int,
        heads: int = 8,
        *,
        kv_heads: int | None = None,
        window: int | None = None,
        soft_cap: float | None = None,
        hidden: int | None = None,
    ) -> None:
        super().__init__()
        self.input_dim = self.output_dim = width = as_size(width, "width")
        self.attention_norm = RMSNorm(width)
        self.attention = Attention(
            width, heads, kv_heads=kv_heads, window=window, soft_cap=soft_cap
        )
        self.mlp_norm, self.mlp = RMSNorm(width), SwiGLU(width, hidden)

    def initial(self, *lead: int) -> Carry:
        """The carry before an episode's first step."""
        return self.attention.initial(*lead)

    def forward(
        self,
        x: Tensor,
        is_first: Tensor | None = None,
        carry: Carry | None = None,
        *,
        every_step: bool = False,
        mask: Tensor | None = None,
        trained: Tensor | None = None,
        paired: bool = False,
    ) -> tuple[Tensor, Carry]:
        check_sequence(self, x, self.input_dim)
        mixed, carry = self.attention(
            self.attention_norm(x),
            is_first,
            carry,
            every_step=every_step,
            mask=mask,
            trained=trained,
            paired=paired,
        )
        x = x + mixed
        return x + self.mlp(self.mlp_norm(x)), carry

    def _example_inputs(self) -> tuple[object, ...]:
        return self.attention._example_inputs()
