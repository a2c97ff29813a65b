"""What a model reconstructs of some windows, and what it predicts from their first steps."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from worldnets._base.states import at_time
from worldnets.core.model import Model
from worldnets.layers.base import evaluating
from worldnets.spaces import Discrete, Vector
from worldnets.spaces.batch import Batch
from worldnets.spaces.specs import Spec
from worldnets.spaces.values import as_tensor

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


@torch.no_grad()
def forecast(
    model: Model, batch: Batch, context: int, plans: Iterable[object]
) -> tuple[dict[str, Forecast], list[Tensor]]:
    """By the names of `out.losses`; and the features, inferred and then under each plan.

    Each plan is the actions `(B, H, ...)` after the context.
    """
    space, (device, _) = model.obs_space, model.placement
    batch = model.read(batch)
    steps = (batch["obs"], batch["prev_action"], batch["is_first"])
    length = batch["is_first"].shape[1]
    with evaluating(model):
        start = model.observe(*at_time(steps, slice(context)), sample=False)
        seen = [start]
        if length > context:
            later = at_time(steps, slice(context, None))
            seen.append(model.observe(*later, start.last, sample=False))
        features = torch.cat([part.features for part in seen], 1)
        inferred, dreams, all_features = _read(model, features), [], [features]
        for plan in plans:
            actions = model.action_space.unflatten(model.action_space.tensors(plan, device)[0])
            ahead = model.imagine(start.last, actions, sample=False)
            all_features.append(ahead.features)
            dreams.append(_read(model, ahead.features))
            if ahead.reward is not None:
                dreams[-1]["reward"] = ahead.reward
        if dreams and "reward" in dreams[0]:
            rewards = [part.reward for part in seen if part.reward is not None]
            inferred["reward"] = torch.cat(rewards, 1) if rewards else _next_rewards(model, steps)
    truth = {space.label(k): (space.leaves[k], x) for k, x in space.flatten(steps[0]).items()}
    if "reward" in inferred:
        truth["reward"] = Vector(()), as_tensor(batch["reward"], device)
    if "dynamics" in inferred:
        inferred["dynamics"] = latents = inferred.pop("dynamics")  # last in a report
        truth["dynamics"] = Vector(latents.shape[-1:]), latents
    return {
        name: Forecast(*truth[name], values, [each[name] for each in dreams])
        for name, values in inferred.items()
    }, all_features


def _next_rewards(model: Model, steps: tuple[object, object, Tensor]) -> Tensor:
    """`(B, T)`: each reward as predicted one step before, for a model that infers none."""
    state, rewards = None, [torch.zeros_like(steps[2][:, :1], dtype=torch.float32)]
    for t in range(1, steps[2].shape[1]):
        state = model.step(*at_time(steps, t - 1), state, sample=False)
        action = at_time(steps[1], slice(t, t + 1))
        rewards.append(torch.as_tensor(model.imagine(state, action, sample=False).reward))
    return torch.cat(rewards, 1)


def _read(model: Model, features: Tensor) -> Reading:
    space, values = model.obs_space, {}
    for key, x in space.flatten(model.decode(features), partial=True).items():
        values[space.label(key)] = x.mode if isinstance(space.leaves[key], Discrete) else x.mean
    if not model.reconstructs:
        # With no decoder to go by, dreams are held against the latents that the model infers.
        values["dynamics"] = model.latent(features).float()
    return values
