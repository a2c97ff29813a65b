"""How `test_contract.py` builds and calls each public module."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn

import worldnets as wn
from tests.models.dreamer4 import parts
from tests.observations.samples import DREAMERS, PRESETS, random_batch, random_value, small
from worldnets import dreamer4, dynamics, objectives
from worldnets.models.diamond import Diamond
from worldnets.models.flow import Flow
from worldnets.models.jepa import DinoWM, LeWM
from worldnets.models.pets import PETS
from worldnets.models.tdmpc2 import TDMPC2Model
from worldnets.spaces import Discrete, Image, Vector

ANY_LEADS = ((), (1,), (2, 3), (0,), (2, 0))
ONE_AXIS = ((1,), (3,), (0,))
OBS = {"image": Image((10, 12, 3)), "speed": Vector(()), "tools": Discrete([3, 2], start=1)}
ACTIONS = {"grip": Discrete(3), "move": Vector((2,), low=-2, high=2)}
HALVING = {"kernel_size": 4, "stride": 2, "padding": 1}
NARROW = {"depth": 2, "units": 8, "layers": 1, "mults": (1, 2)}
MODE = {"sample": False}


@dataclass
class Case:
    build: Callable
    inputs: Callable  # (module, *lead) to the arguments of `forward`
    keywords: dict = field(default_factory=dict)
    leads: tuple = ANY_LEADS
    rows: Callable = lambda output: output  # the part of the output that has the leading axes
    slow: bool = False  # to trace: only the slow run compiles and exports it
    traced: bool = True  # False where the case of a larger module traces all of this one
    any_batch: bool = True  # False where its export is for one batch size: a percentile
    name: str = ""
    cast: Callable = lambda output: output  # the part of the output that follows the module's dtype
    pooled: bool = False  # it gives one value for all rows


def floats(*shapes):
    return lambda _, *lead: tuple(torch.randn(*lead, *shape) for shape in shapes)


class GaussianMean(dynamics.Latent):
    """`Latent` is a base class; this is the least that a subclass adds."""

    def draw(self, params, noise):
        return params if noise is None else params + noise


def warmed(norm, *shape):
    if not next(norm.buffers()).is_meta:
        norm.update(3 * torch.randn(50, *shape) + 1)
    return norm


def make_dynamics(preset):
    return wn.WorldModel(Vector((2,)), ACTIONS, small(preset)).dynamics


def make_world_model(preset):
    """The other presets have DreamerV3's encoder and decoder, which are slow to trace."""
    config = small(preset, free_nats=0.0, mults=(2, 4))
    return wn.WorldModel(OBS if preset in DREAMERS else Vector((2,)), ACTIONS, config)


class LeakyCore(nn.Linear):
    def initial(self, rows):
        return (torch.zeros(rows, 4),)

    def forward(self, deter, stoch, action, carry):
        memory = 0.5 * carry[0] + super().forward(torch.cat((deter, stoch, action), -1))
        return memory.tanh(), (memory,)


def make_recurrent():
    latent = dynamics.GaussianLatent(4, 8, 2, hidden=6)
    return dynamics.RecurrentDynamics(LeakyCore(4 + 2 + 5, 4), latent, ACTIONS)


def rssm_inputs(_, *lead):
    lead = (*lead, 2)
    return torch.randn(*lead, 8), random_value(ACTIONS, *lead), torch.rand(lead) < 0.3


def per_preset(make, presets=PRESETS):
    return [make(preset) for preset in presets]


def sequences(*shape, length=5):
    """With `is_first`. The default length is beyond every window here."""
    return lambda _, *lead: (torch.randn(*lead, length, *shape), torch.rand(*lead, length) < 0.2)


def batches(model, *lead, length=2):
    return (random_batch(model, *lead, length),)


def by_row(output):
    losses = [x for x in output.losses.values() if x.dim()]
    return losses, output.last, output.features, output.details


def contexts(embed_dim=3):
    def inputs(_, *lead):
        features, embed, stoch = (torch.randn(*lead, 4, n) for n in (5, embed_dim, 2))
        batch = {"prev_action": random_value(ACTIONS, *lead, 4), "is_first": stoch[..., 0] > 1}
        states = wn.RSSMState(features, stoch)
        return (objectives.Context(batch, embed, states, features, stoch, stoch, None),)

    return inputs


