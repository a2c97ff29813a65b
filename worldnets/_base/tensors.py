"""Constants, codes and checks that never make the host wait for a GPU."""

import functools
from collections.abc import Callable

import numpy.typing as npt
import torch
from torch import Tensor, nn

from worldnets._base import private

Array = Tensor | npt.ArrayLike


@functools.cache
def _cached(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # autograd may need to save it later
        return torch.tensor(values, dtype=dtype, device=device)


def constant(values: tuple[float, ...], dtype: torch.dtype, like: Tensor) -> Tensor:
    """`values` as a read-only tensor beside `like`.

    A buffer would be lost by `to_empty` and rounded by `.half()`; a fresh tensor on each call
    would make the host wait for a GPU.
    """
    if torch.compiler.is_compiling() or type(like) is not Tensor or like.device.type == "cpu":
        return torch.tensor(values, dtype=dtype, device=like.device)
    return _cached(values, dtype, like.device)


def one_hot(index: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """`(*B)` to `(*B, count)`, without the host sync of `F.one_hot`."""
    return (index[..., None] == torch.arange(count, device=index.device)).to(dtype)


def noise_like(draw: Callable[..., Tensor], x: Tensor, generator: torch.Generator | None) -> Tensor:
    """`torch.rand` or `torch.randn`, with the shape, device and dtype of `x`."""
    # torch.compile and torch.export cannot trace `generator=None` with dynamic shapes.
    source = {} if generator is None else {"generator": generator}
    return draw(x.shape, device=x.device, dtype=x.dtype, **source)


def dropped(x: Tensor, share: float, generator: torch.Generator | None) -> Tensor:
    """Dropout, with its noise from `generator`."""
    return x * (noise_like(torch.rand, x, generator) >= share) / (1 - share) if share else x


def has_own_memory(x: Tensor) -> bool:
    """Whether `x` is plain numbers behind a pointer: not sparse, a subclass, or batched by vmap."""
    if type(x) not in (Tensor, nn.Parameter):
        return False
    try:
        return x.data_ptr() != 0 and not x.is_neg()
    except RuntimeError:
        return False


def is_on_host(x: Tensor) -> bool:
    """Whether Python can read `x` now, without waiting for a device or breaking a trace."""
    if torch.compiler.is_compiling() or private.is_transformed():
        return False
    return x.is_cpu and has_own_memory(x)


def violated(condition: Tensor, message: str) -> bool:
    """Whether the scalar `condition` is false. Off the host it becomes a device assertion."""
    if is_on_host(condition):
        return not condition.numpy()
    if torch.compiler.is_exporting() or condition.is_meta:
        return False
    if torch.compiler.is_compiling() or not private.is_transformed():
        private.assert_on_device(condition, message)
    return False


def check_range(index: Tensor, count: Tensor | int, label: str, allowed: str) -> None:
    """Raise unless 0 <= index < count."""
    message = f"{label} is out of range: expected {allowed}"
    if violated(((index >= 0) & (index < count)).all(), message):
        beyond = torch.where(index < 0, index, (index - count + 1).clamp(min=0)).flatten()
        worst = int(beyond[beyond.abs().argmax()])
        side = "below the lowest" if worst < 0 else "above the highest"
        raise ValueError(f"{message}, got a value {abs(worst)} {side}. Check it against the space.")
