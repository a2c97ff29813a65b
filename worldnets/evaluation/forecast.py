"""What a model reconstructs of some windows, and what it predicts from their first steps."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from worldnets.dreamer4 import Dreamer4
from worldnets.dynamics import Filtered, State
from worldnets.dynamics.state import map_tensors
from worldnets.layers.base import evaluating, placement
from worldnets.spaces import Discrete, Schema, Vector
from worldnets.spaces.batch import Batch
from worldnets.spaces.specs import Spec
from worldnets.spaces.values import as_tensor
from worldnets.world_model import WorldModel

Forecaster = WorldModel | Dreamer4
Reading = dict[str, Tensor]  # one value `(B, T, ...)` for each name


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
    model: Forecaster, batch: Batch, context: int, plans: Iterable[object], seed: int = 0
) -> dict[str, Forecast]:
    """By the names of `out.losses`. Each plan is the actions `(B, H, ...)` after the context."""
    space = model.obs_space
    truth: dict[str, tuple[Spec, Tensor]] = {}
    with evaluating(model):
        if isinstance(model, Dreamer4):
            readings = _by_denoising(model, batch, context, plans, seed)
        else:
            readings, truth = _by_filtering(model, batch, context, plans)
    obs, _ = space.tensors(batch["obs"], placement(model)[0])
    truth |= {space.label(key): (space.leaves[key], x) for key, x in obs.items()}
    return {
        name: Forecast(*truth[name], values, [each[name] for each in readings[1:]])
        for name, values in readings[0].items()
    }


def _by_filtering(
    model: WorldModel, batch: Batch, context: int, plans: Iterable[object]
) -> tuple[list[Reading], dict[str, tuple[Spec, Tensor]]]:
    """The reconstruction and then each dream, and the truth of all that is no observation."""
    device, every = model._placement()[0], slice(None)
    embed = model._embed(
        model.obs_space.unflatten(model.obs_space.tensors(batch["obs"], device)[0])
    )
    filtered: list[Filtered] = []
    for steps in [slice(context), slice(context, None)][: 1 + (embed.shape[1] > context)]:
        actions = cut(model.action_space, batch["prev_action"], every, steps)
        rows = embed[:, steps], actions, batch["is_first"][:, steps]
        state = filtered[-1].last if filtered else None
        filtered.append(model.dynamics.filter(*rows, state, sample=False))
    seen = map_tensors(lambda *parts: torch.cat(parts, 1), *(part.states for part in filtered))
    dreams = [model.dynamics.imagine(filtered[0].last, plan, sample=False) for plan in plans]
    readings = [_read(model, states) for states in (seen, *dreams)]
    truth: dict[str, tuple[Spec, Tensor]] = {
        "dynamics": (Vector(seen.stoch.shape[-1:]), seen.stoch.float())
    }
    if model.reward is not None:
        truth["reward"] = Vector(()), as_tensor(batch["reward"], device)
    return readings, truth


def _read(model: WorldModel, states: State) -> Reading:
    features = states.features
    decoded = None if model.decoder is None else model.decoder.predict(features)
    values = _point_values(model.obs_space, decoded)
    if model.reward is not None:
        values["reward"] = model.reward.predict(features).mean
    if model.decoder is None or model.config.objective != "reconstruction":
        # With no decoder to go by, dreams are held against the latents that the model infers.
        values["dynamics"] = states.stoch.float()
    return values


def _by_denoising(
    model: Dreamer4, batch: Batch, context: int, plans: Iterable[object], seed: int
) -> list[Reading]:
    """The reconstruction and then each dream. All dreams share their noise."""
    tokenizer, dynamics, first = model.tokenizer, model.dynamics, batch["is_first"]
    latents, _ = tokenizer.encode(batch["obs"], first)
    generator = torch.Generator(latents.device).manual_seed(seed)
    actions = cut(model.action_space, batch["prev_action"], slice(None), slice(context))
    start = dynamics.observe(latents[:, :context], actions, first[:, :context], sample=False)
    _, decoder_start = tokenizer.decode(latents[:, :context], first[:, :context])
    decoded = [tokenizer.decode(latents, first)[0]]
    for plan in plans:
        steps = min(4, dynamics.max_steps)
        dream, _ = dynamics.imagine(start, plan, steps, sample=False)
        decoded.append(tokenizer.decode(dream, None, decoder_start)[0])
    return [_point_values(model.obs_space, each) for each in decoded]


def _point_values(space: Schema, predictions: object) -> Reading:
    return {
        space.label(key): x.mode if isinstance(space.leaves[key], Discrete) else x.mean
        for key, x in space.flatten(predictions, partial=True).items()
    }
