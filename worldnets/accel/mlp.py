"""The twin of an MLP's layers."""

from torch import Tensor, nn

from worldnets.accel import gate, stack
from worldnets.accel.blocks import present, read_blocks
from worldnets.accel.compiled import Compiled, require_compilable
from worldnets.accel.gate import MANY_ROWS, Engine, Plan, Unfit
from worldnets.accel.products import dense
from worldnets.accel.stack import Layer
from worldnets.accel.trace import vector
from worldnets.layers.linear import Linear
from worldnets.layers.mlp import MLP
from worldnets.layers.norm import LayerNorm, RMSNorm

_NORMS = {LayerNorm: "layer", nn.LayerNorm: "layer", RMSNorm: "rms", nn.RMSNorm: "rms"}
LEAST_WORK = 2**23  # multiplications, below which the twin's own Python costs more than it saves
_LEAN_VALUES = 2**16  # from this many inputs on, torch's operators gain from the leaner norm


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
            rows = stack.run(layers, rows.float())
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
    layers = _read(mlp, x.shape[-1])
    if x.is_cpu and rows * sum(layer.weight.numel() for layer in layers) < LEAST_WORK:
        raise Unfit("torch is as fast on so small a job")
    engine = gate.choose_engine(mlp, x, (w for layer in layers for w in present(*layer[1:])), rows)
    if engine.path == "compiled":
        require_compilable(mlp)
        return Plan(engine.path, engine.reason, lambda: _compiled(mlp, mlp.model, x))
    return Plan(engine.path, engine.reason, lambda: _run(layers, x, engine))


gate.register(MLP._run_layers, "layers", _plan)
