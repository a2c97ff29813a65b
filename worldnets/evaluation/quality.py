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

    moments = torch.stack((x, y, x * x + y * y, x * y)).flatten(0, -3)[:, None]
    for axis, side in enumerate(spec.size):
        offsets = torch.arange(size := min(_WINDOW, side), device=x.device) - (size - 1) / 2
        weights = (-offsets.square() / (2 * _SIGMA**2)).softmax(0)
        moments = moments.unfold(2 + axis, size, 1) @ weights
    mean_x, mean_y, squares, products = moments.view(4, *x.shape[:2], -1)
    means, mean_product = mean_x.square() + mean_y.square(), mean_x * mean_y
    luminance = (2 * mean_product + 0.01**2) / (means + 0.01**2)
    structure = (2 * (products - mean_product) + 0.03**2) / (squares - means + 0.03**2)
    return {"psnr": psnr, "ssim": (luminance * structure).mean(-1)}
