"""A zoo of world models, and of their layers, for PyTorch."""

from worldnets import (
    distributions,
    evaluation,
    functional,
    init,
    io,
    objectives,
    planning,
    replay,
    spaces,
    training,
)
from worldnets._base.version import __version__
from worldnets.accel.explain import explain
from worldnets.agents import Actor, Critic, Dreamer
from worldnets.core.model import Model, Output, Trajectory
from worldnets.core.registry import create_model, list_models, register_model
from worldnets.evaluation import evaluate, evaluate_policy
from worldnets.fast import accelerate, set_fast, set_recompute
from worldnets.init import per_layer_ortho_init_weights
from worldnets.io import export_rollout, export_step, load, save
from worldnets.layers.attention import Attention
from worldnets.layers.cnn import CNN, DeCNN, NatureCNN, cnn_forward
from worldnets.layers.conditioning import AdaptiveGroupNorm, FiLM, FourierFeatures, warp
from worldnets.layers.factories import create_layer_with_args, create_layers, miniblock
from worldnets.layers.heads import ScalarHead
from worldnets.layers.inspection import summary
from worldnets.layers.linear import BlockLinear, NormedLinear
from worldnets.layers.linear_recurrent import MinGRU, StateSpaceLayer
from worldnets.layers.mlp import MLP, EnsembleMLP
from worldnets.layers.norm import ChannelRMSNorm, LayerNorm, LayerNormChannelLast, RMSNorm, SimNorm
from worldnets.layers.patches import patchify, unpatchify
from worldnets.layers.recurrent import BlockGRUCell, LayerNormGRUCell
from worldnets.layers.resample import PooledConv2d, UpsampleConv2d
from worldnets.layers.residual import ResidualCNN, ResidualMLP
from worldnets.layers.scan import linear_scan
from worldnets.layers.shift import random_shift
from worldnets.layers.space_time import SpaceTimeTransformer
from worldnets.layers.transformer import SwiGLU, TransformerBlock
from worldnets.layers.unet import Hourglass, UNet, UNetBlock
from worldnets.layers.vit import AdaLNBlock, ViT, ViTBlock
from worldnets.models import dreamer4
from worldnets.models.diamond import load_diamond
from worldnets.models.dreamer import dynamics, presets
from worldnets.models.dreamer.dynamics import RSSM, Dynamics, RSSMState
from worldnets.models.dreamer.model import WorldModel
from worldnets.models.dreamer.official import load_dreamerv3, load_r2dreamer
from worldnets.models.jepa import load_dino_wm, load_lewm
from worldnets.models.tdmpc2 import TDMPC2, load_tdmpc2
from worldnets.observations.decoder import MultiDecoder
from worldnets.observations.encoder import MultiEncoder
from worldnets.planning import CEM, ICEM, MPPI, Controller, GradientPlanner
from worldnets.replay import HindsightReplay, Recorder, SequenceReplay
from worldnets.testing import check_model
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

__all__ = [
    "CEM",
    "CNN",
    "ICEM",
    "MLP",
    "MPPI",
    "RSSM",
    "TDMPC2",
    "Actor",
    "AdaLNBlock",
    "AdaptiveGroupNorm",
    "Attention",
    "BlockGRUCell",
    "BlockLinear",
    "ChannelRMSNorm",
    "Controller",
    "Critic",
    "DeCNN",
    "Dreamer",
    "Dynamics",
    "EnsembleMLP",
    "FiLM",
    "FourierFeatures",
    "GradientPlanner",
    "Harmonizer",
    "HindsightReplay",
    "Hourglass",
    "LaProp",
    "LayerNorm",
    "LayerNormChannelLast",
    "LayerNormGRUCell",
    "MinGRU",
    "Model",
    "MultiDecoder",
    "MultiEncoder",
    "NatureCNN",
    "NormedLinear",
    "Output",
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
    "Trajectory",
    "TransformerBlock",
    "UNet",
    "UNetBlock",
    "UpsampleConv2d",
    "ValueNorm",
    "ViT",
    "ViTBlock",
    "WorldModel",
    "__version__",
    "accelerate",
    "capture",
    "check_model",
    "cnn_forward",
    "create_layer_with_args",
    "create_layers",
    "create_model",
    "distributions",
    "dreamer4",
    "dynamics",
    "evaluate",
    "evaluate_policy",
    "evaluation",
    "explain",
    "export_rollout",
    "export_step",
    "frozen",
    "functional",
    "init",
    "io",
    "lambda_returns",
    "linear_scan",
    "list_models",
    "load",
    "load_diamond",
    "load_dino_wm",
    "load_dreamerv3",
    "load_lewm",
    "load_r2dreamer",
    "load_tdmpc2",
    "miniblock",
    "objectives",
    "patchify",
    "per_layer_ortho_init_weights",
    "planning",
    "polyak_update",
    "presets",
    "random_shift",
    "register_model",
    "replay",
    "save",
    "set_fast",
    "set_recompute",
    "spaces",
    "summary",
    "training",
    "unpatchify",
    "warp",
]
