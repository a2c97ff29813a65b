"""Judge a policy without a simulator: in closed loop in a model, from recorded starts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from worldnets._base.states import State, add_time_axis, at_time, expand, features_of, stack
from worldnets.core.model import Draw, Model
from worldnets.distributions.policy import clip_to
from worldnets.evaluation.windows import Windows
from worldnets.layers.base import as_size, evaluating, unwrap
from worldnets.replay import SequenceReplay
from worldnets.spaces import Discrete, Vector
from worldnets.spaces.values import as_tensor, common_lead


@dataclass(frozen=True, repr=False)
class PolicyReport:
    """What `wn.evaluate_policy` returns, for `(starts, horizon)` steps."""

    obs: Any
    """The predicted observation after each step, raw, if the model has a decoder."""
    actions: Any
    rewards: Tensor | None
    """Each times the chance that the episode has lasted until then."""

    @property
    def returns(self) -> Tensor:
        """`(starts)`, undiscounted."""
        if self.rewards is None:
            raise ValueError("The model predicts no rewards; pass `reward=`, or read `obs`.")
        return self.rewards.sum(1)

    @property
    def mean(self) -> float:
        """Of the returns."""
        return float(self.returns.mean())

    def __float__(self) -> float:
        return self.mean

    def __repr__(self) -> str:
        if self.rewards is None:
            return "Rollouts without rewards."
        starts, horizon = self.rewards.shape
        return f"A mean return of {self.mean:.4g} in {horizon} steps, from {starts} starts."


@torch.no_grad()
def evaluate_policy(
    model: nn.Module,
    policy: Any,
    replay: SequenceReplay,
    horizon: int = 50,
    *,
    starts: int = 128,
    context: int = 1,
    reward: Callable[[Any, Any], Tensor] | None = None,
    sample: bool = False,
    seed: int = 0,
) -> PolicyReport:
    """Run `policy` in `model`, which answers each action with its predicted observation.

    Args:
        policy: From raw observations `(N, ...)`, as tensors, to raw actions; or an `Actor`, which
            reads the features. In a model with a stride, a single action is held through its block.
        replay: Its episodes' first `context` steps are the starts, the same for each `seed`.
        reward: In place of the model's: from `(N, ...)` observations and the actions that led to
            them, to `(N)`.
        sample: Draw each step, in place of taking its mode.
    """
    model = unwrap(model)
    if not isinstance(model, Model) or not isinstance(replay, SequenceReplay):
        raise TypeError(
            "wn.evaluate_policy takes a wn.Model, a policy and a SequenceReplay; got "
            f"{type(model).__name__} first and {type(replay).__name__} third."
        )
    windows = Windows(replay, as_size(context, "context"), np.random.default_rng(seed))
    batch, space = model.read(windows.openings(as_size(starts, "starts"))), model.obs_space
    draw = Draw(sample=sample, generator=torch.Generator(model.placement[0]).manual_seed(seed))
    obs, reach, steps = at_time(batch["obs"], -1), torch.ones_like(batch["is_first"][:, 0]), []
    held = {key: x for key, x in space.flatten(obs).items() if key in model.conditions}
    with evaluating(model):
        state = model.observe(batch["obs"], batch["prev_action"], batch["is_first"], **draw).last
        for _ in range(as_size(horizon, "horizon")):
            action = _action(model, policy, obs, state, starts)
            ahead = model.imagine(state, add_time_axis(action), **draw)
            state, decoded = ahead.last, model.decode_keys(ahead.features[:, 0], space.leaves)
            likeliest = {
                key: x.mode if isinstance(space.leaves[key], Discrete) else x.mean
                for key, x in decoded.items()
            }
            obs = space.unflatten(held | likeliest) if decoded else None
            gain = (
                at_time(ahead.reward, 0) if reward is None else torch.as_tensor(reward(obs, action))
            )
            steps.append((obs, action, None if gain is None else reach * gain))
            if ahead.alive is not None:
                reach = reach * (ahead.alive[:, 0] / model.learnt_discount).clamp(max=1)
    return PolicyReport(*stack(steps, 1))


def _action(model: Model, policy: Any, obs: Any, state: State, count: int) -> Any:
    if hasattr(policy, "predict") and hasattr(policy, "input_dim"):
        return policy.predict(features_of(state)).mode
    if obs is None:
        raise ValueError("The model decodes no observations; pass an Actor, or add a decoder.")
    space, device = model.action_space, model.placement[0]
    leaves = {key: as_tensor(x, device) for key, x in space.flatten(policy(obs)).items()}
    stride = model.data.stride if model.data else 1
    if stride > 1 and all(x.dim() == len(space.leaves[key].shape) for key, x in leaves.items()):
        leaves = expand(leaves, 1, stride)
    leaves, lead = space.tensors(space.unflatten(leaves))
    common_lead({"the starts": (count,), "The policy's action": lead})
    # As an environment would, since the model has never met an action beyond the bounds.
    vectors = {key: spec for key, spec in space.leaves.items() if isinstance(spec, Vector)}
    return space.unflatten(leaves | {key: clip_to(x, leaves[key]) for key, x in vectors.items()})
