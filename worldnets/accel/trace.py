"""Learn a recurrent step by watching the plain code run on zero rows.

So the step is written once, in `dynamics/` and `layers/`, and torch itself checks every shape.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from worldnets._base.twins import TWINS
from worldnets.accel import kernels
from worldnets.accel.gate import Engine, Unfit
from worldnets.accel.kernels import Kernel, NormAct
from worldnets.accel.products import dense
from worldnets.distributions.draws import draw_gaussian, draw_one_hot
from worldnets.layers.gates import dreamer_gates, share_input, standard_gates
from worldnets.layers.linear import block_linear


@dataclass(eq=False)
class Node:
    """A value `(N, width)` of the step: one of its inputs, or a kernel's result."""

    width: int
    kernel: Kernel | None = None
    inputs: tuple["Node | Tensor | None", ...] = ()
    values: Tensor | None = None  # (T, N, width), if it is known for all steps beforehand
    hoists: Engine | None = None  # computes what follows from such values alone, all at once


class _Shared(Kernel):
    """`share_input`. It is never run: the product that follows reads its two inputs apart."""


class Symbol(Tensor):
    """A tensor of zero rows that notes what is done to it."""

    node: Node
    blank: Tensor

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        keywords: Mapping[str, object] | None = None,
    ) -> object:
        return _record(function, args, keywords or {})


def symbol(blank: Tensor, node: Node) -> Symbol:
    """The empty tensor `blank`, standing for `node`."""
    x = blank.as_subclass(Symbol)
    x.node, x.blank = node, blank
    return x


def _blank(x: object) -> object:
    if isinstance(x, Symbol):
        return x.blank
    return tuple(map(_blank, x)) if type(x) is tuple else x


def _record(
    function: Callable[..., object], args: Sequence[object], keywords: Mapping[str, object]
) -> object:
    result = function(*map(_blank, args), **keywords)
    if not isinstance(result, Tensor):
        return result
    if function.__name__ not in _RULES:
        raise Unfit(f"its step uses `{function.__name__}`, which has no kernel")
    node = _RULES[function.__name__](*args, **keywords)
    if node.width != math.prod(result.shape[1:]):
        raise Unfit(f"its step mixes rows in `{function.__name__}`")
    return symbol(result, node)


def _apply(kernel: Kernel, width: int, *inputs: Tensor | None) -> Node:
    nodes = tuple(x.node if isinstance(x, Symbol) else x for x in inputs)
    x, *others = nodes
    if isinstance(x, Node) and x.hoists and x.values is not None:
        vectors = [other for other in others if not isinstance(other, Node)]
        if len(vectors) == len(others):
            return _hoisted(x, kernel(x.hoists.native, x.values.flatten(0, 1), *vectors))
    return Node(width, kernel, nodes)


def _hoisted(source: Node, rows: Tensor) -> Node:
    steps = -1 if source.values is None else len(source.values)
    return Node(rows.shape[1], values=rows.unflatten(0, (steps, -1)), hoists=source.hoists)


def vector(x: Tensor | None, width: int) -> Tensor | None:
    """A bias or a gain, which a kernel reads as exactly `width` numbers."""
    if x is not None and x.shape != (width,):
        raise Unfit(f"a bias or a gain has shape {tuple(x.shape)}, not ({width},)")
    return x if x is None else x.contiguous()


