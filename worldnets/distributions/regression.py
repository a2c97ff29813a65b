"""Predictions of real numbers, reported in the data's own units."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from worldnets._base.tensors import Array
from worldnets.distributions.events import as_value, per_element, sum_event
from worldnets.distributions.gaussian import HALF_LOG_2PI
from worldnets.functional import (
    symexp,
    symlog,
    two_hot_bins,
    two_hot_mean,
    two_hot_neighbours,
    upcast,
)
from worldnets.spaces import Vector


class Scaling(NamedTuple):  # torch.compile cannot trace a dataclass as a default argument
    """The one map between a key's own units and the network's, used in both directions."""

    dtype: torch.dtype = torch.float32
    high: int | None = None  # set for pixels, which run from 0 to `high`
    symlog: bool = False
    standard: Vector | None = None  # whose mean and deviation come before symlog

    def _moments(self, spec: Vector, like: Tensor) -> tuple[Tensor, Tensor]:
        return per_element(spec, spec.mean, like), per_element(spec, spec.std, like)

    def encode(self, raw: Tensor, dtype: torch.dtype) -> Tensor:
        """Data units to network units, in `dtype`."""
        if self.high is not None:
            if raw.is_floating_point():
                raise ValueError(f"Expected uint8 pixels, got {raw.dtype}; pass them unscaled.")
            return raw.to(torch.promote_types(dtype, torch.float32)).div_(self.high).to(dtype)
        if dtype == torch.float64:
            raw = raw.double()
        if self.standard is not None:
            mean, std = self._moments(self.standard, upcast(raw))
            raw = (raw - mean) / std
        return (symlog(upcast(raw)) if self.symlog else raw).to(dtype)

    def decode(self, x: Tensor) -> Tensor:
        """Network units to data units, as floats."""
        if self.high is not None:
            return x * self.high
        x = symexp(x) if self.symlog else x
        if self.standard is None:
            return x
        mean, std = self._moments(self.standard, x)
        return mean + std * x

    def cast(self, x: Tensor) -> Tensor:
        """Floats in data units to the data's kind of dtype."""
        if self.dtype.is_floating_point:
            return x
        limits = torch.iinfo(self.dtype)
        # The largest int32 or int64 is not a float32, and rounding it up would overflow.
        top = limits.max if limits.bits <= 16 else limits.max - (limits.max >> 23)
        return x.round().clamp(limits.min, self.high or top).to(self.dtype)


@dataclass(frozen=True, eq=False)
class Regression:
    """A point prediction, trained by squared error in the network's units.

    Args:
        prediction: `(*B, *event)`, in the network's units.
        scaling: How those relate to the data's.
        event_dims: How many trailing axes the loss sums over.
        gaussian: Use a unit Gaussian's negative log-likelihood, as DreamerV1 and V2 do: half the
            squared error, plus a constant.
    """

    prediction: Tensor
    scaling: Scaling = Scaling()  # noqa: RUF009 (immutable)
    _: KW_ONLY
    event_dims: int = 0
    gaussian: bool = False

    @property
    def mean(self) -> Tensor:
        """The prediction as floats in the data's units: 0 to 255 for pixels."""
        return self.scaling.decode(upcast(self.prediction))

    @property
    def mode(self) -> Tensor:
        """`mean`, rounded and clipped if the data are integers."""
        return self.scaling.cast(self.mean)

    def loss(self, target: Array) -> Tensor:
        """Raw `(*B, *event)` data to `(*B)`."""
        prediction = upcast(self.prediction)
        target = as_value(target, prediction, tuple(prediction.shape))
        error = prediction - self.scaling.encode(target, prediction.dtype)
        each = error * error
        return sum_event(0.5 * each + HALF_LOG_2PI if self.gaussian else each, self.event_dims)


@dataclass(frozen=True, eq=False)
class TwoHot:
    """A scalar `(*B)`, as `logits` `(*B, bins)` over `two_hot_bins(bins, space, limit)`.

    With `space="raw"` (DreamerV3, Nature) weights and mean are linear in the value itself; with
    "symlog" (DreamerV3 of 2023, TD-MPC2) in its symlog.

    >>> TwoHot(torch.zeros(255)).mean
    tensor(0.)
    """

    logits: Tensor
    space: Literal["raw", "symlog"] = "raw"
    limit: float = 20.0

    def _bins(self, logits: Tensor) -> Tensor:
        count = logits.shape[-1]
        return two_hot_bins(count, self.space, self.limit, device=logits.device, dtype=logits.dtype)

    @property
    def mean(self) -> Tensor:
        """`(*B)`, in the data's units."""
        logits = upcast(self.logits)
        mean = self._mean_of(logits)
        return symexp(mean) if self.space == "symlog" else mean

    @property
    def mode(self) -> Tensor:
        """The point prediction, which is `mean`: a single bin would be too coarse."""
        return self.mean

    def loss(self, target: Array) -> Tensor:
        """The cross-entropy against the two-hot code of `target` `(*B)`, which is held fixed."""
        return self._summed_loss(target)

    def _summed_loss(self, *targets: Array) -> Tensor:
        """The sum of `loss` on each of `targets`, which share one softmax."""
        logits, lead = upcast(self.logits), tuple(self.logits.shape[:-1])
        values = [as_value(x, logits, lead).detach().to(logits.dtype).expand(lead) for x in targets]
        target = torch.stack(values, -1)
        target = symlog(target) if self.space == "symlog" else target
        index, weights = (x.flatten(-2) for x in two_hot_neighbours(target, self._bins(logits)))
        return self._cross_entropy(logits, index, weights)

    def _mean_of(self, logits: Tensor) -> Tensor:
        return two_hot_mean(logits.softmax(-1), self._bins(logits))

    @staticmethod
    def _cross_entropy(logits: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        return -(logits.log_softmax(-1).gather(-1, index) * weights).sum(-1)

    def log_prob(self, value: Array) -> Tensor:
        """The negative of `loss`."""
        return -self.loss(value)
