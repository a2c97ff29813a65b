"""Dreamer 4's transformer, over the tokens of each frame and over time."""

from functools import partial

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from worldnets._base.private import is_transformed
from worldnets.layers.base import Carry, Composite, as_size, check_width, resets_for
from worldnets.layers.norm import RMSNorm
from worldnets.layers.transformer import TransformerBlock

_LARGE = 2**22  # values in an input, from which a block keeps some thirty times as many


class SpaceTimeTransformer(Composite):
    """Blocks that attend within a frame, of which every few attend over time instead.

    A time block is causal, runs on each token slot apart, and stops at `is_first`. On a large
    batch, blocks keep no activations, and run again in the backward pass.

    Args:
        width, heads, kv_heads, soft_cap: See `Attention`.
        layers: The number of blocks.
        time_every: Every so many of them, the last one is a time block.
        window: The frames that a time block sees, the current one included.

    Shape: `(*B, T, tokens, width)` to the same, and a carry of `(*B, tokens, ...)` tensors.

    >>> import torch
    >>> SpaceTimeTransformer(32, heads=4)(torch.zeros(2, 10, 17, 32))[0].shape
    torch.Size([2, 10, 17, 32])
    """

    def __init__(
        self,
        width: int,
        layers: int = 4,
        *,
        heads: int = 8,
        kv_heads: int | None = None,
        time_every: int = 4,
        window: int = 64,
        soft_cap: float | None = 50.0,
    ) -> None:
        super().__init__()
        self.input_dim = self.output_dim = as_size(width, "width")
        period, window = as_size(time_every, "time_every"), as_size(window, "window", 2)
        self.windows = [
            None if (i + 1) % period else window for i in range(as_size(layers, "layers"))
        ]
        self.blocks = nn.ModuleList(
            TransformerBlock(width, heads, kv_heads=kv_heads, window=each, soft_cap=soft_cap)
            for each in self.windows
        )
        self.norm = RMSNorm(width)
        self._keywords = {  # complete and plain, for a checkpoint
            "layers": len(self.windows),
            "heads": int(heads),
            "kv_heads": int(kv_heads or heads),
            "time_every": period,
            "window": window,
            "soft_cap": None if soft_cap is None else float(soft_cap),
        }

    def initial(self, *lead: int) -> Carry:
        """The carry before an episode's first frame. The last of `lead` is the number of tokens."""
        blocks = (block for block in self.blocks if isinstance(block, TransformerBlock))
        return tuple(x for block in blocks for x in block.initial(*lead))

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
        """As `Attention.forward`; `mask` tells the tokens that each sees in its frame."""
        check_width(self, x, self.input_dim)
        if x.dim() < 3 or 0 in x.shape[-3:]:
            raise ValueError(
                "Expected shape (..., T, tokens, width), with at least one frame and token; got "
                f"{tuple(x.shape)}."
            )
        count = 3 * sum(window is not None for window in self.windows)
        if carry is not None and len(carry) != count:
            raise ValueError(
                f"`carry` must be the {count} tensors that this transformer gave, got {len(carry)}."
            )
        reset = resets_for(x[..., 0, :], is_first)[..., None].expand(x.shape[:-1]).mT
        after: Carry = ()
        recomputes = self.training and not is_transformed() and x.numel() >= _LARGE
        for block, window in zip(self.blocks, self.windows, strict=True):
            run = partial(checkpoint, block, use_reentrant=False) if recomputes else block
            if window is None:
                x, _ = run(x, mask=mask)
            else:
                before = None if carry is None else carry[len(after) : len(after) + 3]
                slots = x.transpose(-3, -2)
                x, cache = run(
                    slots, reset, before, every_step=every_step, trained=trained, paired=paired
                )
                if every_step:
                    cache = tuple(z.transpose(x.dim() - 3, x.dim() - 2) for z in cache)
                x, after = x.transpose(-3, -2), after + cache
        return self.norm(x), after

    def _example_inputs(self) -> tuple[object, ...]:
        return (self._zeros((1, 1, self.input_dim)),)
