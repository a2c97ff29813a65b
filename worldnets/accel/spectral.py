"""Cheaper ways to compute a "same" convolution of stride 1."""

import functools
import math

import torch
from einops import rearrange
from torch import Tensor

from worldnets.accel.products import bmm


def fold_upsampling(weight: Tensor) -> Tensor:
    """The kernel `(4 O, C, k', k')` for nearest 2x upsampling and then `weight` `(O, C, k, k)`.

    Neighbouring taps see the same source pixel, so their weights add up: 5x5 becomes 3x3. The
    output channels are ordered by row parity, column parity and channel.
    """
    size = weight.shape[-1]
    reach = (size // 2 + 1) // 2
    taps = torch.arange(size, device=weight.device) - size // 2
    sources = torch.stack((taps // 2, (taps + 1) // 2))
    offsets = torch.arange(-reach, reach + 1, device=weight.device)
    merge = (sources[:, None] == offsets[:, None]).to(weight.dtype)  # (parity, offset, tap)
    return torch.einsum("aik,bjl,ockl->abocij", merge, merge, weight).flatten(0, 2)


def _periods(size: tuple[int, int], kernel: int) -> tuple[int, int, int]:
    """The shortest periods in which nothing wraps around, and how many row frequencies are kept."""
    down, across = (side + kernel // 2 for side in size)
    return down, across, down // 2 + 1


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _fourier(size: tuple[int, int], kernel: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Real matrices of the two-dimensional Fourier transform, its inverse, and the kernel's."""
    down, across, kept = _periods(size, kernel)

    def waves(count: int, period: int, start: int, stop: int) -> Tensor:
        turns = torch.arange(count, device="cpu")[:, None] * torch.arange(start, stop, device="cpu")
        return torch.exp(2j * math.pi / period * turns.double())

    def three(z: Tensor, axis: int) -> Tensor:
        # Gauss: a complex product takes three real ones, of re, im and re + im.
        return torch.stack((z.real, z.imag, z.real + z.imag), axis)

    rows, cols = waves(kept, down, 0, size[0]), waves(across, across, 0, size[1])
    to_rows = torch.stack((rows.real, -rows.imag), 1).flatten(0, 1)
    to_cols = three(torch.cat((cols.conj(), 1j * cols.conj()), 1), 1).flatten(0, 1)
    products = torch.stack((cols * (1 - 1j), cols * (-1 - 1j), cols * 1j), 1).flatten(0, 1).T
    from_cols = torch.cat((products.real, products.imag))
    # A real image's spectrum is symmetric, so most kept frequencies stand for two.
    counts = 1 + (2 * torch.arange(kept, device="cpu") % down != 0)
    from_rows = to_rows.T * counts.repeat_interleave(2) / (down * across)
    reach = -(kernel // 2), kernel // 2 + 1
    taps = torch.einsum("fk,gl->fgkl", waves(kept, down, *reach), waves(across, across, *reach))
    to_weights = three(taps, 2).reshape(-1, kernel * kernel)
    matrices = to_rows, to_cols, from_cols, from_rows, to_weights
    return tuple(m.to(dtype).contiguous()[None] for m in matrices)


def pays(weight: Tensor, size: tuple[int, int], frames: int, tile: int) -> bool:
    """Whether a product of spectra is clearly cheaper than the convolution, by counting."""
    outputs, inputs, kernel, _ = weight.shape
    (height, width), (_, across, kept) = size, _periods(size, kernel)
    spectrum = 3 * kept * across * inputs * outputs
    transforms = (inputs + outputs) * 2 * kept * width * (height + 3 * across)
    # The spectrum is built once per pass and read from memory once per tile.
    cost = 2 * transforms + spectrum * (3 + 60 / tile + 4 * kernel**2 / frames)
    return spectrum <= 2**25 and cost < 0.8 * 3 * height * width * weight.numel()


def spectrum_of(weight: Tensor, size: tuple[int, int], natively: bool) -> Tensor:
    """`(O, C, k, k)` to `(frequencies, C, O)`, for images of that size."""
    to_weights = _fourier(size, weight.shape[-1], weight.dtype)[-1]
    taps = rearrange(weight, "o c k l -> 1 (k l) (c o)").contiguous()
    return bmm(to_weights, taps, natively).view(-1, weight.shape[1], len(weight))


def convolve(x: Tensor, spectrum: Tensor, kernel: int, natively: bool) -> Tensor:
    """`(H, W, N, C)` to `(H, W, N, O)`. At these sizes, dense transforms beat an FFT."""
    height, width, frames, channels = x.shape
    to_rows, to_cols, from_cols, from_rows, _ = _fourier((height, width), kernel, x.dtype)
    kept = to_rows.shape[1] // 2
    x = bmm(to_rows, x.reshape(1, height, -1), natively)
    x = bmm(to_cols.expand(kept, -1, -1), x.view(kept, 2 * width, -1), natively)
    x = bmm(x.view(-1, frames, channels), spectrum, natively)
    x = bmm(from_cols.expand(kept, -1, -1), x.view(kept, from_cols.shape[2], -1), natively)
    return bmm(from_rows, x.view(1, 2 * kept, -1), natively).view(height, width, frames, -1)
