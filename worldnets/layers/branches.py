"""Many futures of one past, step by step. The past is stored and read once."""

import torch
from einops import einsum, rearrange
from torch import Tensor

from worldnets.functional import upcast
from worldnets.layers.attention import rotated
from worldnets.layers.base import Carry
from worldnets.layers.transformer import TransformerBlock


class Branches:
    """Each call is the block's next step, on `(B, N, width)`: N branches of each of B caches."""

    def __init__(self, block: TransformerBlock, cache: Carry, trained: Tensor | None) -> None:
        keys, values, used = cache
        self.block, self.reach, self.is_used = block, block.attention.reach(trained), used != 0
        # A slot that is not in use may hold anything.
        keys, values = (x.where(self.is_used[..., None, None], 0) for x in (keys, values))
        self.past_keys = rearrange(
            rotated(keys, torch.arange(keys.shape[1], device=keys.device)), "b t g d -> b g d t"
        )
        self.past_values = rearrange(values, "b t g d -> b g t d")
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []

    def __call__(self, x: Tensor) -> Tensor:
        block, attention, past = self.block, self.block.attention, self.is_used.shape[1]
        now = past + len(self.keys)
        query, key, value = attention.project(block.attention_norm(x))
        place = torch.full((1,), now, device=query.device)
        query, key = (rotated(z[..., None, :, :], place)[..., 0, :, :] for z in (query, key))
        self.keys.append(key)
        self.values.append(value)
        query = rearrange(
            query * attention.head_dim**-0.5, "b n (g s) d -> b g n s d", g=key.shape[2]
        )

        to_past = (query.flatten(2, 3) @ self.past_keys.to(query.dtype)).unflatten(
            2, query.shape[2:4]
        )
        to_own = einsum(query, torch.stack(self.keys), "b g n s d, t b n g d -> b g n s t")
        is_seen = torch.nn.functional.pad(self.is_used, (0, len(self.keys)), value=True)
        is_seen = is_seen & (now - torch.arange(now + 1, device=x.device) < self.reach)
        logits = upcast(torch.cat((to_past, to_own), -1)).add_(is_seen.log()[:, None, None, None])
        on_past, on_own = logits.softmax(-1).to(query.dtype).split([past, len(self.keys)], -1)

        y = (on_past.flatten(2, 3) @ self.past_values.to(query.dtype)).view(query.shape)
        y = y + einsum(on_own, torch.stack(self.values), "b g n s t, t b n g d -> b g n s d")
        x = x + attention.out(rearrange(y, "b g n s d -> b n (g s d)"))
        return x + block.mlp(block.mlp_norm(x))
