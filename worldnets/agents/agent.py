"""What every agent offers."""

from typing import Any, ClassVar

import torch
from typing_extensions import Unpack

from worldnets._base.states import State
from worldnets.core.model import Draw, Model
from worldnets.core.saveable import KINDS, Saveable
from worldnets.spaces import Vector
from worldnets.training.recipe import AgentRecipe, Recipe


class Agent(Saveable, abstract=True):
    """A model with what acts in it. Called on a batch, it gives a `wn.Output` of all losses."""

    _saved_parts: ClassVar[tuple[str, ...]] = ("model",)

    def __init__(self, model: Model) -> None:
        super().__init__()
        if not isinstance(model, Model):
            raise TypeError(
                f"{type(self).__name__} takes a wn.Model, got {type(model).__name__}. Compile or "
                "wrap the agent, not its parts."
            )
        self.model = model

    def act(
        self,
        obs: object,
        prev_action: object,
        is_first: object,
        state: State = None,
        **draw: Unpack[Draw],
    ) -> tuple[Any, State]:
        """The action for the environment and the next state, from what `Model.step` takes."""
        raise NotImplementedError

    def update_slow(self) -> None:
        """Move the slow copies of networks. Call it after each step of the optimiser."""
        raise NotImplementedError

    @property
    def recipe(self) -> AgentRecipe:
        """How the agent trains."""
        return self.model.agent_recipe

    def make_optimizer(
        self, lr: float | None = None, recipe: Recipe | None = None
    ) -> torch.optim.Optimizer:
        """One optimiser for the model and the rest, with another rate or recipe if you give one."""
        return (recipe or self.recipe).make_optimizer(self, lr)

    @property
    def stored_specs(self) -> dict[str, Vector]:
        """The `extras` of a replay that keeps `model.store(state)` before each step."""
        stored = self.model.store(self.model.initial())
        return {name: Vector(x.shape, "float16") for name, x in stored.items()}


def agent_class(recipe: AgentRecipe) -> type[Agent]:
    """The one that `recipe` names."""
    kind = KINDS.get(recipe.agent)
    if kind is None or not issubclass(kind, Agent):
        raise ValueError(f"There is no agent {recipe.agent!r}.")
    return kind
