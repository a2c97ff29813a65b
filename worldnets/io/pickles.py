"""Whole models that a release pickled. Their classes have moved, and none is imported here."""

import collections
import copyreg
import io
import pickle
import zipfile
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from worldnets import spaces
from worldnets._base import private, trees
from worldnets._base.files import refuse_pointer
from worldnets.core.saveable import KINDS, SPACES, Description

_PICKLE_STARTS = b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"
_ALLOWED: dict[tuple[str, str], object] = {
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("builtins", "set"): set,
    ("__builtin__", "set"): set,
    ("copyreg", "__newobj__"): vars(copyreg)["__newobj__"],
    ("torch", "Size"): torch.Size,
    ("torch.storage", "_load_from_bytes"): lambda x: torch.load(
        io.BytesIO(x), "cpu", weights_only=True
    ),
    **private.tensor_rebuilders(),
}


class _Inert:
    """Stands in for an instance of any other class, and only holds its attributes."""

    module = ""

    def __init__(self, *_: object, **__: object) -> None: ...

    def __setitem__(self, *_: object) -> None:
        """An optimiser's state is a `defaultdict`, which a pickle fills."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _ALLOWED.get((module, name)) or type(name, (_Inert,), {"module": module})


def is_pickle(path: Path) -> bool:
    """Whether `torch.save` or `pickle` wrote the file."""
    with open(path, "rb") as file:
        start = file.read(9)
    return start[8:] != b"{" and start.startswith((b"PK\x03\x04", *_PICKLE_STARTS))


def read(path: Path) -> dict[Any, tuple[Description, dict[str, Tensor]]]:
    """The description and the weights of each model in a dict, or of the only one under None."""
    try:
        found = _unpickled(path)
        models = found if isinstance(found, dict) else {None: found}
        return {name: (_describe(x), _weights(x)) for name, x in models.items()}
    except Exception as error:  # a damaged pickle can fail in any way
        raise ValueError(
            f"{path} is a pickle, but not a whole one of a worldnets model ({error!r}). Other "
            "files from torch.save, such as a `state_dict`, open with torch.load."
        ) from None


def read_modules(path: Path, names: Iterable[str]) -> dict[str, Tensor]:
    """The weights of some entries of a dict of pickled modules. No class is imported."""
    open(path, "rb").close()  # for Python's own errors about a missing file
    refuse_pointer(path)
    try:
        found = _unpickled(path)
        return {f"{name}.{key}": x for name in names for key, x in _weights(found[name]).items()}
    except Exception as error:  # a damaged pickle can fail in any way
        raise ValueError(f"{path} is cut short, or lacks one of its modules ({error!r}).") from None


def _unpickled(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        inert = SimpleNamespace(__name__="inert", Unpickler=_Unpickler)
        return torch.load(path, "cpu", inert, weights_only=False)
    return _Unpickler(io.BytesIO(path.read_bytes())).load()


def _describe(module: _Inert) -> Description:
    kind, own = KINDS[type(module).__name__], vars(module)
    parts = own["_modules"]
    for part in _modules(module).values():
        if not part.module.startswith(("worldnets.", "torch.nn.")):
            raise TypeError(f"its {type(part).__name__} is your own")
    config = dict(vars(own["config"]) if "config" in own else own.get("arguments", {}))
    config |= {name: own[name] for name in kind._editable if name in own}
    found: Description = {"kind": kind.kind, "config": config}
    found |= {name: _space(own[name]) for name in SPACES if name in own}
    found |= {name: own[name] for name in ("encode_only", "loss_weights") if name in own}
    found |= {name: parts.get(name) is not None for name in ("reward", "continuation", "decoder")}
    for name, part in parts.items():
        if name in kind._saved_parts:
            found[name] = _describe(part)
        elif type(part).__name__ in KINDS and "config" not in own:
            config |= {f"{name}.{k}": x for k, x in _describe(part)["config"].items()}
    if sources := vars(own.get("_masks", _Inert())).get("sources"):
        config["mask"] = sources
    return found


def _space(schema: _Inert) -> object:
    leaves = vars(schema)["leaves"].items()
    specs = {key: _SPECS[type(x).__name__](**vars(x)) for key, x in leaves}
    return spaces.Schema(
        trees.map_leaves(lambda _, key: specs[key], vars(schema)["_tree"])
    ).to_json()


_SPECS = {spec.__name__: spec for spec in (spaces.Image, spaces.Vector, spaces.Discrete)}


def _modules(module: _Inert) -> dict[str, _Inert]:
    """Itself and all within it, by the prefix of their keys. None may hold itself."""
    found: dict[str, _Inert] = {}
    waiting = [("", module)]
    while waiting:
        prefix, part = waiting.pop()
        if len(found) > 2**16 or prefix.count(".") > trees.MAX_DEPTH:
            raise ValueError("its modules hold each other")
        found[prefix], children = part, vars(part)["_modules"].items()
        waiting += [(f"{prefix}{name}.", child) for name, child in children if child is not None]
    return found


def _weights(module: _Inert) -> dict[str, Tensor]:
    return {
        prefix + name: x.detach()
        for prefix, part in _modules(module).items()
        for name, x in (vars(part)["_parameters"] | vars(part)["_buffers"]).items()
        if x is not None
    }
