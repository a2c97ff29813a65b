"""LeWM's rollouts for a search, with each product computed once.

`imagine` runs the predictor on the whole history for every candidate and step. Here the frames that
candidates share pass through it once, a frame passes again only when the history has slid, and the
last block gives only what is read.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from worldnets._base.private import has_hooks
from worldnets.layers.attention import Attention
from worldnets.layers.linear import Linear
from worldnets.layers.vit import AdaLNBlock, ViTBlock, gate_of, modulated
from worldnets.models.jepa.networks import Predictor


class _Frame(NamedTuple):
    embedding: Tensor
    modulations: list[Tensor]  # each block's, from the action that leaves the frame


def is_stock(predictor: Predictor) -> bool:
    """Whether the modules that `roll_out` stands in for are neither replaced nor hooked."""
    kinds = {"": AdaLNBlock, "block": ViTBlock, "block.attention": Attention}
    kinds |= {"block.attention.qkv": Linear, "block.attention.out": Linear}
    return not has_hooks(predictor) and all(
        type(part := block.get_submodule(name)) is kind and not has_hooks(part)
        for block in predictor.blocks
        for name, kind in kinds.items()
    )


def roll_out(predictor: Predictor, embeddings: Tensor, codes: Tensor, plans: Tensor) -> Tensor:
    """`(B, N, H, F)`, from K `embeddings`, the K - 1 `codes` between them, and `(B, N, H, A)`."""
    blocks = [block for block in predictor.blocks if isinstance(block, AdaLNBlock)]
    layers = [_Layer(block.block, is_last=block is blocks[-1]) for block in blocks]

    def frame(embedding: Tensor, code: Tensor) -> _Frame:
        condition = F.silu(predictor.widen_action(predictor.action(code)))
        return _Frame(embedding, [block.modulation(condition) for block in blocks])

    *earlier, newest = embeddings[:, None].unbind(2)
    frames = list(map(frame, earlier, codes[:, None].unbind(2)))
    passed, results = 0, []
    for code in plans.unbind(2):
        frames.append(frame(newest, code))
        if len(frames) > len(predictor.positions):  # every frame moves to another position
            frames, passed = frames[1:], 0
        for place in range(passed, len(frames)):
            x = predictor.widen(frames[place].embedding + predictor.positions[place])
            for layer, modulation in zip(layers, frames[place].modulations, strict=True):
                x = layer(x, modulation, place, is_newest=place == len(frames) - 1)
        passed = len(frames)
        results.append(newest := predictor.read(x, newest))
    return torch.stack(results, 2)


class _Layer:
    """A block that takes one frame at a time, and keeps its attention's inputs."""

    def __init__(self, block: ViTBlock, is_last: bool) -> None:
        self.block, self.is_last = block, is_last
        self.seen: list[Tensor] = []
        # The first frame sees only itself, so it meets two linear layers in a row.
        self.first_weight = block.attention.out.weight @ block.attention.qkv.weight.chunk(3)[2]

    def __call__(self, x: Tensor, modulation: Tensor, place: int, is_newest: bool) -> Tensor:
        block, (mixing, feeding) = self.block, modulation.chunk(2, -1)
        self.seen[place:] = [block.attention_norm(modulated(x, mixing))]
        if self.is_last and not is_newest:
            return x
        if place:
            mixed = _attend(block.attention, self.seen)
        else:
            mixed = F.linear(self.seen[0], self.first_weight, block.attention.out.bias)
        x = torch.addcmul(x, gate_of(mixing), mixed)
        return torch.addcmul(x, gate_of(feeding), block.mlp(block.mlp_norm(modulated(x, feeding))))


def _attend(attention: Attention, frames: list[Tensor]) -> Tensor:
    """What the last of the `frames`, each `(B, N or 1, W)`, reads from them all.

    The keys' weights act on the query, and the values' on the mixture. So the frames that are only
    read need neither.
    """
    to_query, to_key, to_value = attention.qkv.weight.unflatten(0, (3, attention.heads, -1))
    seen = torch.stack(torch.broadcast_tensors(*frames), -2).flatten(0, 1)  # (rows, frames, W)
    query = F.linear(frames[-1], to_query.flatten(0, 1)).view(len(seen), attention.heads, -1)
    probes = query.transpose(0, 1) @ to_key  # (heads, rows, W)
    weights = (seen @ probes.permute(1, 2, 0) * attention.head_dim**-0.5).softmax(1)
    values = (weights.mT @ seen).transpose(0, 1) @ to_value.mT
    return attention.out(values.transpose(0, 1).reshape(*frames[-1].shape[:-1], -1))
