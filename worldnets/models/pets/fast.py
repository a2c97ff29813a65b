"""The twins of a rollout: without the modules' calls, or natively. Importing registers them."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldnets.accel import gate, native
from worldnets.accel.gate import Plan, Unfit
from worldnets.core.model import Draw
from worldnets.layers.linear import EnsembleLinear
from worldnets.models.pets.model import PETS, Rolled


def _layers(model: PETS, start: Tensor, codes: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """The weights and the biases, if they are as the model builds them for these inputs."""
    ensemble, config = model.ensemble, model.config
    gate.stock_class(ensemble)
    kinds = [gate.stock_class(layer) for layer in ensemble.layers]
    linears = [layer for layer in ensemble.layers if isinstance(layer, EnsembleLinear)]
    hidden = [EnsembleLinear, nn.Identity, nn.Identity, nn.SiLU] * config.layers
    read = start.shape[1:].numel() + codes.shape[2] - model._condition_dim
    widths = 2 * read + model._condition_dim, *[config.width] * config.layers
    outputs = 2 * model.normals + config.continuation
    fits = [x.weight.shape[1:] for x in linears] == list(pairwise((*widths, outputs)))
    if not fits or kinds != [*hidden, EnsembleLinear] or model.input_scale.mean.shape != (read,):
        raise Unfit("its ensemble was changed")
    return [x.weight for x in linears], [x.bias for x in linears]


def _natively(
    model: PETS, start: Tensor, codes: Tensor, weights: list[Tensor], biases: list[Tensor]
) -> Rolled:
    (mean, matrix, limit), lead = model.input_scale.fixed(), codes.shape[:2]
    vectors = start.new_empty(*lead, start.shape[2])
    outputs = start.new_empty(biases[-1].shape[0], *lead, biases[-1].shape[1])
    layers = torch.cat(weights[:-1], 1), torch.stack(biases[:-1], 1), weights[-1], biases[-1]
    given = start, codes, mean, matrix, torch.stack(model._mover()), *layers
    native.call("rollout", *(x.contiguous() for x in given), vectors, outputs, options=(limit,))
    return Rolled(vectors, outputs.mean(0), outputs)


def _plan(model: PETS, start: Tensor, codes: Tensor, draw: Draw) -> Plan[Rolled]:
    gate.require_eager(codes)
    weights, biases = _layers(model, start, codes)
    engine = gate.choose_engine(model, start, (codes, *weights, *biases), codes.shape[0])
    is_search = not (torch.is_grad_enabled() or draw.get("sample", True))
    if is_search and engine.native and engine.output_dtype == start.dtype and len(weights) > 1:
        return Plan("native", "", lambda: _natively(model, start, codes, weights, biases))
    *hidden, last = ((bias[:, None], weight) for weight, bias in zip(weights, biases, strict=True))

    def ensemble(x: Tensor) -> Tensor:
        x = x.expand(last[1].shape[0], -1, -1)
        for bias, weight in hidden:
            x = F.silu(torch.baddbmm(bias, x, weight), inplace=True)
        return torch.baddbmm(last[0], x, last[1])

    reason = engine.reason or "the native kernel neither draws nor has a gradient"
    return Plan("default", reason, lambda: model._roll_with(ensemble, start, codes, draw))


gate.register(PETS._roll, "rollout", _plan)