def make_sequence_core():
    layers = wn.MinGRU(3, 4), wn.TransformerBlock(4, 1, window=2)
    return dynamics.SequenceCore(3, 2, layers, hidden=5)


def make_agent():
    model = wn.WorldModel(
        Vector((2,)), ACTIONS, small("v3", free_nats=0.0, reward_output="gaussian")
    )
    actor = wn.Actor.from_preset(model.config, ACTIONS, layers=1)
    return wn.Dreamer(model, actor, wn.Critic.from_preset(model.config, layers=1), horizon=2)


def shortcut_inputs(_, *lead):
    latents, is_first = sequences(2, 3)(_, *lead)
    return latents, random_value(ACTIONS, *lead, 5), is_first


def family(name, length=2, **changes):
    def build():
        return wn.create_model(name, OBS, ACTIONS, **changes)

    inputs = partial(batches, length=length)
    return Case(build, inputs, MODE, leads=ONE_AXIS, rows=by_row, slow=True)


TDMPC2 = {"encoder_width": 6, "width": 6, "latent_dim": 8, "bins": 9}
DINO = {"encoder": None, "encoder_layers": 1, "encoder_width": 6, "encoder_size": 14}
DINO |= {"image_size": 14, "width": 8, "layers": 1, "head_dim": 2, "hidden": 6}
DIAMOND = {"width": 4, "channels": (4,), "depths": (1,), "memory": 4, "bins": 9, "steps": 2}
DIAMOND |= {"judge_width": 4, "judge_channels": (4,), "judge_depths": (1,)}

