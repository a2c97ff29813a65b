"""Choosing a device, describing it, seeding, and moving observations to it."""

import functools
import operator
import os
import platform
import random
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldnets._base import trees
from worldnets._base.version import __version__
from worldnets.spaces.values import Device, as_tensor


def set_device(expected_device: str | int | torch.device) -> str:
    """The name of that device if this machine has its kind; otherwise "cpu", with a warning.

    Case is ignored, and "gpu" means "cuda:0". Nothing in torch is changed.

    >>> set_device("CPU")
    'cpu'
    """
    name = str(expected_device).strip().lower()
    name = "cuda:0" if name == "gpu" else re.sub(r"^gpu:|^(?=\d+$)", "cuda:", name)
    try:
        device = torch.device(name)
    except RuntimeError:
        problem = "is not the name of a device, such as 'cpu', 'cuda:0' or 'mps'"
    else:
        if device.type == "cpu":
            return "cpu"
        backend = torch.backends.mps if device.type == "mps" else getattr(torch, device.type, None)
        if getattr(backend, "is_available", bool)():
            return str(device)
        problem = "is not available on this machine"
    warnings.warn(f"{expected_device!r} {problem}; using the CPU.", stacklevel=2)
    return "cpu"


def _agent_device(agent: object) -> torch.device:
    for module in (getattr(agent, "policy", None), agent):
        if module is not None and hasattr(module, "parameters"):
            for weight in module.parameters():
                return weight.device
    return torch.device(getattr(getattr(agent, "config", None), "device", "cpu"))


def collect_device_info(rank: int = 0, agent: object = None) -> dict[str, str | int | None]:
    """Versions and hardware for a run's log, safe for JSON.

    The device is that of `agent.policy`, of `agent` if it is a module, or `agent.config.device`;
    without an agent it is the CPU. A failure is recorded under "device_info_error", not raised.
    """
    info: dict[str, str | int | None] = {
        "Platform": platform.platform(),
        "CUDA_Available": torch.cuda.is_available(),
        "Python": platform.python_version(),
        "worldnets": __version__,
        "PyTorch": str(torch.__version__),
        "PID": os.getpid(),
        "Rank": int(rank),
        "device": "unknown",
    }
    try:
        device = _agent_device(agent)
        info["device"] = str(device)
        if device.type == "cuda":
            index = torch.cuda.current_device() if device.index is None else device.index
            info["gpu_index"] = index
            info["gpu_name"] = torch.cuda.get_device_name(index)
            info["cuda_version"] = torch.version.cuda
            info["gpu_capability"] = ".".join(map(str, torch.cuda.get_device_capability(index)))
        else:
            info["cpu_arch"] = platform.machine()
    except Exception as error:  # a log entry must never end a run
        info["device_info_error"] = f"{type(error).__name__}: {error}"
    return info


def set_seed(seed: int) -> None:
    """Seed torch on all devices, NumPy's global generator and `random`."""
    seed = operator.index(seed)
    if not 0 <= seed < 2**32:
        raise ValueError(f"`seed` must be from 0 to 2**32 - 1, got {seed}.")
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def obs_as_tensor(obs: object, device: Device = None) -> Any:
    """An array as a tensor, or a possibly nested mapping as a plain dict of them.

    Dtypes are kept, and memory is shared where torch can share it.

    >>> obs_as_tensor({"arm": {"angle": np.arange(3, dtype=np.uint8)[::-1]}})
    {'arm': {'angle': tensor([2, 1, 0], dtype=torch.uint8)}}
    """
    if not isinstance(obs, Mapping | Tensor | np.ndarray | np.generic):
        raise TypeError(
            f"Expected an array, a tensor or a dict of them, got {type(obs).__name__}. Convert it "
            "with np.asarray."
        )
    return trees.map_leaves(functools.partial(_convert, device), obs, _entries)


def _entries(_: trees.Path, node: object) -> trees.Branch | None:
    return node if isinstance(node, Mapping) else None  # a list of numbers is one tensor


def _convert(device: Device, path: trees.Path, value: object) -> Tensor:
    label = "obs" + "".join(f"[{name!r}]" for name in path)
    tensor = as_tensor(value, label=label)
    if tensor.is_floating_point() and not hasattr(value, "dtype"):
        tensor = torch.as_tensor(value)  # Python's floats take torch's default dtype
    return tensor.to(device)
