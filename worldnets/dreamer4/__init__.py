"""The world model of Dreamer 4 (Hafner, Yan and Lillicrap 2025), without its agent."""

from worldnets.dreamer4.model import Dreamer4
from worldnets.dreamer4.shortcut import ShortcutDynamics
from worldnets.dreamer4.tokenizer import Tokenizer

__all__ = ["Dreamer4", "ShortcutDynamics", "Tokenizer"]
