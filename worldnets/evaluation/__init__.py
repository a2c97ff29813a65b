"""Does a world model predict? Scores against trivial baselines, and pictures."""

from worldnets.evaluation.picture import Picture
from worldnets.evaluation.report import Report, what_if
from worldnets.evaluation.scores import evaluate

__all__ = ["Picture", "Report", "evaluate", "what_if"]
