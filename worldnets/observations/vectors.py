"""The MLP encoder and decoder of all vector, scalar and discrete keys."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from worldnets.layers.base import Composite, placement
from worldnets.layers.mlp import DreamerMLP, Style
from worldnets.observations import keys
from worldnets.spaces import Discrete, Schema, Vector


class VectorEncoder(Composite):
    """Scales or one-hot codes each key, joins them, and runs an MLP: to `(*B, output_dim)`."""

    def __init__(
        self, space: Schema, hidden_sizes: list[int], symlog: bool, **style: Unpack[Style]
    ) -> None:
        super().__init__()
        self.specs = {k: s for k, s in space.leaves.items() if isinstance(s, Vector | Discrete)}
        self.keys, self.symlog = list(self.specs), symlog
        self.labels = {key: space.label(key) for key in self.keys}
        self.input_dim = sum(spec.width for spec in self.specs.values())
        self.mlp = DreamerMLP(self.input_dim, None, hidden_sizes, **style)
        self.output_dim = self.mlp.output_dim

    def forward(self, obs: Mapping[str, Tensor]) -> Tensor:
        _, dtype = placement(self)
        codes = [
            keys.flat_code(spec, obs[key], dtype, self.labels[key], self.symlog)
            for key, spec in self.specs.items()
        ]
        return self.mlp(torch.cat(codes, -1))

    def extra_repr(self) -> str:
        return "\n".join(
            f"{keys.describe(*item, self.symlog)} -> mlp" for item in self.specs.items()
        )


class VectorDecoder(Composite):
    """`(*B, input_dim)` to each key's values `(*B, *shape)`, or its logits `(*B, width)`."""

    def __init__(
        self,
        specs: dict[str, Vector | Discrete],
        input_dim: int,
        hidden_sizes: list[int],
        **style: Unpack[Style],
    ) -> None:
        super().__init__()
        self.specs, self.keys = specs, list(specs)
        self.widths = [spec.width for spec in specs.values()]
        self.mlp = DreamerMLP(input_dim, sum(self.widths), hidden_sizes, **style)

    @property
    def _fused_heads(self) -> tuple[nn.Module, list[int]]:
        return self.mlp.model[-1], self.widths

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        pieces = self.mlp(x).split(self.widths, -1)
        return {
            key: piece
            if isinstance(spec, Discrete)
            else piece.reshape((*x.shape[:-1], *spec.shape))
            for (key, spec), piece in zip(self.specs.items(), pieces, strict=True)
        }
