"""torchinfo tables, with example inputs made for you."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from worldnets._base import trees
from worldnets._base.containers import plain
from worldnets.layers.base import evaluating, example_inputs, keeping_random_state

if TYPE_CHECKING:
    from torchinfo import ModelStatistics
    from torchinfo.layer_info import LayerInfo

Size = Sequence[int]


def summary(
    model: nn.Module,
    *inputs: object,
    input_size: Size | Sequence[Size] | None = None,
    **options: Any,
) -> "ModelStatistics":
    """A torchinfo table of `model`, in which a recurrent layer has one row, not one per step.

    Args:
        model: Any module. Its weights and mode, and the random state, are left as they were.
        inputs: Arguments for `model`. They are made for you, with a batch of 1, if it knows
            its input's shape, as a `WorldModel`, an `RSSM` or an `MLP` does. Otherwise, as for a
            `CNN`, leaving them out gives a table of parameters alone.
        input_size: In place of `inputs`, the shape of a float input, or a list of several.
        options: For `torchinfo.summary`, such as `depth=5`.

    >>> from worldnets import MLP
    >>> summary(MLP(4, 2, [8])).total_params
    58
    >>> from worldnets import CNN
    >>> summary(CNN(3, [8], kernel_size=3), input_size=(3, 6, 6)).summary_list[0].output_size
    [8, 4, 4]
    """
    import torchinfo

    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected an nn.Module, got {type(model).__name__}; wrap it in one.")
    if input_size is not None:
        if inputs:
            raise ValueError("Give `inputs` or `input_size`, not both.")
        inputs = _blank_inputs(model, plain(input_size), options.pop("dtypes", None))
    inputs = inputs or example_inputs(model)
    options.setdefault("row_settings", ("var_names", "hide_recursive_layers"))
    options.setdefault("verbose", 0)
    if not inputs:
        return torchinfo.summary(model, **options)
    # torchinfo rebuilds containers in `input_data`, which breaks a NamedTuple and NumPy leaves.
    feed = model.register_forward_pre_hook(lambda *_: inputs)
    try:
        with evaluating(model), keeping_random_state(model):
            stand_in = [x for _, x in trees.leaves(inputs) if isinstance(x, Tensor)] or [
                torch.zeros(0)
            ]
            table = torchinfo.summary(model, input_data=stand_in, **options)
    finally:
        feed.remove()
    if table.formatting.hide_recursive_layers:
        table.summary_list = _one_row_each(table.summary_list)
    return table


def _blank_inputs(
    model: nn.Module, input_size: Size | Sequence[Size], dtypes: Sequence[torch.dtype] | None
) -> tuple[Tensor, ...]:
    one = [side for side in input_size if not isinstance(side, Sequence)]
    sizes = [one] if one else [size for size in input_size if isinstance(size, Sequence)]
    like = next(model.parameters(), torch.zeros(()))
    pairs = zip(sizes, dtypes or [like.dtype] * len(sizes), strict=True)
    return tuple(like.new_zeros(size, dtype=dtype) for size, dtype in pairs)


def _one_row_each(rows: list["LayerInfo"]) -> list["LayerInfo"]:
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

    def below(parent: int | None) -> Iterator["LayerInfo"]:
        for row in children.get(parent, ()):
            yield row
            yield from below(row.layer_id)

    for row in firsts.values():
        row.children = list(below(row.layer_id))  # a row shows the parameters that these lack
    return list(below(None))
