"""`worldnets train`: an agent in an environment."""

import time
from argparse import Namespace
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from worldnets.agents import Agent
from worldnets.agents.agent import agent_class
from worldnets.core.registry import paper_settings
from worldnets.evaluation import plots
from worldnets.fast import accelerate
from worldnets.io import load
from worldnets.replay import SequenceReplay
from worldnets.run import setup
from worldnets.run.environments import episode_length, make_vector_env
from worldnets.run.folder import REPLAY, RunFolder, newest
from worldnets.run.journal import Journal
from worldnets.run.loops import learner, play, train
from worldnets.training.graphs import capture
from worldnets.training.recipe import AgentRecipe

_DEFAULTS = {
    "env": "CartPole-v1",
    "pixels": False,
    "repeat": 1,
    "episodes": 10,
    "evaluation": "mode",
}
_DEFAULTS |= {"compile": False, "capture": False, "bfloat16": False}


def run(given: Mapping[str, Any]) -> bool:
    """Whether it came to its end."""
    paper = paper_settings(given.get("model", "dreamer_v3")) if given.get("paper") else {}
    started, defaults = time.monotonic(), _DEFAULTS | paper
    path = setup.choose_folder(given, given.get("env", _DEFAULTS["env"]), "dreamer_v3")
    args = setup.resolve(given, defaults, path)
    saved = newest(path) if args.resume else None
    agent = load(path) if saved else _new_agent(args)
    with RunFolder(path) as folder:
        setup.resolve(given, defaults, path)  # again, now that no other process can start here
        if args.resume and (saved := newest(path)):
            agent = load(path)
        recipe = setup.with_flags(agent.recipe, args)
        if not 2 <= recipe.length <= recipe.capacity // recipe.envs:
            raise ValueError(
                f"--length must be from 2 to --capacity / --envs, got {recipe.length}."
            )
        options = args.pixels, args.repeat, recipe.frame_stack
        envs = make_vector_env(args.env, recipe.envs, *options)
        accelerate(agent.to(args.device), args.accelerate)
        optimizer = agent.make_optimizer(recipe=recipe)
        # An episode's first observation takes a place too.
        capacity = min(recipe.capacity, 2 * (recipe.steps + recipe.envs * recipe.length))
        if saved:
            replay = SequenceReplay.load(saved[1] / REPLAY, capacity=capacity)
        else:
            spaces = envs.single_observation_space, envs.single_action_space
            storage: Any = {
                "seed": args.seed,
                "extras": agent.stored_specs,
                "online": recipe.online,
            }
            replay = SequenceReplay(*spaces, capacity, recipe.envs, **storage)
        journal = Journal(
            folder, agent, optimizer, replay, keeps_replay=True, save_every=args.save_every
        )
        if saved:
            journal.restore(saved[0])
        folder.write_settings(setup.settings_of(args, recipe))

        if args.compile:
            agent.compile(fullgraph=True, dynamic=False)
        learn = learner(agent.train(), optimizer, args.bfloat16)
        learn = capture(learn, optimizer) if args.capture else learn
        with closing(journal), closing(envs):
            with journal.running():
                train(
                    agent,
                    envs,
                    replay,
                    recipe,
                    optimizer=optimizer,
                    progress=journal,
                    learn=learn,
                    seed=args.seed,
                )
            print(
                f"Saved {journal.steps:,} steps and {journal.updates:,} updates in {path}",
                flush=True,
            )
            curve = {"Return of each episode": journal.series("episode_return")}
            plots.history(curve, args.env, "Training episodes.", "agent steps").save(
                path / "curve.png"
            )
            if journal.stopped:
                print(f"Continue with: --resume --logdir {path}")
                return False

            accelerate(agent, False)  # compiling for this many environments would not repay itself
            with closing(make_vector_env(args.env, args.episodes, *options)) as fresh:
                seed = 2**31 + args.seed * args.episodes
                returns = play(agent, fresh, sample=args.evaluation == "sample", seed=seed)
            journal.write({"evaluation_return": returns.mean()})
    print(f"Mean return {returns.mean():.1f} over {args.episodes} episodes: {returns.round(1)}")
    print(f"Took {time.monotonic() - started:.0f} s, and {time.process_time():.0f} s of CPU time")
    return True


def _new_agent(args: Namespace) -> Agent:
    """The one that the model's recipe names."""
    hints = {"continuation": True, "episode_length": episode_length(args.env, args.repeat)}
    frame_stack = 1
    for _ in range(2):  # only a model can tell whether it wants stacked frames
        with closing(make_vector_env(args.env, 1, args.pixels, args.repeat, frame_stack)) as envs:
            spaces = envs.single_observation_space, envs.single_action_space
        model = setup.build_model(args, *spaces, AgentRecipe, **hints)
        recipe = setup.with_flags(model.agent_recipe, args)
        if recipe.frame_stack == frame_stack:
            break
        frame_stack = recipe.frame_stack
    return agent_class(recipe)(model)
