"""The length of a run, from a count of its work, which no busy machine changes."""

import copy

import torch
from torch.utils.flop_counter import FlopCounterMode

from worldnets.core.model import Model
from worldnets.fast import set_fast
from worldnets.layers.base import keeping_random_state
from worldnets.training.recipe import Recipe

# Of one core of a laptop.
_FLOPS_PER_SECOND, _SECONDS_PER_CALL = 30e9, 200e-6


def updates_within(seconds: float, model: Model, recipe: Recipe) -> int:
    """How many updates take about so long, by the arithmetic and the module calls of one."""
    model, calls = set_fast(copy.deepcopy(model), False), list[None]()
    for module in model.modules():
        module.register_forward_hook(lambda *_: calls.append(None))
    batch = model.example_batch(recipe.batch_size, recipe.length)
    with keeping_random_state(model), torch.no_grad():
        if (ready := model.precompute(batch["obs"])) is not None:
            batch["precomputed"] = ready
        calls.clear()
        with FlopCounterMode(display=False) as counter:
            model(batch)
    flops = 3 * counter.get_total_flops()  # the backward pass has twice as many
    return max(int(seconds / (flops / _FLOPS_PER_SECOND + len(calls) * _SECONDS_PER_CALL)), 1)
