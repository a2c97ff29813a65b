"""LeWM's rollouts for a search, with each product computed once.

`imagine` runs the predictor on the whole history for every candidate and step. Here the frames that
candidates share pass through it once, a frame passes again only when the history has slid, and the
last block gives only what is read.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from worldnets.layers.vit import AdaLNBlock, gate_of, modulated
from worldnets.models.jepa.networks import Predictor

KeysAndValues = list[tuple[Tensor, Tensor]]  # of each earlier frame, `(B, N or 1, heads, D)`


class _Frame(NamedTuple):
    embedding: Tensor
    modulations: list[Tensor]  # each block's, from the action that leaves the frame


def roll_out(predictor: Predictor, embeddings: Tensor, codes: Tensor, plans: Tensor) -> Tensor:
    """`(B, N, H, F)`, from K `embeddings`, the K - 1 `codes` between them, and `(B, N, H, A)`."""
    blocks = [block for block in predictor.blocks if isinstance(block, AdaLNBlock)]

    def frame(embedding: Tensor, code: Tensor) -> _Frame:
        condition = F.silu(predictor.widen_action(predictor.action(code)))
        return _Frame(embedding, [block.modulation(condition) for block in blocks])

    *earlier, newest = embeddings[:, None].unbind(2)
    frames = list(map(frame, earlier, codes[:, None].unbind(2)))
    caches: list[KeysAndValues] = [[] for _ in blocks]
    results = []
    for code in plans.unbind(2):
        frames.append(frame(newest, code))
        if len(frames) > len(predictor.positions):  # every frame moves to another position
            frames, caches = frames[1:], [[] for _ in blocks]
        for place in range(len(caches[0]), len(frames)):
            x = predictor.widen(frames[place].embedding + predictor.positions[place])
            for block, modulation, cache in zip(
                blocks, frames[place].modulations, caches, strict=True
            ):
                is_read = block is not blocks[-1] or place == len(frames) - 1
                x = _step(block, x, modulation, cache, is_read)
        results.append(newest := predictor.read(x, newest))
    return torch.stack(results, 2)


def _step(
    block: AdaLNBlock, x: Tensor, modulation: Tensor, cache: KeysAndValues, is_read: bool
) -> Tensor:
    """One frame through one block, which adds its key and value to `cache`."""
    inner, attention, (mixing, feeding) = (
        block.block,
        block.block.attention,
        modulation.chunk(2, -1),
    )
    normed = inner.attention_norm(modulated(x, mixing))
    to_query, to_key, to_value = attention.qkv.weight.chunk(3)
    key, value = (
        F.linear(normed, to).unflatten(-1, (attention.heads, -1)) for to in (to_key, to_value)
    )
    cache.append((key, value))
    if not is_read:
        return x
    if len(cache) > 1:  # or else the frame sees only itself
        query = F.linear(normed, to_query).view_as(key)
        logits = torch.stack([torch.linalg.vecdot(query, key) for key, _ in cache])
        weights = (logits * attention.head_dim**-0.5).softmax(0)[..., None]
        value = weights[-1] * value
        for weight, (_, earlier) in zip(weights, cache[:-1], strict=False):
            value.addcmul_(weight, earlier)
    x = torch.addcmul(x, gate_of(mixing), attention.out(value.flatten(-2)))
    return torch.addcmul(x, gate_of(feeding), inner.mlp(inner.mlp_norm(modulated(x, feeding))))
