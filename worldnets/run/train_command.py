"""`worldnets train`: an agent in an environment."""

import time
from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from worldnets.agents.agent import Agent, agent_class
from worldnets.core.model import Model
from worldnets.core.registry import paper_settings
from worldnets.evaluation import diagnose, evaluate, plots
from worldnets.fast import accelerate
from worldnets.io import load
from worldnets.layers.base import keeping_random_state
from worldnets.replay import SequenceReplay
from worldnets.run import pages, setup, sources
from worldnets.run.benchmarks import BENCHMARKS, flags_of
from worldnets.run.environments import episode_length, make_vector_env, observed_env
from worldnets.run.folder import REPLAY, newest
from worldnets.run.journal import Journal, replay_name
from worldnets.run.loops import play, train
from worldnets.run.team import Team
from worldnets.training.recipe import AgentRecipe

_DEFAULTS = {"env": "CartPole-v1", "pixels": False, "repeat": 1, "episodes": 10, "benchmark": None}
_DEFAULTS |= {
    "evaluation": "mode",
    "evaluate_every": None,
    "continuation": True,
    "agent_changes": {},
}


def run(given: Mapping[str, Any], team: Team) -> bool:
    """Whether it came to its end."""
    started, model = time.monotonic(), given.get("model", "dreamer_v3")
    defaults = _DEFAULTS | (paper_settings(model) if given.get("paper") else {})
    defaults |= flags_of(given["benchmark"], model) if "benchmark" in given else {}
    path = setup.choose_folder(given, given.get("env", _DEFAULTS["env"]), "dreamer_v3")
    args = setup.resolve(given, defaults, path)
    make = _maker(args)
    fresh = None if args.resume and newest(path) else _new_agent(args, make)
    with setup.opened(given, defaults, path, team) as (args, folder):
        saved = newest(path) if args.resume else None
        agent = load(path) if saved or fresh is None else fresh
        recipe = setup.with_flags(agent.recipe, args)
        if not 2 <= recipe.length <= recipe.capacity // recipe.envs:
            raise ValueError(
                f"--length must be from 2 to --capacity / --envs, got {recipe.length}."
            )
        envs = make_vector_env(make, recipe.envs, recipe.frame_stack)
        optimizer = accelerate(agent.to(args.device), args.accelerate).make_optimizer(recipe=recipe)
        replay = _replay(args, recipe, agent, envs, saved and saved[1], path, team)
        learn = setup.make_learner(args, agent, optimizer, team)
        journal = Journal(
            folder,
            agent,
            optimizer,
            replay,
            keeps_replay=True,
            save_every=args.save_every,
            team=team,
        )
        journal.start(saved and saved[0], args.seed)
        if team.leads:
            folder.write_settings(setup.settings_of(args, recipe))
        for env in envs.envs:  # Crafter's score is over all of training
            if hasattr(env.unwrapped, "achievements"):
                vars(env.unwrapped)["achievements"] = journal.kept.setdefault("achievements", [])

        def check(done: float) -> None:
            is_due = (
                args.evaluate_every
                and journal.steps % args.evaluate_every < recipe.envs * team.size
            )
            if is_due and done < 1:
                _evaluate(args, make, agent, recipe, journal)

        journal.on_step = check
        with closing(journal), closing(envs):
            with journal.running():
                seed = args.seed * team.size + team.rank
                train(
                    agent,
                    envs,
                    replay,
                    recipe,
                    optimizer=optimizer,
                    progress=journal,
                    learn=learn,
                    seed=seed,
                )
            print(
                f"Saved {journal.steps:,} steps and {journal.updates:,} updates in {path}",
                flush=True,
            )
            if journal.stopped or not team.leads:
                print(f"Continue with: --resume --logdir {path}")
                return not journal.stopped
            returns, scores = _evaluate(args, make, agent, recipe, journal)
        result = (
            f"Mean return {returns.mean():.1f} over {args.episodes} episodes: {returns.round(1)}"
        )
        results = [result, *(f"{name}: {x:.4g}" for name, x in scores.items())]
        _write(args, recipe, agent, journal, results)
    print(*results, sep="\n")
    print(f"Took {time.monotonic() - started:.0f} s, and {time.process_time():.0f} s of CPU time")
    return True


def _maker(args: Namespace) -> Callable[[], gym.Env]:
    if args.benchmark is None:
        return partial(observed_env, args.env, args.repeat, args.pixels)
    if args.pixels:
        raise ValueError("A benchmark says what is observed, so leave out --pixels.")
    return partial(BENCHMARKS[args.benchmark].make, args.env, args.repeat)


