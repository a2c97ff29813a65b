"""The two loops, to call or to copy: one fits a model to a replay, and one trains an agent."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldnets.agents import Agent
from worldnets.core.model import Model
from worldnets.layers.base import evaluating
from worldnets.replay import Precomputing, Recorder, SequenceReplay
from worldnets.run.progress import Progress
from worldnets.spaces.batch import Batch
from worldnets.training.recipe import AgentRecipe, Recipe

Learn = Callable[[Batch], tuple[dict[str, Tensor], dict[str, Tensor]]]

_LOG_EVERY = 50  # updates; reading a metric makes a GPU wait


def fit(
    model: Model,
    replay: SequenceReplay,
    recipe: Recipe | None = None,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    progress: Progress | None = None,
) -> None:
    """Train `model` on windows of `replay`, by `recipe` or else by its own."""
    recipe, progress = recipe or model.recipe, progress or Progress()
    optimizer = optimizer or recipe.make_optimizer(model)
    learn, windows = learner(model.train(), optimizer), Precomputing(replay, model.precompute)
    for done in progress.until(recipe.updates, "update"):
        set_rate(optimizer, recipe.rate(done))
        batch = windows.sample(
            recipe.batch_size, min(recipe.length, len(replay)), model.placement[0]
        )
        metrics, _ = learn(batch)
        progress.steps = progress.updates = progress.updates + 1
        if progress.updates % _LOG_EVERY == 1:
            progress.write(metrics)


def train(
    agent: Agent,
    envs: Any,
    replay: SequenceReplay,
    recipe: AgentRecipe | None = None,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    progress: Progress | None = None,
    learn: Learn | None = None,
    seed: int = 0,
) -> None:
    """Act in a Gymnasium vector environment, and learn from `replay` between the steps.

    Build the replay with `extras=agent.stored_specs`. `learn` replaces `learner(agent, optimizer)`.
    """
    recipe, progress = recipe or agent.recipe, progress or Progress()
    optimizer = optimizer or agent.make_optimizer(recipe=recipe)
    learn, device = learn or learner(agent.train(), optimizer), agent.model.placement[0]
    recorder, state, returns = Recorder(envs, replay), None, np.zeros(envs.num_envs)
    recorder.reset(seed=seed * envs.num_envs + progress.steps)
    envs.action_space.seed(seed + progress.steps)
    for done in progress.until(recipe.steps, "step"):
        set_rate(optimizer, recipe.rate(done))
        while progress.updates < recipe.updates_due(progress.steps) and not progress.stopped:
            batch = replay.sample(
                recipe.batch_size, recipe.length, device=device, first_extras=True
            )
            metrics, stored = learn(batch)
            agent.update_slow()
            if stored:
                replay.update(batch["index"][:, 1:], stored)
            progress.updates += 1
            if progress.updates % _LOG_EVERY == 1:
                progress.write(metrics)

        if progress.steps < recipe.random_steps:
            action, extras = envs.action_space.sample(), None
        else:
            action, state = agent.act(recorder.obs, recorder.prev_action, recorder.is_first, state)
            extras = agent.model.store(state)
        _, reward, terminated, truncated, _ = recorder.step(action, extras=extras)
        progress.steps, returns = progress.steps + envs.num_envs, returns + reward
        for i in np.flatnonzero(terminated | truncated):
            progress.write({"episode_return": returns[i]})
            returns[i] = 0


def learner(
    module: Model | Agent, optimizer: torch.optim.Optimizer, bfloat16: bool = False
) -> Learn:
    """One update: from a batch to its metrics, and the states for the replay to keep."""

    def learn(batch: Batch) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        with torch.autocast(batch["is_first"].device.type, torch.bfloat16, bfloat16):
            out = module(batch)
        optimizer.zero_grad()
        out.loss.backward()
        optimizer.step()
        losses = {f"loss/{k}": x for k, x in out.losses.items() if f"loss/{k}" not in out.metrics}
        metrics = {"loss": out.loss.detach(), **{k: x.detach().mean() for k, x in losses.items()}}
        skipped = {"skipped_updates": optimizer.skipped} if hasattr(optimizer, "skipped") else {}
        return metrics | out.metrics | skipped, out.details.get("stored", {})

    return learn


def set_rate(optimizer: torch.optim.Optimizer, factor: float) -> None:
    """Each group's rate becomes `factor` times the one that it began with."""
    for group in optimizer.param_groups:
        group["lr"] = factor * group.setdefault("initial_lr", group["lr"])


def play(agent: Agent, envs: Any, *, sample: bool = False, seed: int = 0) -> np.ndarray:
    """The return of one episode in each environment, without exploration."""
    recorder, state = Recorder(envs), None
    recorder.reset(seed=seed)
    returns, running = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    with evaluating(agent):
        while running.any():
            seen = recorder.obs, recorder.prev_action, recorder.is_first
            action, state = agent.act(*seen, state, sample=sample)
            _, reward, terminated, truncated, _ = recorder.step(action)
            returns += np.where(running, reward, 0)
            running &= ~(terminated | truncated)
    return returns
