"""Which path each part of a model takes, and why."""

import torch
from torch import nn

from worldnets.accel import gate
from worldnets.layers.base import FastModule, example_inputs, keeping_random_state, unwrap


def explain(model: nn.Module, *inputs: object) -> str:
    """Call `model` once, and tell which path each of its parts took, and why.

    The path depends on the sizes, on autocast and on whether gradients are on, so call it as you
    call the model. Weights, buffers and the random state are left as they were.

    Args:
        model: Any module.
        inputs: Its arguments, such as a batch. Without them, a batch of one is made if possible.

    >>> import worldnets as wn
    >>> print(explain(wn.MLP(4, 2), torch.zeros(100, 4)))
    Part   Job     Path   Why
    model  layers  plain  without wn.accelerate, only a large input on a CPU has a twin
    """
    model = unwrap(model)
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with keeping_random_state(model), gate.watching() as choices:
            model(*(inputs or example_inputs(model)))
    finally:
        with torch.no_grad():
            for buffer, before in buffers:
                buffer.copy_(before)
    has_parts = all(choice.part is not model or choice.job != "layers" for choice in choices)
    without_twins = [part for part in model.children() if has_parts and not _has_twins(part)]
    rows = [("Part", "Job", "Path", "Why")]
    for name, part in model.named_modules():
        own = [choice[1:] for choice in choices if choice.part is part]
        if part in without_twins:
            own = [("", "plain", f"a {type(part).__name__} has no fast path")]
        rows += [(name or "model", *choice) for choice in dict.fromkeys(own)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _has_twins(part: nn.Module) -> bool:
    return any(isinstance(module, FastModule) for module in part.modules())
