"""Run a program step by step in torch, under autograd, on any device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from worldnets.accel.backward import Context
from worldnets.accel.kernels import Kernel, Multiply
from worldnets.accel.products import laid_out, multiply, weight_gradient
from worldnets.models.dreamer.fast.program import ACTION, STATES, Op, Policy, Program, Step

RunStep = Callable[[Step, Mapping[int, Tensor]], list[Tensor]]


def run(
    program: Program, start: Sequence[Tensor], run_step: RunStep, policy: Policy | None = None
) -> list[Tensor]:
    """Each output at every step, `(N, T, width)`."""
    columns = {slot: x.unbind() for slot, x in program.sequences.items()}
    states, rows = start, []
    for t in range(program.length):
        given = {**program.fixed, **dict(zip(STATES, states, strict=True))}
        given.update({slot: column[t] for slot, column in columns.items()})
        if policy is not None:
            given[ACTION] = policy(*states)
        rows.append(run_step(program.step, given))
        states = rows[-1][: len(STATES)]
    return [torch.stack(column, 1) for column in zip(*rows, strict=True)]


def with_prepared_products(program: Program, rows: int, dtype: torch.dtype) -> Program:
    """Weights are cast and laid out once, and each one's gradient is formed once, for all steps."""
    ops: list[Op] = []
    fixed, sequences = dict(program.fixed), dict(program.sequences)
    for op in program.step.ops:
        if isinstance(op.kernel, Multiply):
            weight_slot, bias_slot = op.slots[1], op.inputs[2]
            weight = fixed[weight_slot].to(dtype)
            bias = None if bias_slot is None else fixed[bias_slot]
            fixed[weight_slot] = laid_out(weight, rows)
            if torch.is_grad_enabled() and weight.requires_grad:
                # New slots count down, since the program's own count up.
                reverse, inputs, grads = (-3 * len(ops) - i for i in (1, 2, 3))
                fixed[reverse] = laid_out(weight.mT, rows)
                sequences[inputs], sequences[grads] = _Collect.apply(
                    weight, bias, program.length, rows
                )
                op = op._replace(kernel=_Deferred(), inputs=(*op.inputs, reverse, inputs, grads))
        ops.append(op)
    step = program.step._replace(ops=tuple(ops))
    return program._replace(step=step, fixed=fixed, sequences=sequences)


class _Collect(torch.autograd.Function):
    """Gives two blank sequences. As their "gradients", each step hands back its input and its
    output's gradient, so nothing is kept outside autograd's own bookkeeping.
    """

    @staticmethod
    def forward(
        ctx: Context, weight: Tensor, bias: Tensor | None, steps: int, rows: int
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(weight)
        widths = (len(weight) * side for side in weight.shape[1:])
        return tuple(weight.new_empty(()).expand(steps, rows, width) for width in widths)

    @staticmethod
    def backward(ctx: Context, inputs: Tensor, grads: Tensor) -> tuple[Tensor | None, ...]:
        to_bias = grads.sum((0, 1)) if ctx.needs_input_grad[1] else None
        return weight_gradient(inputs, grads, ctx.saved_tensors[0]), to_bias, None, None


class _DeferredProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        reverse: Tensor,
        input_slot: Tensor,
        grad_slot: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(x, reverse)
        return multiply(x, weight, bias)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, reverse = ctx.saved_tensors
        return multiply(grad, reverse), None, None, None, x, grad


@dataclass(frozen=True)
class _Deferred(Kernel):
    """`Multiply`, whose weight and bias get their gradients from `_Collect`."""

    def plain(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor | None, *more: Tensor
    ) -> Tensor:
        bias = bias if bias is None else bias.detach()
        y = _DeferredProduct.apply(x.to(weight.dtype), weight.detach(), bias, *more)
        return y if addend is None else y + addend
