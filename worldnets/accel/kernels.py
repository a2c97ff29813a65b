"""Functions of rows `(M, width)`: each in torch operations, and most of them in C++ too."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from worldnets.accel import native
from worldnets.accel.backward import Context, needs_plain, plain_gradients
from worldnets.accel.products import multiply
from worldnets.accel.rms import rms_norm
from worldnets.distributions.draws import draw_gaussian, draw_one_hot
from worldnets.functional import upcast
from worldnets.layers.gates import dreamer_gates, standard_gates

# In the order of the enums in norm_act.cpp.
_NORMS = (None, "rms", "layer")
ACTIVATIONS = (None, "relu", "silu", "elu", "mish", "gelu")

Shape = tuple[int, ...]


class Kernel:
    """A function of rows, as torch computes it."""

    plain: Callable[..., Tensor]

    def __call__(self, natively: bool, *inputs: Tensor | None) -> Tensor:
        return self.plain(*inputs)


@dataclass(frozen=True)
class Multiply(Kernel):
    """Inputs: x, weight `(G, K, N)`, bias, addend."""

    plain = staticmethod(multiply)


@dataclass(frozen=True)
class Join(Kernel):
    """The inputs, side by side."""

    def plain(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, -1)


@dataclass(frozen=True)
class Unfused(Kernel):
    """An activation that has no native kernel."""

    function: Callable[..., Tensor]
    keywords: tuple[tuple[str, object], ...] = ()

    def plain(self, x: Tensor) -> Tensor:
        return self.function(x, **dict(self.keywords))


class Fused(Kernel):
    """A chain of operations that C++ does in one pass. A second derivative goes through torch.

    The C++ pair is `name(*inputs, output)` and `name_backward(*inputs, output_grad, *row_grads)`.
    If there are `vectors`, that also takes their `(vectors, width)` gradients.
    """

    name: ClassVar[str]
    row_grads: ClassVar[int] = 1  # how many leading inputs get a gradient for each row
    vectors: ClassVar[tuple[float, ...]] = ()  # what stands in for each absent trailing vector
    shrink: ClassVar[int] = 1  # the first input's width over the output's
    takes_bfloat16: ClassVar[bool] = False  # as the first input

    def __call__(self, natively: bool, *inputs: Tensor | None) -> Tensor:
        if not natively:
            return self.plain(*inputs)
        ready = [x if x is None else self._readable(x, i) for i, x in enumerate(inputs)]
        return _Fused.apply(self, *ready) if torch.is_grad_enabled() else self.forward(ready)

    def forward(self, inputs: Sequence[Tensor | None]) -> Tensor:
        """The C++ pass on contiguous inputs, outside autograd."""
        rows = [x for x in inputs[: self.row_grads] if x is not None]
        y = rows[-1].new_empty(len(rows[0]), rows[0].shape[1] // self.shrink)  # a state stays wide
        self.bind(1, inputs, y)(0)
        return y

    def backward(
        self, inputs: Sequence[Tensor | None], grad: Tensor
    ) -> tuple[list[Tensor], Sequence[Tensor]]:
        """Likewise, the gradients of the leading rows and of the trailing vectors."""
        rows = [torch.empty_like(x) for x in inputs[: self.row_grads] if x is not None]
        sums = grad.new_empty(len(self.vectors), grad.shape[1], dtype=torch.float32)
        self.bind_backward(1, inputs, grad.contiguous(), rows + [sums] * bool(self.vectors))(0)
        return rows, sums.unbind()

    def _readable(self, x: Tensor, place: int) -> Tensor:
        widens = x.dtype == torch.bfloat16 and (place > 0 or not self.takes_bfloat16)
        return (x.float() if widens else x).contiguous()

    @property
    def options(self) -> tuple[float, ...]:
        return ()

    @property
    def shapes(self) -> dict[int, Shape]:
        """How C++ sees a row of each input, by its place, and of the output (-1), if not flat."""
        return {}

    def bind(self, steps: int, inputs: Sequence[Tensor | None], out: Tensor) -> native.Call:
        """The forward pass into `out`."""
        arrays = *self._inputs(inputs, out), self._shaped(out, -1)
        return native.bind(self.name, steps, *arrays, options=self.options)

    def bind_backward(
        self, steps: int, inputs: Sequence[Tensor | None], grad: Tensor, targets: Sequence[Tensor]
    ) -> native.Call:
        """The backward pass into `targets`: the rows' gradients, then any vectors'."""
        outputs = [self._shaped(x, i) if i < self.row_grads else x for i, x in enumerate(targets)]
        arrays = *self._inputs(inputs, grad), self._shaped(grad, -1), *outputs
        return native.bind(f"{self.name}_backward", steps, *arrays, options=self.options)

    def _shaped(self, x: Tensor, place: int) -> Tensor:
        shape = self.shapes.get(place)
        return x if shape is None else x.unflatten(-1, shape)

    def _inputs(self, inputs: Sequence[Tensor | None], out: Tensor) -> list[Tensor | None]:
        first = len(inputs) - len(self.vectors)
        rows = [x if x is None else self._shaped(x, i) for i, x in enumerate(inputs[:first])]
        pairs = zip(inputs[first:], self.vectors, strict=True)
        return rows + [_filled(out.shape[-1], value) if x is None else x for x, value in pairs]


@functools.lru_cache(maxsize=256)
def _filled(width: int, value: float) -> Tensor:
    return torch.full((width,), value, dtype=torch.float32, device="cpu")


@dataclass(frozen=True)
class NormAct(Fused):
    """activation(norm(x + bias) * gain + shift) over the last axis; the vectors may be None."""

    norm: str | None = None
    eps: float = 0.0
    activation: str | None = None
    name, vectors, takes_bfloat16 = "norm_act", (0.0, 1.0, 0.0), True

    def plain(
        self, x: Tensor, bias: Tensor | None, gain: Tensor | None, shift: Tensor | None
    ) -> Tensor:
        x = x if bias is None else x + bias.to(x.dtype)
        if self.norm is not None:
            wide = upcast(x)
            gain, shift = (t if t is None else t.to(wide.dtype) for t in (gain, shift))
            if self.norm == "rms":
                x = rms_norm(wide, gain, self.eps).to(x.dtype)
            else:
                x = F.layer_norm(wide, x.shape[-1:], gain, shift, self.eps).to(x.dtype)
        return x if self.activation is None else getattr(F, self.activation)(x)

    @property
    def options(self) -> tuple[float, ...]:
        return _NORMS.index(self.norm), ACTIVATIONS.index(self.activation), self.eps


@dataclass(frozen=True)
class Film(Fused):
    """A group norm if there are `groups`, FiLM and an activation. A row is a frame, channels last.

    Inputs: x, and the scales beside the shifts.
    """

    channels: int
    groups: int
    activation: str
    name, row_grads = "film", 2

    def plain(self, x: Tensor, steer: Tensor) -> Tensor:
        x, (scale, shift) = self._shaped(x, 0).mT, steer[..., None].chunk(2, 1)
        x = F.group_norm(x, self.groups) if self.groups else x
        return getattr(F, self.activation)(x * (1 + scale) + shift).mT.flatten(1)

    @property
    def options(self) -> tuple[float, ...]:
        return self.groups, ACTIVATIONS.index(self.activation), 1e-5

    @property
    def shapes(self) -> dict[int, Shape]:
        return {0: (-1, self.channels), 1: (2, -1), -1: (-1, self.channels)}


@dataclass(frozen=True)
class Gates(Fused):
    """`dreamer_gates` for each of `blocks` groups. Inputs: parts, state."""

    blocks: int = 1
    name, row_grads, shrink, takes_bfloat16 = "gates", 2, 3, True

    def plain(self, parts: Tensor, state: Tensor) -> Tensor:
        grouped = (x.unflatten(-1, (self.blocks, -1)) for x in (parts, state))
        return dreamer_gates(*grouped).flatten(-2)

    @property
    def shapes(self) -> dict[int, Shape]:
        return {0: (self.blocks, 3, -1), 1: (self.blocks, -1), -1: (self.blocks, -1)}


@dataclass(frozen=True)
class StandardGates(Fused):
    """`standard_gates`."""

    name, row_grads, shrink = "standard_gates", 3, 3
    plain = staticmethod(standard_gates)

    @property
    def shapes(self) -> dict[int, Shape]:
        return {0: (3, -1), 1: (3, -1)}


@dataclass(frozen=True)
class OneHot(Fused):
    """`draw_one_hot`, flat. Inputs: logits, noise."""

    classes: int
    unimix: float
    name = "one_hot"

    def plain(self, logits: Tensor, noise: Tensor | None) -> Tensor:
        return draw_one_hot(logits.unflatten(-1, (-1, self.classes)), noise, self.unimix).flatten(
            -2
        )

    @property
    def options(self) -> tuple[float, ...]:
        return (self.unimix,)

    @property
    def shapes(self) -> dict[int, Shape]:
        return {0: (-1, self.classes), -1: (-1, self.classes)}


@dataclass(frozen=True)
class Gaussian(Fused):
    """`draw_gaussian`, flat. Inputs: params, noise."""

    min_std: float
    name, shrink = "gaussian", 2

    def plain(self, params: Tensor, noise: Tensor | None) -> Tensor:
        return draw_gaussian(params.unflatten(-1, (2, -1)), noise, self.min_std)

    @property
    def options(self) -> tuple[float, ...]:
        return (self.min_std,)

    @property
    def shapes(self) -> dict[int, Shape]:
        return {0: (2, -1)}


@dataclass(frozen=True)
class Reset(Fused):
    """The vector `fill` in the rows under `mask` `(M, 1)`, and `x` in the others."""

    name, vectors = "reset", (0.0,)

    def plain(self, x: Tensor, mask: Tensor, fill: Tensor) -> Tensor:
        return torch.where(mask, fill, x)


class _KernelContext(Context, Protocol):
    kernel: Fused


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _KernelContext, kernel: Fused, *inputs: Tensor | None) -> Tensor:
        ctx.kernel = kernel
        ctx.save_for_backward(*inputs)
        return kernel.forward(inputs)

    @staticmethod
    def backward(ctx: _KernelContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernel, inputs, needed = ctx.kernel, ctx.saved_tensors, ctx.needs_input_grad[1:]
        if needs_plain(grad):
            return None, *plain_gradients(kernel.plain, inputs, needed, grad)
        rows, vectors = kernel.backward(inputs, grad)
        grads = *rows, *[None] * (len(inputs) - len(rows) - len(vectors)), *vectors
        return None, *(x if need else None for x, need in zip(grads, needed, strict=True))
