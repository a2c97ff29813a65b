"""Run a program as bare native calls, on float32 tensors on the CPU.

The whole sequence is one autograd node. Its backward pass replays the step in reverse, and forms
each weight's gradient once, straight from the recorded activations.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from worldnets.accel import native
from worldnets.accel.backward import Context, needs_plain, plain_gradients
from worldnets.accel.kernels import Fused, Join, Multiply
from worldnets.accel.products import grouped, pack, weight_gradient
from worldnets.models.dreamer.fast import loop
from worldnets.models.dreamer.fast.program import ACTION, STATES, Op, Policy, Program

TILE_ROWS = 256  # at most so many go through a step together, so that it stays in cache


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


class _Pass:
    """The buffers of the forward or the backward pass, and the calls of one step.

    Kept slots have a row for every step, `(T, N, width)`. The others share one tile's memory.
    """

    def __init__(self, program: Program, rows: int, kept: Iterable[int]) -> None:
        self.program, self.steps = program, program.length
        size = math.ceil(rows / math.ceil(rows / TILE_ROWS))
        self.tiles = [slice(first, min(first + size, rows)) for first in range(0, rows, size)]
        self.tile, self.chains = self.tiles[0], []
        self.calls: list[native.Call] = []
        self.kept: dict[int, Tensor] = {}
        for state, after in zip(STATES, program.step.outputs, strict=False):
            self.chains.append(chain := _empty(self.steps + 1, rows, program.widths[state]))
            self.kept[state], self.kept[after] = chain[:-1], chain[1:]
        for slot in set(kept) - set(self.kept):
            self.kept[slot] = _empty(self.steps, rows, program.widths[slot])
        self._scratch: dict[object, Tensor] = {}
        self._packed: dict[int, Tensor] = {}

    def __getitem__(self, slot: int) -> Tensor:
        """The slot's value in the current tile."""
        if slot in self.kept:
            return self.kept[slot][:, self.tile]
        if slot in self.program.fixed:
            return self.program.fixed[slot]
        return self.scratch(slot, self.program.widths[slot])

    def get(self, slot: int | None) -> Tensor | None:
        return None if slot is None else self[slot]

    def scratch(self, key: object, width: int) -> Tensor:
        if key not in self._scratch:
            self._scratch[key] = _empty(self.tiles[0].stop, width)
        return self._scratch[key][: self.tile.stop - self.tile.start]

    def multiply(
        self,
        op: Op,
        weight: Tensor,
        x: Tensor,
        out: Tensor,
        add: Tensor | None,
        bias: Tensor | None,
    ) -> None:
        rounds = self.program.rounds
        if op.out not in self._packed:
            self._packed[op.out] = pack(weight, rounds)
        x, out, groups = grouped(x, len(weight)), grouped(out, len(weight)), len(weight)
        extras = (
            add if add is None else grouped(add, groups),
            bias if bias is None else bias.view(groups, -1),
        )
        arrays = x, self._packed[op.out], out, *extras
        self.calls.append(native.bind("matmul_packed", self.steps, *arrays, options=(rounds,)))

    def move(self, source: Tensor, target: Tensor, add: bool) -> None:
        self.calls.append(native.bind("move", self.steps, source, target, options=(add,)))

    def pieces(self, op: Op) -> Iterable[tuple[int, Tensor]]:
        """The inputs of a `Join`, each with its part of the output."""
        parts = op.slots
        return zip(
            parts, self[op.out].split([self.program.widths[i] for i in parts], -1), strict=True
        )

    def play(self, step: int) -> None:
        for call in self.calls:
            call(step)


def _forward(
    program: Program, start: Sequence[Tensor], keep_all: bool, policy: Policy | None = None
) -> _Pass:
    kept = [op.out for op in program.step.ops] if keep_all else [*program.step.outputs]
    values = _Pass(program, len(start[0]), kept + [ACTION] * (policy is not None))
    values.kept.update({slot: x.contiguous() for slot, x in program.sequences.items()})
    for tile in values.tiles:
        values.tile = tile
        for op in program.step.ops:
            inputs, out = [values.get(slot) for slot in op.inputs], values[op.out]
            if isinstance(op.kernel, Fused):
                values.calls.append(op.kernel.bind(values.steps, inputs, out))
            elif isinstance(op.kernel, Join):
                for slot, piece in values.pieces(op):
                    values.move(values[slot], piece, False)
            else:
                x, weight, *_ = (values[slot] for slot in op.slots)
                values.multiply(op, weight, x, out, add=inputs[3], bias=inputs[2])
    for chain, x in zip(values.chains, start, strict=True):
        chain[0] = x
    for t in range(program.length):
        if policy is not None:
            values.kept[ACTION][t] = policy(*(chain[t] for chain in values.chains))
        values.play(t)
    return values


def _outputs(values: _Pass) -> tuple[Tensor, ...]:
    found = (values.kept[slot].transpose(0, 1) for slot in values.program.step.outputs)
    return tuple(x.clone(memory_format=torch.contiguous_format) for x in found)


