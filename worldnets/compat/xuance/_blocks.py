"""XuanCe's block builders. Their order is layer, activation, norm, unlike `miniblock`'s.

`normalize`, `activation` and `pooling` are classes. `initialize`, also spelt `initializer`, works
in place on each weight; giving it also zeroes the biases.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor, nn

from worldnets.layers.factories import ModuleType
from worldnets.layers.norm import ChannelLayerNorm, ChannelRMSNorm
from worldnets.spaces.values import Device

Initializer = Callable[[Tensor], object] | None
T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)


def _either(name: str, value: T, alias: str, other: T) -> T:
    if value is not None and other is not None:
        raise TypeError(f"`{name}` and `{alias}` are one argument; give only one of them.")
    return other if value is None else value


def _initialized(layer: M, initialize: Initializer, initializer: Initializer) -> M:
    if (initialize := _either("initialize", initialize, "initializer", initializer)) is not None:
        for weight in layer.parameters():
            (initialize if weight.dim() > 1 else nn.init.zeros_)(weight)
    return layer


def _is(layer_type: object, *kinds: type) -> bool:
    return isinstance(layer_type, type) and issubclass(layer_type, kinds)


def _block(
    layer: nn.Module,
    shape: tuple[int, ...],
    normalize: ModuleType,
    activation: ModuleType,
    device: Device,
) -> tuple[list[nn.Module], tuple[int, ...]]:
    layers = [layer] if activation is None else [layer, activation()]
    if normalize is not None:
        channels = shape[0]
        sizes: tuple[int | tuple[int, ...], ...] = (channels,)
        if _is(normalize, nn.GroupNorm):
            counts = range(1, max(1, channels // 2) + 1)
            sizes = (max(count for count in counts if channels % count == 0), channels)
        elif _is(normalize, nn.LayerNorm, nn.RMSNorm):
            sizes = sizes if _is(normalize, ChannelLayerNorm, ChannelRMSNorm) else (shape,)
        layers.append(normalize(*sizes, **({} if device is None else {"device": device})))
    return layers, shape


def _chw(input_shape: Sequence[int]) -> Sequence[int]:
    if len(input_shape) != 3:
        raise ValueError(f"`input_shape` must be (C, H, W), got {tuple(input_shape)}.")
    return input_shape


def mlp_block(
    input_dim: int,
    output_dim: int,
    normalize: ModuleType = None,
    activation: ModuleType = None,
    initialize: Initializer = None,
    device: Device = None,
    *,
    initializer: Initializer = None,
) -> tuple[list[nn.Module], tuple[int, ...]]:
    """A linear block, and its output shape.

    >>> layers, shape = mlp_block(4, 8, nn.LayerNorm, nn.ReLU)
    >>> [type(layer).__name__ for layer in layers], shape
    (['Linear', 'ReLU', 'LayerNorm'], (8,))
    """
    layer = _initialized(nn.Linear(input_dim, output_dim, device=device), initialize, initializer)
    return _block(layer, (output_dim,), normalize, activation, device)


def cnn_block(
    input_shape: Sequence[int],
    filter: int | None = None,
    kernel_size: int | None = None,
    stride: int | None = None,
    normalize: ModuleType = None,
    activation: ModuleType = None,
    initialize: Initializer = None,
    device: Device = None,
    *,
    filters: int | None = None,
    initializer: Initializer = None,
) -> tuple[list[nn.Module], tuple[int, ...]]:
    """A convolutional block for `(C, H, W)`, and its output shape.

    The padding is `max(0, (kernel_size - stride) // 2)`. A layer norm spans the whole output, and
    a group norm has the most groups of 2 or more channels that divide them.

    >>> cnn_block((3, 8, 8), 16, 3, 2)[1]
    (16, 3, 3)
    """
    count = _either("filter", filter, "filters", filters)
    if count is None or kernel_size is None or stride is None:
        raise TypeError("cnn_block needs `filter` (or `filters`), `kernel_size` and `stride`.")
    if min(count, kernel_size, stride) < 1:
        raise ValueError(
            f"`filter`, `kernel_size` and `stride` must be positive: {count, kernel_size, stride}."
        )
    channels, *size = _chw(input_shape)
    padding = max(0, (kernel_size - stride) // 2)
    if min(size) + 2 * padding < kernel_size:
        raise ValueError(
            f"A kernel of {kernel_size} with stride {stride} needs sides of at least "
            f"{kernel_size - 2 * padding}, got {tuple(input_shape)}. Use a smaller kernel."
        )
    layer = nn.Conv2d(channels, count, kernel_size, stride, padding, device=device)
    shape = (count, *((side + 2 * padding - kernel_size) // stride + 1 for side in size))
    return _block(
        _initialized(layer, initialize, initializer), shape, normalize, activation, device
    )


def pooling_block(
    input_shape: Sequence[int], scale: int, pooling: ModuleType = None, device: Device = None
) -> list[nn.Module]:
    """One layer that pools `(C, H, W)` to `(C, H // scale, W // scale)`.

    The default is `nn.AdaptiveMaxPool2d`. A pool has no tensors, so `device` is unused.
    """
    _, *size = _chw(input_shape)
    if not 1 <= scale <= min(size):
        raise ValueError(f"`scale` must be from 1 to {min(size)} for {input_shape}, got {scale}.")
    pooling = pooling or nn.AdaptiveMaxPool2d
    if _is(pooling, nn.MaxPool2d, nn.AvgPool2d):  # these take a kernel, not an output size
        return [pooling(scale)]
    return [pooling(tuple(side // scale for side in size))]


def gru_block(
    input_dim: int,
    output_dim: int,
    num_layers: int = 1,
    dropout: float = 0,
    initialize: Initializer = None,
    device: Device = None,
    *,
    initializer: Initializer = None,
) -> tuple[nn.GRU, int]:
    """A batch-first `nn.GRU`, and `output_dim`."""
    gru = nn.GRU(
        input_dim, output_dim, num_layers, batch_first=True, dropout=dropout, device=device
    )
    return _initialized(gru, initialize, initializer), output_dim


def lstm_block(
    input_dim: int,
    output_dim: int,
    num_layers: int = 1,
    dropout: float = 0,
    initialize: Initializer = None,
    device: Device = None,
    *,
    initializer: Initializer = None,
) -> tuple[nn.LSTM, int]:
    """A batch-first `nn.LSTM`, and `output_dim`."""
    lstm = nn.LSTM(
        input_dim, output_dim, num_layers, batch_first=True, dropout=dropout, device=device
    )
    return _initialized(lstm, initialize, initializer), output_dim
