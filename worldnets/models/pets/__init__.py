"""PETS (Chua et al. 2018): an ensemble that predicts how vector observations change."""

from worldnets.models.pets import fast  # noqa: F401
from worldnets.models.pets.model import PETS, Config, suits

__all__ = ["PETS", "Config", "suits"]
