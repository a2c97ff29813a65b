"""Convolutional stacks that take any leading dimensions."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from worldnets._base.twins import has_twin
from worldnets.layers.base import FastModule, as_size, as_sizes, check_width, placement
from worldnets.layers.factories import (
    ArgsType,
    ModuleTypes,
    chain_miniblocks,
    per_layer,
    spatial_rank,
)
from worldnets.layers.mirror import ghost, mirrored_blocks

Side = int | tuple[int, ...]
Sides = Side | str | list[Side] | list[int] | None  # for all layers, or a list with one each


def _as_shape(dims: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(dims) if isinstance(dims, Sequence | np.ndarray) else (dims,)


def cnn_forward(
    model: Callable[[Tensor], Tensor],
    input: Tensor,
    input_dim: int | Sequence[int],
    output_dim: int | Sequence[int],
) -> Tensor:
    """Call a `model` that wants one batch axis on input with any leading dimensions, or none.

    Args:
        model: Maps `(N, *input_dim)` to N items.
        input: `(*B, *input_dim)`.
        input_dim: The shape of one input, such as `(3, 64, 64)`.
        output_dim: The shape to give one output. One entry may be -1, so -1 alone flattens.

    Returns:
        `(*B, *output_dim)`.

    >>> cnn_forward(nn.Conv2d(3, 8, 3), torch.zeros(16, 50, 3, 6, 6), (3, 6, 6), -1).shape
    torch.Size([16, 50, 128])
    """
    item, wanted = _as_shape(input_dim), _as_shape(output_dim)
    rank = input.dim() - len(item)
    if rank < 0 or tuple(input.shape[rank:]) != item:
        raise ValueError(
            f"cnn_forward expects input of shape (..., {', '.join(map(str, item))}), got "
            f"{tuple(input.shape)}. Correct `input_dim`, or reorder the axes with `movedim`."
        )
    lead = input.shape[:rank]
    output = model(input.reshape(math.prod(lead), *item))
    # An empty batch leaves -1 undecided, so it is resolved on a single item.
    size, known = math.prod(output.shape[1:]), math.prod([n for n in wanted if n != -1])
    shape = [size // max(known, 1) if n == -1 else n for n in wanted]
    if wanted.count(-1) > 1 or math.prod(shape) != size:
        raise ValueError(
            f"The model gives items of shape {tuple(output.shape[1:])}, which do not fit "
            f"output_dim={wanted}. Correct it, or pass -1 to flatten."
        )
    return output.reshape(*lead, *shape) if shape or lead else output.reshape(())


def _with_geometry(layer_args: ArgsType, geometry: Mapping[str, Sides], count: int) -> ArgsType:
    """`layer_args`, with those of `geometry` that are given as further keywords."""
    given = {name: per_layer(x, count, name) for name, x in geometry.items() if x is not None}
    if not given:
        return layer_args
    merged = []
    for i, args in enumerate(per_layer(layer_args, count, "layer_args")):
        if not isinstance(args, Mapping | None) or given.keys() & (args or {}):
            raise ValueError(
                f"With {list(given)} given directly, `layer_args` must be a dict of other "
                f"keywords; got {args!r}."
            )
        merged.append({**(args or {}), **{name: values[i] for name, values in given.items()}})
    return merged


def _require_kernel_sizes(cnn_layer: ModuleTypes, layer_args: ArgsType, count: int) -> None:
    layers = per_layer(cnn_layer, count, "cnn_layer", tuples_too=True)
    for layer, args in zip(layers, per_layer(layer_args, count, "layer_args"), strict=True):
        if not callable(layer) or not isinstance(args, Mapping | None):
            continue
        size = inspect.signature(layer).parameters.get("kernel_size")
        if size and size.default is size.empty and "kernel_size" not in (args or {}):
            raise TypeError(
                "A convolution needs its `kernel_size`. Pass kernel_size=3 for all layers, or a "
                "list with one size for each."
            )


def _refuse_constant_output(layers: nn.Sequential) -> None:
    last_block = itertools.takewhile(lambda layer: not spatial_rank(layer), reversed(layers))
    if any(getattr(layer, "normalized_shape", None) == (1,) for layer in last_block):
        raise ValueError(
            "The output has one channel, and a norm over one channel would erase it. Leave the "
            "last layer without: norm_layer=[wn.LayerNorm, ..., None]."
        )


class _ConvStack(FastModule):
    """What `CNN` and `DeCNN` share."""

    def __init__(
        self,
        input_channels: int,
        hidden_channels: Sequence[int],
        cnn_layer: ModuleTypes,
        layer_args: ArgsType,
        geometry: Mapping[str, Sides],
        *extras: tuple[ModuleTypes, ArgsType],
    ) -> None:
        super().__init__()
        hidden = as_sizes(hidden_channels, "hidden_channels")
        if not hidden:
            raise ValueError("`hidden_channels` is empty; give the channels of at least one layer.")
        channels = [as_size(input_channels, "input_channels"), *hidden]
        layer_args = _with_geometry(layer_args, geometry, len(hidden))
        _require_kernel_sizes(cnn_layer, layer_args, len(hidden))
        self._model = nn.Sequential(*chain_miniblocks(channels, (cnn_layer, layer_args), *extras))
        _refuse_constant_output(self._model)
        self._input_channels, self._output_dim = channels[0], channels[-1]
        self._rank = spatial_rank(self._model[0])

    @property
    def model(self) -> nn.Sequential:
        """All layers, in one flat sequence."""
        return self._model

    @property
    def output_dim(self) -> int:
        """The number of output channels."""
        return self._output_dim

    def output_shape(self, input_shape: Sequence[int]) -> tuple[int, ...]:
        """The output's shape for an input of `input_shape`, such as `(C, H, W)`. No layer runs."""
        try:
            return tuple(ghost(self)(torch.empty(tuple(input_shape), device="meta")).shape)
        except RuntimeError as error:
            raise ValueError(
                f"An input of shape {tuple(input_shape)} does not fit these layers ({error}). "
                "Use a larger input, fewer layers or padding."
            ) from None

    def forward(self, obs: Tensor) -> Tensor:
        if not self._rank:  # a layer of the user's own: its axes are unknown
            return self._model(obs)
        rank = obs.dim() - self._rank - 1
        if rank < 0 or obs.shape[rank] != self._input_channels:
            axes = ", ".join("DHW"[-self._rank :])
            raise ValueError(
                f"{type(self).__name__} expects shape (..., {self._input_channels}, {axes}), got "
                f"{tuple(obs.shape)}. For channels last, use x.movedim(-1, {-self._rank - 1})."
            )
        if not obs.is_floating_point():
            raise ValueError(
                f"{type(self).__name__} expects floats, got {obs.dtype}. Scale pixels first "
                "(x / 255), or use MultiEncoder.from_space, which does."
            )
        lead = obs.shape[:rank]
        x = obs.reshape(math.prod(lead), *obs.shape[rank:])
        y = self._run_layers(x)
        return y.reshape(*lead, *y.shape[1:])

    @has_twin
    def _run_layers(self, x: Tensor) -> Tensor:
        return self._model(x)


