"""Models that predict in an embedding, with no rewards, and plan to a goal: LeWM and DINO-WM."""

from worldnets.models.jepa.config import DinoConfig, LeWMConfig
from worldnets.models.jepa.dino import DinoWM
from worldnets.models.jepa.lewm import LeWM
from worldnets.models.jepa.official import load_lewm
from worldnets.models.jepa.official_dino import load_dino_wm

__all__ = ["DinoConfig", "DinoWM", "LeWM", "LeWMConfig", "load_dino_wm", "load_lewm"]
