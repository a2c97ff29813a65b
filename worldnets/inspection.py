"""torchinfo tables, with example inputs made for you."""

from collections.abc import Iterator
from typing import Any

import torch
import torchinfo
from torch import nn
from torchinfo.layer_info import LayerInfo

from worldnets.layers.base import evaluating, placement


def summary(model: nn.Module, *inputs: Any, **options: Any) -> torchinfo.ModelStatistics:
    """A torchinfo table of `model`, in which a recurrent layer has one row, not one per step.

    Args:
        model: Any module. Its weights and mode, and the random state, are left as they were.
        inputs: Arguments for `model`. They are made for you, with batch and length 1, if it knows
            its input's shape, as a `WorldModel`, an `RSSM` or an `MLP` does. Otherwise, as for a
            `CNN`, leaving them out gives a table of parameters alone.
        options: For `torchinfo.summary`, such as `depth=5`.

    >>> from worldnets import MLP
    >>> summary(MLP(4, 2, [8])).total_params
    58
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected an nn.Module, got {type(model).__name__}; wrap it in one.")
    inputs = inputs or getattr(model, "_example_inputs", tuple)()
    options.setdefault("row_settings", ("var_names", "hide_recursive_layers"))
    options.setdefault("verbose", 0)
    if not inputs:
        return torchinfo.summary(model, **options)
    device = placement(model)[0] if list(model.parameters()) else torch.device("cpu")
    # torchinfo rebuilds containers in `input_data`, which breaks a NamedTuple and NumPy leaves.
    feed = model.register_forward_pre_hook(lambda *_: inputs)
    try:
        with evaluating(model), torch.random.fork_rng([device] if device.type == "cuda" else []):
            stand_in = list(_tensors(inputs)) or [torch.zeros(0)]
            table = torchinfo.summary(model, input_data=stand_in, **options)
    finally:
        feed.remove()
    if table.formatting.hide_recursive_layers:
        table.summary_list = _one_row_each(table.summary_list)
    return table


def _one_row_each(rows: list[LayerInfo]) -> list[LayerInfo]:
    """Each module's first row, under its parent's.

    torchinfo lists calls in order, so it files the children of modules that take turns, as a core
    and a latent do, under the wrong parent once the repeats are hidden.
    """
    firsts: dict[int, LayerInfo] = {}
    for row in rows:
        firsts.setdefault(row.layer_id, row)
    children: dict[int | None, list[LayerInfo]] = {}
    for row in firsts.values():
        row.is_recursive = False
        children.setdefault(row.parent_info.layer_id if row.parent_info else None, []).append(row)

    def below(parent: int | None) -> Iterator[LayerInfo]:
        for row in children.get(parent, ()):
            yield row
            yield from below(row.layer_id)

    for row in firsts.values():
        row.children = list(below(row.layer_id))  # a row shows the parameters that these lack
    return list(below(None))


def _tensors(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | tuple | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
