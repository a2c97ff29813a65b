"""DIAMOND (Alonso et al. 2024): a diffusion model of the next frame, with rewards and ends."""

from worldnets.models.diamond.config import Config
from worldnets.models.diamond.model import Diamond
from worldnets.models.diamond.official import load_diamond

__all__ = ["Config", "Diamond", "load_diamond"]
