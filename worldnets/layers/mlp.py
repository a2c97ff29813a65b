"""Multi-layer perceptrons."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Literal, TypedDict, get_args

import numpy as np
import torch
from torch import Tensor, nn

from worldnets._base.tensors import is_on_host
from worldnets._base.twins import has_twin
from worldnets.init import Scheme, output_scheme
from worldnets.layers.base import FastModule, as_size, as_sizes, check_width
from worldnets.layers.factories import (
    BATCH_NORMS,
    ArgsType,
    ModuleType,
    ModuleTypes,
    chain_miniblocks,
    per_layer,
)
from worldnets.layers.linear import EnsembleLinear, Linear
from worldnets.layers.norm import LayerNorm, RMSNorm


class MLP(FastModule):
    """One `miniblock` per hidden size, then a plain linear layer if `output_dim` is given.

    Each class below is shared by all hidden layers, or is a list with one entry per layer, in
    which None leaves that layer without. Each `*_args` is None, a tuple (positional), a dict
    (keywords), or a list of those with one entry per layer.

    Args:
        input_dims: The input width, or a shape whose product it is (see `flatten_dim`).
        output_dim: The width of a last linear layer, which always has a bias and no activation.
        hidden_sizes: The width of each hidden layer.
        layer_args: For each hidden `nn.Linear`, such as `{"bias": False}`.
        dropout_layer, dropout_args: Such as `nn.Dropout` and `{"p": 0.1}`.
        norm_layer, norm_args: Such as `LayerNorm`. Given no size, it gets its layer's width.
        activation, act_args: Such as `nn.SiLU`.
        flatten_dim: Flatten the input from this axis on; True means 1. A negative axis works with
            any leading dimensions.

    Shape: `(*B, input width)` to `(*B, output_dim)`.

    >>> net = MLP(64, 10, [256, 256], norm_layer=nn.LayerNorm, activation=nn.SiLU)
    >>> net(torch.zeros(16, 50, 64)).shape
    torch.Size([16, 50, 10])
    """

    _linear: Callable[..., nn.Module] = nn.Linear

    def __init__(
        self,
        input_dims: int | Sequence[int],
        output_dim: int | None = None,
        hidden_sizes: Sequence[int] = (),
        layer_args: ArgsType = None,
        dropout_layer: ModuleTypes = None,
        dropout_args: ArgsType = None,
        norm_layer: ModuleTypes = None,
        norm_args: ArgsType = None,
        activation: ModuleTypes = nn.ReLU,
        act_args: ArgsType = None,
        flatten_dim: int | None = None,
    ) -> None:
        super().__init__()
        if isinstance(flatten_dim, bool):
            flatten_dim = 1 if flatten_dim else None
        hidden = as_sizes(hidden_sizes, "hidden_sizes")
        if not hidden and output_dim is None:
            raise ValueError(
                "An MLP needs at least one layer; give `hidden_sizes` or `output_dim`."
            )
        if np.ndim(input_dims) == 0:
            width = as_size(input_dims, "input_dims", 0)
        else:
            width = math.prod(as_sizes(input_dims, "input_dims"))
            if flatten_dim is None:
                warnings.warn(
                    f"`input_dims` is the sequence {input_dims}, but `flatten_dim` is not set: "
                    f"flatten the input to (..., {width}) yourself, or set it.",
                    stacklevel=2,
                )
        sizes = [width, *hidden]
        layers = chain_miniblocks(
            sizes,
            (type(self)._linear, layer_args),
            (dropout_layer, dropout_args),
            (norm_layer, norm_args),
            (activation, act_args),
        )
        if output_dim is not None:
            sizes.append(as_size(output_dim, "output_dim", 0))
            layers.append(nn.Linear(sizes[-2], sizes[-1]))
        self._model = nn.Sequential(*layers)
        self.input_dim, self._output_dim, self._flatten_dim = width, sizes[-1], flatten_dim
        # These look for the features on axis 1.
        self._needs_one_batch_axis = any(
            isinstance(layer, (*BATCH_NORMS, nn.GroupNorm, nn.PReLU)) for layer in layers
        )

    @property
    def model(self) -> nn.Sequential:
        """All layers, in one flat sequence."""
        return self._model

    @property
    def output_dim(self) -> int:
        """The width of the output."""
        return self._output_dim

    @property
    def flatten_dim(self) -> int | None:
        """The axis from which the input is flattened, if any."""
        return self._flatten_dim

    def _example_inputs(self) -> tuple[object, ...]:
        axes = abs(self._flatten_dim or 1)  # enough of them for `flatten_dim` to exist
        return (self._zeros((*[1] * (axes - 1), self.input_dim)),)

    def forward(self, obs: Tensor) -> Tensor:
        x = obs
        if self._flatten_dim is not None and isinstance(x, Tensor):
            x = x.flatten(self._flatten_dim)
        check_width(self, x, self.input_dim)
        if not self._needs_one_batch_axis:
            return self._run_layers(x)
        y = self._model(x.reshape(-1, self.input_dim))
        return y.reshape(*x.shape[:-1], y.shape[-1])

    @has_twin
    def _run_layers(self, x: Tensor) -> Tensor:
        return self._model(x)


Norm = Literal["rms", "layer", "none"]
Activation = Literal["silu", "elu", "relu", "gelu", "mish", "tanh"]
NORMS: dict[str, ModuleType] = {"rms": RMSNorm, "layer": LayerNorm, "none": None}
ACTIVATIONS: dict[str, ModuleType] = dict(
    zip(get_args(Activation), (nn.SiLU, nn.ELU, nn.ReLU, nn.GELU, nn.Mish, nn.Tanh), strict=True)
)


class Style(TypedDict, total=False):
    """The keywords that all hidden layers of a model share."""

    norm: ModuleType
    activation: ModuleType
    init: Scheme


class BlockArgs(TypedDict):
    """Keywords of the factories."""

    layer_args: dict[str, object]
    norm_layer: ModuleType
    norm_args: dict[str, object] | None


def has_shift(norm: ModuleType) -> bool:
    """Whether `norm` makes the bias of the layer before it needless."""
    return isinstance(norm, type) and issubclass(norm, nn.LayerNorm)


def dreamer_block_args(norm: ModuleType, init: Scheme) -> BlockArgs:
    """Factory arguments after Dreamer's habits: LayerNorm has eps 1e-3 and replaces the bias."""
    return {
        "layer_args": {"init": init, "bias": not has_shift(norm)},
        "norm_layer": norm,
        "norm_args": {"eps": 1e-3} if has_shift(norm) else None,
    }


