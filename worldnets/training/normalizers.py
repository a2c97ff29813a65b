"""Running statistics of values and returns."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import overload

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import Self

from worldnets._base.containers import plain
from worldnets._base.private import each
from worldnets._base.tensors import Array, is_on_host
from worldnets.functional import upcast
from worldnets.spaces.values import Device, as_tensor
from worldnets.training.ranks import Ranks

_MIN_VARIANCE = 0.01


class _Statistics(nn.Module):
    """Buffers that start at zero and follow their module's device, but keep their own dtype."""

    def _add_buffers(
        self, dtype: torch.dtype, device: Device, **shapes: int | Sequence[int]
    ) -> None:
        self._dtype = dtype
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=dtype, device=device))
        self.register_load_state_dict_post_hook(_restore_dtype)

    def reset_parameters(self) -> None:
        """Forget all updates."""
        for buffer in self.buffers():
            buffer.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Every cast passes through here. In 16 bits a slow average would stop moving.
        def move(buffer: Tensor) -> Tensor:
            moved = fn(buffer)
            return moved if moved.dtype == buffer.dtype else buffer.to(moved.device)

        return super()._apply(move, recurse)


def _restore_dtype(module: _Statistics, _: object) -> None:
    # Loading with `assign=True` adopts the saved tensors, whatever their dtype.
    for name, buffer in module.named_buffers():
        setattr(module, name, buffer.to(module._dtype))


def _pooled(pool: object) -> Ranks | None:
    return None if pool is False or pool is None else Ranks(None if pool is True else pool)


def percentile(ordered: Tensor, percent: float) -> Tensor:
    """As `torch.quantile`, which stops at 2 ** 24 values and makes the host wait."""
    place = percent / 100 * (len(ordered) - 1)
    below = int(place)
    return ordered[below].lerp(ordered[min(below + 1, len(ordered) - 1)], place - below)


def _is_finite(module: nn.Module, values: Tensor) -> Tensor:
    finite = values.isfinite().all()
    if is_on_host(finite) and not finite.numpy():
        warnings.warn(
            f"{type(module).__name__} ignored a batch with a value that is NaN or infinite.",
            RuntimeWarning,
            stacklevel=4,
        )
    return finite


class ReturnNorm(_Statistics):
    """DreamerV3's return normaliser: moving averages of two percentiles, from 0, not debiased.

    Args:
        rate: The weight of each new batch.
        percentiles: The low and the high one, from 0 to 100.
        min_scale: The least `scale`, so that small returns are not amplified.

    >>> norm = ReturnNorm(rate=1.0)
    >>> norm.update(torch.arange(101.0))
    >>> norm.offset, norm.scale  # divide advantages by `scale`
    (tensor(5.), tensor(90.))
    """

    low: Tensor
    high: Tensor

    def __init__(
        self,
        rate: float = 0.01,
        percentiles: tuple[float, float] = (5.0, 95.0),
        min_scale: float = 1.0,
        *,
        device: Device = None,
    ) -> None:
        super().__init__()
        if not 0 < rate <= 1:
            raise ValueError(f"`rate` must be above 0 and at most 1, got {rate}.")
        if len(percentiles) != 2 or not 0 <= percentiles[0] < percentiles[1] <= 100:
            raise ValueError(f"`percentiles` must be (low, high) in 0 to 100, got {percentiles}.")
        if not min_scale > 0:
            raise ValueError(f"`min_scale` must be positive, got {min_scale}.")
        self.rate, self.percentiles, self.min_scale = rate, tuple(percentiles), min_scale
        self._add_buffers(torch.float32, device, low=(), high=())

    @property
    def offset(self) -> Tensor:
        """The low percentile."""
        return self.low.clone()

    @property
    def scale(self) -> Tensor:
        """The distance between the percentiles, at least `min_scale`."""
        return (self.high - self.low).clamp(min=self.min_scale)

    @torch.no_grad()
    def update(self, returns: Array, *, pool: object = False) -> None:
        """Take in a batch of any shape. One with a value that is not finite changes nothing.

        With `pool=True` the batch is that of all ranks joined, and every rank must call this;
        `pool` may also be a process group or an mpi4py-style communicator.
        """
        values = as_tensor(returns, self.low.device, "`returns`").to(self.low.dtype).flatten()
        if ranks := _pooled(pool):
            values = ranks.join(values)
        if values.numel():
            ordered, old = values.sort().values, torch.stack((self.low, self.high))
            new = old.lerp(
                torch.stack([percentile(ordered, p) for p in self.percentiles]), self.rate
            )
            finite = _is_finite(self, torch.stack((ordered[0], ordered[-1], new[1] - new[0])))
            each("copy_", [self.low, self.high], torch.where(finite, new, old).unbind())

    def forward(self, returns: Tensor) -> Tensor:
        """`(returns - offset) / scale`. It never updates."""
        return (upcast(returns) - self.low) / self.scale

    def extra_repr(self) -> str:
        return f"rate={self.rate}, percentiles={self.percentiles}, min_scale={self.min_scale}"


