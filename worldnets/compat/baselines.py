"""OpenAI Baselines' spellings, with tensors in place of TensorFlow's variables."""

from collections.abc import Iterable

import torch
from torch import Tensor

from worldnets.spaces.values import as_tensor
from worldnets.training import (
    FlatAdam,
    assign_parameters,
    flatten_gradients,
    flatten_parameters,
    numel,
)
from worldnets.training.parameters import Tensors, tensor_list

__all__ = ["GetFlat", "MpiAdam", "SetFromFlat", "flatten_grads", "numel"]


def flatten_grads(var_list: Tensors, grads: Iterable[Tensor | None]) -> Tensor:
    """`flatten_gradients`."""
    return flatten_gradients(var_list, grads)


class GetFlat:
    """Call it for `flatten_parameters` of `var_list`."""

    def __init__(self, var_list: Tensors) -> None:
        self.var_list = tensor_list(var_list)

    def __call__(self) -> Tensor:
        return flatten_parameters(self.var_list)


class SetFromFlat:
    """Call it for `assign_parameters`. A `dtype` rounds the vector first; tensors keep theirs."""

    def __init__(self, var_list: Tensors, dtype: torch.dtype | None = None) -> None:
        self.var_list, self.dtype = tensor_list(var_list), dtype

    def __call__(self, theta: object) -> None:
        assign_parameters(self.var_list, as_tensor(theta, label="`theta`").to(dtype=self.dtype))


class MpiAdam(FlatAdam):
    """`FlatAdam`, with the attributes `var_list`, `getflat` and `setfromflat`."""

    def __init__(
        self,
        var_list: Tensors,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        scale_grad_by_procs: bool = True,
        comm: object = None,
    ) -> None:
        super().__init__(var_list, beta1, beta2, epsilon, scale_grad_by_procs, comm)
        self.var_list = self.parameters
        self.getflat, self.setfromflat = GetFlat(self.var_list), SetFromFlat(self.var_list)
