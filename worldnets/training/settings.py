"""What an update reads on Python's side, and a CUDA graph would therefore fix for good."""

import dataclasses
import gc
from argparse import Namespace
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableSequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from worldnets._base.private import pytree
from worldnets._base.tensors import has_own_memory

Path = tuple[Hashable, ...]
Parts = Iterable[tuple[Hashable, object]]
_SIMPLE = {bool, int, float, str, type(None)}


class Usage(TorchFunctionMode):
    """Within the block, notes the tensors and the generators that torch's functions are given."""

    def __init__(self) -> None:
        super().__init__()
        self.tensor_ids: set[int] = set()
        self.generators: set[torch.Generator] = set()

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Iterable[type],
        args: tuple[object, ...] = (),
        keywords: Mapping[str, object] | None = None,
    ) -> object:
        for x in pytree.tree_leaves((args, keywords)):
            if isinstance(x, Tensor):
                self.tensor_ids.add(id(x))
            elif isinstance(x, torch.Generator):
                self.generators.add(x)
        return function(*args, **keywords or {})

    def modules(self) -> list[nn.Module]:
        """The outermost modules that hold a noted tensor."""
        # A tensor does not know its module, nor a module its parent, but the collector knows all.
        alive = [x for x in gc.get_objects() if issubclass(type(x), nn.Module)]
        holders = [x for x in alive if "_modules" in vars(x) and self._uses(x)]
        inner = {id(child) for holder in holders for child in holder.children()}
        return [holder for holder in holders if id(holder) not in inner]

    def _uses(self, module: nn.Module) -> bool:
        return not self.tensor_ids.isdisjoint(map(id, (*module.parameters(), *module.buffers())))


class Memory(NamedTuple):
    """What a graph fixes of a tensor. Its values are read anew each time."""

    address: int
    requires_grad: bool


def read_settings(owners: Iterable[object]) -> dict[Path, object]:
    """Every value within these modules and optimisers, under the names that lead to it."""
    found: dict[Path, object] = {}
    for index, owner in enumerate(owners):
        parts = _parts(owner) or vars(owner).items()
        _read(parts, (index, type(owner).__name__), found, (id(owner),))
    return found


def _read(parts: Parts, path: Path, found: dict[Path, object], above: tuple[int, ...]) -> None:
    for name, value in parts:
        if type(value) in _SIMPLE:
            found[(*path, name)] = value
        elif isinstance(value, dict) and not value:  # most are: a module's tables of hooks
            continue
        elif (inner := _parts(value)) is None:
            found[(*path, name)] = _comparable(value)
        elif id(value) not in above:
            _read(inner, (*path, name), found, (*above, id(value)))


def _parts(value: object) -> Parts | None:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple | MutableSequence):
        return enumerate(value)
    holds_settings = isinstance(value, nn.Module | Optimizer | Namespace | SimpleNamespace)
    if holds_settings or dataclasses.is_dataclass(type(value)):
        return getattr(value, "__dict__", {}).items()
    return None


def _comparable(value: object) -> object:
    if isinstance(value, Tensor):
        return Memory(value.data_ptr() if has_own_memory(value) else id(value), value.requires_grad)
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return frozenset(value) if isinstance(value, set) else value


def changed(before: dict[Path, object], after: dict[Path, object]) -> list[str]:
    """The names of the values, tensors aside, that differ between two readings."""
    paths = [
        path
        for path, value in (before | after).items()
        if not isinstance(value, Memory) and [before.get(path)] != [after.get(path)]
    ]
    return [".".join(str(name) for name in path[1:] if name != "_modules") for path in paths]
