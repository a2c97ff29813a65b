"""The twins of an MLP's layers, and of an ensemble's."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from worldnets.accel import gate, stack
from worldnets.accel.blocks import FUSED_ACTIVATIONS, present, read_blocks
from worldnets.accel.compiled import Compiled, require_compilable
from worldnets.accel.gate import MANY_ROWS, Engine, Plan, Unfit
from worldnets.accel.kernels import NormAct
from worldnets.accel.products import bmm, dense
from worldnets.accel.stack import Layer
from worldnets.accel.trace import vector
from worldnets.layers.linear import EnsembleLinear, Linear
from worldnets.layers.mlp import MLP, Dropout, EnsembleMLP, MemberNorm
from worldnets.layers.norm import LayerNorm, RMSNorm

_NORMS = {LayerNorm: "layer", nn.LayerNorm: "layer", RMSNorm: "rms", nn.RMSNorm: "rms"}
LEAST_WORK = 2**22  # multiplications, below which the twin's own Python costs more than it saves
_LEAN_VALUES = 2**19  # from this many inputs on, torch's operators gain from the leaner norm


def _read(mlp: MLP, width: int) -> list[Layer]:
    layers = []
    for block in read_blocks(mlp.model, (nn.Linear, Linear), _NORMS):
        weight, bias = gate.weights_of(block.layer)
        if weight.shape[1:] != (width,):
            raise Unfit(f"a weight of shape {tuple(weight.shape)} is given {width} inputs")
        width = len(weight)
        layers.append(Layer(block.tail, weight, vector(bias, width), *block.affine(width)))
    return layers


def _run(layers: list[Layer], x: Tensor, engine: Engine) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    with gate.without_autocast(x):
        if engine.native_products and all(layer.tail.unfused is None for layer in layers):
            rows = stack.run(layers, rows.float(), engine.rounds)
        else:
            for tail, weight, bias, *affine in layers:
                # A native norm adds the bias as it goes. Otherwise the product does, in place.
                early, late = (None, bias) if engine.native and tail.kernel.norm else (bias, None)
                rows = tail.run(engine.native, dense(rows, weight.T, early, engine), late, *affine)
    return rows.to(engine.output_dtype).view(*x.shape[:-1], -1)


_compiled = Compiled(lambda layers, x: layers(x))


def _plan(mlp: MLP, x: Tensor) -> Plan[Tensor]:
    if not mlp.accelerated and not (x.is_cpu and x.numel() >= _LEAN_VALUES):
        raise Unfit("without wn.accelerate, only a large input on a CPU has a twin")
    gate.require_eager(x)
    rows = x.numel() // x.shape[-1]
    if rows < MANY_ROWS:
        raise Unfit(f"torch is as fast on fewer than {MANY_ROWS} rows")
    linears = (part for part in mlp.model.children() if isinstance(part, nn.Linear))
    if x.is_cpu and rows * sum(m.in_features * m.out_features for m in linears) < LEAST_WORK:
        raise Unfit("torch is as fast on so small a job")
    layers = _read(mlp, x.shape[-1])
    engine = gate.choose_engine(mlp, x, (w for layer in layers for w in present(*layer[1:])), rows)
    if engine.path == "compiled":
        require_compilable(mlp)
        return Plan(engine.path, engine.reason, lambda: _compiled(mlp, mlp.model, x))
    return Plan(engine.path, engine.reason, lambda: _run(layers, x, engine))


def _plan_ensemble(mlp: EnsembleMLP, x: Tensor, view: Callable[[Tensor], Tensor]) -> Plan[Tensor]:
    """Each layer is one batched product, and then a native norm and activation for each member."""
    if not mlp.accelerated or x.shape[1] < MANY_ROWS:
        raise Unfit(f"only the native kernels have a twin, from {MANY_ROWS} rows on")
    gate.require_eager(x)
    kinds, layers = [gate.stock_class(layer) for layer in mlp.layers], list(mlp.layers)
    hidden = {tuple(kinds[i : i + 4]) for i in range(0, len(kinds) - 1, 4)}
    usual = [
        (EnsembleLinear, d, MemberNorm, a)
        for d in (Dropout, nn.Identity)
        for a in (nn.Mish, nn.SiLU, nn.ReLU)
    ]
    if not hidden <= set(usual) or kinds[-1] is not EnsembleLinear:
        raise Unfit("its layers are not blocks of linear, LayerNorm and a usual activation")
    engine = gate.choose_engine(mlp, x, mlp.parameters(), x.shape[1])
    if not engine.native or engine.dtype != torch.float32:
        raise Unfit("only the native kernels have a twin, in float32")

    def run() -> Tensor:
        y = x.float()
        with gate.without_autocast(x):
            for i in range(0, len(layers), 4):
                weight, bias = (view(t) for t in present(*gate.weights_of(layers[i])))
                y = bmm(y, weight, natively=True).add_(bias[:, None])
                if i + 1 < len(layers):
                    kernel = NormAct("layer", 1e-5, FUSED_ACTIVATIONS[kinds[i + 3]])
                    affine = (view(t).unbind() for t in present(*gate.weights_of(layers[i + 2])))
                    members = zip(layers[i + 1](y).unbind(), *affine, strict=True)
                    y = torch.stack([kernel(True, rows, None, *own) for rows, *own in members])
        return y.to(engine.output_dtype)

    return Plan(engine.path, engine.reason, run)


gate.register(MLP._run_layers, "layers", _plan)
gate.register(EnsembleMLP._run_layers, "layers", _plan_ensemble)