class CNN(_ConvStack):
    """One convolutional `miniblock` per entry of `hidden_channels`. Nothing is flattened.

    Classes and their `*_args` are shared or given per layer, as for `MLP`. The last layer is
    normalised and activated like the others; end those lists with None for a linear output.

    Args:
        input_channels: C of the input.
        hidden_channels: The output channels of each layer.
        cnn_layer: The convolution, of any rank, or `PooledConv2d`.
        layer_args: Further arguments of each convolution, such as `{"bias": False}`.
        dropout_layer, dropout_args: Such as `nn.Dropout2d` and `{"p": 0.1}`.
        norm_layer, norm_args: Such as `LayerNorm`. Given no size, it runs over the channels.
        activation, act_args: Such as `nn.SiLU`.
        kernel_size, stride, padding: For all layers, or a list with one entry per layer. The
            kernel size is needed, here or in `layer_args`.

    Shape: `(*B, C, H, W)` to `(*B, output_dim, H', W')`.

    >>> net = CNN(3, [32, 64], kernel_size=4, stride=2, padding=1)
    >>> net.output_shape((3, 64, 64))
    (64, 16, 16)
    """

    def __init__(
        self,
        input_channels: int,
        hidden_channels: Sequence[int],
        cnn_layer: ModuleTypes = nn.Conv2d,
        layer_args: ArgsType = None,
        dropout_layer: ModuleTypes = None,
        dropout_args: ArgsType = None,
        norm_layer: ModuleTypes = None,
        norm_args: ArgsType = None,
        activation: ModuleTypes = nn.ReLU,
        act_args: ArgsType = None,
        *,
        kernel_size: Sides = None,
        stride: Sides = None,
        padding: Sides = None,
    ) -> None:
        geometry = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
        extras = (dropout_layer, dropout_args), (norm_layer, norm_args), (activation, act_args)
        super().__init__(input_channels, hidden_channels, cnn_layer, layer_args, geometry, *extras)


