"""Adapt a model of one robot to another, for which there are only a few episodes.

The first robot is Gymnasium's pendulum. The second has two opposed muscles in place of a motor.
"""

import argparse
from dataclasses import replace

import gymnasium as gym
import numpy as np
import torch

import worldnets as wn
from worldnets.run import fit


def with_muscles(env):
    muscles = gym.spaces.Box(0, 1, (2,), np.float32)
    return gym.wrappers.TransformAction(env, lambda pull: 2 * np.diff(pull), muscles)


def record(env, episodes, seed):
    """Of 30 random actions each."""
    env = gym.wrappers.TimeLimit(env, 30)
    replay = wn.SequenceReplay(env.observation_space, env.action_space, 32 * episodes, seed=seed)
    recorder = wn.Recorder(env, replay)
    recorder.reset(seed=seed)
    env.action_space.seed(seed)
    for _ in range(30 * episodes):
        recorder.step(env.action_space.sample())
    return replay


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="dreamer_v3")
    parser.add_argument("--pretraining", type=int, default=1500, help="updates on the first robot")
    parser.add_argument("--updates", type=int, default=150, help="on the second")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)

    many = record(gym.make("Pendulum-v1"), 200, args.seed)
    few, held_out = (
        record(with_muscles(gym.make("Pendulum-v1")), count, args.seed + count) for count in (5, 40)
    )
    first = wn.create_model(args.model, many.obs_space, many.action_space)
    fit(first, many, replace(first.recipe, updates=args.pretraining))

    spaces = few.obs_space, few.action_space
    models = {"Adapted": first.adapt(*spaces), "Fresh": wn.create_model(args.model, *spaces)}
    for model in models.values():
        fit(model, few, replace(model.recipe, updates=args.updates))
    for name, model in models.items():
        ratio = wn.evaluate(model, held_out, context=5, horizon=10).ratio("obs")
        print(f"{name}: the error over the better trivial baseline's is {ratio:.3f}")


if __name__ == "__main__":
    main()
