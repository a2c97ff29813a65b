"""Video prediction by moving pixels, after Finn et al. (2016) and Ebert et al. (2017)."""

from worldnets.models.flow.config import Config
from worldnets.models.flow.model import Flow, suits

__all__ = ["Config", "Flow", "suits"]
