"""The native twins of a U-Net's convolutions and residual blocks, channels last."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from worldnets.accel import gate, stack, winograd
from worldnets.accel.blocks import Tail, fused_activation, present
from worldnets.accel.gate import Plan, Unfit
from worldnets.accel.kernels import Film
from worldnets.accel.products import convolve_same
from worldnets.accel.trace import vector
from worldnets.layers.base import FastModule
from worldnets.layers.conditioning import AdaptiveGroupNorm, FiLM, groups_of
from worldnets.layers.unet import UNetBlock, _Conv

LEAST_VALUES = 2**14  # of a 1x1 convolution's input

Step = Callable[[Tensor], Tensor]  # on `(N, H, W, C)`


def _require_native(owner: FastModule, x: Tensor) -> None:
    if not owner.accelerated or x.dim() != 4:
        raise Unfit("only the native kernels have a twin, on a batch of frames")
    gate.require_eager(x)
    engine = gate.choose_engine(owner, x, (), x.shape[0])
    if not engine.native or engine.output_dtype != torch.float32:
        raise Unfit("only the native kernels have a twin, in float32")


def _pointwise(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    layer = stack.Layer(Tail(), weight.flatten(1), bias, None, None)
    return stack.run([layer], x.flatten(0, 2), rounds=False).unflatten(0, x.shape[:3])


def _convolution(conv: nn.Conv2d, frames: int, channels: int, height: int, width: int) -> Step:
    """By the fastest method for an input of that shape."""
    (weight, bias), side = gate.weights_of(conv), conv.kernel_size[0]
    settings = conv.stride, conv.padding, conv.dilation, conv.padding_mode, weight.shape[1:]
    if settings != ((1, 1), (side // 2,) * 2, (1, 1), "zeros", (channels, side, side)):
        raise Unfit("a convolution does not keep the size of the frames")
    gate.require_ordinary(present(weight, bias), torch.float32, torch.device("cpu"))
    method, bias = convolve_same, vector(bias, weight.shape[0])
    if winograd.pays(weight, frames, (height, width)):
        method = winograd.convolve
    elif side == 1 and frames * channels * height * width >= LEAST_VALUES:
        method = _pointwise
    return lambda x: method(x, weight, bias)


def _steering(norm: nn.Module, activation: str | None, channels: int, condition: Tensor) -> Step:
    kind = gate.stock_class(norm)
    if not (isinstance(norm, FiLM) and kind in (FiLM, AdaptiveGroupNorm) and activation):
        raise Unfit("there is no kernel for its norm or its activation")
    linear, groups = norm.linear, 0 if kind is FiLM else groups_of(channels)
    if (norm.channels, linear.in_features) != (channels, condition.shape[1]):
        raise Unfit("its norm has other widths than the inputs")
    film = Film(channels, groups, activation)
    return lambda x: film(True, x.flatten(1), linear(condition)).view(x.shape)


def _native(step: Step, x: Tensor) -> Plan[Tensor]:
    return Plan("native", "", lambda: step(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2))


def _plan_convolution(conv: _Conv, x: Tensor) -> Plan[Tensor]:
    _require_native(conv, x)
    return _native(_convolution(conv, *x.shape), x)


def _stock_convolution(conv: nn.Module, *shape: int) -> Step:
    gate.stock_class(conv)
    if not isinstance(conv, _Conv):
        raise Unfit(f"there is no kernel for its {type(conv).__name__}")
    return _convolution(conv, *shape)


def _plan_block(block: UNetBlock, x: Tensor, condition: Tensor) -> Plan[Tensor]:
    _require_native(block, x)
    (frames, inputs, *size), activation = x.shape, fused_activation(block.activation)
    if condition.shape[0] != frames:
        raise Unfit("the frames share a condition")
    first, hidden = _stock_convolution(block.conv1, *x.shape), block.conv1.weight.shape[0]
    second = _stock_convolution(block.conv2, frames, hidden, *size)
    before = _steering(block.norm1, activation, inputs, condition)
    between = _steering(block.norm2, activation, hidden, condition)
    is_level = gate.stock_class(block.skip) is nn.Identity
    skip = block.skip if is_level else _stock_convolution(block.skip, *x.shape)
    return _native(lambda y: skip(y) + second(between(first(before(y)))), x)


gate.register(_Conv.forward, "convolution", _plan_convolution)
gate.register(UNetBlock._residual, "block", _plan_block)
