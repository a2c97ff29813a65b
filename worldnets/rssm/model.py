"""An old path, which pickled models name."""

from worldnets.dynamics.rssm import RSSM

__all__ = ["RSSM"]
