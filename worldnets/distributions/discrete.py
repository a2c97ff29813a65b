"""Distributions over choices."""

import math
from dataclasses import KW_ONLY, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from worldnets._base.tensors import Array, check_range, noise_like
from worldnets.distributions.draws import draw_index, mixed_probs
from worldnets.distributions.events import as_value, check_family, sum_event
from worldnets.functional import upcast


@dataclass(frozen=True, eq=False)
class Categorical:
    """Choices among K classes; values are indices `(*B, *event)`.

    Args:
        logits: `(*B, *event, K)`, unnormalised.
        mask: Bool, broadcast against `logits`; False makes a class impossible, whatever `unimix`.
            Every row must allow a class.
        unimix: The share of probability that is spread evenly over the allowed classes.
        event_dims: How many axes before K hold independent choices that are summed over.
        start: The value of class 0.
        dtype: Of `mode` and `sample`.

    >>> Categorical(torch.zeros(3), mask=torch.tensor([True, False, True])).probs
    tensor([0.5000, 0.0000, 0.5000])
    """

    logits: Tensor
    mask: Tensor | None = None
    _: KW_ONLY
    unimix: float = 0.0
    event_dims: int = 0
    start: Tensor | int = 0
    dtype: torch.dtype = torch.int64

    def __post_init__(self) -> None:
        if not 0 <= self.unimix <= 1:
            raise ValueError(f"`unimix` is a share from 0 to 1, got {self.unimix}.")
        if self.mask is not None:
            if self.mask.dtype != torch.bool or self.mask.shape[-1:] != self.logits.shape[-1:]:
                raise ValueError(
                    f"`mask` must be bool with shape (..., {self.logits.shape[-1]}), True where "
                    f"allowed; got {self.mask.dtype} {tuple(self.mask.shape)}."
                )
            label, allowed = "The count of allowed classes in `mask`", "at least 1 in every row"
            check_range(self.mask.sum(-1) - 1, self.mask.shape[-1], label, allowed)

    def _masked_logits(self) -> Tensor:
        logits = upcast(self.logits)
        return logits if self.mask is None else torch.where(self.mask, logits, -math.inf)

    @property
    def probs(self) -> Tensor:
        """`(*B, *event, K)`, after masking and mixing."""
        if self.mask is None:
            return mixed_probs(self.logits, self.unimix)
        probs = self._masked_logits().softmax(-1)
        allowed = self.mask.to(probs.dtype)
        return probs * (1 - self.unimix) + self.unimix * allowed / allowed.sum(-1, keepdim=True)

    @property
    def log_probs(self) -> Tensor:
        """The logarithm of `probs`."""
        if not self.unimix:
            return self._masked_logits().log_softmax(-1)
        if self.mask is None:
            return self.probs.log()
        return torch.where(self.mask, torch.where(self.mask, self.probs, 1).log(), -math.inf)

    @property
    def mode(self) -> Tensor:
        """The likeliest value."""
        return (self._masked_logits().argmax(-1) + self.start).to(self.dtype)

    @property
    def mean(self) -> Tensor:
        """The expected value, as a float."""
        probs = self.probs
        return (probs * torch.arange(probs.shape[-1], device=probs.device)).sum(-1) + self.start

    def sample(self, generator: torch.Generator | None = None) -> Tensor:
        """One draw, shaped like `mode`."""
        probs = self.probs
        noise = noise_like(torch.rand, probs[..., 0], generator)
        return (draw_index(probs, noise) + self.start).to(self.dtype)

    def log_prob(self, value: Array) -> Tensor:
        """`(*B, *event)` integer values to `(*B)`."""
        log_probs = self.log_probs
        value = as_value(value, log_probs, tuple(log_probs.shape[:-1]))
        if value.is_floating_point():
            raise ValueError(f"Expected integer indices, got {value.dtype}; use `.long()`.")
        index, count = value.long() - self.start, log_probs.shape[-1]
        check_range(index, count, "The categorical value", f"one of {count} classes")
        log_probs, index = torch.broadcast_tensors(log_probs, index[..., None])
        return sum_event(log_probs.gather(-1, index[..., :1])[..., 0], self.event_dims)

    def loss(self, target: Array) -> Tensor:
        """The cross-entropy, `(*B)`."""
        return -self.log_prob(target)

    def _expect(self, values: Tensor) -> Tensor:
        probs = self.probs
        return sum_event(probs * torch.where(probs > 0, values, 0), self.event_dims + 1)

    def entropy(self) -> Tensor:
        """`(*B)`, in nats."""
        return -self._expect(self.log_probs)

    def kl(self, other: "Categorical") -> Tensor:
        """KL(self, other), `(*B)`."""
        check_family(self, other)
        own, theirs = self.logits.shape[-1], other.logits.shape[-1]
        if own != theirs:
            raise ValueError(f"KL needs the same classes, got {own} and {theirs} classes.")
        return self._expect(self.log_probs - other.log_probs)


@dataclass(frozen=True, eq=False)
class Bernoulli:
    """Independent flags with `logits` `(*B, *event)`; the last `event_dims` axes are summed."""

    logits: Tensor
    _: KW_ONLY
    event_dims: int = 0

    @property
    def mode(self) -> Tensor:
        """Bool; False at a logit of 0."""
        return self.logits > 0

    @property
    def mean(self) -> Tensor:
        """The probability of True."""
        return upcast(self.logits).sigmoid()

    def sample(self, generator: torch.Generator | None = None) -> Tensor:
        """One bool draw."""
        return torch.bernoulli(self.mean.detach(), generator=generator).bool()

    def log_prob(self, value: Array) -> Tensor:
        """`(*B, *event)` to `(*B)`. A value between 0 and 1 is a soft target."""
        logits = upcast(self.logits)
        largest = torch.finfo(torch.float32).max
        logits = logits.clamp(-largest, largest)  # 0 times an infinite logit would be NaN
        value = as_value(value, logits, tuple(logits.shape)).to(logits.dtype)
        each = value * F.logsigmoid(logits) + (1 - value) * F.logsigmoid(-logits)
        return sum_event(each, self.event_dims)

    def loss(self, target: Array) -> Tensor:
        """The binary cross-entropy, `(*B)`."""
        return -self.log_prob(target)

    def entropy(self) -> Tensor:
        """`(*B)`, in nats."""
        return self.loss(self.mean)

    def kl(self, other: "Bernoulli") -> Tensor:
        """KL(self, other), `(*B)`."""
        check_family(self, other)
        return other.loss(self.mean) - self.entropy()
