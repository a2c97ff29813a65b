"""Selecting, freezing and tracking parameters."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn

from worldnets._base.private import each
from worldnets._base.tensors import has_own_memory
from worldnets.layers.base import evaluating
from worldnets.training.rounding import is_16_bit

Item = TypeVar("Item")
Tensors = nn.Module | Tensor | Iterable[Tensor]


def tensor_list(source: Tensors) -> list[Tensor]:
    """A module's parameters, a lone tensor, or the tensors of an iterable."""
    if isinstance(source, Tensor):
        return [source]
    tensors: list[Tensor] = list(source.parameters() if isinstance(source, nn.Module) else source)
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"Expected a module or tensors, but item {index} is a {type(tensor).__name__}. "
                "Pass the module itself, its `parameters()`, or a dict's `values()`."
            )
    return tensors


def numel(x: Tensors) -> int:
    """The number of elements in a tensor, in several, or in a module's parameters."""
    return sum(tensor.numel() for tensor in tensor_list(x))


def zip_strict(*iterables: Iterable[Item]) -> Iterator[tuple[Item, ...]]:
    """`zip(..., strict=True)`: a ValueError during iteration if the lengths differ."""
    return zip(*iterables, strict=True)


def get_parameters_by_name(model: nn.Module, included_names: str | Iterable[str]) -> list[Tensor]:
    """The parameters and buffers whose `state_dict` key contains any of the names.

    They are detached but share the model's memory, so in-place changes reach it.
    """
    names = [included_names] if isinstance(included_names, str) else list(included_names)
    return [value for key, value in model.state_dict().items() if any(n in key for n in names)]


@contextmanager
def frozen(*modules: Tensors) -> Iterator[None]:
    """Within the block, gradients flow through `modules` but never into their parameters.

    Layers with running statistics, such as batch norms, use them and leave them as they are.
    What counts is where the forward pass ran: call `backward` after the block. Under
    DistributedDataParallel, call the wrapped `.module` inside it.

    >>> net, x = nn.Linear(2, 1), torch.ones(2, requires_grad=True)
    >>> with frozen(net):
    ...     y = net(x)
    >>> y.backward()
    >>> net.weight.grad is None, x.grad is None, net.weight.requires_grad
    (True, False, True)
    """
    live = [weight for module in modules for weight in tensor_list(module) if weight.requires_grad]
    parts = (part for m in modules if isinstance(m, nn.Module) for part in m.modules())
    tracking = [part for part in parts if list(part.buffers(recurse=False))]
    try:
        for weight in live:
            weight.requires_grad_(False)
        with evaluating(*tracking):
            yield
    finally:
        for weight in live:
            weight.requires_grad_(True)


def _place(x: Tensor) -> Hashable:
    if torch.compiler.is_compiling() or not has_own_memory(x):
        return id(x)
    # Tied weights appear twice in a state_dict, as different objects on the same memory.
    return x.data_ptr(), x.device, x.shape, x.stride()


@torch.no_grad()
def polyak_update(params: Tensors, target_params: Tensors, tau: float) -> None:
    """In place, target = (1 - tau) target + tau source. Integer and bool tensors are copied.

    Takes two iterables of tensors, or two modules, whose buffers are then included. A 16-bit
    target is refused below a `tau` of 0.5, since rounding would stall it.

    >>> source, target = torch.ones(2), torch.zeros(2)
    >>> polyak_update([source], [target], 0.25)
    >>> target
    tensor([0.2500, 0.2500])
    """
    if not 0 <= tau <= 1:
        raise ValueError(f"`tau` is the source's share, from 0 to 1; got {tau}.")
    sources, targets = tensor_list(params), tensor_list(target_params)
    if isinstance(params, nn.Module) and isinstance(target_params, nn.Module):
        sources += params.buffers()
        targets += target_params.buffers()
    if len(sources) != len(targets):
        raise ValueError(
            f"Got {len(sources)} source tensors for {len(targets)} targets. Both must come from "
            "the same architecture, and a generator can be used only once."
        )
    blended: tuple[list[Tensor], list[Tensor]] = [], []
    copied: tuple[list[Tensor], list[Tensor]] = [], []
    seen = set()
    for index, (source, target) in enumerate(zip(sources, targets, strict=True)):
        if source.shape != target.shape:
            raise ValueError(
                f"Tensor {index} has shape {tuple(source.shape)} in the source but "
                f"{tuple(target.shape)} in the target. Both must come from the same architecture."
            )
        place = _place(target)
        if place in seen or _place(source) == place:
            continue
        seen.add(place)
        blend = tau < 1 and (target.is_floating_point() or target.is_complex())
        into, values = blended if blend else copied
        into.append(target)
        values.append(source.to(target))
    if tau == 0:
        return
    if tau < 0.5 and any(map(is_16_bit, blended[0])):  # it would stall over a rounding step short
        raise ValueError(
            f"With tau={tau}, a 16-bit target rounds each update away and stops following. Keep "
            "the target in float32, and compute in 16 bits under torch.autocast."
        )
    each("lerp_", *blended, float(tau))
    each("copy_", *copied)