def _backward(values: _Pass, upstream: Sequence[Tensor], wanted: set[int]) -> dict[int, Tensor]:
    """The gradients of the `wanted` slots."""
    program, ops = values.program, values.program.step.ops
    products = [op for op in ops if isinstance(op.kernel, Multiply) and wanted & {*op.inputs[1:3]}]
    kept = *program.sequences, *program.step.outputs, *(op.out for op in products)
    grads = _Pass(program, len(upstream[0]), kept)
    for slot, grad in zip(program.step.outputs, upstream, strict=True):
        grads.kept[slot].copy_(grad.transpose(0, 1))
    for chain in grads.chains:
        chain[0] = 0
    sums = {
        op: _empty(len(grads.tiles), grads.steps, len(op.kernel.vectors), program.widths[op.out])
        for op in ops
        if isinstance(op.kernel, Fused) and op.kernel.vectors
    }
    for i, tile in enumerate(grads.tiles):
        grads.tile = values.tile = tile
        begun = {*STATES, *program.step.outputs}
        for op in reversed(ops):
            _emit_backward(op, values, grads, begun, [sums[op][i]] if op in sums else [])
    for t in reversed(range(grads.steps)):
        grads.play(t)

    found = {slot: grads.kept[slot] for slot in program.sequences}
    found.update({slot: chain[0] for slot, chain in zip(STATES, grads.chains, strict=True)})
    for op in products:
        (x, weight, *_), bias, grad = op.slots, op.inputs[2], grads.kept[op.out]
        if weight in wanted:
            sides = values.kept[x], grad, program.fixed[weight]
            found[weight] = weight_gradient(*sides, natively=True, rounds=program.rounds)
        if bias is not None and bias in wanted:
            found[bias] = grad.sum((0, 1))
    for op, parts in sums.items():
        pairs = zip(op.inputs[-parts.shape[2] :], parts.sum((0, 1)), strict=True)
        found.update({slot: grad for slot, grad in pairs if slot is not None})
    return found


def _emit_backward(
    op: Op, values: _Pass, grads: _Pass, begun: set[int], sums: list[Tensor]
) -> None:
    """The calls that pass the output's gradient on. A slot that is `begun` is added to."""
    slots, grad, shares = op.slots, grads[op.out], []
    if isinstance(op.kernel, Join):
        shares = list(grads.pieces(op))
    elif isinstance(op.kernel, Fused):
        # A kernel overwrites, so a gradient that others have begun goes through scratch memory.
        slots, widths = slots[: op.kernel.row_grads], grads.program.widths
        shares = [(i, grads.scratch((op, i), widths[i])) for i in slots if i in begun]
        targets = [dict(shares).get(slot, grads[slot]) for slot in slots]
        inputs = [values.get(slot) for slot in op.inputs]
        grads.calls.append(op.kernel.bind_backward(grads.steps, inputs, grad, targets + sums))
        begun.update(slots)
    else:
        x, weight, addend = slots[0], values[slots[1]], op.inputs[3]
        grads.multiply(op, weight.mT, grad, grads[x], grads[x] if x in begun else None, None)
        begun.add(x)
        shares = [] if addend is None else [(addend, grad)]
    for slot, share in shares:
        grads.move(share, grads[slot], slot in begun)
        begun.add(slot)


def _with_tensors(program: Program, tensors: Sequence[Tensor]) -> tuple[Program, Sequence[Tensor]]:
    """The program on these weights and sequences, and the states that are left over."""
    given = iter(tensors[len(STATES) :])
    fixed, sequences = ({slot: next(given) for slot in part} for part in program[3:5])
    return program._replace(fixed=fixed, sequences=sequences), tensors[: len(STATES)]


class _TapeContext(Context, Protocol):
    program: Program
    recorded: list[int]


class _Tape(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _TapeContext, program: Program, *tensors: Tensor) -> tuple[Tensor, ...]:
        values = _forward(*_with_tensors(program, tensors), keep_all=True)
        # Without its tensors, which autograd frees after the backward pass.
        ctx.program = _with_tensors(program, [_empty(0)] * len(tensors))[0]
        ctx.recorded = list(values.kept)
        ctx.save_for_backward(*tensors, *values.kept.values())
        return _outputs(values)

    @staticmethod
    def backward(ctx: _TapeContext, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        needed, saved = ctx.needs_input_grad[1:], ctx.saved_tensors
        tensors, recorded = saved[: len(needed)], saved[len(needed) :]
        if needs_plain(*upstream):

            def plain(*tensors: Tensor) -> list[Tensor]:
                program, start = _with_tensors(ctx.program, tensors)
                return loop.run(program, start, lambda step, given: step.run(given, False))

            return None, *plain_gradients(plain, tensors, needed, *upstream)
        program, _ = _with_tensors(ctx.program, tensors)
        values = _Pass(program, len(upstream[0]), ())
        values.kept = dict(zip(ctx.recorded, recorded, strict=True))
        slots = list(zip((*STATES, *program.fixed, *program.sequences), needed, strict=True))
        found = _backward(values, upstream, {slot for slot, need in slots if need})
        return None, *(found[slot] if need else None for slot, need in slots)


def run(program: Program, start: Sequence[Tensor], policy: Policy | None) -> Sequence[Tensor]:
    """Each output at every step, `(N, T, width)`. A `policy` gets no gradients."""
    tensors = *start, *program.fixed.values(), *program.sequences.values()
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return _Tape.apply(program, *tensors)
    return _outputs(_forward(program, start, False, policy))
