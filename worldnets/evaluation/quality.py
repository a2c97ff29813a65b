"""How alike two frames look: the figures that papers on video prediction report."""

import torch
from torch import Tensor

from worldnets.observations.images import to_hwc
from worldnets.spaces import Image

_WINDOW, _SIGMA = 11, 1.5


def quality(spec: Image, guess: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """The "psnr" in decibels and the "ssim" (Wang et al. 2004) of raw frames `(B, H, ...)`."""
    x, y = (to_hwc(spec, z.float() / spec.high).clamp(0, 1).movedim(-1, -3) for z in (guess, truth))
    psnr = -10 * (x - y).square().mean((-3, -2, -1)).clamp(min=1e-10).log10()

    down, across = (_blur(side, x.device) for side in spec.size)
    moments = down @ torch.stack((x, y, x * x + y * y, x * y)) @ across.T
    mean_x, mean_y, squares, products = moments.view(4, *x.shape[:2], -1)
    means, mean_product = mean_x.square() + mean_y.square(), mean_x * mean_y
    luminance = (2 * mean_product + 0.01**2) / (means + 0.01**2)
    structure = (2 * (products - mean_product) + 0.03**2) / (squares - means + 0.03**2)
    return {"psnr": psnr, "ssim": (luminance * structure).mean(-1)}


def _blur(side: int, device: torch.device) -> Tensor:
    """`(places, side)`: a Gaussian window at each place where it fits."""
    size, pixels = min(_WINDOW, side), torch.arange(side, device=device)
    offsets = pixels - pixels[: side - size + 1, None] - (size - 1) / 2
    logits = -offsets.square() / (2 * _SIGMA**2)
    return logits.masked_fill(offsets.abs() > size / 2, -torch.inf).softmax(-1)