class DreamerMLP(MLP):
    """An `MLP` with Dreamer's initialisation; `scale` multiplies the last layer's weights."""

    _linear = Linear

    def __init__(
        self,
        input_dim: int,
        output_dim: int | None,
        hidden_sizes: Sequence[int],
        *,
        norm: ModuleType = RMSNorm,
        activation: ModuleType = nn.SiLU,
        init: Scheme = "normal_in",
        scale: float = 1.0,
    ) -> None:
        block = dreamer_block_args(norm, init)
        super().__init__(input_dim, output_dim, hidden_sizes, activation=activation, **block)
        if output_dim is not None:
            width = [input_dim, *hidden_sizes][-1]
            self._model[-1] = Linear(width, output_dim, init=output_scheme(init), scale=scale)


class Dropout(nn.Dropout):
    """On a CPU, drawing takes longer than the layers around it, so one draw serves four units."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and 0 < self.p < 1 and is_on_host(input)):
            return super().forward(input)
        draws = torch.empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        dropped = min(round(self.p * 2**16), 2**16 - 1)
        keeps = draws.view(torch.int16)[: input.numel()].view(input.shape) >= dropped - 2**15
        return input * keeps.to(input.dtype).mul_(1 / (1 - dropped / 2**16))


class MemberNorm(nn.Module):
    """LayerNorm of `(members, N, width)`, with a scale and a shift for each member."""

    def __init__(self, members: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(members, width))
        self.bias = nn.Parameter(torch.zeros(members, width))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, view: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        normed = nn.functional.layer_norm(x, x.shape[-1:])
        return torch.addcmul(view(self.bias)[:, None], normed, view(self.weight)[:, None]).to(
            x.dtype
        )


_MemberNorm = MemberNorm  # as pickled ensembles name it


class EnsembleMLP(FastModule):
    """Independent MLPs that run as one, for Q functions or Plan2Explore's disagreement.

    Args:
        input_dim, output_dim, hidden_sizes: Of each member, as for `MLP`.
        members: How many there are. Each starts from its own random weights.
        layer_norm: Put a LayerNorm before each activation.
        dropout: The probability of dropping a hidden unit while training, or one for each layer.
        activation: A class.

    Shape: `(*B, input_dim)` to `(members, *B, output_dim)`. With `per_member=True` the input is
    `(members, *B, input_dim)`, one slice for each member.

    >>> EnsembleMLP(8, 1, [32], members=5)(torch.zeros(16, 8)).shape
    torch.Size([5, 16, 1])
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        hidden_sizes: Sequence[int] = (),
        *,
        members: int,
        layer_norm: bool = False,
        dropout: float | Sequence[float] = 0.0,
        activation: Callable[[], nn.Module] = nn.ReLU,
    ) -> None:
        super().__init__()
        self.members = as_size(members, "members")
        self.input_dim = width = as_size(input_dim, "input_dim")
        self.output_dim = as_size(output_dim, "output_dim")
        self.layers = nn.Sequential()
        sizes = as_sizes(hidden_sizes, "hidden_sizes")
        for size, rate in zip(sizes, per_layer(dropout, len(sizes), "dropout", True), strict=True):
            self.layers.append(EnsembleLinear(width, size, members))
            self.layers.append(Dropout(rate) if rate else nn.Identity())
            self.layers.append(MemberNorm(members, size) if layer_norm else nn.Identity())
            self.layers.append(activation())
            width = size
        self.layers.append(EnsembleLinear(width, output_dim, members))

    def forward(
        self,
        x: Tensor,
        *,
        per_member: bool = False,
        only: Tensor | None = None,
        frozen: bool = False,
    ) -> Tensor:
        """`only` runs the members of these indices. With `frozen`, the weights take no gradient."""
        check_width(self, x, self.input_dim)
        members = self.members if only is None else len(only)
        if not per_member:
            x = x.expand(members, *x.shape)
        elif x.dim() < 2 or x.shape[0] != members:
            raise ValueError(
                f"With per_member=True the input must be ({members}, ..., {self.input_dim}), "
                f"got {tuple(x.shape)}. Put the members on the first axis."
            )

        def view(weight: Tensor) -> Tensor:
            weight = weight.detach() if frozen else weight
            return weight if only is None else weight.index_select(0, only)

        y = self._run_layers(x.reshape(members, math.prod(x.shape[1:-1]), self.input_dim), view)
        return y.reshape(*x.shape[:-1], self.output_dim)

    @has_twin
    def _run_layers(self, x: Tensor, view: Callable[[Tensor], Tensor]) -> Tensor:
        for layer in self.layers:
            x = layer(x, view) if isinstance(layer, EnsembleLinear | MemberNorm) else layer(x)
        return x
