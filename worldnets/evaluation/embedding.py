"""What an embedding holds. Its prediction error alone says little, since collapse lowers that."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

_WIDEST = 512  # wider features go through a random projection
_RIDGES = 1e-6, 1e-4, 1e-2, 1.0, 100.0


class Embedding(NamedTuple):
    """Of the features that a model inferred on held-out steps."""

    spread: float
    """The root of the mean variance of its dimensions."""
    magnitude: float
    """The root of its mean square."""
    rank: float
    """Its effective rank: the exponential of the entropy of its singular values."""
    probes: dict[str, dict[str, float]]
    """For each vector in the data, the fraction of its variance that a linear map misses: from
    the inferred features, as "reconstruction", and from the imagined ones, as "prediction"."""

    @property
    def has_collapsed(self) -> bool:
        """Whether all observations look nearly alike."""
        return self.spread < max(0.02 * self.magnitude, 1e-3)

    def __str__(self) -> str:
        lines = [f"The embedding's spread is {self.spread:.3g}, and its rank {self.rank:.1f}."]
        lines += [
            f"A linear probe misses {errors['reconstruction']:.1%} of the variance of {name!r}, "
            f"and {errors['prediction']:.1%} from predictions."
            for name, errors in self.probes.items()
        ]
        return "\n".join(lines)


def narrowed(features: Tensor) -> Tensor:
    """`(*B, F)` on the CPU, at most `_WIDEST` wide, and with about the same mean square."""
    x, width = features.float().cpu(), features.shape[-1]
    if width <= _WIDEST:
        return x
    generator = torch.Generator().manual_seed(0)
    signs = 2 * torch.randint(2, (width,), generator=generator) - 1
    buckets = torch.randperm(width, generator=generator) % _WIDEST
    sums = x.new_zeros(*x.shape[:-1], _WIDEST).index_add_(-1, buckets, x * signs)
    return sums * (_WIDEST / width) ** 0.5


def survey(
    starts: Tensor, latents: Tensor, seen: Tensor, imagined: Tensor, vectors: Mapping[str, Tensor]
) -> Embedding:
    """From `(W, T, ...)` windows and their first steps; `imagined` stands for their last steps.

    A probe is fitted to the earlier windows, and tested on later ones that share no step with them.
    """
    rows = latents.flatten(0, 1).double().nan_to_num()
    singular = torch.linalg.svdvals(rows - rows.mean(0))
    shares = singular / singular.sum().clamp(min=1e-300)
    rank = float(torch.special.entr(shares).sum().exp())
    ahead, probes = slice(-imagined.shape[1], None), {}
    early, test = _apart(starts, starts.argsort(), seen.shape[1], 0.5)
    fit, check = _apart(starts, early, seen.shape[1], 0.75)
    has_enough = min(len(starts[part].unique()) for part in (fit, check, test)) >= 2
    for name, values in vectors.items() if has_enough else ():
        values = values.reshape(*values.shape[:2], -1).double()
        if not (deviation := values.flatten(0, 1).std(0)).any():
            continue
        truth = values[..., deviation > 0] / deviation[deviation > 0]
        errors = [
            _ridge(seen[fit], truth[fit], k).error(seen[check], truth[check]) for k in _RIDGES
        ]
        guess = _ridge(seen[early], truth[early], _RIDGES[errors.index(min(errors))])
        pairs = {"reconstruction": seen[test, ahead], "prediction": imagined[test]}
        probes[name] = {k: guess.error(x, truth[test, ahead]) for k, x in pairs.items()}
    spread, magnitude = rows.var(0, correction=0).mean().sqrt(), rows.square().mean().sqrt()
    return Embedding(float(spread), float(magnitude), rank, probes)


def _apart(starts: Tensor, order: Tensor, length: int, share: float) -> tuple[Tensor, Tensor]:
    """The first `share` of the windows in `order`, and those that begin after all of these end."""
    early = order[: math.ceil(share * len(order))]
    return early, order[starts[order] >= starts[early[-1]] + length]


class _Linear(NamedTuple):
    centre: Tensor
    weight: Tensor
    bias: Tensor

    def error(self, x: Tensor, y: Tensor) -> float:
        return float(((x.double() - self.centre) @ self.weight + self.bias - y).square().mean())


def _ridge(x: Tensor, y: Tensor, penalty: float) -> _Linear:
    inputs, targets = (z.flatten(0, 1).double().nan_to_num() for z in (x, y))
    centred = inputs - inputs.mean(0)
    gram = centred.T @ centred
    ridge = (penalty * gram.diagonal().mean() + 1e-12) * torch.eye(len(gram))
    weight = torch.linalg.solve(gram + ridge, centred.T @ targets)
    return _Linear(inputs.mean(0), weight, targets.mean(0))
