"""Choose actions by searching in a world model."""

from worldnets.planning.controller import Controller
from worldnets.planning.methods import CEM, ICEM, MPPI, GradientPlanner

__all__ = ["CEM", "ICEM", "MPPI", "Controller", "GradientPlanner"]
