"""What the composite layers share."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from worldnets._base import private

Module = TypeVar("Module", bound=nn.Module)
Carry = tuple[Tensor, ...]  # what a sequence layer keeps of the past, each `(*B, ...)`

# `torch.compile(module)` holds the module under this name, which then shows up in every key.
COMPILED = "_orig_mod"


class Composite(nn.Module):
    """A module whose `reset_parameters` reaches all of its descendants."""

    def reset_parameters(self) -> None:
        """Initialise every parameter and buffer again, as after `to_empty`."""
        _reset_children(self)

    def _example_inputs(self) -> tuple[object, ...]:
        """Arguments for `forward` with a batch of 1, or () if the module cannot know them."""
        shape = getattr(self, "input_dim", None)
        return () if shape is None else (self._zeros(shape),)

    def _zeros(self, shape: int | tuple[int, ...]) -> Tensor:
        device, dtype = placement(self)
        sides = shape if isinstance(shape, tuple) else (shape,)
        return torch.zeros(1, *sides, device=device, dtype=dtype)


class Upgrading(nn.Module):
    """A module whose `state_dict` has changed since a release. `upgrade` edits an old one."""

    def upgrade(self, state: dict[str, Any], prefix: str) -> None:
        """Give the entries under `prefix` today's names."""
        raise NotImplementedError

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        self.upgrade(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class FastModule(Composite):
    """A module with a fast twin. `set_fast`, `accelerate` and `set_recompute` set these."""

    fast = True
    accelerated = False
    recompute = False


def _reset_children(module: nn.Module) -> None:
    for child in module.children():
        reset = getattr(child, "reset_parameters", None)
        if reset is None:
            _reset_children(child)
        else:
            reset()


def placement(module: nn.Module) -> tuple[torch.device, torch.dtype]:
    """The device and dtype of the module's first parameter."""
    parameter = private.first_parameter(module)
    if parameter is None:
        raise ValueError(f"This {type(module).__name__} has no parameters to tell its device by.")
    return parameter.device, parameter.dtype


def unwrap(model: Module) -> Module:
    """The module inside `torch.compile` and the data-parallel wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    inner = getattr(model, COMPILED, None)
    return model if inner is None else unwrap(inner)


@contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    """Within the block `models` are in eval mode; afterwards each part has its own mode again."""
    active = [module for model in models for module in private.modules(model) if module.training]
    _set_mode(active, False)
    try:
        yield
    finally:
        _set_mode(active, True)


def _set_mode(modules: Sequence[nn.Module], training: bool) -> None:
    """Acting does this at every step, and `nn.Module.__setattr__` is slow."""
    is_traced = torch.compiler.is_compiling()
    for module in modules:
        if is_traced or isinstance(module, torch.jit.ScriptModule):
            module.training = training
        else:
            vars(module)["training"] = training


def frozen_parts(module: nn.Module) -> list[nn.Module]:
    """The largest parts in training mode that have weights, none of which takes gradients."""
    learning = [weight.requires_grad for weight in module.parameters()]
    if any(learning):
        return [part for child in module.children() for part in frozen_parts(child)]
    return [module] if learning and module.training else []


def resting(model: nn.Module) -> AbstractContextManager[None]:
    """In the block, frozen parts keep their statistics, and under `no_grad` all parts do."""
    if not torch.is_grad_enabled():
        return evaluating(model)
    if all(weight.requires_grad for weight in model.parameters()):
        return nullcontext()
    return evaluating(*frozen_parts(model))


def learns(module: nn.Module) -> bool:
    """Whether a loss that is computed now can train any of its weights."""
    is_open = module.training and torch.is_grad_enabled()
    return is_open and any(weight.requires_grad for weight in module.parameters())


def keeping_random_state(*models: nn.Module) -> AbstractContextManager[None]:
    """After the block, the generators that `models` draw from are as they were before it."""
    return torch.random.fork_rng(
        {x.device for model in models for x in model.parameters() if x.is_cuda}
    )


def example_inputs(model: nn.Module) -> tuple[object, ...]:
    """Arguments for `model` with a batch of 1, or () if it cannot know them."""
    return getattr(model, "_example_inputs", tuple)()


def required(part: object, role: str, name: str) -> Any:
    """An attribute that a part of the user's own must have."""
    if not hasattr(part, name):
        raise AttributeError(f"`{role}` needs `{name}`, which this {type(part).__name__} lacks.")
    return getattr(part, name)


def as_size(value: Any, name: str, least: int = 1) -> int:
    """`value` as a plain int of at least `least`; NumPy integers are fine."""
    try:
        size = int(operator.index(value))
    except TypeError:
        raise ValueError(f"`{name}` must be an integer, got {value!r}.") from None
    if size < least:
        raise ValueError(f"`{name}` must be at least {least}, got {size}.")
    return size


def as_sizes(values: Any, name: str) -> list[int]:
    """A sequence of widths as plain ints."""
    try:
        items = list(values)
    except TypeError:
        raise ValueError(f"`{name}` takes one size per layer; write [{values!r}].") from None
    return [as_size(value, f"{name}[{i}]") for i, value in enumerate(items)]


def check_image(module: nn.Module, x: Tensor, channels: int) -> None:
    """Raise unless `x` is a floating-point `(*B, channels, H, W)`."""
    name = type(module).__name__
    if x.dim() < 3 or x.shape[-3] != channels:
        raise ValueError(
            f"{name} expects shape (..., {channels}, H, W), got {tuple(x.shape)}. For channels "
            "last, use x.movedim(-1, -3)."
        )
    if not x.is_floating_point():
        raise ValueError(f"{name} expects floats, got {x.dtype}. Scale pixels first (x / 255).")


def fold_images(x: Tensor) -> Tensor:
    """`(*B, C, H, W)` to `(N, C, H, W)`."""
    return x if x.dim() == 4 else x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])


