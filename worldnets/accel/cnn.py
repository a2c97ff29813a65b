"""The twin of a convolutional stack: channels last, a tile of frames at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from worldnets.accel import gate, stages
from worldnets.accel.backward import Context, plain_gradients
from worldnets.accel.blocks import present
from worldnets.accel.compiled import Compiled, require_compilable
from worldnets.accel.gate import Engine, Plan, Unfit
from worldnets.accel.stages import Stage, Weights
from worldnets.layers.cnn import _ConvStack

# The largest activation of a tile, in elements: on a CPU it should stay in the last-level cache.
# A GPU is tiled only to recompute.
CPU_TILE, GPU_TILE = 2**22, 2**25


def _run_tile(plan: Sequence[Stage], natively: bool, x: Tensor, *flat: Tensor) -> Tensor:
    """`(N, H, W, C)` through all stages; `flat` is their `Weights`, end to end."""
    for i, stage in enumerate(plan):
        frames_inside = i + 1 < len(plan) and plan[i + 1].method == "spectral"
        x = stage.run(x, Weights(*flat[4 * i : 4 * i + 4]), natively, frames_inside)
    return x


_compiled_tile = Compiled(_run_tile)


class _RunContext(Context, Protocol):
    run: Callable[..., Tensor]


class _Recompute(torch.autograd.Function):
    """Keeps only the inputs of `run`, and runs it again in the backward pass."""

    @staticmethod
    def forward(ctx: _RunContext, run: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
        ctx.run = run
        ctx.save_for_backward(*inputs)
        return run(*inputs)

    @staticmethod
    def backward(ctx: _RunContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *plain_gradients(ctx.run, ctx.saved_tensors, ctx.needs_input_grad[1:], grad)


def _run(
    stack: _ConvStack, x: Tensor, read: list[tuple[Stage, Weights]], engine: Engine, recompute: bool
) -> Tensor:
    tile = len(x)
    if x.is_cpu or recompute:
        most = (CPU_TILE if x.is_cpu else GPU_TILE) // max(stage.elements for stage, _ in read)
        tile = math.ceil(len(x) / math.ceil(len(x) / max(most, 4)))
    with gate.without_autocast(x):
        prepared = [stages.prepare(*pair, engine, len(x), tile) for pair in read]
        plan, flat = [stage for stage, _ in prepared], [w for _, each in prepared for w in each]
        run = functools.partial(_compiled_tile, stack) if engine.path == "compiled" else _run_tile
        run = functools.partial(run, plan, engine.native)
        run = functools.partial(_Recompute.apply, run) if recompute else run
        tiles = [run(part.to(engine.dtype), *flat) for part in x.permute(0, 2, 3, 1).split(tile)]
    y = (tiles[0] if len(tiles) == 1 and not recompute else torch.cat(tiles)).permute(0, 3, 1, 2)
    channels_last = x.stride(1) == 1 and not x.is_contiguous()
    return (y if channels_last else y.contiguous()).to(engine.output_dtype)


def _plan(stack: _ConvStack, x: Tensor) -> Plan[Tensor]:
    gate.require_eager(x)
    if x.dim() != 4:
        raise Unfit("only two-dimensional convolutions have a twin")
    if len(x) == 1 and x.numel() < 2**15 and not stages.upsamples(stack.model):
        raise Unfit("on one small frame, preparing takes longer than it saves")
    read = stages.read(stack.model, x.shape[1], (x.shape[2], x.shape[3]))
    weights = (w for _, each in read for w in present(*each))
    engine = gate.choose_engine(stack, x, weights, x.numel() // x.shape[1])
    if engine.path == "compiled":
        require_compilable(stack)
    recompute = stack.recompute and torch.is_grad_enabled()
    path = engine.path + ", recomputing" * recompute
    return Plan(path, engine.reason, lambda: _run(stack, x, read, engine, recompute))


gate.register(_ConvStack._run_layers, "layers", _plan)
