"""The world model of Dreamer 4 (Hafner, Yan and Lillicrap 2025)."""

from worldnets.models.dreamer4.config import Config
from worldnets.models.dreamer4.model import Dreamer4
from worldnets.models.dreamer4.shortcut import ShortcutDynamics
from worldnets.models.dreamer4.tokenizer import Tokenizer

__all__ = ["Config", "Dreamer4", "ShortcutDynamics", "Tokenizer"]