def unfold_images(y: Tensor, like: Tensor) -> Tensor:
    """`(N, C, H, W)` to the leading dimensions of `like`."""
    return y if like.dim() == 4 else y.reshape(*like.shape[:-3], *y.shape[1:])


def check_width(module: nn.Module, x: Tensor, width: int, name: str = "input") -> None:
    """Raise unless the last axis of `x` has `width` entries."""
    if not isinstance(x, Tensor):
        raise TypeError(
            f"{type(module).__name__} takes a tensor as {name}, got {type(x).__name__}."
        )
    if x.dim() == 0 or x.shape[-1] != width:
        raise ValueError(
            f"{type(module).__name__} expects {name} of shape (..., {width}), got "
            f"{tuple(x.shape)}. Put the features on the last axis, or build it for that width."
        )


def check_sequence(module: nn.Module, x: Tensor, width: int) -> None:
    """Raise unless `x` is `(*B, T, width)`, with at least one step."""
    check_width(module, x, width)
    if x.dim() < 2 or not x.shape[-2]:
        raise ValueError(
            f"{type(module).__name__} expects shape (..., T, {width}) with T of 1 or more, got "
            f"{tuple(x.shape)}. For a single step, pass x[..., None, :]."
        )


def check_carry(module: nn.Module, carry: Carry, shapes: Sequence[tuple[int, ...]]) -> None:
    """Raise unless `carry` has these shapes. Others could broadcast, or mix up the rows."""
    found = [tuple(x.shape) for x in carry] if isinstance(carry, tuple | list) else type(carry)
    if found != list(shapes):
        raise ValueError(
            f"`carry` must be a tuple of tensors of shapes {list(shapes)}, got {found}. Pass what "
            f"this {type(module).__name__} returned for the same rows."
        )


def resets_for(x: Tensor, is_first: Tensor | None) -> Tensor:
    """`is_first` as bools `(*B, T)` beside `x` `(*B, T, width)`; for None, all False."""
    if is_first is None:
        return torch.zeros(x.shape[:-1], dtype=torch.bool, device=x.device)
    if is_first.shape != x.shape[:-1]:
        raise ValueError(
            f"`is_first` must have one flag per step, {tuple(x.shape[:-1])}; got "
            f"{tuple(is_first.shape)}."
        )
    return is_first.to(x.device, torch.bool)


def by_key(modules: Mapping[str, nn.Module]) -> nn.ModuleList:
    """A list that remembers its `keys`, which may hold dots, as a `ModuleDict`'s may not."""
    found = nn.ModuleList(modules.values())
    vars(found)["keys"] = list(modules)
    return found
