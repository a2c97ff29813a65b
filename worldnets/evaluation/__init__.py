"""Does a world model predict? Scores against trivial baselines, and pictures."""

from worldnets.evaluation.diagnosis import diagnose
from worldnets.evaluation.goals import reach_goals
from worldnets.evaluation.picture import Picture
from worldnets.evaluation.policies import PolicyReport, evaluate_policy
from worldnets.evaluation.report import Report, what_if
from worldnets.evaluation.scores import evaluate

__all__ = [
    "Picture",
    "PolicyReport",
    "Report",
    "diagnose",
    "evaluate",
    "evaluate_policy",
    "reach_goals",
    "what_if",
]
