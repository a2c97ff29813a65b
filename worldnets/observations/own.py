"""An encoder in which some keys have a module of the user's own."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from worldnets.layers.base import Composite, by_key, required
from worldnets.observations.encoder import MultiEncoder
from worldnets.spaces import Schema


class KeyedEncoder(Composite):
    """Joins the default embedding of the other keys with those of `encoders`, in sorted order.

    Args:
        encoders: By key, a module with an `output_dim` from raw `(N, *shape)` to `(N, output_dim)`.
        default: Builds the encoder of the other keys.
    """

    def __init__(
        self,
        space: Schema,
        encoders: Mapping[str, nn.Module],
        default: Callable[[Schema], MultiEncoder],
    ) -> None:
        super().__init__()
        space.require(encoders, "encoders")
        self.space, self.keys = space, sorted(encoders)
        self.widths = [output_width(encoders[key], key) for key in self.keys]
        others = {key: spec for key, spec in space.leaves.items() if key not in encoders}
        self.default = default(Schema(others)) if others else None
        self.own = by_key({key: encoders[key] for key in self.keys})
        self.output_dim = sum(self.widths) + getattr(self.default, "output_dim", 0)

    def forward(self, obs: object) -> Tensor:
        obs = self.space.tensors(obs)
        parts = [] if self.default is None else [self.default(obs)]
        for key, module in zip(self.keys, self.own, strict=True):
            parts.append(encode_with(module, self.space, key, obs.leaves[key]))
        return torch.cat(parts, -1)


def output_width(encoder: nn.Module, key: str) -> int:
    """Of a user's encoder of `key`."""
    return required(encoder, f"encoders[{key!r}]", "output_dim")


def encode_with(encoder: nn.Module, space: Schema, key: str, raw: Tensor) -> Tensor:
    """A key's raw `(*B, *shape)` to `(*B, output_dim)`, by a user's `encoder` of rows."""
    shape, width = space.leaves[key].shape, output_width(encoder, key)
    lead = raw.shape[: raw.dim() - len(shape)]
    raw = raw.to(next(encoder.parameters(), raw).dtype) if raw.is_floating_point() else raw
    embedding = encoder(raw.reshape((math.prod(lead), *shape)))
    if embedding.shape != (math.prod(lead), width):
        raise ValueError(
            f"The encoder of {space.label(key)} must return shape {(math.prod(lead), width)}, "
            f"got {tuple(embedding.shape)}. Flatten its output, and set `output_dim` to match."
        )
    return embedding.reshape(*lead, width)
