"""What a model reconstructs of some windows, and what it predicts from their first steps."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from worldnets.layers.base import evaluating, placement
from worldnets.spaces import Discrete, Schema, Vector
from worldnets.spaces.batch import Batch
from worldnets.spaces.specs import Spec
from worldnets.spaces.values import as_tensor
from worldnets.world_model import WorldModel


class Forecast(NamedTuple):
    """One key in the data's units. All but the truth are means, or for a discrete key modes."""

    spec: Spec
    truth: Tensor  # (B, T, ...)
    reconstruction: Tensor  # (B, T, ...)
    dreams: list[Tensor]  # one (B, H, ...) for each plan

    def first(self, count: int) -> "Forecast":
        """Copies of the first windows, on the CPU."""
        truth, seen, *dreams = (
            x[:count].to("cpu", copy=True) for x in (self.truth, self.reconstruction, *self.dreams)
        )
        return Forecast(self.spec, truth, seen, dreams)


def cut(space: Schema, value: object, rows: slice, steps: slice) -> object:
    """Part of a `(B, T, ...)` value that is nested like `space`."""
    return space.unflatten({key: x[rows, steps] for key, x in space.flatten(value).items()})


@torch.no_grad()
def forecast(
    model: WorldModel, batch: Batch, context: int, plans: Iterable[object]
) -> dict[str, Forecast]:
    """By the names of `out.losses`. Each plan is the actions `(B, H, ...)` after the context."""
    device = placement(model)[0]
    obs = model.obs_space.tensors(batch["obs"], device)[0]
    with evaluating(model):
        embed = model._embed(obs)
        actions, is_first = batch["prev_action"], batch["is_first"]
        states = model.rssm.observe(embed, actions, is_first, sample=False)[0]
        start = type(states)(*(x[:, context - 1] for x in states))
        dreams = [model.rssm.imagine(start, plan, sample=False) for plan in plans]
        readings = [_read(model, each.features) for each in (states, *dreams)]
    truth = {model.obs_space.label(key): (model.obs_space.leaves[key], x) for key, x in obs.items()}
    if model.reward is not None:
        truth["reward"] = Vector(()), as_tensor(batch["reward"], device)
    return {
        name: Forecast(*truth[name], values, [each[name] for each in readings[1:]])
        for name, values in readings[0].items()
    }


def _read(model: WorldModel, features: Tensor) -> dict[str, Tensor]:
    space, values = model.obs_space, {}
    for key, prediction in space.flatten(model.decoder.predict(features), partial=True).items():
        discrete = isinstance(space.leaves[key], Discrete)
        values[space.label(key)] = prediction.mode if discrete else prediction.mean
    if model.reward is not None:
        values["reward"] = model.reward.predict(features).mean
    return values