def _multiply(x: Node, weight: Tensor, bias: Tensor | None = None) -> Node:
    (groups, _, columns), addend = weight.shape, None
    bias, parts = vector(bias, groups * columns), [p for p in x.inputs if isinstance(p, Node)]
    if x.hoists and x.values is not None:
        rows = dense(x.values.flatten(0, 1), weight.squeeze(0), bias, x.hoists)
        return _hoisted(x, rows.float() if x.hoists.rounds else rows)
    if isinstance(x.kernel, _Shared):
        # The input that all groups share meets one dense matrix, and is not copied for each.
        x, shared = parts
        weight, rest = weight.split([x.width // groups, shared.width], 1)
        addend = _multiply(shared, rest.transpose(0, 1).flatten(1)[None])
    elif isinstance(x.kernel, kernels.Join) and parts[-1].hoists:
        *parts, last = parts
        weight, rest = weight.split([x.width - last.width, last.width], 1)
        addend = _multiply(last, rest)
        x = parts[0] if len(parts) == 1 else Node(x.width - last.width, x.kernel, tuple(parts))
    return Node(groups * columns, kernels.Multiply(), (x, weight, bias, addend))


def _norm(
    kind: str, x: Symbol, gain: Tensor | None, shift: Tensor | None, eps: float | None
) -> Node:
    width = x.node.width
    if eps is None or x.dim() != 2:
        raise Unfit("a norm has no `eps` of its own")
    return _apply(NormAct(kind, eps), width, x, None, vector(gain, width), vector(shift, width))


def _activate(name: str, x: Symbol, inplace: bool = False, **keywords: object) -> Node:
    node = x.node
    if name not in kernels.ACTIVATIONS or keywords.get("alpha", 1) != 1:
        return _apply(kernels.Unfused(getattr(F, name), tuple(keywords.items())), node.width, x)
    if isinstance(node.kernel, NormAct) and node.kernel.activation is None:
        return Node(node.width, dataclasses.replace(node.kernel, activation=name), node.inputs)
    return _apply(NormAct(activation=name), node.width, x, None, None, None)


def _draw(kernel: kernels.Fused, params: Symbol, noise: Symbol | None, draws: int) -> Node:
    if noise is not None and noise.node.width != draws:
        raise Unfit(f"the latent's noise has width {noise.node.width}, not {draws}")
    return _apply(kernel, params.node.width // kernel.shrink, params, noise)


_RULES: dict[str, Callable[..., Node]] = {
    **dict.fromkeys(
        ("reshape", "view", "flatten", "unflatten", "to", "float"), lambda x, *_, **__: x.node
    ),
    **{
        name: functools.partial(_activate, name)
        for name in ("relu", "silu", "elu", "gelu", "mish", "tanh", "sigmoid", "leaky_relu")
    },
    "cat": lambda parts, _: _apply(kernels.Join(), sum(x.node.width for x in parts), *parts),
    "where": lambda mask, fill, x: _apply(
        kernels.Reset(), x.node.width, x, mask, vector(fill.flatten(), x.node.width)
    ),
    "linear": lambda x, weight, bias=None: _multiply(x.node, weight.T[None], bias),
    "rms_norm": lambda x, _, weight=None, eps=None: _norm("rms", x, weight, None, eps),
    "layer_norm": lambda x, _, weight, bias, eps: _norm("layer", x, weight, bias, eps),
    "block_linear": lambda x, weight, bias: _multiply(x.node, weight, bias),
    "share_input": lambda state, shared: _apply(
        _Shared(), state.node.width + state.shape[1] * shared.node.width, state, shared
    ),
    "dreamer_gates": lambda parts, state: _apply(
        kernels.Gates(math.prod(state.shape[1:-1])), state.node.width, parts, state
    ),
    "standard_gates": lambda *inputs: _apply(
        kernels.StandardGates(), inputs[2].node.width, *inputs
    ),
    "draw_one_hot": lambda logits, noise, unimix: _draw(
        kernels.OneHot(logits.shape[-1], unimix), logits, noise, logits.shape[1]
    ),
    "draw_gaussian": lambda params, noise, min_std: _draw(
        kernels.Gaussian(min_std), params, noise, params.shape[2]
    ),
}


def _as_one_operation(plain: Callable[..., Tensor], *args: object) -> object:
    return _record(plain, args, {}) if isinstance(args[0], Symbol) else plain(*args)


TWINS.update(
    dict.fromkeys(
        (block_linear, share_input, dreamer_gates, standard_gates, draw_one_hot, draw_gaussian),
        _as_one_operation,
    )
)
