"""The two loops, to call or to copy: one fits a model to a replay, and one trains an agent."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from worldnets.agents import Agent
from worldnets.core.model import Model
from worldnets.layers.base import evaluating
from worldnets.replay import Precomputing, Recorder, SequenceReplay
from worldnets.run.learner import Learn, learner
from worldnets.run.progress import Progress
from worldnets.training.ranks import is_distributed
from worldnets.training.recipe import AgentRecipe, Recipe

_LOG_EVERY = 50  # updates; reading a metric makes a GPU wait


def fit(
    model: Model,
    replay: SequenceReplay,
    recipe: Recipe | None = None,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    progress: Progress | None = None,
    learn: Learn | None = None,
    cache: Path | None = None,
) -> None:
    """Train `model` on windows of `replay`, by `recipe` or else by its own.

    `learn` replaces `learner(model, optimizer)`, and `cache` is the folder of `Precomputing`.
    """
    recipe, progress = recipe or model.recipe, progress or Progress()
    optimizer = optimizer or recipe.make_optimizer(model)
    if model.data is None:
        model.data = model._profile(replay)
    learn = learn or learner(model.train(), optimizer)
    windows = Precomputing(replay, model.precompute, cache)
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
    With several ranks, the steps count over all, and each update takes a batch from each.
    """
    ranks = torch.distributed.get_world_size() if is_distributed() else 1
    recipe, progress = recipe or agent.recipe, progress or Progress()
    optimizer = optimizer or agent.make_optimizer(recipe=recipe)
    learn, device = learn or learner(agent.train(), optimizer), agent.model.placement[0]
    recorder, state, returns = Recorder(envs, replay), None, np.zeros(envs.num_envs)
    keeps_states = bool(agent.stored_specs)
    recorder.reset(seed=seed * envs.num_envs + progress.steps)
    envs.action_space.seed(seed + progress.steps)
    for done in progress.until(recipe.steps, "step"):
        set_rate(optimizer, recipe.rate(done), recipe.rate(done, recipe.model_schedule))
        due = recipe.updates_due(progress.steps // ranks)
        while progress.updates < due and not progress.stopped:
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

        if progress.steps // ranks < recipe.random_steps:
            action, extras = envs.action_space.sample(), None
        else:
            action, state = agent.act(recorder.obs, recorder.prev_action, recorder.is_first, state)
            extras = agent.model.store(state) if keeps_states else None
        _, reward, terminated, truncated, _ = recorder.step(action, extras=extras)
        progress.steps, returns = progress.steps + ranks * envs.num_envs, returns + reward
        for i in np.flatnonzero(terminated | truncated):
            progress.write({"episode_return": returns[i]})
            returns[i] = 0


def set_rate(
    optimizer: torch.optim.Optimizer, factor: float, of_model: float | None = None
) -> None:
    """Each group's rate becomes `factor` times its first; or `of_model` times, for a model's."""
    for group in optimizer.param_groups:
        own = of_model if of_model is not None and group.get("is_model") else factor
        group["lr"] = own * group.setdefault("initial_lr", group["lr"])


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
