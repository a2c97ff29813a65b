"""Read a sequence of modules as blocks of a layer, a norm and an activation."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from worldnets.accel.gate import Unfit, stock_class
from worldnets.accel.kernels import NormAct
from worldnets.accel.trace import vector

FUSED_ACTIVATIONS: dict[type, str] = {
    nn.ReLU: "relu",
    nn.SiLU: "silu",
    nn.ELU: "elu",
    nn.Mish: "mish",
    nn.GELU: "gelu",
}
_OTHER_ACTIVATIONS = (nn.ELU, nn.GELU, nn.LeakyReLU, nn.Sigmoid, nn.Softplus, nn.Tanh)


class Tail(NamedTuple):
    """What follows a layer: a fused norm and activation, then any other activation."""

    kernel: NormAct = NormAct()
    unfused: nn.Module | None = None

    def run(self, natively: bool, x: Tensor, bias: Tensor | None, *affine: Tensor | None) -> Tensor:
        """Over the last axis of `x`, after adding `bias`. `affine` is the gain and the shift."""
        if self.kernel != NormAct():
            rows = x.reshape(-1, x.shape[-1]) if natively else x
            x = self.kernel(natively, rows, bias, *affine).view(x.shape)
        elif bias is not None:
            x = x + bias.to(x.dtype)
        return x if self.unfused is None else self.unfused(x)


class Block(NamedTuple):
    """A layer of the class `kind`, and what follows it."""

    layer: nn.Module
    kind: type
    tail: Tail = Tail()
    norm: nn.LayerNorm | nn.RMSNorm | None = None

    def affine(self, width: int) -> tuple[Tensor | None, Tensor | None]:
        """The norm's gain and shift, if the layer gives `width` values."""
        if self.norm is None:
            return None, None
        if self.norm.normalized_shape != (width,):
            raise Unfit(f"a norm over {self.norm.normalized_shape} follows a layer of {width}")
        return vector(self.norm.weight, width), vector(getattr(self.norm, "bias", None), width)


def read_blocks(
    modules: nn.Sequential, layers: Collection[type], norms: Mapping[type, str]
) -> list[Block]:
    """Each of `modules` must be one of `layers`, one of `norms`, or an activation."""
    if stock_class(modules) is not nn.Sequential or not len(modules):
        raise Unfit("its layers are no plain sequence")
    blocks: list[Block] = []
    for module in modules:
        kind = stock_class(module)
        if kind in layers:
            blocks.append(Block(module, kind))
        elif kind is not nn.Identity:
            longer = _extended(blocks[-1], module, kind, norms) if blocks else None
            if longer is None:
                raise Unfit(f"there is no kernel for its {kind.__name__}, where it stands")
            blocks[-1] = longer
    return blocks


def _extended(
    block: Block, module: nn.Module, kind: type, norms: Mapping[type, str]
) -> Block | None:
    kernel = block.tail.kernel
    if kernel.activation or block.tail.unfused is not None:
        return None
    if kind in norms and isinstance(module, nn.LayerNorm | nn.RMSNorm):
        if kernel.norm or module.eps is None:
            return None
        return block._replace(tail=Tail(NormAct(norms[kind], module.eps)), norm=module)
    if activation := fused_activation(module):
        return block._replace(tail=Tail(dataclasses.replace(kernel, activation=activation)))
    if kind in _OTHER_ACTIVATIONS and not getattr(module, "inplace", False):
        return block._replace(tail=Tail(kernel, module))
    return None


def fused_activation(module: nn.Module) -> str | None:
    """The kernels' name for it, if they have it."""
    is_usual = getattr(module, "alpha", 1) == 1 and getattr(module, "approximate", "none") == "none"
    return FUSED_ACTIVATIONS.get(stock_class(module)) if is_usual else None


def present(*tensors: Tensor | None) -> Iterator[Tensor]:
    """Those that are not None."""
    return (x for x in tensors if x is not None)
