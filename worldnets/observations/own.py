"""An encoder in which some keys have a module of the user's own."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from worldnets.layers.base import Composite, required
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
        self.widths = [required(encoders[k], f"encoders[{k!r}]", "output_dim") for k in self.keys]
        others = {key: spec for key, spec in space.leaves.items() if key not in encoders}
        self.default = default(Schema(others)) if others else None
        self.own = nn.ModuleList(encoders[key] for key in self.keys)
        self.output_dim = sum(self.widths) + getattr(self.default, "output_dim", 0)

    def forward(self, obs: object) -> Tensor:
        leaves, lead = self.space.tensors(obs)
        rows, parts = math.prod(lead), [] if self.default is None else [self.default(leaves)]
        for key, module, width in zip(self.keys, self.own, self.widths, strict=True):
            x, weight = leaves[key], next(module.parameters(), leaves[key])
            x = x.to(weight.dtype) if x.is_floating_point() else x
            y = module(x.reshape((rows, *self.space.leaves[key].shape)))
            if y.shape != (rows, width):
                raise ValueError(
                    f"The encoder of {self.space.label(key)} must return shape {(rows, width)}, "
                    f"got {tuple(y.shape)}. Flatten its output, and set `output_dim` to match."
                )
            parts.append(y.reshape(*lead, width))
        return torch.cat(parts, -1)
