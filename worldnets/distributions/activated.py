"""A Gaussian squashed into a bounded range."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from worldnets._base.tensors import Array
from worldnets.distributions.events import as_value, check_family, sum_event
from worldnets.distributions.gaussian import DiagGaussian
from worldnets.functional import upcast

_NODES = 65
_ROUNDING = 1e-5  # how far beyond a bound a value may lie and still count as on it


@dataclass(frozen=True, eq=False)
class ActivatedGaussian:
    """tanh(u) or sigmoid(u), for u normal with mean `loc` `(*B, *event)` and deviation `scale`.

    Values and densities are those after the activation. `log_prob`, `entropy` and `kl` are summed
    over the last `event_dims` axes.

    >>> dist = ActivatedGaussian(torch.tensor([40.0]), torch.ones(1))
    >>> dist.mode, dist.log_prob(torch.ones(1)).isfinite()
    (tensor([1.]), tensor(True))
    """

    loc: Tensor
    scale: Tensor
    activation: Literal["tanh", "sigmoid"] = "tanh"
    _: KW_ONLY
    event_dims: int = 1

    def __post_init__(self) -> None:
        if self.activation not in ("tanh", "sigmoid"):
            raise ValueError(f"`activation` must be 'tanh' or 'sigmoid', got {self.activation!r}.")

    @property
    def base(self) -> DiagGaussian:
        """The distribution before the activation."""
        return DiagGaussian(self.loc, self.scale, event_dims=self.event_dims)

    def _activate(self, u: Tensor) -> Tensor:
        return u.tanh() if self.activation == "tanh" else u.sigmoid()

    def _log_prob_at(self, u: Tensor) -> Tensor:
        tanh = self.activation == "tanh"
        log_slope = -2 * _log_2cosh(u if tanh else u / 2) + (math.log(4) if tanh else 0)
        return self.base.log_prob(u) - sum_event(log_slope, self.event_dims)

    def _tanh_moments(self) -> tuple[Tensor, Tensor]:
        # sigmoid(u) = (1 + tanh(u / 2)) / 2, so tanh's integrals serve both.
        loc, scale = torch.broadcast_tensors(upcast(self.loc), upcast(self.scale))
        return (loc, scale) if self.activation == "tanh" else (loc / 2, scale / 2)

    @property
    def mode(self) -> Tensor:
        """The activation of `loc`: the median, which is the usual deterministic action."""
        return self._activate(upcast(self.loc))

    @property
    def mean(self) -> Tensor:
        """The expected value, by quadrature."""
        loc, scale = self._tanh_moments()
        mean = torch.erf(loc / (1 + 2 * scale.square()).sqrt())
        mean = mean + _expect_local(lambda u: u.tanh() - u.erf(), loc, scale)
        return mean if self.activation == "tanh" else (1 + mean) / 2

    def sample(self, generator: torch.Generator | None = None) -> Tensor:
        """One reparameterised draw: gradients reach `loc` and `scale`."""
        return self._activate(self.base.sample(generator))

    def sample_and_log_prob(
        self, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """A draw and its log-density `(*B)`, which is exact even where the activation saturates."""
        u = self.base.sample(generator)
        return self._activate(u), self._log_prob_at(u)

    def log_prob(self, value: Array) -> Tensor:
        """`(*B, *event)` to `(*B)`. A bound counts as the nearest value inside it."""
        loc = self._tanh_moments()[0]
        y = as_value(value, loc, tuple(loc.shape)).to(loc.dtype)
        y = torch.broadcast_tensors(y, loc)[0]
        limits = torch.finfo(loc.dtype)
        top = 1 - limits.eps / 2
        if self.activation == "tanh":
            low, u = -1, y.clamp(-top, top).atanh()
        else:
            low, u = 0, y.clamp(limits.tiny, top).logit()
        outside = (y < low - _ROUNDING) | (y > 1 + _ROUNDING)
        return torch.where(sum_event(outside, self.event_dims) > 0, -math.inf, self._log_prob_at(u))

    def loss(self, target: Array) -> Tensor:
        """The negative log-likelihood, `(*B)`."""
        return -self.log_prob(target)

    def entropy(self) -> Tensor:
        """`(*B)`, in nats, by quadrature."""
        loc, scale = self._tanh_moments()
        expected = _mean_abs(loc, (1 + scale.square()).sqrt())
        expected = expected + _expect_local(lambda u: _log_2cosh(u) - _mean_abs(u, 1.0), loc, scale)
        log_slope = -2 * expected + (math.log(4) if self.activation == "tanh" else 0)
        return self.base.entropy() + sum_event(log_slope, self.event_dims)

    def kl(self, other: "ActivatedGaussian") -> Tensor:
        """KL(self, other), `(*B)`: that of the bases, since the activation is invertible."""
        check_family(self, other)
        if self.activation != other.activation:
            raise TypeError(
                f"KL needs one activation, got {self.activation} and {other.activation}."
            )
        return self.base.kl(other.base)


def _log_2cosh(u: Tensor) -> Tensor:
    return -F.logsigmoid(2 * u) + u


def _mean_abs(loc: Tensor, scale: Tensor | float) -> Tensor:
    """E|u| for a normal u."""
    z = loc / scale / math.sqrt(2)
    return loc * z.erf() + scale * math.sqrt(2 / math.pi) * torch.exp(-z.square())


def _expect_local(f: Callable[[Tensor], Tensor], loc: Tensor, scale: Tensor) -> Tensor:
    """E f(u) for a normal u and a smooth `f` that vanishes beyond 10.

    Callers first take off a part with a closed form. The nodes then cover only where both factors
    matter, so that the rule is as good for a deviation of 100 as for one of 0.01.
    """
    loc, scale = loc[..., None], scale[..., None]
    low, high = (((edge - loc) / scale).detach().clamp(-6.5, 6.5) for edge in (-10, 10))
    width = (high - low) / (_NODES - 1)
    z = low + width * torch.arange(_NODES, device=loc.device, dtype=loc.dtype)
    density = torch.exp(-0.5 * z.square()) / math.sqrt(2 * math.pi)
    return (f(loc + scale * z) * density * width).sum(-1)
