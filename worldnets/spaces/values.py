"""Turn what an environment gives into tensors, and check it against a spec."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from worldnets.spaces.specs import Discrete, Image, Spec

Device = torch.device | str | None


def as_tensor(value: object, device: Device = None, label: str = "The value") -> Tensor:
    """A tensor that shares a NumPy array's memory if it can. Only MPS narrows float64."""
    if isinstance(value, Tensor):
        return value if device is None else _moved(value, device)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{label} must be a tensor, array or number; got {type(value).__name__}.")
    odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if odd_strides or not array.flags.writeable or not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return as_tensor(torch.as_tensor(array), device)


def _moved(x: Tensor, device: torch.device | str) -> Tensor:
    lacks_dtype = x.dtype == torch.float64 and torch.device(device).type == "mps"
    return (x.float() if lacks_dtype else x).to(device)


def torch_dtype(spec: Spec) -> torch.dtype:
    """The spec's dtype, as torch names it."""
    return getattr(torch, spec.dtype)


def check_value(spec: Spec, value: Tensor, label: str) -> tuple[int, ...]:
    """Check shape and kind of dtype, and return the leading dimensions `*B`."""
    lead = value.dim() - len(spec.shape)
    if lead < 0 or tuple(value.shape[lead:]) != spec.shape:
        fix = "Pass it as the environment gives it."
        if isinstance(spec, Image):
            fix = f"Its space is {spec.layout}: pass it so, or declare wn.spaces.Image(layout=...)."
        wanted = ", ".join(["...", *map(str, spec.shape)])
        raise ValueError(f"{label} must have shape ({wanted}), got {tuple(value.shape)}. {fix}")
    if isinstance(spec, Image) and spec.dtype in ("uint8", "bool"):
        if value.dtype != torch_dtype(spec):
            raise ValueError(
                f"{label} must be {spec.dtype}, got {value.dtype}. Pass the raw pixels, which are "
                "scaled for you, or declare wn.spaces.Image(shape, dtype) with your own dtype."
            )
    elif isinstance(spec, Image) and spec.dtype[0] == "f" and not value.is_floating_point():
        raise ValueError(
            f"{label} must be floating point, got {value.dtype}. Convert it, or declare "
            "wn.spaces.Image(shape, dtype) with your own dtype."
        )
    elif value.is_complex():
        raise ValueError(f"{label} must be real, got {value.dtype}. Use torch.view_as_real.")
    elif isinstance(spec, Discrete) and value.is_floating_point():
        raise ValueError(
            f"{label} must hold integer indices, got {value.dtype}. Pass the index itself, not a "
            "one-hot code or a float."
        )
    return tuple(value.shape[:lead])


def common_lead(leads: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    """The leading dimensions that all labelled values share."""
    (first, lead), *others = leads.items()
    for label, other in others:
        if other != lead:
            raise ValueError(
                f"{label} has leading dimensions {other}, but {first} has {lead}. All inputs must "
                "agree in their batch and time axes."
            )
    return lead
