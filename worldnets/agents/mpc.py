"""An agent that only plans."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Unpack

from worldnets._base.states import State, features_of
from worldnets.agents.agent import Agent
from worldnets.core.model import Draw, Model, Output
from worldnets.planning import ICEM
from worldnets.spaces.batch import Batch


class Planned(NamedTuple):
    """The model's state, and the plan that warms up the next search."""

    state: State
    plan: Tensor

    @property
    def features(self) -> Tensor:
        return features_of(self.state)


class MPC(Agent):
    """Model-predictive control by the model's rewards, as in PETS. Only the model learns."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        if not model.has_reward:
            raise ValueError("The model has no reward head; give it one, or plan to a goal.")

    def forward(
        self, batch: Batch, *, sample: bool = True, generator: torch.Generator | None = None
    ) -> Output:
        """The model's losses."""
        return self.model(batch, sample=sample, generator=generator)

    @torch.no_grad()
    def act(
        self,
        obs: object,
        prev_action: object,
        is_first: object,
        state: Planned | None = None,
        **draw: Unpack[Draw],
    ) -> tuple[Any, Planned]:
        now = self.model.step(obs, prev_action, is_first, state and state.state, **draw)
        planner = ICEM(self.model, **self.model.search)
        action, plan = planner(now, state and state.plan, is_first, **draw)
        return action, Planned(now, plan)

    def update_slow(self) -> None:
        """It has no slow copies."""

    @property
    def stored_specs(self) -> dict[str, Any]:
        return {}

    def _example_inputs(self) -> tuple[object, ...]:
        return self.model._example_inputs()
