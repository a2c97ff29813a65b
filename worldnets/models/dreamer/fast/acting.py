"""The twin of the acting step. On a few rows Python takes longer than the arithmetic does."""

import torch
from torch import Tensor

from worldnets.accel import gate, native
from worldnets.accel.compiled import Compiled, require_compilable
from worldnets.accel.gate import MANY_ROWS, Plan, Unfit
from worldnets.core.model import Draw
from worldnets.core.parts import Steps
from worldnets.models.dreamer.dynamics.protocol import State
from worldnets.models.dreamer.dynamics.rssm import RSSM, Whole
from worldnets.models.dreamer.model import WorldModel


@Compiled
def _compiled_step(
    model: WorldModel, dynamics: RSSM, steps: Steps, state: Whole, noise: Tensor | None
) -> State:
    return dynamics._infer(state, steps.codes, model._embed(steps.checked), steps.first, noise)[1]


def _plan(model: WorldModel, steps: Steps, state: State | None, draw: Draw) -> Plan[State]:
    if not model.accelerated or torch.is_grad_enabled():
        raise Unfit("it is compiled only after wn.accelerate, and without gradients")
    dynamics, rows = model.dynamics, len(steps.first)
    gate.require_eager(steps.codes)
    if not isinstance(dynamics, RSSM) or (steps.codes.is_cpu and native.library() is None):
        raise Unfit("the dynamics are your own, or there is no C++ compiler")
    gate.require_stock(model.encoder, dynamics)
    require_compilable(model)
    if rows >= MANY_ROWS:
        raise Unfit(f"from {MANY_ROWS} rows on, the parts' own twins need no compiling")

    def run() -> State:
        noise = dynamics._noise(1, rows, **draw)  # compiled code has its own
        return _compiled_step(model, model, dynamics, steps, dynamics._start(state, (rows,)), noise)

    return Plan("compiled", "", run)


gate.register(WorldModel._step, "acting", _plan)
