"""Self-attention: within a set of tokens, or causally over a bounded window of time."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from worldnets.functional import at_least_float32, upcast
from worldnets.layers.base import (
    Carry,
    Composite,
    as_size,
    check_carry,
    check_sequence,
    placement,
    resets_for,
)
from worldnets.layers.linear import Linear
from worldnets.layers.norm import RMSNorm


class Attention(Composite):
    """Multi-head self-attention with rotary positions, and normalised queries and keys.

    Args:
        width: Of the input and the output. Each head gets an even share, of even size.
        heads: The number of query heads.
        kv_heads: The number of key and value heads, which divides `heads`; by default as many.
        window: Each step sees itself and the `window - 1` before it, within its episode. Time and
            memory then grow linearly with the length. With None, every token sees all.
        soft_cap: Squash the logits into this range with a tanh.
        head_dim: In place of the even share.
        plain: As in a ViT: no rotary positions and no norms, and a bias on the output.
        qkv_bias: Whether queries, keys and values have a bias.
        dropout: Of the attention's weights, while training.

    Shape: `(*B, T, width)` to the same, and a carry.

    >>> layer, x = Attention(32, 4, window=8), torch.randn(2, 20, 32)
    >>> _, cache = layer(x[:, :19])
    >>> torch.allclose(layer(x[:, 19:], carry=cache)[0], layer(x)[0][:, 19:], atol=1e-5)
    True
    """

    def __init__(
        self,
        width: int,
        heads: int = 8,
        *,
        kv_heads: int | None = None,
        window: int | None = None,
        soft_cap: float | None = None,
        head_dim: int | None = None,
        plain: bool = False,
        qkv_bias: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.input_dim = self.output_dim = width = as_size(width, "width")
        self.heads = heads = as_size(heads, "heads")
        self.kv_heads = heads if kv_heads is None else as_size(kv_heads, "kv_heads")
        inner = width if head_dim is None else heads * as_size(head_dim, "head_dim")
        if inner % (heads if plain else 2 * heads) or heads % self.kv_heads:
            raise ValueError(
                "`width` must be a multiple of 2 * `heads`, and `heads` one of `kv_heads`; got "
                f"{width}, {heads} and {self.kv_heads}."
            )
        if soft_cap is not None and not 0 < soft_cap < math.inf:
            raise ValueError(f"`soft_cap` must be positive and finite, or None; got {soft_cap}.")
        self.window = None if window is None else as_size(window, "window", 2)
        self.head_dim, self.soft_cap = inner // heads, None if soft_cap is None else float(soft_cap)
        self.plain, self.dropout = plain, float(dropout)
        self.qkv = Linear(width, inner + 2 * self.kv_heads * self.head_dim, bias=qkv_bias)
        self.query_norm, self.key_norm = (
            nn.Identity() if plain else RMSNorm(self.head_dim) for _ in "qk"
        )
        self.out = Linear(inner, width, bias=plain)

    def initial(self, *lead: int) -> Carry:
        """An empty cache of keys and values, with a 1 for each in use. Without a window, ()."""
        device, dtype = placement(self)
        return tuple(torch.zeros(shape, device=device, dtype=dtype) for shape in self._shapes(lead))

    def _shapes(self, lead: tuple[int, ...]) -> list[tuple[int, ...]]:
        if self.window is None:
            return []
        slots = (*lead, self.window - 1)
        return [*[(*slots, self.kv_heads, self.head_dim)] * 2, slots]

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
        """The output, and the carry from which the sequence can go on.

        Args:
            x: `(*B, T, width)`.
            is_first: `(*B, T)`. Nothing from before such a step reaches it or a later one.
            carry: From the steps before `x`; None starts afresh.
            every_step: Return the carry after each step, `(*B, T, ...)`, not the last alone.
            mask: Without a window, bool `(T, T)`: whether each row's token sees each column's.
            trained: The length of the training sequences, a scalar. If they do not fill the
                window, it shrinks to half of them, so that it slid in training too.
            paired: The second half of the steps are other versions of the first, as noised frames
                are. Each sees itself and the first half's earlier steps, and enters no carry.
        """
        self._check(x, is_first, carry, mask)
        lead, rows = x.shape[:-2], math.prod(x.shape[:-2])
        query, key, value = self.project(x.reshape(rows, *x.shape[-2:]))
        if self.window is None:
            return self.out(self._attend(query, key, value, mask)).view(x.shape), ()
        reset = resets_for(x, is_first).reshape(rows, x.shape[-2])
        before = self.initial(*lead) if carry is None else carry
        cache = tuple(part.reshape(rows, *part.shape[len(lead) :]) for part in before)
        others: Sequence[Tensor] = ()
        if paired:
            (query, key, value, reset), (*others, _) = zip(
                *(
                    z.unflatten(1, (2, x.shape[-2] // 2)).unbind(1)
                    for z in (query, key, value, reset)
                ),
                strict=True,
            )
        y, cache = self._over_time(
            query, key, value, reset, cache, self.reach(trained), every_step, others
        )
        return self.out(y).view(x.shape), tuple(z.reshape(*lead, *z.shape[1:]) for z in cache)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values `(*B, heads, D)`, before any rotation."""
        heads = self.qkv(x).unflatten(-1, (-1, self.head_dim))
        query, key, value = heads.split([self.heads, self.kv_heads, self.kv_heads], -2)
        return self.query_norm(query), self.key_norm(key), value

    def reach(self, trained: Tensor | None) -> Tensor | int:
        """How many steps each one sees, itself included. See `forward`."""
        window = self.window or 0
        if trained is None:
            return window
        return torch.where(trained < window, (trained // 2).clamp(min=2).minimum(trained), window)

    def _check(
        self, x: Tensor, is_first: Tensor | None, carry: Carry | None, mask: Tensor | None
    ) -> None:
        check_sequence(self, x, self.input_dim)
        if (mask if self.window else is_first) is not None:
            raise ValueError(
                "`is_first` needs a `window`, and `mask` needs none; this Attention has "
                f"window={self.window}."
            )
        square = (x.shape[-2],) * 2
        if mask is not None and (mask.dtype != torch.bool or mask.shape != square):
            raise ValueError(
                f"`mask` must be bools of shape {square}, got {mask.dtype} {tuple(mask.shape)}."
            )
        if carry is not None:
            check_carry(self, carry, self._shapes(x.shape[:-2]))

    def _over_time(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        reset: Tensor,
        cache: Carry,
        reach: Tensor | int,
        every: bool,
        others: Sequence[Tensor],
    ) -> tuple[Tensor, Carry]:
        """Keys are cached before they are rotated, so positions never grow with time."""
        (old_keys, old_values, used), length = cache, query.shape[1]
        past, episode = used.shape[1], reset.cumsum(1)
        keys = torch.cat((old_keys, key.to(old_keys.dtype)), 1)
        values = torch.cat((old_values, value.to(old_values.dtype)), 1)
        episodes = torch.cat((torch.where(used == 0, -1, 0), episode), 1)

        seen = keys.to(query.dtype), values.to(query.dtype)
        if length == 1 and not others:
            y = self._one_step(query, *seen, episodes, reach)
        else:
            y = self._in_chunks(query, *seen, episodes, reach, others)

        if every:
            keys, values, episodes = (_spans(z[:, 1:], past, 1) for z in (keys, values, episodes))
            return y, (keys, values, (episodes == episode[..., None]).to(used.dtype))
        in_use = episodes[:, length:] == episode[:, -1:]
        return y, (keys[:, length:], values[:, length:], in_use.to(used.dtype))

    def _one_step(
        self, query: Tensor, keys: Tensor, values: Tensor, episodes: Tensor, reach: Tensor | int
    ) -> Tensor:
        """Acting and imagining need no chunks. A slot that is not seen may hold anything."""
        age = torch.arange(keys.shape[1] - 1, -1, -1, device=query.device)
        sees = (episodes == episodes[:, -1:]) & (age < reach)
        keys, values = (z.where(sees[..., None, None], 0) for z in (keys, values))
        return self._attend(query, keys, values, sees[:, None, None])

    def _in_chunks(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        episodes: Tensor,
        reach: Tensor | int,
        others: Sequence[Tensor],
    ) -> Tensor:
        """Each chunk of queries reads its own steps, and the window before them."""
        length, past = query.shape[1], keys.shape[1] - query.shape[1]
        size = min(length, past + 1)
        query, keys, values, episodes, *others = (
            F.pad(z, (0, 0) * (z.dim() - 2) + (0, -length % size)) if length % size else z
            for z in (query, keys, values, episodes, *others)
        )
        query, *others = (z.unflatten(1, (z.shape[1] // size, size)) for z in (query, *others))
        keys, values, episodes = (_spans(z, past + size, size) for z in (keys, values, episodes))
        steps = torch.arange(past + size, device=query.device)
        age = steps[past:, None] - steps
        sees = (episodes[..., past:, None] == episodes[..., None, :]) & (age >= 0) & (age < reach)
        if others:
            query, keys, values = (
                torch.cat(z, 2) for z in zip((query, keys, values), others, strict=True)
            )
            itself = (age[:, past:] == 0).expand(*sees.shape[:-1], -1)
            sees = torch.cat(
                (F.pad(sees, (0, size)), torch.cat((sees & (age > 0), itself), -1)), -2
            )
            steps = torch.cat((steps, steps[past:]))

        # A masked NaN would still spread. So it is taken out, and put back where it is seen.
        spoilt = (sees & ~(_is_finite(keys) & _is_finite(values))[..., None, :]).any(-1)
        q, k, v = (z.nan_to_num(0, 0, 0).flatten(0, 1) for z in (query, keys, values))
        y = self._attend(q, k, v, sees.flatten(0, 1)[:, None], steps).unflatten(0, query.shape[:2])
        y = torch.where((spoilt | ~_is_finite(query))[..., None], math.nan, y)
        halves = [half.flatten(1, 2)[:, :length] for half in y.split(size, 2)]
        return torch.cat(halves, 1) if others else halves[0]

    def _attend(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        places: Tensor | None = None,
    ) -> Tensor:
        """`(N, T, heads, D)` to `(N, T, width)`. The queries have the keys' last T `places`."""
        length, shared = query.shape[1], self.heads // self.kv_heads
        if not self.plain:
            places = torch.arange(keys.shape[1], device=keys.device) if places is None else places
            cos, sin = _turns(places, keys)
            query, keys = _turned(query, cos[-length:], sin[-length:]), _turned(keys, cos, sin)
        # Heads that share their keys become further rows, so that no key is copied.
        query = rearrange(query, "n t (g s) d -> n g (s t) d", s=shared)
        keys, values = keys.transpose(1, 2), values.transpose(1, 2)
        mask = None if mask is None else mask.tile(shared, 1)
        dropout = self.dropout if self.training else 0.0
        if self.soft_cap is None:
            y = F.scaled_dot_product_attention(query, keys, values, mask, dropout)
        else:
            logits = upcast(query @ keys.mT) * (self.head_dim**-0.5 / self.soft_cap)
            logits = self.soft_cap * logits.tanh()
            logits = logits if mask is None else torch.where(mask, logits, -1e30)
            y = F.dropout(logits.softmax(-1), dropout).to(values.dtype) @ values
            if mask is not None:  # as in torch's, a query that sees nothing gives 0
                y = y * mask.any(-1, keepdim=True)
        return rearrange(y, "n g (s t) d -> n t (g s d)", s=shared)

    def _example_inputs(self) -> tuple[object, ...]:
        return (self._zeros((1, self.input_dim)),)

    def extra_repr(self) -> str:
        return f"heads={self.heads}, kv_heads={self.kv_heads}, window={self.window}"


def _spans(x: Tensor, size: int, stride: int) -> Tensor:
    """`(N, T, ...)` as overlapping views `(N, spans, size, ...)`."""
    return x[:, None] if x.shape[1] == size else x.unfold(1, size, stride).movedim(-1, 2)


def _is_finite(x: Tensor) -> Tensor:
    return x.detach().sum((-2, -1)).isfinite()


def rotated(x: Tensor, places: Tensor) -> Tensor:
    """Rotary positions (Su et al. 2021) for `(*B, T, heads, D)`, at `places` `(T)`."""
    return _turned(x, *_turns(places, x))


def _turns(places: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines and the signed sines, `(T, 1, D)`."""
    half, wide = like.shape[-1] // 2, at_least_float32(like.dtype)
    rates = 10_000 ** -(torch.arange(half, device=like.device, dtype=wide) / half)
    angles = places[:, None, None] * rates
    cos, sin = angles.cos().to(like.dtype), angles.sin().to(like.dtype)
    return torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1)


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)
