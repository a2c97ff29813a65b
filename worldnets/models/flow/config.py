"""The numbers of a flow model."""

from typing import Any

from worldnets._base.settings import Settings
from worldnets.training.recipe import Recipe


class Config(Settings):
    """What `wn.create_model("flow", ...)` builds from."""

    _may_be_zero = ("middle",)

    channels: tuple[int, ...] = (64, 96, 128, 192)
    """The widths of the U-Net's levels."""
    middle: int = 4
    """The residual blocks at its bottom."""
    width: int = 256
    """Of the MLPs."""
    history: int = 2
    """The frames that it reads."""
    keypoints: int = 4
    """The spots in each frame that follow the actions and the vector keys."""
    jitter: float = 0.1
    """How far each training window's colours change, so that no scene is learnt by heart."""
    shift: float = 0.07
    """And by what share of its side it moves, as a camera does between recordings."""
    dropout: float = 0.2
    """Of the vectors that steer the U-Net, and at its bottom."""
    reward: bool = True
    continuation: bool = True
    tiny: bool = False
    """Train by the recipe for a laptop's CPU."""

    def __post_init__(self) -> None:
        if self.dropout >= 1:
            raise ValueError(f"`dropout` is a share below 1, got {self.dropout}.")


SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"channels": (16, 32, 48), "middle": 1, "width": 64, "tiny": True},
    "base": {},
}
_MUON: Any = {"optimizer": "muon", "weight_decay": 1.0}
TINY_RECIPE = Recipe(**_MUON, lr=7e-4, warmup=20, batch_size=6, length=6, updates=4500)
RECIPE = Recipe(**_MUON, lr=1e-4, warmup=200, batch_size=32, length=10, updates=100_000)
