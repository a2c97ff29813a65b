"""Dreamer 4, a few units wide."""

import torch

from tests.observations.samples import scramble
from worldnets.models.dreamer4 import Dreamer4, ShortcutDynamics, Tokenizer
from worldnets.spaces import Discrete, Image, Vector

OBS = {"arm": Vector((2,)), "eye": Image((6, 7, 3)), "tool": Discrete([3, 2], start=1)}
ACTIONS = {"grip": Discrete(3, start=1), "move": Vector((2,), low=-2, high=2)}
SIZES = {"width": 8, "layers": 2, "heads": 2, "kv_heads": 1, "time_every": 2, "window": 4}


def tokenizer(space=OBS, **options):
    return Tokenizer(space, 2, 3, **SIZES | {"patch": 4} | options)


def dynamics(space=ACTIONS, **options):
    return ShortcutDynamics(space, 2, 3, **SIZES | {"registers": 1} | options)


def pair(obs=OBS, actions=ACTIONS):
    return Dreamer4(tokenizer(obs), dynamics(actions))


def trained(module):
    return scramble(module, 0.3).double()


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def reach(y, x):
    """For each entry of `y`'s first axis, the entries of `x`'s first axis that it depends on."""
    rows = (torch.autograd.grad(row.sin().sum(), x, retain_graph=True)[0] for row in y)
    return [row.flatten(1).any(1).nonzero().flatten().tolist() for row in rows]
