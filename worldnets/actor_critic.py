"""An old path, which pickled models name."""

from worldnets.agents import Actor, Critic

__all__ = ["Actor", "Critic"]
