"""What passes between `Family` and the code of each family."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor, nn

from worldnets._base.states import State
from worldnets.core.profile import Profile
from worldnets.core.saveable import Description
from worldnets.objectives.own import Objective
from worldnets.replay import SequenceReplay
from worldnets.spaces.schema import Checked
from worldnets.spaces.specs import Spec


class Parts(TypedDict, total=False):
    """The keywords that every family takes."""

    overrides: Mapping[str, Spec] | None
    """Specs by observation key ("arm/camera"), used in place of the inferred ones."""
    encoders: Mapping[str, nn.Module] | None
    """By key, your own module from that key's raw `(N, *shape)` to `(N, output_dim)`."""
    objectives: Mapping[str, Objective] | None
    """Further losses by name, from a `wn.objectives.Context` to `(B, T)` or a scalar. Each has the
    weight 1, or that of its `loss_weight` attribute."""
    conditions: Collection[str]
    """Keys that steer the prediction, are held through a rollout, and are never predicted."""
    data: SequenceReplay | Profile | None
    """The training replay. The model keeps its `Profile`, and if its actions are positions, also
    reads how they change."""


def take_parts(keywords: dict[str, Any]) -> Parts:
    """Remove the `Parts` from a builder's keywords."""
    parts: Any = {name: keywords.pop(name) for name in Parts.__annotations__ if name in keywords}
    return parts


class Steps(NamedTuple):
    """`(N, T)` checked steps."""

    obs: dict[str, Tensor]  # raw, by key, as are the actions
    actions: dict[str, Tensor]
    codes: Tensor  # what the dynamics read of the action that led to each step
    first: Tensor

    @property
    def checked(self) -> Checked:
        """The observations, for a layer that would check them again."""
        return Checked(self.obs, tuple(self.first.shape))


class Losses(NamedTuple):
    """An `Output` before its terms are summed."""

    losses: dict[str, Tensor]
    metrics: dict[str, Tensor]
    last: State
    features: Tensor
    details: dict[str, Any] = {}  # noqa: RUF012 (never edited)


def check_loss(name: str, loss: object, lead: torch.Size) -> None:
    """Raise unless a user's part has given a scalar, or a value for each step."""
    if not isinstance(loss, Tensor) or (loss.dim() and loss.shape != lead):
        raise ValueError(
            f"The loss {name!r} must be a scalar, or have the leading dimensions {tuple(lead)}; "
            f"got {getattr(loss, 'shape', loss)}."
        )


def require_transitions(first: Tensor) -> None:
    """Raise unless there is a next step to learn."""
    if first.shape[1] < 2:
        raise ValueError(f"The model learns from windows of T >= 2, got {tuple(first.shape)}.")


def described_parts(description: Description) -> dict[str, Any]:
    """The `Parts` that shape the described model's networks."""
    data = Profile.from_json(description["data"]) if description.get("reads_change") else None
    return {"conditions": description.get("conditions", ()), "data": data}
