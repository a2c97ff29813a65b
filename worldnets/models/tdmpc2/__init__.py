"""TD-MPC2 (Hansen, Su and Wang 2024): a latent model with no decoder, and the agent around it."""

from worldnets.models.tdmpc2.agent import TDMPC2
from worldnets.models.tdmpc2.config import Config
from worldnets.models.tdmpc2.model import TDMPC2Model
from worldnets.models.tdmpc2.official import load_tdmpc2

_CONTROL: dict[str, object] = {
    "repeat": 2,
    "steps": 2_000_000,
    "train_ratio": 1024,
    "evaluate_every": 50_000,
}
_CONTROL |= {"continuation": False, "agent_changes": {"authors_planner": True}}
PAPERS: dict[str, dict[str, object]] = {
    "tdmpc2": {"size": "5m"},
    "tdmpc2/dmc_proprio": _CONTROL,
    "tdmpc2/dmc_vision": _CONTROL,
}

__all__ = ["PAPERS", "TDMPC2", "Config", "TDMPC2Model", "load_tdmpc2"]
