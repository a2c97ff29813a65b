"""How a family trains."""

import math
from typing import Literal

import torch
from torch import nn

from worldnets._base.settings import Settings
from worldnets.training.adam import Adam
from worldnets.training.laprop import LaProp
from worldnets.training.muon import Muon


class Recipe(Settings):
    """A model's optimiser, and the batches that suit it."""

    _may_be_zero = "warmup", "random_steps"

    optimizer: Literal["adam", "laprop", "muon"] = "adam"
    lr: float = 1e-3
    warmup: int = 0
    """The updates over which LaProp's or Muon's rate rises."""
    eps: float = 1e-8
    """Adam's."""
    weight_decay: float = 0.0
    """Adam's, decoupled."""
    clip: float | None = None
    """Adam's limit on the norm of the whole gradient."""
    batch_size: int = 16
    length: int = 16
    """The time steps of a window."""
    updates: int = 2000
    """How long `fit` trains by default."""
    schedule: Literal["constant", "decay", "cosine"] = "decay"
    """See `rate`."""

    def rate(self, done: float) -> float:
        """The factor on the learning rate when the fraction `done` of the training is over."""
        if self.schedule == "cosine":
            return min(100 * done + 0.01, (1 + math.cos(math.pi * done)) / 2)
        return min(1.0, 2 - 2 * done) if self.schedule == "decay" else 1.0

    def make_optimizer(self, module: nn.Module, lr: float | None = None) -> torch.optim.Optimizer:
        """For all of the module's weights."""
        lr = self.lr if lr is None else lr
        if self.optimizer == "laprop":
            return LaProp(module.parameters(), lr, warmup=self.warmup, heads_of=module)
        if self.optimizer == "muon":
            return Muon(module.parameters(), lr, warmup=self.warmup)
        options = {"eps": self.eps, "weight_decay": self.weight_decay}
        return Adam(module.parameters(), lr, clip=self.clip, **options)


class AgentRecipe(Recipe):
    """An agent's optimiser, and how it alternates between acting and learning."""

    agent: str = "Dreamer"
    """The class, by its `kind`."""
    batch_size: int = 8
    steps: int = 24_000
    """Decisions in all, over all environments."""
    envs: int = 8
    train_ratio: float = 16
    """The replayed time steps for each decision."""
    random_steps: int = 0
    """So many first decisions are random. Their updates are made up for afterwards."""
    capacity: int = 200_000
    online: bool = False
    """Replay each new step soon."""
    frame_stack: int = 1
    """How many rendered frames make an observation, for a model without memory."""

    def updates_due(self, steps: int) -> float:
        """How many updates there should have been after so many decisions."""
        first = self.random_steps or self.batch_size * self.length
        if steps < (first := max(first, self.envs * self.length)):
            return 0
        counted = steps if self.random_steps else steps - first
        return counted * self.train_ratio / (self.batch_size * self.length)