def _new_agent(args: Namespace, make: Callable[[], gym.Env]) -> Agent:
    """The one that the model's recipe names."""

    def build(frame_stack: int) -> Model:
        with closing(make_vector_env(make, 1, frame_stack)) as envs:
            spaces = envs.single_observation_space, envs.single_action_space
        return setup.build_model(
            args, *spaces, AgentRecipe, {"conditions": args.conditions}, **hints
        )

    is_control = (args.benchmark or "").startswith("dmc")
    length = (
        -(-1000 // args.repeat)
        if is_control
        else None
        if args.benchmark
        else episode_length(args.env, args.repeat)
    )
    hints = {"continuation": args.continuation, "episode_length": length}
    model = build(1)
    recipe, own = setup.with_flags(model.agent_recipe, args), model.agent_recipe
    if recipe.frame_stack > 1:  # only a model can tell that it wants stacked frames
        model = build(recipe.frame_stack)
    fields = "backprop", "centred", "entropy_weight", "saturation_weight", "stochastic"
    names = (x for x in fields if getattr(recipe, x) != getattr(own, x))
    return agent_class(recipe)(
        model, **args.agent_changes, **{x: getattr(recipe, x) for x in names}
    )


def _replay(
    args: Namespace,
    recipe: AgentRecipe,
    agent: Agent,
    envs: Any,
    save: Path | None,
    path: Path,
    team: Team,
) -> SequenceReplay:
    """This rank's. A large one lies on disk, in the run's folder."""
    # An episode's first observation takes a place too.
    capacity = min(recipe.capacity, 2 * (recipe.steps + recipe.envs * recipe.length))
    spaces, extras = (envs.single_observation_space, envs.single_action_space), agent.stored_specs
    needed = SequenceReplay.required_bytes(*spaces, capacity, extras=extras)
    directory = path if sources.is_large(needed * team.size) else None
    if save is None:
        return SequenceReplay(
            *spaces,
            capacity,
            recipe.envs,
            directory,
            args.seed,
            extras=extras,
            online=recipe.online,
        )
    count = len(list(save.glob(f"{REPLAY}*")))  # a rank that has joined copies another's
    return SequenceReplay.load(save / replay_name(team.rank % count), directory, capacity=capacity)


def _evaluate(
    args: Namespace,
    make: Callable[[], gym.Env],
    agent: Agent,
    recipe: AgentRecipe,
    journal: Journal,
) -> tuple[np.ndarray, dict[str, float]]:
    """The returns of fresh episodes, and the benchmark's own scores."""
    accelerate(agent, False)  # compiling for this many environments would not repay itself
    with (
        closing(make_vector_env(make, args.episodes, recipe.frame_stack)) as envs,
        keeping_random_state(agent),
    ):
        seed = 2**31 + args.seed * args.episodes
        returns = play(agent, envs, sample=args.evaluation == "sample", seed=seed)
    accelerate(agent, args.accelerate)
    scores = {}
    if args.benchmark:
        scores = BENCHMARKS[args.benchmark].scores(
            args.env, returns, journal.kept.get("achievements", ())
        )
    journal.write(
        {"evaluation_return": returns.mean(), "frames": journal.steps * args.repeat} | scores
    )
    return returns, scores


def _write(
    args: Namespace, recipe: AgentRecipe, agent: Agent, journal: Journal, results: list[str]
) -> None:
    folder, replay = journal.folder.path, journal.replay
    curves = {"Return of each training episode": journal.series("episode_return")}
    curves |= {"Mean return of each evaluation": journal.series("evaluation_return")}
    caption = f"A step is {args.repeat} of the simulator's frames."
    pictures = [plots.history(curves, args.env, caption, "agent steps")]
    pictures[0].save(folder / "curve.png")
    table: object = "The episodes are too short to predict."
    if replay._episodes()[2].max() > 1:
        window = sources.window(sources.Data(replay, replay, True, True, True), 5, 15)
        table = report = evaluate(accelerate(agent.model, False), replay, *window, 32, probe=False)
        results = results + [f"On its own replay: {x.text}" for x in diagnose(report)]
        key = next((key for key in report.errors if key.startswith("obs")), None)
        pictures.append(report.draw(key, title="On its own replay", animated=bool(report.quality)))
    pages.write_page(
        folder,
        f"{args.model} in {args.env}",
        results,
        table,
        pictures,
        setup.settings_of(args, recipe),
    )
