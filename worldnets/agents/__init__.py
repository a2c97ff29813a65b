"""What acts: an actor and a critic, Dreamer's loss for them, and planners."""

from worldnets.agents.actor import Actor
from worldnets.agents.critic import Critic
from worldnets.agents.dreamer import Dreamer
from worldnets.agents.planners import CEM, MPPI

__all__ = ["CEM", "MPPI", "Actor", "Critic", "Dreamer"]
