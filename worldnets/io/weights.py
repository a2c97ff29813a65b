"""Weights from other projects' files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from worldnets._base.files import PathLike, refuse_pointer
from worldnets.layers.base import Module

_MAX_SETTINGS = 2**20


def read_tensors(path: Path, inner: str | None = None) -> dict[str, Tensor]:
    """The tensors of a `state_dict` from `torch.save`, which may lie under the key `inner`."""
    open(path, "rb").close()  # for Python's own errors about a missing file or a folder
    refuse_pointer(path)
    try:
        saved = torch.load(path, "cpu", weights_only=True)
        saved = saved.get(inner, saved)
        return {str(name): x for name, x in saved.items() if isinstance(x, Tensor)}
    except Exception as error:  # a damaged pickle can fail in any way
        raise ValueError(
            f"{path} is cut short, or holds more than a `state_dict` ({type(error).__name__}). "
            "Only tensors are read, so save a pickled module's `state_dict` first."
        ) from None


def read_settings(path: Path) -> dict[str, Any]:
    """A YAML file of plain values. References such as `${...}` stay text."""
    try:
        import yaml
    except ImportError:
        raise ImportError("Reading YAML needs an extra: pip install 'worldnets[yaml]'.") from None
    if path.stat().st_size > _MAX_SETTINGS:
        raise ValueError(f"{path} is larger than the limit of {_MAX_SETTINGS:,} bytes.")
    try:
        return dict(yaml.safe_load(path.read_bytes()))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is no YAML file of settings: {error}") from None


def assign_weights(blank: Module, state: Mapping[str, Tensor], path: PathLike) -> Module:
    """`blank`, which may be on the meta device, with exactly these weights, in float32."""
    wanted = {name: tuple(x.shape) for name, x in blank.state_dict().items()}
    for name in {**wanted, **state}:
        found = tuple(state[name].shape) if name in state else "absent"
        if found != wanted.get(name):
            raise ValueError(
                f"{path} does not fit its config and these spaces: `{name}` is {found}, but should "
                f"be {wanted.get(name, 'absent')}. Pass the spaces that it was trained on."
            )
    floats = {k: x.float() if x.is_floating_point() else x for k, x in state.items()}
    blank.load_state_dict({k: x.contiguous().clone() for k, x in floats.items()}, assign=True)
    return blank
