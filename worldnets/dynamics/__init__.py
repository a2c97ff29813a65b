"""Dynamics: how a state follows from actions, and is corrected by observations."""

from worldnets.dynamics.actions import decode_actions, encode_actions
from worldnets.dynamics.cores import BlockGRUCore, GRUCore
from worldnets.dynamics.latents import CategoricalLatent, GaussianLatent, Latent
from worldnets.dynamics.parallel import ParallelDynamics, SequenceCore
from worldnets.dynamics.protocol import Dynamics, Filtered, State
from worldnets.dynamics.recurrent import RecurrentDynamics
from worldnets.dynamics.rssm import RSSM
from worldnets.dynamics.state import CarriedState, RSSMState

__all__ = [
    "RSSM",
    "BlockGRUCore",
    "CarriedState",
    "CategoricalLatent",
    "Dynamics",
    "Filtered",
    "GRUCore",
    "GaussianLatent",
    "Latent",
    "ParallelDynamics",
    "RSSMState",
    "RecurrentDynamics",
    "SequenceCore",
    "State",
    "decode_actions",
    "encode_actions",
]