class ValueNorm(_Statistics):
    """Standardises values by a debiased moving mean and variance, which are kept in float64.

    Args:
        input_shape: Of one item. With 1, a batch may be `(N,)` as well as `(N, 1)`.
        norm_axes: How many batch axes come before the item in `update`.
        beta: The decay per update.
        per_element_update: Decay once per item instead.
        epsilon: Accepted for compatibility. The debiasing is exact, and needs no floor.

    >>> norm = ValueNorm(1)
    >>> norm.update(torch.tensor([3.0, 7.0]))
    >>> norm.normalize(torch.tensor([3.0, 9.0]))
    tensor([-1.,  2.])
    """

    running_mean: Tensor
    running_mean_sq: Tensor
    debiasing_term: Tensor

    def __init__(
        self,
        input_shape: int | Sequence[int],
        norm_axes: int = 1,
        beta: float = 0.99999,
        per_element_update: bool = False,
        epsilon: float = 1e-5,
        *,
        device: Device = None,
    ) -> None:
        super().__init__()
        if not 0 <= beta < 1:
            raise ValueError(f"`beta` must be at least 0 and below 1, got {beta}.")
        if norm_axes < 0:
            raise ValueError(f"`norm_axes` counts axes, so it cannot be {norm_axes}.")
        input_shape = plain(input_shape)
        self.input_shape, self.norm_axes, self.beta = input_shape, norm_axes, beta
        self.per_element_update, self.epsilon = per_element_update, epsilon
        shapes = {"running_mean": input_shape, "running_mean_sq": input_shape}
        self._add_buffers(torch.float64, device, **shapes, debiasing_term=())

    def _item_shape(self, x: Tensor, batch_axes: int | None) -> tuple[int, ...]:
        item = tuple(self.running_mean.shape)
        start = max(0, x.dim() - len(item)) if batch_axes is None else batch_axes
        if x.dim() >= start and x.shape[start:] == item:
            return item
        if math.prod(item) == 1 and batch_axes in (None, x.dim()):
            return ()
        batch = "any" if batch_axes is None else f"`norm_axes`={batch_axes}"
        raise ValueError(
            f"Expected {batch} batch axes and then `input_shape` {item}, got shape "
            f"{tuple(x.shape)}. Reshape the input, or build the ValueNorm to match it."
        )

    @torch.no_grad()
    def update(self, input_vector: Array, *, pool: object = False) -> None:
        """Take in a batch `(*B, *input_shape)`; an empty or non-finite one changes nothing.

        With `pool=True` the batch is that of all ranks joined, and every rank must call this;
        `pool` may also be a process group or an mpi4py-style communicator.
        """
        x = as_tensor(input_vector, self.running_mean.device, "`input_vector`").double()
        self._item_shape(x, self.norm_axes)
        x = x.reshape(math.prod(x.shape[: self.norm_axes]), self.running_mean.numel())
        sums = torch.cat((x.sum(0), x.square().sum(0), x.new_full((1,), len(x))))
        if ranks := _pooled(pool):
            sums = ranks.sum(sums)
        sums = torch.where(_is_finite(self, sums), sums, 0)
        count = sums[-1]
        rate = 1 - self.beta ** (count if self.per_element_update else count.clamp(max=1))
        means = sums[:-1].view(2, *self.running_mean.shape) / count.clamp(min=1)
        self.running_mean.lerp_(means[0], rate)
        self.running_mean_sq.lerp_(means[1], rate)
        self.debiasing_term.lerp_(torch.ones_like(rate), rate)

    def running_mean_var(self) -> tuple[Tensor, Tensor]:
        """The mean and the variance, at least 0.01, as float64 tensors of `input_shape`."""
        total = torch.where(self.debiasing_term > 0, self.debiasing_term, 1)
        mean = self.running_mean / total
        return mean, (self.running_mean_sq / total - mean.square()).clamp(min=_MIN_VARIANCE)

    def _prepare(self, input_vector: Array) -> tuple[Tensor, Tensor, Tensor]:
        x = as_tensor(input_vector, self.running_mean.device, "`input_vector`")
        item = self._item_shape(x, None)
        mean, var = self.running_mean_var()
        return x if x.is_floating_point() else x.float(), mean.view(item), var.sqrt().view(item)

    def normalize(self, input_vector: Array) -> Tensor:
        """`(x - mean) / std`, as a tensor of the input's shape and float dtype. Never updates."""
        x, mean, std = self._prepare(input_vector)
        return ((x.double() - mean) / std).to(x.dtype)

    @overload
    def denormalize(self, input_vector: Tensor) -> Tensor: ...

    @overload
    def denormalize(self, input_vector: np.ndarray) -> np.ndarray: ...

    def denormalize(self, input_vector: Tensor | np.ndarray) -> Tensor | np.ndarray:
        """The inverse of `normalize`. A tensor gives a tensor, and a NumPy array an array."""
        x, mean, std = self._prepare(input_vector)
        result = (x.double() * std + mean).to(x.dtype)
        return result.cpu().numpy() if isinstance(input_vector, np.ndarray | np.generic) else result

    def forward(self, input_vector: Array) -> Tensor:
        """`normalize`."""
        return self.normalize(input_vector)

    def extra_repr(self) -> str:
        return f"{self.input_shape}, norm_axes={self.norm_axes}, beta={self.beta}"
