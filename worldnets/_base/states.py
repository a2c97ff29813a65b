"""States and other trees of tensors, whose leaves share their leading dimensions."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from worldnets._base.private import pytree

Lead = tuple[int, ...]
Tree = TypeVar("Tree")
State = Any  # a named tuple, a dict or another pytree of tensors `(*B, ...)` that has `features`


def map_tensors(function: Callable[..., Tensor], tree: Tree, *others: Tree) -> Tree:
    """`function` of each tensor of `tree`, and of those in the same place in `others`."""
    return _mapped(function, tree, *others)


def _mapped(function: Callable[..., Tensor], tree: Any, *others: Any) -> Any:
    """Tuples are walked here, since a pytree takes longer than most of what is mapped."""
    if tree is None or isinstance(tree, Tensor):
        return None if tree is None else function(tree, *others)
    kind = type(tree)
    is_plain = kind is tuple or (isinstance(tree, tuple) and hasattr(kind, "_fields"))
    if is_plain and all(type(x) is kind and len(x) == len(tree) for x in others):
        items = [_mapped(function, *xs) for xs in zip(tree, *others, strict=True)]
        return tuple(items) if kind is tuple else kind(*items)
    return pytree.tree_map(lambda *xs: None if xs[0] is None else function(*xs), tree, *others)


def features_of(state: State) -> Tensor:
    """`(*B, F)`."""
    found = (
        state.get("features") if isinstance(state, Mapping) else getattr(state, "features", None)
    )
    if not isinstance(found, Tensor) or pytree.tree_is_leaf(state):
        raise TypeError(
            "A state is a named tuple, or another pytree, of tensors that has `features`; got "
            f"{type(state).__name__}. Pass what `step` returned, or a trajectory's `last`."
        )
    return found


def lead_of(state: State) -> Lead:
    """`*B`."""
    return tuple(features_of(state).shape[:-1])


def fold(tree: Tree, lead: Lead) -> Tree:
    """Every tensor from `(*lead, ...)` to `(N, ...)`."""
    if len(lead) == 1:
        return tree
    return map_tensors(lambda x: x.reshape((math.prod(lead), *x.shape[len(lead) :])), tree)


def unfold(tree: Tree, lead: Lead) -> Tree:
    """The inverse of `fold`."""
    if len(lead) == 1:
        return tree
    return map_tensors(lambda x: x.reshape((*lead, *x.shape[1:])), tree)


def expand(tree: Tree, axis: int, count: int) -> Tree:
    """Every tensor `count` times along a new `axis`, without copying."""
    return map_tensors(
        lambda x: x.unsqueeze(axis).expand(*x.shape[:axis], count, *x.shape[axis:]), tree
    )


def stack(trees: Sequence[Tree], axis: int) -> Tree:
    """Like trees as one, along a new `axis`."""
    return map_tensors(lambda *xs: torch.stack(xs, axis), *trees)


def select(tree: Tree, *index: object) -> Tree:
    """`x[index]` of every tensor."""
    return map_tensors(lambda x: x[index], tree)


def add_time_axis(tree: Tree) -> Tree:
    """Every tensor from `(N, ...)` to `(N, 1, ...)`."""
    return map_tensors(lambda x: x[:, None], tree)


def at_time(tree: Tree, time: int | slice) -> Tree:
    """Every tensor `(N, T, ...)` at one step, or at several."""
    return map_tensors(lambda x: x[:, time], tree)


def moved(tree: Tree, device: torch.device | str | None, dtype: torch.dtype | None) -> Tree:
    """Every tensor on `device`, and those that are floats in `dtype`."""
    return map_tensors(lambda x: x.to(device, dtype if x.is_floating_point() else None), tree)
