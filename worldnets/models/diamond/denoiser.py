"""One camera's denoiser, preconditioned as by Karras et al. (2022): its loss and its sampler."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldnets._base.tensors import noise_like
from worldnets.core.model import Draw
from worldnets.functional import upcast
from worldnets.layers.base import Composite
from worldnets.layers.conditioning import FourierFeatures, groups_of, patches, pixels
from worldnets.layers.unet import UNet, ZeroConv2d
from worldnets.models.diamond.config import Config

_SIGMAS = 0.002, 20.0  # the range of the levels in training


def attending(levels: tuple[int, ...] | None, channels: tuple[int, ...]) -> list[bool]:
    """A flag for each level."""
    return [level in (levels or ()) for level in range(1, len(channels) + 1)]


class Denoiser(Composite):
    """Frames are `(N, C, H, W)` from -1 to 1, the `past` `(N, K, C, H, W)`, and `sigma` `(N)`.

    `actions` `(N, K, A)` are the codes of those that followed each frame of the past.
    """

    def __init__(self, channels: int, code_dim: int, config: Config, has_levels: bool) -> None:
        super().__init__()
        self.config = config
        self.has_levels = has_levels
        width = config.width
        area = config.patch**2
        self.noise = FourierFeatures(width)
        self.action = nn.Linear(code_dim, width // config.history, bias=False)
        self.condition = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
        self.unet = UNet(
            (config.history + 1) * channels * area,
            width,
            config.channels,
            config.depths,
            attending(config.attention, config.channels),
        )
        self.norm = nn.GroupNorm(groups_of(config.channels[0]), config.channels[0])
        self.out = ZeroConv2d(config.channels[0], channels * area, 3, 1, 1)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.normal_(self.action.weight)  # as a table of embeddings starts

    def forward(
        self, x: Tensor, sigma: Tensor, past: Tensor, actions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The network's output, and the estimate of the clean frame, which is not yet rounded."""
        config, dtype = self.config, self.out.weight.dtype
        total = (sigma.square() + config.sigma_offset**2).sqrt()
        skip, scale, scale_in = self._scales(sigma)
        base = past[:, -1] if config.residual else 0
        condition = self.condition(self.noise(total.log() / 4) + self.action(actions).flatten(1))
        stacked = torch.cat((past.flatten(1, 2) / config.sigma_data, scale_in * (x - base)), 1)
        y = self.unet(patches(stacked.to(dtype), config.patch), condition)
        y = upcast(pixels(self.out(F.silu(self.norm(y))), config.patch, x))
        return y, base + skip * (x - base) + scale * y

    def _scales(self, sigma: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """c_skip, c_out and c_in, `(N, 1, 1, 1)`."""
        noise = sigma.square()[:, None, None, None] + self.config.sigma_offset**2
        skip = self.config.sigma_data**2 / (noise + self.config.sigma_data**2)
        return skip, (noise * skip).sqrt(), skip.sqrt() / self.config.sigma_data

    def rounded(self, frame: Tensor) -> Tensor:
        """Down to one of 256 levels, with the gradient of the identity."""
        if not self.has_levels:
            return frame.clamp(-20, 20)
        frame = frame.clamp(-1, 1)
        return ((frame + 1) / 2 * 255).floor().detach() / 255 * 2 - 1 + (frame - frame.detach())

    def loss(
        self, frame: Tensor, past: Tensor, actions: Tensor, draw: Draw
    ) -> tuple[Tensor, Tensor]:
        """`(N)` at a random level of noise, and the estimate."""
        frame = upcast(frame)
        likes = frame[:, 0, 0, 0], frame[..., :1, :1], frame
        level, offset, noise = (_normal(like, draw) for like in likes)
        sigma = self.config.sigma_median * (self.config.sigma_spread * level).exp()
        sigma = sigma.clamp(*_SIGMAS)
        x = frame + self.config.sigma_offset * offset + sigma[:, None, None, None] * noise
        _, estimate = self(x, sigma, past, actions)
        errors = (estimate - frame) / self._scales(sigma)[1]
        return errors.square().mean((1, 2, 3)), self.rounded(estimate)

    def sample(self, past: Tensor, actions: Tensor, draw: Draw) -> Tensor:
        """The next frame. As in the authors' code, the first noise is not scaled by `sigma_max`."""
        config, last = self.config, upcast(past[:, -1])

        def slope(x: Tensor, sigma: float, divisor: float) -> Tensor:
            _, estimate = self(x, torch.full_like(last[:, 0, 0, 0], sigma), past, actions)
            return (x - self.rounded(estimate)) / divisor

        x = _normal(last, draw)
        x = last + config.sigma_max * x if config.residual else x
        for sigma, lower in itertools.pairwise(self.levels()):
            churns = config.churn_min <= sigma <= (config.churn_max or math.inf)
            raised = sigma * (1 + churns * min(config.churn / config.steps, math.sqrt(2) - 1))
            if raised > sigma:
                x = x + config.churn_noise * math.sqrt(raised**2 - sigma**2) * _normal(x, draw)
            direction = slope(x, sigma, raised)
            if config.heun and lower:
                direction = (direction + slope(x + (lower - raised) * direction, lower, lower)) / 2
            x = x + (lower - raised) * direction
        return x

    def levels(self) -> list[float]:
        """The sampler's noise levels, and then 0."""
        config = self.config
        high, low = (sigma ** (1 / config.rho) for sigma in (config.sigma_max, config.sigma_min))
        shares = (i / max(config.steps - 1, 1) for i in range(config.steps))
        return [*((high + share * (low - high)) ** config.rho for share in shares), 0.0]


def _normal(like: Tensor, draw: Draw) -> Tensor:
    if not draw.get("sample", True):
        return torch.zeros_like(like)
    return noise_like(torch.randn, like, draw.get("generator"))
