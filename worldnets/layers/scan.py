"""The linear recurrence x[t] = a[t] x[t - 1] + b[t], in parallel over time."""

from collections.abc import Callable

import torch
from torch import Tensor

from worldnets.layers.base import resets_for

Product = Callable[[Tensor, Tensor], Tensor]


def linear_scan(
    a: Tensor,
    b: Tensor,
    is_first: Tensor | None = None,
    initial: Tensor | None = None,
    *,
    parallel: bool = True,
) -> Tensor:
    """All x[t] = a[t] x[t - 1] + b[t], elementwise, as `(*B, T, D)`.

    Args:
        a: Broadcast against `b`. Both may be complex.
        b: `(*B, T, D)`.
        is_first: `(*B, T)`. Where it is set, x[t] = b[t], even after a NaN.
        initial: `(*B, D)`, the x before the first step; by default 0.
        parallel: About 2 log T rounds, with work in proportion to T. False runs the plain loop.

    >>> ones = torch.ones(4, 1)
    >>> linear_scan(0.5 * ones, ones, torch.tensor([False, False, False, True])).flatten()
    tensor([1.0000, 1.5000, 1.7500, 1.0000])
    """
    if b.dim() < 2:
        raise ValueError(f"`b` must have shape (..., T, D), got {tuple(b.shape)}.")
    _check_broadcast("a", a, b.shape)
    if initial is not None:
        _check_broadcast("initial", initial, (*b.shape[:-2], b.shape[-1]))
        initial = initial.expand(*b.shape[:-2], b.shape[-1])
    return scan(torch.mul, a, b, is_first, initial, parallel)


def _check_broadcast(name: str, x: Tensor, shape: tuple[int, ...]) -> None:
    pairs = zip(x.shape[::-1], shape[::-1], strict=False)
    if x.dim() > len(shape) or any(own != wanted and own != 1 for own, wanted in pairs):
        raise ValueError(f"`{name}` must broadcast to {tuple(shape)}, got {tuple(x.shape)}.")


def complex_product(x: Tensor, y: Tensor) -> Tensor:
    """Of complex numbers whose last axis holds all real parts, then all imaginary ones."""
    (x_real, x_imag), (y_real, y_imag) = x.chunk(2, -1), y.chunk(2, -1)
    return torch.cat((x_real * y_real - x_imag * y_imag, x_real * y_imag + x_imag * y_real), -1)


def scan(
    times: Product,
    a: Tensor,
    b: Tensor,
    is_first: Tensor | None,
    initial: Tensor | None,
    parallel: bool,
) -> Tensor:
    """`linear_scan` with any associative product."""
    reset = resets_for(b, is_first)[..., None]
    if not b.shape[-2]:
        return b
    a = torch.where(reset, 0, a).expand_as(b)
    if initial is not None:
        first = _step(times, a[..., :1, :], b[..., :1, :], reset[..., :1, :], initial[..., None, :])
        b = torch.cat((first, b[..., 1:, :]), -2)
    return (_by_pairs if parallel else _by_steps)(times, a, b, reset)


def _step(times: Product, a: Tensor, b: Tensor, reset: Tensor, x: Tensor) -> Tensor:
    return times(a, torch.where(reset, 0, x)) + b  # a factor of 0 alone would let NaN through


def _by_steps(times: Product, a: Tensor, b: Tensor, reset: Tensor) -> Tensor:
    states = [b[..., 0, :]]
    for row in list(zip(a.unbind(-2), b.unbind(-2), reset.unbind(-2), strict=True))[1:]:
        states.append(_step(times, *row, states[-1]))
    return torch.stack(states, -2)


def _by_pairs(times: Product, a: Tensor, b: Tensor, reset: Tensor) -> Tensor:
    """Two steps compose into one. That gives x at the odd steps, and one more step the even."""
    length = b.shape[-2]
    if length == 1:
        return b
    if length % 2:
        a, b, reset = (torch.cat((x, torch.zeros_like(x[..., :1, :])), -2) for x in (a, b, reset))
    (a0, a1), (b0, b1), (reset0, reset1) = (
        x.unflatten(-2, ((length + 1) // 2, 2)).unbind(-2) for x in (a, b, reset)
    )
    both = times(a1, torch.where(reset1, 0, a0)), _step(times, a1, b1, reset1, b0), reset0 | reset1
    odd = _by_pairs(times, *both)
    later = _step(times, a0[..., 1:, :], b0[..., 1:, :], reset0[..., 1:, :], odd[..., :-1, :])
    even = torch.cat((b0[..., :1, :], later), -2)
    return torch.stack((even, odd), -2).flatten(-3, -2)[..., :length, :]
