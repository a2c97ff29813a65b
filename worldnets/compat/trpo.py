"""The spellings of the helpers that PyTorch TRPO implementations pass around."""

import warnings

import torch
from torch import Tensor, nn
from typing_extensions import TypedDict, Unpack

from worldnets._base.files import PathLike
from worldnets.io.csv import load_csv, save_csv
from worldnets.spaces.values import as_tensor
from worldnets.training import assign_parameters, flatten_gradients, flatten_parameters

__all__ = [
    "get_flat_grad_from",
    "get_flat_params_from",
    "loadParameterCsv",
    "loadTensorCsv",
    "saveParameterCsv",
    "saveTensorCsv",
    "set_flat_params_to",
]


class _CsvOptions(TypedDict, total=False):
    delimiter: str | None
    decimal: str | None
    skip_rows: int | None
    max_bytes: int
    encoding: str | None


def get_flat_params_from(model: nn.Module) -> Tensor:
    """`flatten_parameters`: a detached copy."""
    return flatten_parameters(model)


def set_flat_params_to(model: nn.Module, flat_params: Tensor) -> None:
    """`assign_parameters`."""
    assign_parameters(model, flat_params)


def get_flat_grad_from(net: nn.Module, grad_grad: bool = False) -> Tensor:
    """`flatten_gradients` of each `.grad`, or with `grad_grad` of each `.grad.grad`."""
    if not grad_grad:
        return flatten_gradients(net)
    with warnings.catch_warnings():  # torch warns of each one missing; the error below says more
        warnings.filterwarnings("ignore", "The .grad attribute")
        grads = [None if weight.grad is None else weight.grad.grad for weight in net.parameters()]
    kept = [w.grad.retains_grad or w.grad.is_leaf for w in net.parameters() if w.grad is not None]
    if not all(kept) or all(grad is None for grad in grads):
        raise ValueError(
            "`.grad.grad` is missing. Call backward(create_graph=True), then retain_grad() on "
            "every `.grad`, then a second backward; or use worldnets.training.flat_grad twice."
        )
    return flatten_gradients(net, grads)


def saveTensorCsv(t: Tensor, filename: PathLike) -> None:
    """`save_csv`."""
    save_csv(t, filename)


def loadTensorCsv(
    filename: PathLike, dtype: torch.dtype = torch.float32, **options: Unpack[_CsvOptions]
) -> Tensor:
    """`load_csv`, whose options it takes."""
    return load_csv(filename, dtype, **options)


def saveParameterCsv(param: Tensor, filename: PathLike) -> None:
    """`save_csv` of a 1-D tensor, as one line."""
    shape = tuple(as_tensor(param, label="`param`").shape)
    if len(shape) != 1:
        raise ValueError(f"Expected a 1-D tensor, got {shape}. Flatten it, or use saveTensorCsv.")
    save_csv(param, filename)


def loadParameterCsv(
    filename: PathLike, dtype: torch.dtype = torch.float32, **options: Unpack[_CsvOptions]
) -> Tensor:
    """`load_csv` of a file with one row, as a 1-D tensor."""
    rows = load_csv(filename, dtype, **options)
    if len(rows) != 1:
        raise ValueError(f"{filename} has {len(rows)} rows, not 1. Read it with loadTensorCsv.")
    return rows[0]
