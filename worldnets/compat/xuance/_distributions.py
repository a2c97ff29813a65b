"""XuanCe's `set_param` distributions, each a holder of one from `worldnets.distributions`."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldnets._base.tensors import check_range
from worldnets.distributions import ActivatedGaussian, Categorical, DiagGaussian, merge, split
from worldnets.functional import upcast
from worldnets.spaces.values import Device, as_tensor

_ACTIVATIONS: dict[object, Literal["tanh", "sigmoid"] | None] = {
    **dict.fromkeys((nn.Tanh, torch.tanh, F.tanh, Tensor.tanh), "tanh"),
    **dict.fromkeys((nn.Sigmoid, torch.sigmoid, F.sigmoid, Tensor.sigmoid), "sigmoid"),
    nn.Identity: None,
}


class Distribution(ABC):
    """Build one, then call `set_param`."""

    def __init__(self) -> None:
        self.distribution: torch.distributions.Distribution | None = None

    @abstractmethod
    def set_param(self, *args: Any) -> None:
        """Set the parameters."""

    @abstractmethod
    def get_param(self) -> Tensor | tuple[Tensor | None, Tensor | None] | None:
        """The parameters."""

    @abstractmethod
    def log_prob(self, x: object) -> Tensor:
        """`(*B)`."""

    @abstractmethod
    def entropy(self) -> Tensor:
        """`(*B)`."""

    @abstractmethod
    def stochastic_sample(self) -> Tensor:
        """A draw, without gradient."""

    @abstractmethod
    def deterministic_sample(self) -> Tensor:
        """The mode."""


class _Holder(Distribution):
    def __init__(self, action_dim: int) -> None:
        super().__init__()
        self.action_dim = action_dim
        self._held: Categorical | DiagGaussian | None = None

    @property
    def _inner(self) -> Any:
        if self._held is None:
            raise RuntimeError(f"This {type(self).__name__} has no parameters; call set_param.")
        return self._held

    @abstractmethod
    def _tensors(self) -> tuple[Tensor, ...]:
        """What `_holding` takes, each `(*B, A)`."""

    @abstractmethod
    def _set_tensors(self, *tensors: Tensor) -> None: ...

    def _holding(self, *tensors: Tensor) -> "_Holder":
        twin = copy.copy(self)
        twin._set_tensors(*tensors)
        return twin

    def log_prob(self, x: object) -> Tensor:
        """`(*B)`."""
        return self._inner.log_prob(x)

    def entropy(self) -> Tensor:
        """`(*B)`."""
        return self._inner.entropy()

    def stochastic_sample(self) -> Tensor:
        """A draw, without gradient."""
        return self._inner.sample().detach()

    def deterministic_sample(self) -> Tensor:
        """The mode."""
        return self._inner.mode

    def kl_divergence(self, other: Distribution) -> Tensor:
        """KL(self, other), `(*B)`. Another family is an AssertionError, as in XuanCe."""
        if not isinstance(other, _Holder) or type(other._inner) is not type(self._inner):
            raise AssertionError(
                f"KL needs two distributions of one family, got {type(self).__name__} and "
                f"{type(other).__name__}."
            )
        return self._inner.kl(other._inner)


class CategoricalDistribution(_Holder):
    """`Categorical`. `logits` holds the normalised log-probabilities."""

    probs: Tensor | None = None
    logits: Tensor | None = None

    def set_param(self, probs: Tensor | None = None, logits: Tensor | None = None) -> None:
        """Give exactly one of the two, `(*B, A)`. A logit of -inf masks a class."""
        if probs is not None and logits is None:
            probs = upcast(probs)
            invalid = ~(probs >= 0).all(-1) | (probs.sum(-1) == 0)
            check_range(invalid.long(), 1, "`probs`", "values of 0 or more, and not all 0")
            logits = torch.where(probs > 0, torch.where(probs > 0, probs, 1).log(), -math.inf)
        elif probs is not None or logits is None:
            raise RuntimeError("Give exactly one of `probs` and `logits`.")
        self._held = Categorical(logits)
        self.probs, self.logits = self._held.probs, self._held.log_probs
        self.distribution = torch.distributions.Categorical(logits=self.logits, validate_args=False)

    def get_param(self) -> Tensor | None:
        """`logits`."""
        return self.logits

    def log_prob(self, x: object) -> Tensor:
        """`(*B)` indices, which may be stored as floats, to `(*B)`."""
        x = as_tensor(x)
        if x.is_floating_point():
            check_range((x != x.round()).long(), 1, "The action", "a whole number")
        return super().log_prob(x.long())

    def _tensors(self) -> tuple[Tensor, ...]:
        return (self._inner.logits,)

    def _set_tensors(self, *tensors: Tensor) -> None:
        self.set_param(logits=tensors[0])


class DiagGaussianDistribution(_Holder):
    """`DiagGaussian` over the last axis."""

    mu: Tensor | None = None
    std: Tensor | None = None

    def set_param(self, mu: Tensor, std: Tensor) -> None:
        """`mu` is `(*B, A)`, and the standard deviation that or `(A,)`."""
        self.distribution = torch.distributions.Normal(mu, std, validate_args=False)
        self.mu, self.std = mu, std
        self._held = DiagGaussian(mu, torch.as_tensor(std, device=mu.device))

    def get_param(self) -> tuple[Tensor | None, Tensor | None]:
        """`(mu, std)`."""
        return self.mu, self.std

    def rsample(self) -> Tensor:
        """A reparameterised draw."""
        return self._inner.sample()

    def _tensors(self) -> tuple[Tensor, ...]:
        return torch.broadcast_tensors(self._inner.mean, self._inner.std)

    def _set_tensors(self, *tensors: Tensor) -> None:
        self.set_param(*tensors)


class ActivatedDiagGaussianDistribution(DiagGaussianDistribution):
    """`ActivatedGaussian` in the two `activated_` methods; all others are before the activation.

    `activation_action` is tanh, sigmoid or the identity, as a class, an instance or a function.
    """

    def __init__(
        self,
        action_dim: int,
        activation_action: type[nn.Module] | Callable[[Tensor], Tensor],
        device: Device = None,
    ) -> None:
        super().__init__(action_dim)
        given = activation_action
        kind = type(given) if isinstance(given, nn.Module) else given
        if kind not in _ACTIVATIONS:
            raise ValueError(
                "`activation_action` must be nn.Tanh, nn.Sigmoid or nn.Identity, whose Jacobians "
                f"are known; got {given!r}. For another, apply it to `rsample()` yourself."
            )
        self.activation_fn = given() if isinstance(given, type) else given
        self.device, self._activation = device, _ACTIVATIONS[kind]

    def activated_rsample(self) -> Tensor:
        """A reparameterised draw, after the activation."""
        return self.activation_fn(self.rsample())

    def activated_rsample_and_logprob(self) -> tuple[Tensor, Tensor]:
        """That draw, and its log-density `(*B)`."""
        base = self._inner
        if self._activation is None:
            return (draw := base.sample()), base.log_prob(draw)
        return ActivatedGaussian(base.mean, base.std, self._activation).sample_and_log_prob()


def _holder(distribution: object) -> _Holder:
    if not isinstance(distribution, _Holder):
        raise NotImplementedError(
            f"Expected a categorical or Gaussian distribution, got {type(distribution).__name__}."
        )
    return distribution


def split_distributions(distribution: Distribution) -> np.ndarray:
    """An object array `(*B)` of detached distributions, with `(1, A)` logits or `(A,)` means."""
    holder = _holder(distribution)
    tensors = holder._tensors()
    *batch, width = tensors[0].shape
    item = (1, width) if isinstance(holder, CategoricalDistribution) else (width,)
    # Copies, since the pieces are stored while a shared deviation goes on being trained.
    flat = holder._holding(*(x.detach().reshape(math.prod(batch), *item).clone() for x in tensors))
    pieces = np.empty(math.prod(batch), dtype=object)
    pieces[:] = [_wrap(holder, piece) for piece in split(flat._inner)]
    return pieces.reshape(batch)


def _wrap(holder: _Holder, inner: Categorical | DiagGaussian) -> _Holder:
    tensors = (inner.logits,) if isinstance(inner, Categorical) else (inner.mean, inner.std)
    return holder._holding(*tensors)


def merge_distributions(distribution_list: object) -> Distribution:
    """The inverse of `split_distributions`. A flat list of batches is concatenated."""
    array = np.array(distribution_list, dtype=object)
    pieces = [_holder(piece) for piece in array.flat]
    kinds = {(type(piece).__name__, getattr(piece, "_activation", None)) for piece in pieces}
    if len(kinds) != 1:
        raise ValueError(f"Expected one or more distributions of one kind, got {list(kinds)}.")
    merged = _wrap(pieces[0], merge(piece._inner for piece in pieces))
    _, *batch, width = merged._tensors()[0].shape
    if batch in ([], [1]):
        shape = array.shape
    else:
        shape = (len(pieces) * batch[0], *batch[1:]) if array.ndim == 1 else (*array.shape, *batch)
    return merged._holding(*(x.reshape(*shape, width) for x in merged._tensors()))
