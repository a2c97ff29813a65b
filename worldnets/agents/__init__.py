"""What learns to act in a model: an actor and a critic, and Dreamer's loss for them."""

from worldnets.agents.actor import Actor
from worldnets.agents.agent import Agent
from worldnets.agents.critic import Critic
from worldnets.agents.dreamer import Dreamer
from worldnets.agents.mpc import MPC

__all__ = ["MPC", "Actor", "Agent", "Critic", "Dreamer"]
