"""TD-MPC2 (Hansen, Su and Wang 2024): a latent model with no decoder, and the agent around it."""

from worldnets.models.tdmpc2.agent import TDMPC2
from worldnets.models.tdmpc2.config import Config
from worldnets.models.tdmpc2.model import TDMPC2Model
from worldnets.models.tdmpc2.official import load_tdmpc2

PAPERS: dict[str, dict[str, object]] = {"tdmpc2": {"size": "5m"}}

__all__ = ["PAPERS", "TDMPC2", "Config", "TDMPC2Model", "load_tdmpc2"]
