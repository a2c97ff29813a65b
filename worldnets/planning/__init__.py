"""Choose actions by searching a model's imagination, with no actor needed."""

from worldnets.planning.controller import Controller
from worldnets.planning.methods import CEM, MPPI

__all__ = ["CEM", "MPPI", "Controller"]
