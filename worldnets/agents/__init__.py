"""What acts: an actor and a critic."""

from worldnets.agents.actor import Actor
from worldnets.agents.critic import Critic

__all__ = ["Actor", "Critic"]