CASES = {
    wn.MLP: [
        Case(lambda: wn.MLP(4, 3, [6, 5], norm_layer=wn.LayerNorm), floats((4,))),
        Case(
            lambda: wn.MLP((2, 2), 3, [6], norm_layer=nn.BatchNorm1d, flatten_dim=-2),
            floats((2, 2)),
            name="batch_norm",
        ),
    ],
    wn.CNN: [
        Case(
            lambda: wn.CNN(2, [4, 3], layer_args=HALVING, norm_layer=wn.LayerNorm),
            floats((2, 8, 8)),
        )
    ],
    wn.DeCNN: [Case(lambda: wn.DeCNN(2, [4, 3], layer_args=HALVING), floats((2, 2, 3)))],
    wn.NatureCNN: [Case(lambda: wn.NatureCNN(1, 8, 36), floats((1, 36, 36)))],
    wn.ResidualCNN: [
        Case(lambda: wn.ResidualCNN(2, 8, (7, 8), channels=[4], blocks=1), floats((2, 7, 8)))
    ],
    wn.ResidualMLP: [Case(lambda: wn.ResidualMLP(4, 3, 6, 1), floats((4,)))],
    wn.EnsembleMLP: [
        Case(
            lambda: wn.EnsembleMLP(4, 3, [6], members=5, layer_norm=True),
            floats((4,)),
            rows=lambda output: output.movedim(0, -1),
        )
    ],
    wn.NormedLinear: [Case(lambda: wn.NormedLinear(4, 6), floats((4,)))],
    wn.BlockLinear: [Case(lambda: wn.BlockLinear(4, 6, 2), floats((4,)))],
    wn.PooledConv2d: [Case(lambda: wn.PooledConv2d(2, 3), floats((2, 4, 6)))],
    wn.UpsampleConv2d: [Case(lambda: wn.UpsampleConv2d(2, 3), floats((2, 2, 3)))],
    wn.LayerNorm: [Case(lambda: wn.LayerNorm(4), floats((4,)))],
    wn.RMSNorm: [Case(lambda: wn.RMSNorm(4), floats((4,)))],
    wn.SimNorm: [Case(lambda: wn.SimNorm(2), floats((4,)))],
    # These two find the channels on axis 1. Inside a CNN they too get any leading dimensions.
    wn.LayerNormChannelLast: [
        Case(lambda: wn.LayerNormChannelLast(4), floats((4, 2, 3)), leads=ONE_AXIS)
    ],
    wn.ChannelRMSNorm: [Case(lambda: wn.ChannelRMSNorm(4), floats((4, 2, 3)), leads=ONE_AXIS)],
    wn.LayerNormGRUCell: [
        Case(
            lambda: wn.LayerNormGRUCell(3, 4, layer_norm_cls=wn.LayerNorm),
            floats((3,), (4,)),
            leads=((), *ONE_AXIS, (1, 3), (1, 0)),  # of two axes, the first is one time step
        )
    ],
    wn.BlockGRUCell: [Case(lambda: wn.BlockGRUCell(3, 8, 2), floats((3,), (8,)))],
    wn.Attention: [
        Case(lambda: wn.Attention(8, 2, kv_heads=1, window=3), sequences(8)),
        Case(lambda: wn.Attention(8, 2, soft_cap=5.0), floats((3, 8)), name="no_window"),
    ],
    wn.SwiGLU: [Case(lambda: wn.SwiGLU(4), floats((4,)))],
    wn.TransformerBlock: [
        Case(lambda: wn.TransformerBlock(8, 2, window=3), sequences(8), slow=True)
    ],
    wn.SpaceTimeTransformer: [
        Case(
            lambda: wn.SpaceTimeTransformer(8, 2, heads=2, time_every=2, window=3),
            sequences(3, 8),
            slow=True,
        )
    ],
    wn.ViTBlock: [Case(lambda: wn.ViTBlock(8, 2, hidden=6), floats((3, 8)))],
    wn.AdaLNBlock: [Case(lambda: wn.AdaLNBlock(8, 2, hidden=6), floats((3, 8), (3, 8)))],
    wn.ViT: [Case(lambda: wn.ViT(2, 8, patch=4, width=6, layers=1), floats((2, 8, 12)))],
    wn.MinGRU: [Case(lambda: wn.MinGRU(3, 4), sequences(3, length=3))],
    wn.StateSpaceLayer: [
        Case(lambda: wn.StateSpaceLayer(3, 16), sequences(3, length=3), slow=True)
    ],
    wn.ScalarHead: [
        Case(lambda: wn.ScalarHead(4, units=6, bins=9), floats((4,))),
        Case(lambda: wn.ScalarHead(4, "bernoulli", units=6), floats((4,)), name="bernoulli"),
    ],
    wn.MultiEncoder: [
        Case(
            lambda: wn.MultiEncoder.from_space(OBS, **NARROW),
            lambda _, *lead: (random_value(OBS, *lead),),
        )
    ],
    wn.MultiDecoder: [Case(lambda: wn.MultiDecoder.from_space(OBS, 5, **NARROW), floats((5,)))],
    dynamics.BlockGRUCore: [
        Case(lambda: dynamics.BlockGRUCore(8, 3, 2, 5, blocks=2), floats((8,), (3,), (2,)))
    ],
    dynamics.GRUCore: [
        Case(lambda: dynamics.GRUCore(8, 3, 2, 5), floats((8,), (3,), (2,))),
        Case(
            lambda: dynamics.GRUCore(8, 3, 2, 5, layer_norm=False),
            floats((8,), (3,), (2,)),
            name="plain",
        ),
    ],
    dynamics.Latent: [Case(lambda: GaussianMean(4, 3, 2, (2,), hidden=6), floats((4,), (3,)))],
    dynamics.CategoricalLatent: [
        Case(lambda: dynamics.CategoricalLatent(4, 3, 2, 5, hidden=6), floats((4,), (3,)))
    ],
    dynamics.GaussianLatent: [
        Case(lambda: dynamics.GaussianLatent(4, 3, 2, hidden=6), floats((4,), (3,)))
    ],
    wn.RSSM: per_preset(
        lambda preset: Case(
            lambda: make_dynamics(preset), rssm_inputs, MODE, slow=preset != "v1", name=preset
        ),
        DREAMERS,
    ),
    dynamics.ParallelDynamics: per_preset(
        lambda preset: Case(
            lambda: make_dynamics(preset), rssm_inputs, MODE, traced=False, name=preset
        ),
        ["transformer", "state_space"],
    ),
    dynamics.SequenceCore: [Case(make_sequence_core, floats((3, 3), (3, 2)), traced=False)],
    dynamics.RecurrentDynamics: [Case(make_recurrent, rssm_inputs, MODE)],
    wn.WorldModel: per_preset(
        lambda preset: Case(
            lambda: make_world_model(preset),
            batches,
            MODE,
            rows=by_row,
            slow=preset != "v3",
            name=preset,
        )
    ),
    objectives.RedundancyReduction: [
        Case(lambda: objectives.RedundancyReduction(5, 3), contexts(), pooled=True)
    ],
    objectives.InfoNCE: [Case(lambda: objectives.InfoNCE(5, 3), contexts(), pooled=True)],
    # In one dimension its random directions are 1 or -1, which give the same loss.
    objectives.SIGReg: [
        Case(lambda: objectives.SIGReg(2), contexts(1), leads=ONE_AXIS, pooled=True)
    ],
    objectives.Disagreement: [
        Case(
            lambda: objectives.Disagreement(5, 2, ACTIONS, members=2, hidden_sizes=[6]), contexts()
        )
    ],
    dreamer4.Tokenizer: [
        Case(
            lambda: parts.tokenizer(OBS, patch=8),
            lambda _, *lead: (random_value(OBS, *lead, 2), torch.rand(*lead, 2) < 0.2),
            MODE,
            traced=False,
        )
    ],
    dreamer4.ShortcutDynamics: [
        Case(lambda: parts.dynamics(ACTIONS), shortcut_inputs, MODE, traced=False)
    ],
    dreamer4.Dreamer4: [
        Case(lambda: parts.pair(OBS, ACTIONS), batches, MODE, rows=by_row, slow=True)
    ],
    wn.Dreamer: [
        Case(
            make_agent,
            lambda agent, *lead: batches(agent.model, *lead),
            MODE,
            leads=ONE_AXIS,
            rows=lambda output: (output.losses, output.stored),
            cast=lambda output: output._replace(metrics={}),  # the return scale stays float32
            slow=True,
        )
    ],
    TDMPC2Model: [family("tdmpc2", **TDMPC2)],
    LeWM: [family("lewm", width=8, layers=1, head_dim=2, hidden=6, embed_dim=3, image_size=8)],
    DinoWM: [family("dino_wm", **DINO)],
    PETS: [family("pets", 4, width=6, layers=1, members=2)],
    Flow: [family("flow", 4, channels=(4, 6), width=6)],
    Diamond: [family("diamond", 4, **DIAMOND)],
    wn.agents.MPC: [
        Case(
            lambda: wn.agents.MPC(wn.create_model("pets", Vector(2), ACTIONS, width=6, layers=1)),
            lambda agent, *lead: batches(agent.model, *lead, length=3),
            MODE,
            leads=ONE_AXIS,
            rows=by_row,
            traced=False,
        )
    ],
    dynamics.GumbelLatent: [
        Case(lambda: dynamics.GumbelLatent(4, 3, 2, 3, hidden=6), floats((4,), (3,)))
    ],
    wn.FiLM: [Case(lambda: wn.FiLM(3, 4), floats((3, 5, 6), (4,)))],
    wn.AdaptiveGroupNorm: [Case(lambda: wn.AdaptiveGroupNorm(3, 4), floats((3, 5, 6), (4,)))],
    wn.FourierFeatures: [Case(lambda: wn.FourierFeatures(6), floats(()))],
    wn.UNetBlock: [Case(lambda: wn.UNetBlock(3, 8, 4, attention=True), floats((3, 5, 6), (4,)))],
    wn.Hourglass: [Case(lambda: wn.Hourglass(3, 4, [4, 6]), floats((3, 5, 6), (4,)))],
    wn.UNet: [Case(lambda: wn.UNet(3, 4, [4, 6], 1, middle=1), floats((3, 5, 6), (4,)), slow=True)],
    wn.TDMPC2: [
        Case(
            lambda: wn.TDMPC2(wn.create_model("tdmpc2", Vector(2), ACTIONS, **TDMPC2)),
            lambda agent, *lead: batches(agent.model, *lead),
            MODE,
            leads=((1,), (3,)),
            rows=lambda output: output.losses["value"],
            any_batch=False,
            slow=True,
        )
    ],
    wn.Actor: [Case(lambda: wn.Actor(4, ACTIONS, units=6, layers=1), floats((4,)))],
    wn.Critic: [Case(lambda: wn.Critic(4, units=6, layers=1, bins=9), floats((4,)))],
    wn.Harmonizer: [Case(wn.Harmonizer, lambda _, *lead: (torch.rand(*lead, 2),))],
    wn.ValueNorm: [Case(lambda: warmed(wn.ValueNorm(3, beta=0.5), 3), floats((3,)))],
    wn.ReturnNorm: [Case(lambda: warmed(wn.ReturnNorm(0.5)), floats((3,)))],
}
