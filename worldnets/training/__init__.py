"""What a training loop needs around the networks: optimisers, returns, normalisers and more."""

from worldnets.training.adam import Adam
from worldnets.training.devices import collect_device_info, obs_as_tensor, set_device, set_seed
from worldnets.training.flat import (
    assign_gradients,
    assign_parameters,
    flat_grad,
    flatten_gradients,
    flatten_parameters,
)
from worldnets.training.flat_adam import FlatAdam
from worldnets.training.harmonizer import Harmonizer
from worldnets.training.laprop import LaProp
from worldnets.training.muon import Muon
from worldnets.training.normalizers import ReturnNorm, ValueNorm
from worldnets.training.parameters import (
    frozen,
    get_parameters_by_name,
    numel,
    polyak_update,
    zip_strict,
)
from worldnets.training.recipe import Recipe
from worldnets.training.returns import lambda_returns
from worldnets.training.schedules import LinearSchedule, update_linear_decay

__all__ = [
    "Adam",
    "FlatAdam",
    "Harmonizer",
    "LaProp",
    "LinearSchedule",
    "Muon",
    "Recipe",
    "ReturnNorm",
    "ValueNorm",
    "assign_gradients",
    "assign_parameters",
    "collect_device_info",
    "flat_grad",
    "flatten_gradients",
    "flatten_parameters",
    "frozen",
    "get_parameters_by_name",
    "lambda_returns",
    "numel",
    "obs_as_tensor",
    "polyak_update",
    "set_device",
    "set_seed",
    "update_linear_decay",
    "zip_strict",
]
