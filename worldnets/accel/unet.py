"""The native twins of a U-Net's convolutions, and of the norm and activation between them."""

import torch
from torch import Tensor, nn

from worldnets.accel import gate, stack, winograd
from worldnets.accel.blocks import Tail, fused_activation, present
from worldnets.accel.gate import Plan, Unfit
from worldnets.accel.kernels import Film
from worldnets.accel.trace import vector
from worldnets.layers.base import FastModule
from worldnets.layers.conditioning import AdaptiveGroupNorm, FiLM, groups_of
from worldnets.layers.unet import _Conv, _Steered

LEAST_VALUES = 2**14  # of a 1x1 convolution's input


def _require_native(owner: FastModule, x: Tensor, *others: Tensor | None) -> None:
    if not owner.accelerated or x.dim() != 4:
        raise Unfit("only the native kernels have a twin, on a batch of frames")
    gate.require_eager(x)
    engine = gate.choose_engine(owner, x, present(*others), x.shape[0])
    if not engine.native or engine.output_dtype != torch.float32:
        raise Unfit("only the native kernels have a twin, in float32")


def _plan_convolution(conv: _Conv, x: Tensor) -> Plan[Tensor]:
    (weight, bias), side = gate.weights_of(conv), conv.kernel_size[0]
    _require_native(conv, x, weight, bias)
    settings = conv.stride, conv.padding, conv.dilation, conv.padding_mode, weight.shape[1:]
    if settings != ((1, 1), (side // 2,) * 2, (1, 1), "zeros", (x.shape[1], side, side)):
        raise Unfit("it changes the size of the frames")
    if not (
        winograd.pays(weight, x.shape[0], x.shape[2:]) if side > 1 else x.numel() >= LEAST_VALUES
    ):
        raise Unfit("torch is as fast on so small a job")
    pixels, bias = x.permute(0, 2, 3, 1), vector(bias, weight.shape[0])

    def run() -> Tensor:
        if side > 1:
            return winograd.convolve(pixels, weight, bias)
        layer = stack.Layer(Tail(), weight.flatten(1), bias, None, None)
        return stack.run([layer], pixels.flatten(0, 2), rounds=False).unflatten(0, pixels.shape[:3])

    return Plan("native", "", lambda: run().permute(0, 3, 1, 2))


def _plan_steering(block: _Steered, norm: nn.Module, x: Tensor, condition: Tensor) -> Plan[Tensor]:
    _require_native(block, x, condition)
    kind, activation = gate.stock_class(norm), fused_activation(block.activation)
    if not (isinstance(norm, FiLM) and kind in (FiLM, AdaptiveGroupNorm) and activation):
        raise Unfit("there is no kernel for its norm or its activation")
    linear, (frames, channels) = norm.linear, x.shape[:2]
    if (norm.channels, frames, linear.in_features) != (channels, *condition.shape):
        raise Unfit("the frames do not have a condition each, of the norm's widths")
    kernel = Film(channels, 0 if kind is FiLM else groups_of(channels), activation)

    def run() -> Tensor:
        pixels = x.permute(0, 2, 3, 1)
        y = kernel(True, pixels.flatten(1), linear(condition))
        return y.view(pixels.shape).permute(0, 3, 1, 2)

    return Plan("native", "", run)


gate.register(_Conv.forward, "convolution", _plan_convolution)
gate.register(_Steered._steer, "norm", _plan_steering)
