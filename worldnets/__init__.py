"""Dreamer-style world-model layers for PyTorch."""

from worldnets import (
    distributions,
    dreamer4,
    dynamics,
    evaluation,
    functional,
    init,
    io,
    objectives,
    presets,
    replay,
    rssm,
    spaces,
    training,
)
from worldnets._version import __version__
from worldnets.accel.explain import explain
from worldnets.agents import CEM, MPPI, Actor, Critic, Dreamer
from worldnets.dynamics import RSSM, Dynamics, RSSMState
from worldnets.evaluation import evaluate
from worldnets.fast import accelerate, set_fast, set_recompute
from worldnets.init import per_layer_ortho_init_weights
from worldnets.inspection import summary
from worldnets.io import export_step, load, load_dreamerv3, save
from worldnets.layers.attention import Attention
from worldnets.layers.cnn import CNN, DeCNN, NatureCNN, cnn_forward
from worldnets.layers.factories import create_layer_with_args, create_layers, miniblock
from worldnets.layers.linear import BlockLinear, NormedLinear
from worldnets.layers.linear_recurrent import MinGRU, StateSpaceLayer
from worldnets.layers.mlp import MLP, EnsembleMLP
from worldnets.layers.norm import ChannelRMSNorm, LayerNorm, LayerNormChannelLast, RMSNorm, SimNorm
from worldnets.layers.patches import patchify, unpatchify
from worldnets.layers.recurrent import BlockGRUCell, LayerNormGRUCell
from worldnets.layers.resample import PooledConv2d, UpsampleConv2d
from worldnets.layers.residual import ResidualCNN, ResidualMLP
from worldnets.layers.scan import linear_scan
from worldnets.layers.space_time import SpaceTimeTransformer
from worldnets.layers.transformer import SwiGLU, TransformerBlock
from worldnets.objectives.heads import ScalarHead
from worldnets.observations.decoder import MultiDecoder
from worldnets.observations.encoder import MultiEncoder
from worldnets.replay import HindsightReplay, Recorder, SequenceReplay
from worldnets.training import (
    Harmonizer,
    LaProp,
    ReturnNorm,
    ValueNorm,
    frozen,
    lambda_returns,
    polyak_update,
)
from worldnets.training.graphs import capture
from worldnets.world_model import WorldModel

__all__ = [
    "CEM",
    "CNN",
    "MLP",
    "MPPI",
    "RSSM",
    "Actor",
    "Attention",
    "BlockGRUCell",
    "BlockLinear",
    "ChannelRMSNorm",
    "Critic",
    "DeCNN",
    "Dreamer",
    "Dynamics",
    "EnsembleMLP",
    "Harmonizer",
    "HindsightReplay",
    "LaProp",
    "LayerNorm",
    "LayerNormChannelLast",
    "LayerNormGRUCell",
    "MinGRU",
    "MultiDecoder",
    "MultiEncoder",
    "NatureCNN",
    "NormedLinear",
    "PooledConv2d",
    "RMSNorm",
    "RSSMState",
    "Recorder",
    "ResidualCNN",
    "ResidualMLP",
    "ReturnNorm",
    "ScalarHead",
    "SequenceReplay",
    "SimNorm",
    "SpaceTimeTransformer",
    "StateSpaceLayer",
    "SwiGLU",
    "TransformerBlock",
    "UpsampleConv2d",
    "ValueNorm",
    "WorldModel",
    "__version__",
    "accelerate",
    "capture",
    "cnn_forward",
    "create_layer_with_args",
    "create_layers",
    "distributions",
    "dreamer4",
    "dynamics",
    "evaluate",
    "evaluation",
    "explain",
    "export_step",
    "frozen",
    "functional",
    "init",
    "io",
    "lambda_returns",
    "linear_scan",
    "load",
    "load_dreamerv3",
    "miniblock",
    "objectives",
    "patchify",
    "per_layer_ortho_init_weights",
    "polyak_update",
    "presets",
    "replay",
    "rssm",
    "save",
    "set_fast",
    "set_recompute",
    "spaces",
    "summary",
    "training",
    "unpatchify",
]
