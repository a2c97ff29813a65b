"""The numbers of a DIAMOND."""

from typing import Any

from worldnets._base.settings import Settings


class Config(Settings):
    """What `wn.create_model("diamond", ...)` builds from. The defaults are the paper's."""

    # The denoiser
    history: int = 4
    """The frames and the actions that it reads."""
    width: int = 256
    """Of the condition; a multiple of 2 and of `history`."""
    channels: tuple[int, ...] = (64, 64, 64, 64)
    depths: tuple[int, ...] = (2, 2, 2, 2)
    attention: tuple[int, ...] | None = None
    """The levels that attend, counted from 1. The middle always does."""
    sigma_data: float = 0.5
    sigma_offset: float = 0.3
    """Of the noise that all pixels of a channel share."""
    patch: int = 1
    """The side of the squares of pixels that make one position. The authors have none."""
    residual: bool = False
    """Denoise the change from the last frame, which a small model learns far sooner."""

    # Its training
    sigma_median: float = 0.6703200460356393
    sigma_spread: float = 1.2
    """Of the logarithm of the noise levels."""
    targets: int = 2
    """The last frames of a window that it learns, each from its own guess at those before."""

    # The sampler
    steps: int = 3
    sigma_min: float = 0.002
    sigma_max: float = 5.0
    rho: float = 7.0
    heun: bool = False
    """Take steps of the second order, not Euler's."""
    churn: float = 0.0
    churn_min: float = 0.0
    churn_max: float | None = None
    churn_noise: float = 1.0

    # The judge of rewards and ends
    judge_width: int = 128
    judge_channels: tuple[int, ...] = (32, 32, 32, 32)
    judge_depths: tuple[int, ...] = (2, 2, 2, 2)
    judge_attention: tuple[int, ...] | None = None
    memory: int = 512
    bins: int | None = None
    """Of a two-hot reward. Without them it predicts the reward's sign, as Atari's agents learn."""
    reward: bool = True
    continuation: bool = True
    tiny: bool = False
    """Train by the recipe for a laptop's CPU, not by the published one."""

    def __post_init__(self) -> None:
        if self.width % 2 or self.width % self.history:
            raise ValueError(
                f"`width` must be even, and a multiple of `history`; got {self.width}."
            )


SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"history": 2, "width": 64, "channels": (24, 32), "depths": (1, 1), "patch": 4}
    | {"residual": True, "sigma_data": 0.25, "sigma_offset": 0.05, "sigma_median": 2.0}
    # It seldom learns at levels below 1, where sampling would add a pattern.
    | {"targets": 1, "steps": 2, "sigma_min": 1.0}
    | {"judge_width": 16, "judge_channels": (8, 16), "judge_depths": (1, 1), "memory": 64}
    | {"bins": 63, "tiny": True},
    "published": {},
}
