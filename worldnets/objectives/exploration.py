"""An objective that gives a reward for exploring."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldnets.functional import upcast
from worldnets.layers.base import Composite, as_size, check_width
from worldnets.layers.mlp import EnsembleMLP
from worldnets.objectives.context import Context, blank_context
from worldnets.observations.actions import action_schema, action_width, encode_leaves


class Disagreement(Composite):
    """Plan2Explore's ensemble (Sekar et al. 2020), whose members each predict the next latent.

    They disagree where the model has seen little, which `reward` measures. No gradient reaches the
    world model.

    Args:
        feature_dim, stoch_dim: A preset's.
        action_space: As `WorldModel` takes it.
        members, hidden_sizes: Of the ensemble.
    """

    def __init__(
        self,
        feature_dim: int,
        stoch_dim: int,
        action_space: object,
        *,
        members: int = 8,
        hidden_sizes: Sequence[int] = (256, 256),
    ) -> None:
        super().__init__()
        self.feature_dim, self.action_space = feature_dim, action_schema(action_space)
        widths = feature_dim + action_width(self.action_space), stoch_dim, hidden_sizes
        members = as_size(members, "members", 2)
        self.ensemble = EnsembleMLP(*widths, members=members, layer_norm=True, activation=nn.SiLU)

    def forward(self, context: Context) -> Tensor:
        """`(B, T)`: the members' mean squared error on each row that has one before it."""
        first = context.batch["is_first"].bool()
        codes = self._encode(context.batch["prev_action"], context.features, first)
        guesses = self._predict(context.features[..., :-1, :], codes[..., 1:, :])
        errors = (guesses - context.states.stoch[..., 1:, :].detach()).square().sum(-1).mean(0)
        return torch.where(first, 0, F.pad(errors, (1, 0)))

    def reward(self, features: Tensor, actions: object) -> Tensor:
        """`(*B, H + 1)`: the members' deviation on entering each state, and 0 for the first.

        `features` `(*B, H + 1, F)` and raw `actions` `(*B, H, ...)` are those of a `Dream`.
        """
        check_width(self, features, self.feature_dim, "features")
        before, codes = features[..., :-1, :], self._encode(actions, features)
        if before.shape[:-1] != codes.shape[:-1]:
            raise ValueError(
                f"`features` must have one step more than `actions`, for the start; got leading "
                f"dimensions {tuple(features.shape[:-1])} and {tuple(codes.shape[:-1])}."
            )
        guesses = self._predict(before, codes)
        return F.pad(guesses.std(0, correction=0).mean(-1), (1, 0))

    def _encode(self, actions: object, like: Tensor, reset: Tensor | None = None) -> Tensor:
        leaves, _ = self.action_space.tensors(actions, like.device)
        return encode_leaves(self.action_space, leaves, like.dtype, "bounded", reset)

    def _predict(self, features: Tensor, codes: Tensor) -> Tensor:
        return upcast(self.ensemble(torch.cat((features, codes), -1).detach()))

    def _example_inputs(self) -> tuple[object, ...]:
        features, stoch = (
            self._zeros((2, n)) for n in (self.feature_dim, self.ensemble.output_dim)
        )
        actions = self.action_space.example(1, 2, device=features.device)
        return (blank_context(features, features, stoch, actions),)
