"""The numbers of a flow model."""

from typing import Any

from worldnets._base.settings import Settings


class Config(Settings):
    """What `wn.create_model("flow", ...)` builds from."""

    _may_be_zero = "middle", "shift"

    channels: tuple[int, ...] = (64, 96, 128, 192)
    """The widths of the U-Net's levels."""
    middle: int = 4
    """The residual blocks at its bottom."""
    width: int = 256
    """Of the MLPs."""
    history: int = 2
    """The frames that it reads."""
    keypoints: int = 8
    """The spots in each frame that follow the actions and the vector keys."""
    jitter: float = 0.1
    """How far each training window's colours change, so that no scene is learnt by heart."""
    shift: float = 0.17
    """And by what share of its side it moves, as a camera does between recordings."""
    reward: bool = True
    continuation: bool = True
    tiny: bool = False
    """Train by the recipe for a laptop's CPU."""


SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"channels": (16, 32, 48), "middle": 1, "width": 64, "tiny": True},
    "base": {},
}
