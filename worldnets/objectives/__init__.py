"""The losses of a world model. An objective is a module from a `Context` to a loss."""

from worldnets.objectives.context import Context
from worldnets.objectives.embeddings import InfoNCE, RedundancyReduction, SIGReg
from worldnets.objectives.exploration import Disagreement

__all__ = ["Context", "Disagreement", "InfoNCE", "RedundancyReduction", "SIGReg"]
