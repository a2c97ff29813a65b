"""The twins of an RSSM's two loops over time: trace its step, then choose what runs it."""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from worldnets._base import private
from worldnets.accel import gate
from worldnets.accel.compiled import Compiled, require_compilable
from worldnets.accel.gate import MANY_ROWS, Engine, Plan, Unfit
from worldnets.accel.kernels import Unfused
from worldnets.accel.trace import Node, Symbol, symbol
from worldnets.functional import at_least_float32
from worldnets.models.dreamer.dynamics.rssm import RSSM, Actions, Whole, restart
from worldnets.models.dreamer.dynamics.state import RSSMState
from worldnets.models.dreamer.fast import loop, tape
from worldnets.models.dreamer.fast.program import Policy, Program, Step, assemble

LEAST_WEIGHTS = 2**20  # below which only native kernels repay tracing the step on a CPU

_compiled_step = Compiled(Step.run)


def _engine(rssm: RSSM, state: Whole, steps: int) -> Engine:
    gate.require_eager(state.deter)
    if type(rssm)._advance is not RSSM._advance:
        raise Unfit("only an RSSM's loops have a twin; the MLPs within have their own")
    gate.require_stock(rssm.core, rssm.latent)
    engine = gate.choose_engine(rssm, state.deter, private.tensors(rssm), len(state.deter))
    if steps < (2 if engine.path != "default" or torch.is_grad_enabled() else 4):
        raise Unfit("so few steps do not repay preparing the weights")
    is_small = sum(x.numel() for x in private.tensors(rssm)) < LEAST_WEIGHTS
    if is_small and engine.path == "default" and state.deter.is_cpu:
        raise Unfit("without wn.accelerate, torch's loop is as fast on so small a model")
    if engine.path == "compiled":
        require_compilable(rssm)
    return engine


def _input(x: Tensor, hoists: Engine | None = None) -> Symbol:
    """A step's row of the sequence `x` `(T, N, width)`."""
    gate.require_eager(x)
    return symbol(x[0, :0], Node(x.shape[2], values=x, hoists=hoists))


def _trace(
    rssm: RSSM,
    state: Whole,
    actions: Actions,
    noise: Tensor | None,
    steps: int,
    engine: Engine,
    observed: tuple[Whole, Tensor, Tensor] | None = None,
) -> tuple[Program, torch.Size]:
    """The program, and the shape of a step's parameters. `observed` is initial, embeds, resets."""
    rows, wide = len(state.deter), at_least_float32(state.deter.dtype)
    if noise is not None and (noise.shape[:-1], noise.dtype) != ((steps, rows), wide):
        raise Unfit(f"the latent's noise is {noise.dtype} {tuple(noise.shape)}")
    # On many rows a product gains nothing from more of them, and its results would take memory.
    hoists = engine if rows < MANY_ROWS or observed or not state.deter.is_cpu else None
    deter, stoch = (symbol(x[:0], Node(x.shape[1])) for x in state[:2])
    if isinstance(actions, Tensor):
        action = _input(actions.transpose(0, 1), hoists)
    else:
        action = symbol(state.deter.new_empty(0, rssm.action_dim), Node(rssm.action_dim))
    before: Whole = RSSMState(deter, stoch)
    embed = None
    try:
        with gate.watching(), gate.without_autocast(state.deter):
            if observed is not None:
                before = restart(before, observed[0], _input(observed[2].transpose(0, 1)))
                embed = _input(observed[1].transpose(0, 1), hoists)
            draws = None if noise is None else _input(noise)
            after, params = rssm._transition(before, action, embed, draws)
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise Unfit(f"its step fails: {error}") from None  # and the plain path will say so itself
    outputs = [x.node for x in (*after[:2], params) if isinstance(x, Symbol)][
        : 3 if observed else 2
    ]
    program = assemble([deter.node, stoch.node, action.node], outputs, steps)
    return program._replace(rounds=engine.rounds), params.shape[1:]


def _executor(
    rssm: RSSM, program: Program, state: Whole, engine: Engine, policy: Policy | None
) -> Plan[Sequence[Tensor]]:
    start, reason = state[:2], engine.reason
    unfused = [op.kernel for op in program.step.ops if isinstance(op.kernel, Unfused)]
    if engine.native_products and unfused:
        reason = f"{unfused[0].function.__name__} has no native kernel, so Python runs the loop"
    elif engine.native_products and policy is not None and torch.is_grad_enabled():
        reason = "gradients may pass through the policy, so Python runs the loop"
    elif engine.native_products:
        return Plan("native tape", reason, lambda: tape.run(program, start, policy))

    def run_step(step: Step, given: Mapping[int, Tensor]) -> list[Tensor]:
        with gate.without_autocast(start[0]):
            if engine.path == "compiled":
                return _compiled_step(rssm, step, given, False)
            return step.run(given, engine.native)

    def run() -> Sequence[Tensor]:
        prepared = loop.with_prepared_products(program, len(start[0]), engine.dtype)
        return loop.run(prepared, start, run_step, policy)

    return Plan(engine.path, reason, run)


def _plan_observing(
    rssm: RSSM,
    state: Whole,
    initial: Whole,
    actions: Tensor,
    embeds: Tensor,
    resets: Tensor,
    noise: Tensor | None,
) -> Plan[tuple[RSSMState, Whole, Tensor]]:
    steps = actions.shape[1]
    engine = _engine(rssm, state, steps)
    program, shape = _trace(rssm, state, actions, noise, steps, engine, (initial, embeds, resets))
    plan = _executor(rssm, program, state, engine, None)

    def run() -> tuple[RSSMState, Whole, Tensor]:
        deter, stoch, params = plan.run()
        return *_with_last(deter, stoch), params.to(engine.output_dtype).unflatten(-1, shape)

    return Plan(plan.path, plan.reason, run)


def _plan_imagining(
    rssm: RSSM, state: Whole, actions: Actions, horizon: int, noise: Tensor | None
) -> Plan[tuple[RSSMState, Whole]]:
    engine = _engine(rssm, state, horizon)
    program, _ = _trace(rssm, state, actions, noise, horizon, engine)
    policy = None if isinstance(actions, Tensor) else functools.partial(_choose, actions)
    plan = _executor(rssm, program, state, engine, policy)
    return Plan(plan.path, plan.reason, lambda: _with_last(*plan.run()))


def _with_last(deter: Tensor, stoch: Tensor) -> tuple[RSSMState, Whole]:
    return RSSMState(deter, stoch), RSSMState(deter[:, -1], stoch[:, -1])


def _choose(policy: Callable[[Whole], Tensor], deter: Tensor, stoch: Tensor) -> Tensor:
    return policy(RSSMState(deter, stoch))


gate.register(RSSM._observe, "filtering", _plan_observing)
gate.register(RSSM._imagine, "imagining", _plan_imagining)
