"""Distributions over actions, in the environment's own units and structure."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from worldnets._base.tensors import Array, violated
from worldnets.distributions.discrete import Categorical
from worldnets.distributions.events import as_value, per_element, sum_event
from worldnets.distributions.gaussian import HALF_LOG_2PI, DiagGaussian
from worldnets.distributions.regression import Scaling
from worldnets.spaces import Schema, Vector
from worldnets.spaces.values import torch_dtype

_IMAGINING = ContextVar("imagining", default=False)


def _bounds(spec: Vector, like: Tensor) -> tuple[Tensor, Tensor]:
    return per_element(spec, spec.low, like), per_element(spec, spec.high, like)


def _widest(x: Tensor) -> Tensor:
    return x.float() if x.is_mps else x.double()


def clip_to(spec: Vector, x: Tensor) -> Tensor:
    """Floats `(*B, *spec.shape)`, within the spec's bounds and in its dtype."""
    dtype = torch_dtype(spec)
    if dtype.is_floating_point:
        # First the cast, since rounding afterwards could cross a bound.
        x = _widest(x) if dtype == torch.float64 else x.to(dtype)
        return x.clamp(*_bounds(spec, x))
    x = _widest(x)
    low, high = _bounds(spec, x)
    return Scaling(dtype).cast(x.clamp(low.ceil(), high.floor()))


def _log_ndtr(z: Tensor) -> Tensor:
    """The logarithm of the normal's distribution function. Apple's MPS has no kernel for it."""
    near, far = z.clamp(min=-10), z.clamp(max=-10)
    series = torch.log1p(far**-2 * (3 * far**-2 * (1 - 5 * far**-2) - 1))
    asymptote = series - 0.5 * far.square() - (-far).log() - HALF_LOG_2PI
    return torch.where(z > -10, (0.5 * torch.erfc(-near / math.sqrt(2))).log(), asymptote)


@contextmanager
def imagining() -> Iterator[None]:
    """Within the block, a policy that is NaN is no error: it reaches the loss, as NaN."""
    if torch.compiler.is_compiling():
        yield
        return
    token = _IMAGINING.set(True)
    try:
        yield
    finally:
        _IMAGINING.reset(token)


@dataclass(frozen=True, eq=False)
class ClippedGaussian:
    """Independent normals `(*B, *spec.shape)`, whose draws are clipped to the bounds of `spec`.

    `mean`, `std` and `entropy` are those before clipping.
    """

    mean: Tensor
    std: Tensor
    spec: Vector

    @property
    def base(self) -> DiagGaussian:
        """The distribution before clipping."""
        return DiagGaussian(self.mean, self.std, event_dims=len(self.spec.shape))

    @property
    def mode(self) -> Tensor:
        """`mean`, within the bounds and in the space's dtype."""
        return clip_to(self.spec, self.mean)

    def sample(self, generator: torch.Generator | None = None) -> Tensor:
        """One reparameterised draw, within the bounds and in the space's dtype."""
        return clip_to(self.spec, self.base.sample(generator))

    def log_prob(self, value: Array) -> Tensor:
        """`(*B, *spec.shape)` to `(*B)`: the normal's density, but exactly on a bound its tail."""
        value = as_value(value, self.mean, tuple(self.mean.shape))
        each = DiagGaussian(self.mean, self.std, event_dims=0).log_prob(value)
        value = value if value.is_floating_point() else _widest(value)
        lowest, highest = (value == bound for bound in _bounds(self.spec, value))
        z = (value.to(each.dtype) - self.mean) / self.std
        log_ndtr = _log_ndtr if z.is_mps else torch.special.log_ndtr
        tail = log_ndtr(torch.where(lowest, z, torch.where(highest, -z, 0)))
        each = torch.where(lowest | highest, torch.where(lowest & highest, 0, tail), each)
        return sum_event(each, len(self.spec.shape))

    def entropy(self) -> Tensor:
        """`(*B)`, in nats."""
        return self.base.entropy()


@dataclass(frozen=True, eq=False)
class Policy:
    """Independent distributions, one per key of an action space. `Actor.predict` makes it.

    Acting on one that is NaN is an error. Inside `rollout`, or with `clip=False`, it is not.

    Attributes:
        space: The action space.
        parts: By key ("arm/grip", or "" for a bare space), a `Categorical` with `.logits` and
            `.probs`, or a `ClippedGaussian` with `.mean` and `.std`.
    """

    space: Schema
    parts: Mapping[str, Categorical | ClippedGaussian]

    @property
    def mode(self) -> Any:
        """The likeliest action, as the environment takes it."""
        self._refuse_nan()
        return self.space.unflatten({key: part.mode for key, part in self.parts.items()})

    def sample(self, generator: torch.Generator | None = None, *, clip: bool = True) -> Any:
        """One draw, as the environment takes it. Gradients reach the continuous parts.

        With `clip=False` those stay plain normal draws, as in DreamerV3's imagination.
        """
        if clip:
            self._refuse_nan()
        draws = {
            key: (part if clip or isinstance(part, Categorical) else part.base).sample(generator)
            for key, part in self.parts.items()
        }
        return self.space.unflatten(draws)

    def clipped(self, action: object) -> Any:
        """A draw with `clip=False`, brought within the bounds."""
        leaves = self.space.flatten(action)
        for key, part in self.parts.items():
            if isinstance(part, ClippedGaussian):
                leaves[key] = leaves[key].clamp(*_bounds(part.spec, part.mean))
        return self.space.unflatten(leaves)

    def _refuse_nan(self) -> None:
        """A draw from NaN would look like any other action."""
        if torch.compiler.is_compiling() or _IMAGINING.get():
            return
        for key, part in self.parts.items():
            values = part.probs if isinstance(part, Categorical) else part.mean + part.std
            message = f"The policy's {self.space.label(key)} is NaN"
            if violated(~values.isnan().any(), message):
                raise ValueError(
                    f"{message}. Check the observation, the state and the weights for values that "
                    "are not finite."
                )

    def log_prob(self, action: object) -> Tensor:
        """`(*B)`, summed over the keys. For REINFORCE, pass an action that has no graph.

        A value exactly on a bound gets the probability of being clipped to it, and any other the
        normal's density. So clipped and unclipped draws both give unbiased policy gradients.
        """
        leaves, _ = self.space.tensors(action)
        first, *others = (part.log_prob(leaves[key]) for key, part in self.parts.items())
        return sum(others, first)

    def entropy(self) -> Tensor:
        """`(*B)`, in nats, summed over the keys. Clipping is left out of account."""
        first, *others = (part.entropy() for part in self.parts.values())
        return sum(others, first)


def stack_policies(policies: Sequence[Policy], axis: int) -> Policy:
    """Policies `(*B)` of one actor as a single one, with a new batch axis."""

    def stacked(key: str, name: str, like: str) -> Tensor:
        parts = [policy.parts[key] for policy in policies]
        return torch.stack([getattr(x, name).expand_as(getattr(x, like)) for x in parts], axis)

    parts: dict[str, Categorical | ClippedGaussian] = {}
    for key, first in policies[0].parts.items():
        if isinstance(first, Categorical):
            mask = None if first.mask is None else stacked(key, "mask", "logits")
            parts[key] = replace(first, logits=stacked(key, "logits", "logits"), mask=mask)
        else:
            mean, std = (stacked(key, name, "mean") for name in ("mean", "std"))
            parts[key] = replace(first, mean=mean, std=std)
    return Policy(policies[0].space, parts)
