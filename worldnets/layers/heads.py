"""Heads that predict one number from features."""

from typing import Literal

import torch
from torch import Tensor, nn

from worldnets._base.twins import has_twin
from worldnets.distributions.discrete import Bernoulli
from worldnets.distributions.regression import Regression, TwoHot
from worldnets.functional import two_hot_bins
from worldnets.init import Scheme
from worldnets.layers.base import FastModule, as_size
from worldnets.layers.factories import ModuleType
from worldnets.layers.mlp import DreamerMLP
from worldnets.layers.norm import RMSNorm

Output = Literal["two_hot", "symlog_two_hot", "gaussian", "bernoulli"]


class Binned(FastModule):
    """A module that predicts scalars by two-hot codes."""

    @has_twin
    def two_hot(
        self, logits: Tensor, space: Literal["raw", "symlog"], limit: float = 20.0
    ) -> TwoHot:
        """The distribution of these logits."""
        return TwoHot(logits, space, limit)


class ScalarHead(Binned):
    """An MLP that predicts a reward, a value or a flag.

    | `output` | `predict` gives | Used for |
    |---|---|---|
    | "two_hot" | `TwoHot` in raw space | reward and value, DreamerV3 (Nature) |
    | "symlog_two_hot" | `TwoHot` in symlog space | the same, 2023 |
    | "gaussian" | `Regression` with a unit Gaussian's loss | the same, V1 and V2 |
    | "bernoulli" | `Bernoulli` | continuation |

    A two-hot head starts with a zero last layer, so it first predicts exactly 0.

    Args:
        input_dim: The width of the features.
        units, layers: Of the hidden layers.
        bins: Of a two-hot output.
        taper: How fast its first logits fall with their bin's symlog. Above 1, the far bins of
            "two_hot" cannot sway the mean, as they otherwise do under Muon.
        norm, activation: Classes for the hidden layers.
        init: See `wn.init.variance_scaling_`.

    Shape: `(*B, input_dim)` to `(*B, bins)` two-hot logits, otherwise to `(*B)`.
    """

    taper = 0.0

    def __init__(
        self,
        input_dim: int,
        output: Output = "two_hot",
        *,
        units: int = 256,
        layers: int = 1,
        bins: int = 255,
        taper: float = 0.0,
        norm: ModuleType = RMSNorm,
        activation: ModuleType = nn.SiLU,
        init: Scheme = "normal_in",
    ) -> None:
        super().__init__()
        if output not in ("two_hot", "symlog_two_hot", "gaussian", "bernoulli"):
            raise ValueError(
                f"`output` must be two_hot, symlog_two_hot, gaussian or bernoulli; got {output!r}."
            )
        self.input_dim = input_dim
        self.output, self._binned = output, output.endswith("two_hot")
        self.mlp = DreamerMLP(
            input_dim,
            as_size(bins, "bins", 2) if self._binned else 1,
            [units] * as_size(layers, "layers", 0),
            norm=norm,
            activation=activation,
            init=init,
            scale=0.0 if self._binned else 1.0,
        )
        self.taper = taper
        self._taper_logits()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._taper_logits()

    @torch.no_grad()
    def _taper_logits(self) -> None:
        if self.taper and self._binned:
            bias = self.mlp.model[-1].get_parameter("bias")
            bias.copy_(-self.taper * two_hot_bins(len(bias), "symlog").abs())

    def forward(self, features: Tensor) -> Tensor:
        y = self.mlp(features)
        return y if self._binned else y.squeeze(-1)

    def predict(self, features: Tensor) -> TwoHot | Regression | Bernoulli:
        """A distribution over `(*B)` values, with `.mean`, `.mode` and `.loss(target)`."""
        y = self(features)
        if self._binned:
            return self.two_hot(y, "raw" if self.output == "two_hot" else "symlog")
        return Regression(y, gaussian=True) if self.output == "gaussian" else Bernoulli(y)

    def extra_repr(self) -> str:
        return f"output={self.output!r}"
