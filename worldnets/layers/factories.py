"""Build layers from classes and arguments.

Wherever arguments are taken, None means none, a tuple is positional and a dict is keywords.
Where several layers are built, a list has one entry per layer and anything else is shared.
"""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from torch import Tensor, nn

from worldnets._base.containers import plain
from worldnets.layers.norm import ChannelLayerNorm, ChannelRMSNorm, LayerNorm, LayerNormChannelLast
from worldnets.layers.norm import RMSNorm as DreamerRMSNorm

ModuleType = Callable[..., nn.Module] | None
ArgType = tuple[object, ...] | Mapping[str, object] | None
ArgsType = ArgType | Sequence[ArgType]
ModuleTypes = ModuleType | Sequence[ModuleType]

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_DROPOUT, _NORM = ("dropout_layer", "dropout_args"), ("norm_layer", "norm_args")
_ACTIVATION = "activation", "act_args"
_EXTRAS = _DROPOUT, _NORM, _ACTIVATION
_SIZE_ARGUMENTS = {
    "normalized_shape": (nn.LayerNorm, nn.RMSNorm),
    "num_features": (*BATCH_NORMS, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    "num_channels": (nn.GroupNorm,),
}


def _split_args(args: object, name: str) -> tuple[tuple[object, ...], dict[str, object]]:
    if args is None:
        return (), {}
    if isinstance(args, Mapping):
        return (), plain(args)
    if not isinstance(args, tuple):
        raise ValueError(
            f"`{name}` must be None, a tuple (positional) or a dict (keywords) for each layer; "
            f"got {type(args).__name__} {args!r}."
        )
    positional = plain(args)
    if any(isinstance(a, dict) for a in positional) and all(
        isinstance(a, dict | None) for a in positional
    ):
        raise ValueError(
            f"`{name}` is a tuple of dicts, {args!r}, but a tuple is passed as positional "
            "arguments. Use one dict for keywords, or a list with one dict per layer."
        )
    return positional, {}


def _create(layer_type: object, args: object, names: tuple[str, str], *sizes: object) -> nn.Module:
    if isinstance(layer_type, nn.Module) or not callable(layer_type):
        raise ValueError(
            f"`{names[0]}` must be a module class, such as nn.ReLU without the parentheses; "
            f"got {layer_type!r}."
        )
    positional, keywords = _split_args(args, names[1])
    try:
        return layer_type(*sizes, *positional, **keywords)
    except TypeError as error:
        called = getattr(layer_type, "__name__", layer_type)
        raise TypeError(
            f"Cannot build {called} from {names[1]}={args!r}: {error}. Correct `{names[1]}`."
        ) from error


def _create_norm(norm_layer: object, args: object, layer: nn.Module, width: int) -> nn.Module:
    positional, keywords = _split_args(args, "norm_args")
    partial = functools.partial(norm_layer) if callable(norm_layer) else None  # unwraps a partial
    norm: object = partial.func if partial else norm_layer
    bound, bound_keywords = (partial.args, partial.keywords) if partial else ((), {})
    for argument, kinds in _SIZE_ARGUMENTS.items():
        if not isinstance(norm, type) or not issubclass(norm, kinds):
            continue
        keywords = {**bound_keywords, **keywords}
        size_position = int(argument == "num_channels")  # GroupNorm takes its groups first
        if len(bound + positional) > size_position or argument in keywords:
            break
        keywords[argument] = width
        rank = spatial_rank(layer)
        if rank and norm in (nn.LayerNorm, LayerNorm):
            norm = LayerNormChannelLast if rank == 2 else ChannelLayerNorm
        elif rank and norm in (nn.RMSNorm, DreamerRMSNorm):
            keywords = {"eps": None, **keywords} if norm is nn.RMSNorm else keywords
            norm = ChannelRMSNorm
        return _create(norm, keywords, _NORM, *bound, *positional)
    return _create(norm_layer, args, _NORM)


def spatial_rank(layer: nn.Module) -> int:
    """How many spatial axes a convolution has; 0 for any other layer."""
    kernel_size = getattr(layer, "kernel_size", None)
    return len(kernel_size) if isinstance(kernel_size, tuple) else 0


def create_layer_with_args(layer_type: ModuleType, layer_args: ArgType) -> nn.Module:
    """Build one layer.

    Args:
        layer_type: A module class.
        layer_args: None, a tuple of positional arguments, or a dict of keywords.

    >>> create_layer_with_args(nn.Dropout, {"p": 0.1})
    Dropout(p=0.1, inplace=False)
    """
    return _create(layer_type, layer_args, ("layer_type", "layer_args"))


def per_layer(value: object, count: int, name: str, tuples_too: bool = False) -> list:
    """A list has one entry per layer; anything else is shared."""
    value = value.tolist() if isinstance(value, np.ndarray | Tensor) else plain(value)
    if not isinstance(value, list | tuple) or (isinstance(value, tuple) and not tuples_too):
        return [value] * count
    if len(value) != count:
        raise ValueError(
            f"`{name}` has {len(value)} entries for {count} layers. Give one entry per layer "
            "(None skips a layer), or a single value for all."
        )
    return list(value)


def _expand(
    types: ModuleTypes, args: ArgsType, count: int, names: tuple[str, str]
) -> tuple[list, list]:
    if types is None:
        return [None] * count, [None] * count
    return per_layer(types, count, names[0], True), per_layer(args, count, names[1])


def create_layers(
    layer_type: ModuleTypes, layer_args: ArgsType, num_layers: int
) -> tuple[list[ModuleType], list[ArgType]]:
    """Spread classes and arguments over `num_layers` layers. Nothing is instantiated.

    Args:
        layer_type: One class for all layers, a list or tuple with one per layer, or None.
        layer_args: Arguments for all layers, or a list with one entry per layer.
        num_layers: The length of both results.

    >>> create_layers(nn.Dropout, [(0.1,), (0.2,)], 2)[1]
    [(0.1,), (0.2,)]
    >>> create_layers(None, {"ignored": True}, 2)
    ([None, None], [None, None])
    """
    return _expand(layer_type, layer_args, num_layers, ("layer_type", "layer_args"))


def miniblock(
    input_size: int,
    output_size: int,
    layer_type: Callable[..., nn.Module] = nn.Linear,
    layer_args: ArgType = None,
    dropout_layer: ModuleType = None,
    dropout_args: ArgType = None,
    norm_layer: ModuleType = None,
    norm_args: ArgType = None,
    activation: ModuleType = None,
    act_args: ArgType = None,
) -> list[nn.Module]:
    """Build a list of layer, dropout, norm and activation, leaving out those that are None.

    Args:
        input_size, output_size: The first two arguments of `layer_type`.
        layer_type, layer_args: The layer, such as `nn.Conv2d` with `{"kernel_size": 3}`.
        dropout_layer, dropout_args: The dropout, such as `nn.Dropout` with `(0.1,)`.
        norm_layer, norm_args: The norm. A layer, RMS, batch, instance or group norm that is given
            no size gets `output_size`; after a convolution it then runs over the channels.
        activation, act_args: The activation, such as `nn.LeakyReLU` with `(0.2,)`.

    >>> [type(m).__name__ for m in miniblock(4, 8, norm_layer=nn.LayerNorm, activation=nn.SiLU)]
    ['Linear', 'LayerNorm', 'SiLU']
    """
    _warn_of_unused((dropout_layer, dropout_args), (norm_layer, norm_args), (activation, act_args))
    block = [_create(layer_type, layer_args, ("layer_type", "layer_args"), input_size, output_size)]
    if dropout_layer is not None:
        block.append(_create(dropout_layer, dropout_args, _DROPOUT))
    if norm_layer is not None:
        block.append(_create_norm(norm_layer, norm_args, block[0], output_size))
        if getattr(block[-1], "normalized_shape", None) == (1,):
            warnings.warn(
                "A norm over one channel discards its input, but for the sign at most. Give that "
                "layer no norm: `norm_layer` takes a list, with None for a layer without one.",
                stacklevel=2,
            )
    if activation is not None:
        block.append(_create(activation, act_args, _ACTIVATION))
    return block


def chain_miniblocks(
    sizes: Sequence[int],
    layer: tuple[ModuleTypes, ArgsType],
    dropout: tuple[ModuleTypes, ArgsType],
    norm: tuple[ModuleTypes, ArgsType],
    activation: tuple[ModuleTypes, ArgsType],
) -> list[nn.Module]:
    """One miniblock between each two consecutive `sizes`, from (classes, arguments) pairs."""
    _warn_of_unused(dropout, norm, activation)
    count = len(sizes) - 1
    columns = [*_expand(*layer, count, ("cnn_layer", "layer_args"))]
    for pair, names in zip((dropout, norm, activation), _EXTRAS, strict=True):
        kinds, args = _expand(*pair, count, names)
        columns += kinds, [kind and each for kind, each in zip(kinds, args, strict=True)]
    rows = zip(sizes[:-1], sizes[1:], *columns, strict=True)
    return [module for row in rows for module in miniblock(*row)]


def _warn_of_unused(*extras: tuple[ModuleTypes, ArgsType]) -> None:
    for (kind, args), names in zip(extras, _EXTRAS, strict=True):
        if kind is None and args and not (isinstance(plain(args), list) and not any(args)):
            warnings.warn(
                f"`{names[1]}` is ignored, because `{names[0]}` is None. Pass the class too.",
                stacklevel=3,
            )
