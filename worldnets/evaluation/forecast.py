"""What a model reconstructs of some windows, and what it predicts from their first steps."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from worldnets.dynamics import Filtered
from worldnets.layers.base import evaluating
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
    device, every = model._placement()[0], slice(None)
    obs, space = model.obs_space.tensors(batch["obs"], device)[0], model.action_space
    with evaluating(model):
        embed = model._embed(model.obs_space.unflatten(obs))
        filtered: list[Filtered] = []
        for steps in [slice(context), slice(context, None)][: 1 + (embed.shape[1] > context)]:
            rows = embed[:, steps], cut(space, batch["prev_action"], every, steps)
            state = filtered[-1].last if filtered else None
            filtered.append(
                model.dynamics.filter(*rows, batch["is_first"][:, steps], state, sample=False)
            )
        dreams = [model.dynamics.imagine(filtered[0].last, plan, sample=False) for plan in plans]
        seen = torch.cat([part.states.features for part in filtered], 1)
        readings = [_read(model, x) for x in (seen, *(dream.features for dream in dreams))]
    truth = {model.obs_space.label(key): (model.obs_space.leaves[key], x) for key, x in obs.items()}
    if model.decoder is None or model.config.objective != "reconstruction":
        # With no decoder to go by, the dreams are held against the latents that the model infers.
        latents = torch.cat([part.states.stoch for part in filtered], 1).float()
        truth["dynamics"] = Vector(latents.shape[-1:]), latents
        for reading, x in zip(readings, (latents, *(dream.stoch for dream in dreams)), strict=True):
            reading["dynamics"] = x.float()
    if model.reward is not None:
        truth["reward"] = Vector(()), as_tensor(batch["reward"], device)
    return {
        name: Forecast(*truth[name], values, [each[name] for each in readings[1:]])
        for name, values in readings[0].items()
    }


def _read(model: WorldModel, features: Tensor) -> dict[str, Tensor]:
    space, values = model.obs_space, {}
    decoded = None if model.decoder is None else model.decoder.predict(features)
    for key, prediction in space.flatten(decoded, partial=True).items():
        discrete = isinstance(space.leaves[key], Discrete)
        values[space.label(key)] = prediction.mode if discrete else prediction.mean
    if model.reward is not None:
        values["reward"] = model.reward.predict(features).mean
    return values
