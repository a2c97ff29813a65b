"""Carry a model's weights over to one for other spaces."""

import torch
from torch import nn

from worldnets.spaces import Schema, Vector


def with_statistics(new: Schema, old: Schema) -> Schema:
    """`new`, where a vector that brings no mean and deviation keeps those that it had in `old`."""
    kept = {
        key: old.leaves[key]
        for key, spec in new.leaves.items()
        if isinstance(spec, Vector) and (spec.mean, spec.std) == ((0.0,), (1.0,))
        if spec == old.leaves.get(key)
    }
    return Schema(new, overrides=kept)


@torch.no_grad()
def carry_over(old: nn.Module, new: nn.Module) -> list[str]:
    """Copy each layer that fits, whole. Returns the names of the others, which stay as they are.

    Statistics fit only if they are of the same thing, and the layers around them fit too.
    """
    sources, fresh = dict(_pairs(old, new, "")), list[str]()
    layers = {name: x for name, x in new.named_modules() if _tensors(x)}
    for name, layer in layers.items():
        shapes = [
            {k: x.shape for k, x in _tensors(each).items()} for each in (layer, sources.get(name))
        ]
        if shapes[0] != shapes[1] or getattr(layer, "of", None) != getattr(
            sources[name], "of", None
        ):
            fresh.append(name)
    parents = {name.rpartition(".")[0] for name in fresh} - {""}
    for name, layer in layers.items():
        is_stale = hasattr(layer, "running_mean") and name.rpartition(".")[0] in parents
        if is_stale and name not in fresh:
            fresh.append(name)
        elif name not in fresh:
            for key, x in _tensors(sources[name]).items():
                _tensors(layer)[key].copy_(x)
    return fresh


def _tensors(layer: nn.Module | None) -> dict[str, torch.Tensor]:
    if layer is None:
        return {}
    return dict(layer.named_parameters(recurse=False)) | dict(layer.named_buffers(recurse=False))


def _pairs(old: nn.Module, new: nn.Module, name: str) -> list[tuple[str, nn.Module]]:
    """By the name of each module of `new`, the one of `old` that has its job.

    A list with a module for each key has `keys`. There they match by key, and else in order.
    """
    olds, news = (dict(x.named_children()) for x in (old, new))
    if isinstance(new, nn.ModuleList) and hasattr(old, "keys"):
        before, now = (dict(zip(vars(x)["keys"], x.children(), strict=True)) for x in (old, new))
        spare = (module for key, module in before.items() if key not in now)
        matched = (before[key] if key in before else next(spare, None) for key in now)
        olds = {str(i): module for i, module in enumerate(matched) if module is not None}
    found = [(name, old)]
    for child, module in news.items():
        if child in olds:
            found += _pairs(olds[child], module, f"{name}.{child}".lstrip("."))
    return found
