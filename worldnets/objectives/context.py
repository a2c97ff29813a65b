"""What an objective reads."""

from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from worldnets._base.states import State
from worldnets.spaces.batch import Batch


class Context(NamedTuple):
    """One batch, and all that the world model inferred from it. Everything is `(B, T, ...)`."""

    batch: Batch
    """The model's own entries are checked tensors on its device; others are as they came."""
    embed: Tensor
    """The encoder's output, or the features of a model that has no other."""
    states: State
    """A Dreamer's posterior states."""
    features: Tensor
    """What the model inferred or predicted for each step, with gradients."""
    prior: Tensor | None
    """A Dreamer's parameters, for `model.dynamics.distribution`."""
    posterior: Tensor | None
    generator: torch.Generator | None
    """The one that the model was called with."""

    @property
    def seen(self) -> Tensor:
        """Bools: where the observation is real, and no placeholder."""
        missing = self.batch.get("obs_missing")
        return ~(torch.zeros_like(self.batch["is_first"]) if missing is None else missing).bool()


def blank_context(features: Tensor, embed: Tensor, stoch: Tensor, actions: object = ()) -> Context:
    """A context around these `(B, T, ...)`, to summarise an objective with."""
    batch = Batch(obs=(), prev_action=actions, is_first=features[..., 0].bool())
    return Context(batch, embed, SimpleNamespace(stoch=stoch), features, stoch, stoch, None)
