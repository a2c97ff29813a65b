"""Dynamics: how a state follows from actions, and is corrected by observations."""

from worldnets.models.dreamer.dynamics.cores import BlockGRUCore, GRUCore
from worldnets.models.dreamer.dynamics.latents import (
    CategoricalLatent,
    GaussianLatent,
    GumbelLatent,
    Latent,
)
from worldnets.models.dreamer.dynamics.parallel import ParallelDynamics, SequenceCore
from worldnets.models.dreamer.dynamics.protocol import Dynamics, Filtered, State
from worldnets.models.dreamer.dynamics.recurrent import RecurrentDynamics
from worldnets.models.dreamer.dynamics.rssm import RSSM
from worldnets.models.dreamer.dynamics.state import CarriedState, RSSMState
from worldnets.observations.actions import decode_actions, encode_actions

__all__ = [
    "RSSM",
    "BlockGRUCore",
    "CarriedState",
    "CategoricalLatent",
    "Dynamics",
    "Filtered",
    "GRUCore",
    "GaussianLatent",
    "GumbelLatent",
    "Latent",
    "ParallelDynamics",
    "RSSMState",
    "RecurrentDynamics",
    "SequenceCore",
    "State",
    "decode_actions",
    "encode_actions",
]
