"""Weight initialisers. All work in place, on any dtype and memory layout."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

__all__ = ["per_layer_ortho_init_weights", "trunc_normal_", "variance_scaling_"]

Scheme = Literal["normal_in", "normal_avg", "uniform_avg"]

# The standard deviation of a unit normal that is cut at -2 and 2.
_CUT_STD = math.sqrt(1 - 4 * math.exp(-2) / (math.sqrt(2 * math.pi) * math.erf(math.sqrt(2))))

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_MATRIX_LAYERS = (nn.Linear, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, *_CONVOLUTIONS)


def _scratch(tensor: Tensor) -> Tensor:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device)


@torch.no_grad()
def trunc_normal_(tensor: Tensor, std: float = 1.0) -> Tensor:
    """Fill from a normal of deviation `std` that is cut at two deviations (not at -2 and 2)."""
    if tensor.is_meta:
        return tensor
    edge = math.erf(math.sqrt(2))
    unit = _scratch(tensor).uniform_(-edge, edge).erfinv_().mul_(math.sqrt(2)).clamp_(-2, 2)
    return tensor.copy_(unit.mul_(std))


@torch.no_grad()
def variance_scaling_(
    tensor: Tensor, fan_in: int, fan_out: int, scheme: Scheme = "normal_in", scale: float = 1.0
) -> Tensor:
    """Fill with variance `scale**2 / fan`.

    | `scheme` | Distribution | Fan | Used by |
    |---|---|---|---|
    | "normal_in" | truncated normal | `fan_in` | DreamerV3 (Nature) |
    | "normal_avg" | truncated normal | the mean of both | DreamerV3 (2023) |
    | "uniform_avg" | uniform (Glorot) | the mean of both | DreamerV1 and V2 |
    """
    if scheme not in ("normal_in", "normal_avg", "uniform_avg"):
        raise ValueError(f"`init` must be normal_in, normal_avg or uniform_avg; got {scheme!r}.")
    std = scale / math.sqrt(max(1, fan_in if scheme == "normal_in" else (fan_in + fan_out) / 2))
    if scheme == "uniform_avg":
        return tensor.copy_(_scratch(tensor).uniform_(-1, 1).mul_(math.sqrt(3) * std))
    return trunc_normal_(tensor, std / _CUT_STD)


def output_scheme(scheme: Scheme) -> Scheme:
    """The scheme of a layer without activation: the 2023 DreamerV3 draws those uniformly."""
    return "uniform_avg" if scheme == "normal_avg" else scheme


@torch.no_grad()
def orthogonal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """`nn.init.orthogonal_`, also for half precision and channels-last weights."""
    return tensor.copy_(nn.init.orthogonal_(_scratch(tensor), gain))


@torch.no_grad()
def per_layer_ortho_init_weights(module: nn.Module, gain: float = 1.0, bias: float = 0.0) -> None:
    """Give `module` and all its descendants orthogonal weights and constant biases, in place.

    This covers linear, convolutional, recurrent and attention layers. A recurrent layer's stacked
    gate matrix is orthogonal as a whole; each block of a `BlockLinear` and each member of an
    ensemble is orthogonal on its own. Norms and embeddings are left alone. An output layer that
    starts small or at zero, as Dreamer's policy and two-hot heads do, keeps that factor.

    Args:
        module: Any module.
        gain: What the orthogonal weights are multiplied by.
        bias: The value of every bias.

    >>> layer = nn.Linear(4, 2)
    >>> per_layer_ortho_init_weights(layer, gain=3.0)
    >>> torch.allclose(layer.weight @ layer.weight.T, 9 * torch.eye(2), atol=1e-5)
    True
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected an nn.Module, got {type(module).__name__}; wrap it in one.")
    for layer in module.modules():
        stacked = getattr(layer, "_stacks_matrices", False)
        if not stacked and not isinstance(layer, _MATRIX_LAYERS):
            continue
        scale = getattr(layer, "_output_scale", 1.0)
        for name, parameter in layer.named_parameters(recurse=False):
            if "bias" in name:
                parameter.fill_(bias)
            elif parameter.dim() > 1:
                for matrix in parameter.unbind() if stacked else (parameter,):
                    orthogonal_(matrix, gain * scale)
