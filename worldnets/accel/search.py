"""The twin of LeWM's search, in which each weight meets many candidates, many times over."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from worldnets._twins import derived_weights
from worldnets.accel import gate, native
from worldnets.accel.gate import MANY_ROWS, Plan, Unfit
from worldnets.accel.kernels import NormAct
from worldnets.accel.products import pack
from worldnets.models.jepa.lewm import LeWM
from worldnets.models.jepa.search import roll_out

LEAST_WORK = 2**28  # multiplications in a step, which repay watching every operation


class _Natively(TorchFunctionMode):
    """GELU runs natively, and so do `linear` and `bmm`, whose weights are packed only once."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> object:
        if function is F.gelu and keywords == {"approximate": "none"}:
            rows = args[0].flatten(0, -2)
            return NormAct(activation="gelu")(True, rows, None, None, None).view(args[0].shape)
        if function is F.linear and args[0].numel() >= MANY_ROWS * args[0].shape[-1]:
            x, weight, *bias = args
            y = self._multiply(x.reshape(1, -1, x.shape[-1]), weight.T[None], *bias)
            return y.view(*x.shape[:-1], -1)
        if function is torch.bmm and args[0].shape[1] >= MANY_ROWS:
            return self._multiply(*args)
        return function(*args, **keywords or {})

    def _multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`(G, M, K)` by `(G, K, N)`. A row's groups lie side by side in the result."""
        if (key := (weight.data_ptr(), weight.shape)) not in (packed := derived_weights()):
            packed[key] = pack(weight)
        y = x.new_empty(x.shape[1], len(x), weight.shape[2]).transpose(0, 1)
        bias = bias if bias is None else bias[None].contiguous()
        native.call("matmul_packed", x, packed[key], y, None, bias, options=(False,))
        return y


def _plan(model: LeWM, embeddings: Tensor, codes: Tensor, plans: Tensor) -> Plan[Tensor]:
    rows, weights = plans.shape[:2].numel(), list(model.predictor.parameters())
    if rows * sum(x.numel() for x in weights) < LEAST_WORK:
        raise Unfit("torch is as fast on so small a job")
    gate.require_eager(embeddings)
    gate.require_stock(model.predictor)
    engine = gate.choose_engine(model, embeddings, weights, rows)
    if not engine.native or engine.output_dtype != torch.float32:
        raise Unfit("only the native kernels have a twin, in float32")

    def run() -> Tensor:
        with _Natively():
            return roll_out(model.predictor, embeddings, codes, plans)

    return Plan(engine.path, engine.reason, run)


gate.register(LeWM._roll_out, "searching", _plan)
