"""Whether a planner reaches goals that are given as observations."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from worldnets._base.states import map_tensors, select, stack
from worldnets.evaluation.picture import Picture, Scene
from worldnets.evaluation.report import draw_scene
from worldnets.evaluation.windows import Windows
from worldnets.layers.base import as_size
from worldnets.planning import Controller
from worldnets.replay import SequenceReplay
from worldnets.spaces import Image, Schema
from worldnets.spaces.values import as_tensor

Info = dict[str, Any]
Start = Callable[[], tuple[Any, Info]]
Restore = Callable[[Any, Any], tuple[Any, Info]]
Play = tuple[Start, Iterable[object]]  # and the actions that lead from it to a goal
_SHOWN, _ATTEMPTS = 4, 100


@dataclass(frozen=True, repr=False)
class GoalReport:
    """What `reach_goals` returns."""

    success: float
    """The fraction of goals that the planner reached."""
    random_success: float
    """That of random play, from the same starts and in as many steps."""
    goals: int
    _scene: Scene

    def draw(self) -> Picture:
        """A GIF of the first few attempts, beside their goals."""
        return draw_scene(self._scene, animated=True)

    def __repr__(self) -> str:
        return self._scene.caption


def reach_goals(
    controller: Controller,
    make_env: Callable[[], Any],
    reached: Callable[[Info, Info], bool],
    *,
    goals: int = 50,
    distance: int = 25,
    budget: int = 25,
    hold: int = 5,
    seed: int = 0,
    episodes: SequenceReplay | None = None,
    restore: Restore | None = None,
) -> GoalReport:
    """Plan toward the observations that random play, or a recorded episode, arrives at.

    Args:
        controller: Around the planner.
        make_env: Gives a Gymnasium environment, whose `reset(seed=)` repeats its start.
        reached: From a step's `info` and the goal's, whether it has arrived. A goal that counts as
            reached at the start is replaced.
        goals: How many. They are planned for as one batch.
        distance: The steps of random play that lead to a goal.
        budget: The steps allowed to reach it.
        hold: Random play repeats each action so many times.
        seed: Of the episodes and the search.
        episodes: Held-out ones, whose actions are played in place of random ones.
        restore: With `episodes`: `restore(env, obs)` puts the environment where a recorded
            observation has it, and gives what `reset` does.
    """
    if (episodes is None) != (restore is None):
        raise ValueError("`episodes` and `restore` go together; pass both, or neither.")
    envs = [make_env() for _ in range(as_size(goals, "goals"))]
    seeds = itertools.count(2**30 + seed * goals * _ATTEMPTS)
    space = controller.planner.model.obs_space
    distance, rng = as_size(distance, "distance"), np.random.default_rng(seed)
    if episodes is None or restore is None:
        plays: Callable[[Any], Iterator[Play]] = partial(_random_plays, seeds, distance, hold)
    else:
        plays = partial(
            _recorded_plays, Windows(episodes, -(-distance // episodes.stride) + 1, rng), restore
        )
    tasks = [_find_goal(env, plays(env), reached) for env in envs]
    wanted = _joined(space, [obs for _, obs, _ in tasks])
    generator = torch.Generator(controller.planner.model.placement[0]).manual_seed(seed)
    played = Schema(envs[0].action_space, "action", images=False)

    def planned(obs: object, step: int) -> list[object]:
        actions = played.flatten(controller(obs, [step == 0] * goals, wanted, generator=generator))
        return [
            played.unflatten({k: x[i].cpu().numpy() for k, x in actions.items()})
            for i in range(goals)
        ]

    players = [random_actions(env, hold, next(seeds)) for env in envs]
    policies = {"Planning": planned, "Random play": lambda obs, step: list(map(next, players))}
    key = max(space.leaves, key=lambda name: isinstance(space.leaves[name], Image))
    rates, frames = [], {}
    for label, policy in policies.items():
        observations = [start()[0] for start, _, _ in tasks]
        success, is_over, shown = np.zeros(goals, bool), np.zeros(goals, bool), []
        for step in range(as_size(budget, "budget")):
            actions = [] if is_over.all() else policy(_joined(space, observations), step)
            for i in np.flatnonzero(~is_over):
                observations[i], _, terminated, truncated, info = envs[i].step(actions[i])
                success[i] = reached(info, tasks[i][2])
                is_over[i] = success[i] or terminated or truncated
            shown.append(space.flatten(_joined(space, observations[:_SHOWN]))[key])
        rates.append(float(success.mean()))
        frames[label] = torch.stack(shown, 1).float()
    for env in envs:
        env.close()
    target = space.flatten(wanted)[key][:_SHOWN, None].float().expand_as(frames["Planning"])
    caption = f"Planning reaches {rates[0]:.0%} of {goals} goals, and random play {rates[1]:.0%}."
    scene = Scene(
        space.leaves[key], {"Goal": target, **frames}, {}, budget, "Reaching goals", caption
    )
    return GoalReport(rates[0], rates[1], goals, scene)


def random_actions(env: Any, hold: int, seed: int) -> Iterator[object]:
    """Draws from the environment's action space, each `hold` times."""
    env.action_space.seed(seed)
    while True:
        yield from [env.action_space.sample()] * as_size(hold, "hold")


def _random_plays(seeds: Iterator[int], distance: int, hold: int, env: Any) -> Iterator[Play]:
    for seed in seeds:
        yield (
            partial(env.reset, seed=seed),
            itertools.islice(random_actions(env, hold, seed), distance),
        )


def _recorded_plays(windows: Windows, restore: Restore, env: Any) -> Iterator[Play]:
    while True:
        window = map_tensors(lambda x: x[0].numpy(), windows.draw(1)[0])
        actions = select(window["prev_action"], slice(1, None))
        if windows.replay.stride > 1:
            actions = map_tensors(lambda x: x.reshape(-1, *x.shape[2:]), actions)
        count = (windows.length - 1) * windows.replay.stride
        yield (
            partial(restore, env, select(window["obs"], 0)),
            [select(actions, t) for t in range(count)],
        )


def _find_goal(
    env: Any, plays: Iterator[Play], reached: Callable[[Info, Info], bool]
) -> tuple[Start, object, Info]:
    """What leads to the start, and the goal's observation and info."""
    for start, actions in itertools.islice(plays, _ATTEMPTS):
        _, first = start()
        for action in actions:
            obs, _, terminated, truncated, info = env.step(action)
            if terminated or truncated:
                break
        if not reached(first, info):
            return start, obs, info
    raise ValueError(
        f"In {_ATTEMPTS} episodes, the steps never left the start. Raise `distance`, or make "
        "`reached` stricter."
    )


def _joined(space: Schema, observations: Sequence[object]) -> Any:
    leaves = [{key: as_tensor(x) for key, x in space.flatten(obs).items()} for obs in observations]
    return space.unflatten(stack(leaves, 0))
