"""Splitting a batch of distributions, and putting one together."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from worldnets.distributions.activated import ActivatedGaussian
from worldnets.distributions.discrete import Bernoulli, Categorical
from worldnets.distributions.gaussian import DiagGaussian
from worldnets.distributions.regression import Regression, TwoHot

D = TypeVar("D")

# The fields that have batch axes, and how many axes they have after the event's.
_LAYOUTS: dict[type, tuple[tuple[str, ...], int]] = {
    Categorical: (("logits", "mask"), 1),
    Bernoulli: (("logits",), 0),
    DiagGaussian: (("mean", "std"), 0),
    ActivatedGaussian: (("loc", "scale"), 0),
    Regression: (("prediction",), 0),
    TwoHot: (("logits",), 1),
}


def _batched(dist: Any) -> tuple[dict[str, Tensor], int]:
    """The batched fields, broadcast to one shape, and the number of batch axes."""
    for kind, (fields, extra) in _LAYOUTS.items():
        if isinstance(dist, kind):
            names = [name for name in fields if getattr(dist, name) is not None]
            tensors = torch.broadcast_tensors(*(getattr(dist, name) for name in names))
            batch_dims = tensors[0].dim() - extra - getattr(dist, "event_dims", 0)
            return dict(zip(names, tensors, strict=True)), batch_dims
    raise TypeError(f"Expected one of wn.distributions, got {type(dist).__name__}.")


def _axis(dim: int, count: int) -> int:
    if not -count <= dim < count:
        raise ValueError(f"`dim` must name one of the {count} batch axes, got {dim}.")
    return dim % count


def _replace(dist: Any, tensors: dict[str, Tensor]) -> Any:
    return dataclasses.replace(dist, **tensors)


def split(distribution: D, dim: int = 0) -> list[D]:
    """One distribution per index of batch axis `dim`, like `torch.unbind`. Gradients are kept.

    >>> pieces = split(DiagGaussian(torch.zeros(4, 3), torch.ones(3)))
    >>> len(pieces), merge(pieces).std.shape
    (4, torch.Size([4, 3]))
    """
    tensors, batch_dims = _batched(distribution)
    rows = zip(*(x.unbind(_axis(dim, batch_dims)) for x in tensors.values()), strict=True)
    return [_replace(distribution, dict(zip(tensors, row, strict=True))) for row in rows]


def merge(distributions: Iterable[D], dim: int = 0) -> D:
    """The inverse of `split`, like `torch.stack`. All must share their family and options."""
    items: list[Any] = list(distributions)
    if not items:
        raise ValueError("Got no distributions to merge; give at least one.")
    if any(getattr(item, "mask", None) is not None for item in items):
        items = [_with_mask(item) for item in items]
    first, (shared, batch_dims) = items[0], _batched(items[0])
    options = [field.name for field in dataclasses.fields(first) if field.name not in shared]
    name, rows = next(iter(shared)), []
    for index, item in enumerate(items):
        if not (isinstance(item, type(first)) or isinstance(first, type(item))):
            raise TypeError(f"Cannot merge a {type(first).__name__} with a {type(item).__name__}.")
        rows.append(_batched(item)[0])
        pairs = {"shape": (tuple(shared[name].shape), tuple(rows[-1][name].shape))}
        pairs |= {option: (getattr(first, option), getattr(item, option)) for option in options}
        for option, (wanted, found) in pairs.items():
            if wanted is not found and not torch.as_tensor(wanted == found).all():
                raise ValueError(
                    f"Cannot merge: the {option} of item {index} is {found}, not {wanted}."
                )
    axis = _axis(dim, batch_dims + 1)
    return _replace(first, {key: torch.stack([row[key] for row in rows], axis) for key in shared})


def _with_mask(dist: Any) -> Any:
    if not isinstance(dist, Categorical) or dist.mask is not None:
        return dist
    return _replace(dist, {"mask": torch.ones_like(dist.logits, dtype=torch.bool)})
