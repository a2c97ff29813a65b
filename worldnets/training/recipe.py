"""How a family trains."""

from typing import Literal

import torch
from torch import nn

from worldnets.settings import Settings
from worldnets.training.adam import Adam
from worldnets.training.laprop import LaProp
from worldnets.training.muon import Muon


class Recipe(Settings):
    """A model's or an agent's optimiser, and the batches that suit it."""

    _may_be_zero = ("warmup",)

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

    def make_optimizer(self, module: nn.Module, lr: float | None = None) -> torch.optim.Optimizer:
        """For all of the module's weights."""
        lr = self.lr if lr is None else lr
        if self.optimizer == "laprop":
            return LaProp(module.parameters(), lr, warmup=self.warmup, heads_of=module)
        if self.optimizer == "muon":
            return Muon(module.parameters(), lr, warmup=self.warmup)
        options = {"eps": self.eps, "weight_decay": self.weight_decay}
        return Adam(module.parameters(), lr, clip=self.clip, **options)