class DeCNN(_ConvStack):
    """A `CNN` that grows an image: `cnn_layer` is a transposed convolution or `UpsampleConv2d`.

    The arguments are those of `CNN`. For a linear output, end `activation` and `norm_layer`
    with None.

    Shape: `(*B, C, H, W)` to `(*B, output_dim, H', W')`.

    >>> net = DeCNN(64, [32, 3], kernel_size=4, stride=2, padding=1, activation=[nn.SiLU, None])
    >>> net.output_shape((64, 16, 16))
    (3, 64, 64)
    """

    def __init__(
        self,
        input_channels: int,
        hidden_channels: Sequence[int] = (),
        cnn_layer: ModuleTypes = nn.ConvTranspose2d,
        layer_args: ArgsType = None,
        dropout_layer: ModuleTypes = None,
        dropout_args: ArgsType = None,
        norm_layer: ModuleTypes = None,
        norm_args: ArgsType = None,
        activation: ModuleTypes = nn.ReLU,
        act_args: ArgsType = None,
        *,
        kernel_size: Sides = None,
        stride: Sides = None,
        padding: Sides = None,
    ) -> None:
        geometry = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
        extras = (dropout_layer, dropout_args), (norm_layer, norm_args), (activation, act_args)
        super().__init__(input_channels, hidden_channels, cnn_layer, layer_args, geometry, *extras)

    @staticmethod
    def mirror(cnn: CNN, input_shape: Sequence[int] | None = None) -> "DeCNN":
        """A new network from the output of `cnn` back to exactly its input's shape.

        Each convolution is transposed. Norms and activations are repeated; the output is linear.

        Args:
            cnn: A `CNN`, or a `NatureCNN`, whose flat features then pass a linear layer first.
            input_shape: `(C, H, W)`. A `NatureCNN` knows its own.

        >>> DeCNN.mirror(NatureCNN(4, 256, screen_size=84))(torch.zeros(2, 256)).shape
        torch.Size([2, 4, 84, 84])
        """
        shape = getattr(cnn, "input_dim", None) if input_shape is None else tuple(input_shape)
        if not isinstance(cnn, CNN) or shape is None or len(shape) != cnn._rank + 1:
            raise ValueError(
                "DeCNN.mirror takes a CNN and the shape of one input, such as (3, 64, 64); got "
                f"{type(cnn).__name__} and {shape}."
            )
        cnn.output_shape(shape)  # explains an input that does not fit
        grid, blocks = mirrored_blocks(cnn.model, shape)
        channels, layers, dropouts, norms, activations = map(list, zip(*blocks, strict=True))
        build = functools.partial(_FlatDeCNN, cnn.output_dim, grid)
        net = (build if isinstance(cnn, NatureCNN) else functools.partial(DeCNN, grid[0]))(
            channels, layers, dropout_layer=dropouts, norm_layer=norms, activation=activations
        )
        return net.to(*placement(cnn))


class _FlatDeCNN(DeCNN):
    """The mirror of a `NatureCNN`: `(*B, input_dim)` to `(*B, C, H, W)`."""

    def __init__(
        self,
        input_dim: int,
        grid: tuple[int, ...],
        channels: list[int],
        layers: ModuleTypes,
        *,
        dropout_layer: ModuleTypes,
        norm_layer: ModuleTypes,
        activation: ModuleTypes,
    ) -> None:
        super().__init__(
            grid[0], channels, layers, None, dropout_layer, None, norm_layer, None, activation
        )
        self.input_dim, self.grid = input_dim, grid
        self.fc = nn.Linear(input_dim, math.prod(grid))

    def forward(self, x: Tensor) -> Tensor:
        check_width(self, x, self.input_dim)
        return super().forward(torch.relu(self.fc(x)).unflatten(-1, self.grid))


def image_size(size: int | Sequence[int], name: str) -> tuple[int, int]:
    """Height and width, from one side or both."""
    sides = as_sizes(_as_shape(size), name)
    if len(sides) not in (1, 2):
        raise ValueError(f"`{name}` must be one side or (height, width), got {size!r}.")
    return sides[0], sides[-1]


class NatureCNN(CNN):
    """DQN's encoder (Mnih et al. 2015): three convolutions and a linear layer, each with ReLU.

    Pixels are not scaled.

    Args:
        in_channels: C of the input.
        features_dim: The output width. None leaves out the linear layer.
        screen_size: One side or `(height, width)`, at least 36.

    Shape: `(*B, C, H, W)` to `(*B, output_dim)`.

    >>> NatureCNN(4, None, screen_size=84).output_dim
    3136
    """

    def __init__(
        self, in_channels: int, features_dim: int | None, screen_size: int | Sequence[int] = 64
    ) -> None:
        size = image_size(screen_size, "screen_size")
        if min(size) < 36:
            raise ValueError(
                f"NatureCNN needs a `screen_size` of at least 36 on each side, got {size}. "
                "Enlarge the image, or build a CNN with smaller kernels."
            )
        geometry = [(8, 4), (4, 2), (3, 1)]
        super().__init__(in_channels, [32, 64, 64], layer_args=list(geometry))
        self.input_dim = (in_channels, *size)
        for kernel, stride in geometry:
            size = (size[0] - kernel) // stride + 1, (size[1] - kernel) // stride + 1
        self._output_dim = self._flat_dim = 64 * math.prod(size)
        self.fc = None
        if features_dim is not None:
            self._output_dim = as_size(features_dim, "features_dim")
            self.fc = nn.Linear(self._flat_dim, self._output_dim)

    @property
    def output_dim(self) -> int:
        """The width of the output."""
        return self._output_dim

    def forward(self, x: Tensor) -> Tensor:
        features = super().forward(x).flatten(-3)
        if self.fc is None:
            return features
        if features.shape[-1] != self._flat_dim:
            raise ValueError(
                f"NatureCNN was built for images of shape {self.input_dim}, got "
                f"{tuple(x.shape[-3:])}. Set `screen_size` to match."
            )
        return torch.relu(self.fc(features))
