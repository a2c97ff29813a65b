"""How a family trains."""

import math
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from worldnets._base.settings import Settings
from worldnets.training.adam import Adam
from worldnets.training.laprop import LaProp
from worldnets.training.muon import Muon

Schedule = Literal["constant", "decay", "cosine"]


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
    """Adam's or Muon's, decoupled."""
    clip: float | None = None
    """Adam's limit on the norm of the whole gradient."""
    batch_size: int = 16
    length: int = 16
    """The time steps of a window."""
    updates: int = 2000
    """How long `fit` trains by default."""
    schedule: Schedule = "decay"
    """See `rate`."""

    def rate(self, done: float, schedule: Schedule | None = None) -> float:
        """The factor on the learning rate when the fraction `done` of the training is over."""
        if (schedule := schedule or self.schedule) == "cosine":
            return min(100 * done + 0.01, (1 + math.cos(math.pi * done)) / 2)
        return min(1.0, 2 - 2 * done) if schedule == "decay" else 1.0

    def make_optimizer(self, module: nn.Module, lr: float | None = None) -> torch.optim.Optimizer:
        """For all of the module's weights."""
        lr = self.lr if lr is None else lr
        if self.optimizer == "laprop":
            return LaProp(module.parameters(), lr, warmup=self.warmup, heads_of=module)
        if self.optimizer == "muon":
            return Muon(module.parameters(), lr, warmup=self.warmup, weight_decay=self.weight_decay)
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

    model_lr: float | None = None
    """The model's own rate. `lr` and `schedule` are then those of the actor and the critic."""
    model_optimizer: Literal["muon"] | None = None
    """For the model's matrices, beside an `optimizer` of "laprop"."""
    model_schedule: Schedule | None = None
    entropy_weight: float = 3e-4
    choice_entropy_weight: float = 3e-4
    """For actions that are all discrete. At a high rate, logits saturate without more."""
    shapes_features: bool = True
    """Whether the critic's loss on replayed steps trains the model too."""
    backprop: bool = False
    """Whether an actor of continuous actions learns through the dynamics, not by REINFORCE."""
    centred: bool = False
    """Whether an actor of continuous actions learns from advantages less their batch's mean."""
    saturation_weight: float = 0.0
    """Of a penalty on a continuous mean near its bounds."""
    stochastic: bool = True
    """Whether the actor's rollouts draw the model's states, or take their mode."""

    def make_optimizer(self, module: nn.Module, lr: float | None = None) -> torch.optim.Optimizer:
        """For an agent. The groups of its `model` have the entry "is_model", if they are apart."""
        if self.model_lr is None or not hasattr(module, "model"):
            return super().make_optimizer(module, lr)
        lr, own = self.lr if lr is None else lr, list(module.get_submodule("model").parameters())
        rest: dict[str, Any] = {
            "params": [x for name, x in module.named_parameters() if not name.startswith("model.")]
        }
        first: dict[str, Any] = {
            "params": own,
            "lr": self.model_lr * lr / self.lr,
            "is_model": True,
        }
        optimizer: torch.optim.Optimizer
        if self.optimizer == "laprop" and self.model_optimizer:
            optimizer = Muon(own, self.model_lr * lr / self.lr, warmup=self.warmup)
            for group in optimizer.param_groups:
                group["is_model"] = True
            optimizer.add_param_group(rest | {"lr": lr, "betas": (0.9, 0.999)})
        elif self.optimizer == "laprop":
            optimizer = LaProp([first, rest], lr, warmup=self.warmup, heads_of=module)
        elif self.optimizer == "adam" and not self.model_optimizer:
            options = {"eps": self.eps, "weight_decay": self.weight_decay}
            optimizer = Adam([first | {"clip_set": "model"}, rest], lr, clip=self.clip, **options)
        else:
            return super().make_optimizer(module, lr)
        optimizer.register_load_state_dict_pre_hook(
            partial(_as_one_group, list(module.parameters()))
        )
        return optimizer

    def updates_due(self, steps: int) -> float:
        """How many updates there should have been after so many decisions."""
        first = self.random_steps or self.batch_size * self.length
        if steps < (first := max(first, self.envs * self.length)):
            return 0
        counted = steps if self.random_steps else steps - first
        return counted * self.train_ratio / (self.batch_size * self.length)


def _as_one_group(
    weights: list[Any], optimizer: torch.optim.Optimizer, state: dict[str, Any]
) -> None:
    """A state that has one group for all weights goes on with its own settings, as it was."""
    if len(state["param_groups"]) == 1:
        state["param_groups"] = [optimizer.param_groups[-1] | state["param_groups"][0]]
        optimizer.param_groups[:] = [optimizer.param_groups[-1] | {"params": weights}]
