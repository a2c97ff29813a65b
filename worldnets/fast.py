"""The switches between the plain path, the default fast path and the accelerated one."""

from torch import nn

from worldnets.accel import native
from worldnets.layers.base import FastModule, Module


def _switch(model: Module, name: str, value: bool) -> Module:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Expected an nn.Module, got {type(model).__name__}; pass the model itself."
        )
    if not isinstance(value, bool):
        raise TypeError(f"Expected True or False, got {value!r}.")
    for module in model.modules():
        if isinstance(module, FastModule):
            setattr(module, name, value)
    return model


def set_fast(model: Module, fast: bool = True) -> Module:
    """Choose the fast path (the default) or the plain reference path for `model` and its parts.

    Both use the same weights and give the same results to rounding. The plain path also suspends
    `accelerate` and `set_recompute`. Returns `model`.
    """
    return _switch(model, "fast", fast)


def set_recompute(model: Module, recompute: bool = True) -> Module:
    """Trade time for memory: `CNN` and `DeCNN` parts of `model` keep no activations.

    They run again in the backward pass, a tile of frames at a time. Returns `model`.
    """
    return _switch(model, "recompute", recompute)


def accelerate(model: Module, enabled: bool = True) -> Module:
    """Speed `model` up further with compiled code, in place. Its `state_dict` is unchanged.

    On a CPU, this uses a few C++ kernels, which are compiled once for the processor at hand and
    then cached on disk. On CUDA, the convolutional stacks, the MLPs and the recurrent step are
    compiled on the first call with each shape. On both, so is `WorldModel.step` on a few rows
    without gradients, which takes about half a minute. Without a compiler it warns once, and the
    default path runs. `wn.explain` tells what each part does.

    Args:
        model: Any module; this reaches all of its parts that come from worldnets.
        enabled: False goes back to the default path.

    Returns:
        `model`.
    """
    _switch(model, "accelerated", enabled)
    if enabled and any(parameter.is_cpu for parameter in model.parameters()):
        native.library()
    return model
