"""The twin of the acting step. On a few rows Python takes longer than the arithmetic does."""

import torch
from torch import Tensor

from worldnets._private import pytree
from worldnets.accel import gate, native
from worldnets.accel.compiled import Compiled, require_compilable
from worldnets.accel.gate import MANY_ROWS, Plan, Unfit
from worldnets.models.dreamer.dynamics.protocol import State
from worldnets.models.dreamer.dynamics.rssm import RSSM
from worldnets.models.dreamer.model import WorldModel


@Compiled
def _compiled_step(
    model: WorldModel,
    dynamics: RSSM,
    obs: object,
    action: object,
    first: Tensor,
    state: State,
    noise: Tensor | None,
) -> State:
    return dynamics._step(model._embed(obs), action, first, state, noise)


def _plan(
    model: WorldModel,
    obs: object,
    prev_action: object,
    first: Tensor,
    state: State | None,
    sample: bool,
    generator: torch.Generator | None,
) -> Plan[State]:
    if not model.accelerated or torch.is_grad_enabled():
        raise Unfit("it is compiled only after wn.accelerate, and without gradients")
    dynamics, x = model.dynamics, pytree.tree_leaves(obs)[0]
    gate.require_eager(x)
    if not isinstance(dynamics, RSSM) or (x.is_cpu and native.library() is None):
        raise Unfit("the dynamics are your own, or there is no C++ compiler")
    gate.require_stock(model.encoder, dynamics)
    require_compilable(model)
    if first.numel() >= MANY_ROWS:
        raise Unfit(f"from {MANY_ROWS} rows on, the parts' own twins need no compiling")

    def run() -> State:
        before = dynamics.initial(*first.shape) if state is None else state
        noise = dynamics._noise(1, first.numel(), sample, generator)  # compiled code has its own
        return _compiled_step(model, model, dynamics, obs, prev_action, first, before, noise)

    return Plan("compiled", "", run)


gate.register(WorldModel._step, "acting", _plan)
