"""Latents: the stochastic part of a state, with its prior and posterior."""

from typing import TypedDict

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from worldnets._base.tensors import one_hot
from worldnets.distributions.discrete import Categorical
from worldnets.distributions.draws import draw_gaussian, draw_one_hot, gaussian_moments, mixed_probs
from worldnets.distributions.gaussian import DiagGaussian
from worldnets.init import Scheme
from worldnets.layers.base import Composite, as_size
from worldnets.layers.factories import ModuleType
from worldnets.layers.mlp import DreamerMLP, Style
from worldnets.layers.norm import RMSNorm
from worldnets.models.dreamer.dynamics.protocol import LatentDistribution


class Networks(Style, total=False):
    """The keywords of `Latent`."""

    hidden: int
    prior_layers: int
    posterior_layers: int
    posterior_reads_deter: bool


class Source(TypedDict, total=False):
    """Where noise comes from."""

    device: torch.device
    dtype: torch.dtype
    generator: torch.Generator


class Latent(Composite):
    """Two MLPs that give a distribution's parameters: from deter, and from [deter, embedding].

    A subclass supplies `distribution` and `draw`, and `noise` unless that is a standard normal.

    Args:
        deter_dim, embed_dim: The widths of the inputs.
        stoch_dim: The width of a draw.
        param_shape: The shape of the parameters of one step.
        hidden, prior_layers, posterior_layers: Of the MLPs.
        posterior_reads_deter: False gives it the embedding alone, for `ParallelDynamics`.
        norm, activation: Classes for their hidden layers.
        init: See `wn.init.variance_scaling_`.
    """

    def __init__(
        self,
        deter_dim: int,
        embed_dim: int,
        stoch_dim: int,
        param_shape: tuple[int, ...],
        *,
        hidden: int = 256,
        prior_layers: int = 2,
        posterior_layers: int = 1,
        posterior_reads_deter: bool = True,
        norm: ModuleType = RMSNorm,
        activation: ModuleType = nn.SiLU,
        init: Scheme = "normal_in",
    ) -> None:
        super().__init__()
        self.deter_dim, self.embed_dim, self.stoch_dim = deter_dim, embed_dim, stoch_dim
        self.param_shape, self.posterior_reads_deter = tuple(param_shape), posterior_reads_deter
        width = torch.Size(param_shape).numel()
        style = Style(norm=norm, activation=activation, init=init)
        self.prior_net = DreamerMLP(deter_dim, width, [hidden] * prior_layers, **style)
        self.posterior_net = DreamerMLP(
            deter_dim * posterior_reads_deter + embed_dim,
            width,
            [hidden] * posterior_layers,
            **style,
        )

    def forward(self, deter: Tensor, embed: Tensor) -> tuple[Tensor, Tensor]:
        """The prior's and the posterior's parameters."""
        return self.prior(deter), self.posterior(deter, embed)

    def prior(self, deter: Tensor) -> Tensor:
        """`(*B, deter_dim)` to parameters `(*B, *param_shape)`."""
        return self.prior_net(deter).unflatten(-1, self.param_shape)

    def posterior(self, deter: Tensor, embed: Tensor) -> Tensor:
        """With `embed` `(*B, embed_dim)`, to parameters `(*B, *param_shape)`."""
        x = torch.cat((deter, embed), -1) if self.posterior_reads_deter else embed
        return self.posterior_net(x).unflatten(-1, self.param_shape)

    def distribution(self, params: Tensor) -> LatentDistribution:
        """The distribution of these parameters, whose `kl` gives `(*B)`."""
        raise NotImplementedError(f"{type(self).__name__} must define `distribution`.")

    def noise(self, lead: tuple[int, ...], **source: Unpack[Source]) -> Tensor:
        """What `draw` needs for `(*lead)` draws; `source` is `device`, `dtype` and `generator`."""
        return torch.randn(*lead, self.stoch_dim, **source)

    def draw(self, params: Tensor, noise: Tensor | None) -> Tensor:
        """A differentiable sample `(*B, stoch_dim)`, or for `noise=None` the mode."""
        raise NotImplementedError(f"{type(self).__name__} must define `draw`.")


class CategoricalLatent(Latent):
    """`groups` one-hot choices among `classes`, with straight-through gradients (V2, V3).

    Its parameters are logits `(*B, groups, classes)`, before the share `unimix` is spread evenly.
    Other keywords are those of `Latent`.
    """

    def __init__(
        self,
        deter_dim: int,
        embed_dim: int,
        groups: int = 32,
        classes: int = 32,
        *,
        unimix: float = 0.01,
        **networks: Unpack[Networks],
    ) -> None:
        shape = as_size(groups, "groups"), as_size(classes, "classes")
        if not 0 <= unimix <= 1:
            raise ValueError(f"`unimix` is a share from 0 to 1, got {unimix}.")
        super().__init__(deter_dim, embed_dim, groups * classes, shape, **networks)
        self.unimix = unimix

    def distribution(self, params: Tensor) -> Categorical:
        return Categorical(params, unimix=self.unimix, event_dims=1)

    def noise(self, lead: tuple[int, ...], **source: Unpack[Source]) -> Tensor:
        return torch.rand(*lead, self.param_shape[0], **source)

    def draw(self, params: Tensor, noise: Tensor | None) -> Tensor:
        return draw_one_hot(params, noise, self.unimix).flatten(-2)


class GumbelLatent(CategoricalLatent):
    """R2-Dreamer's: the even share enters only the draws, whose gradient is a Gumbel softmax's."""

    def distribution(self, params: Tensor) -> Categorical:
        return Categorical(params, event_dims=1)

    def noise(self, lead: tuple[int, ...], **source: Unpack[Source]) -> Tensor:
        return -(-torch.rand(*lead, self.stoch_dim, **source).clamp(min=1e-20).log()).log()

    def draw(self, params: Tensor, noise: Tensor | None) -> Tensor:
        soft = mixed_probs(params, self.unimix)
        if noise is not None:
            soft = (soft.log() + noise.unflatten(-1, self.param_shape)).softmax(-1)
        hard = one_hot(soft.argmax(-1), self.param_shape[1], soft.dtype)
        return (hard + (soft - soft.detach())).flatten(-2)


class GaussianLatent(Latent):
    """A diagonal Gaussian of `stoch_dim` values (V1).

    Its parameters are `(*B, 2, stoch_dim)`: the mean, and the deviation before softplus and
    `min_std`. Other keywords are those of `Latent`.
    """

    def __init__(
        self,
        deter_dim: int,
        embed_dim: int,
        stoch_dim: int = 30,
        *,
        min_std: float = 0.1,
        **networks: Unpack[Networks],
    ) -> None:
        shape = 2, as_size(stoch_dim, "stoch_dim")
        super().__init__(deter_dim, embed_dim, stoch_dim, shape, **networks)
        self.min_std = min_std

    def distribution(self, params: Tensor) -> DiagGaussian:
        return DiagGaussian(*gaussian_moments(params, self.min_std))

    def draw(self, params: Tensor, noise: Tensor | None) -> Tensor:
        return draw_gaussian(params, noise, self.min_std)
