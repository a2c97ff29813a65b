"""Reach goals that are given as pictures, with a model that has seen only random play.

python examples/two_rooms.py record rooms.npz
worldnets fit rooms.npz --model lewm --logdir outputs/rooms
python examples/two_rooms.py reach outputs/rooms
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch

import worldnets as wn
from worldnets.evaluation.goals import random_actions
from worldnets.run.two_rooms import TwoRooms


def record(path, episodes, seed):
    """One `.npz` file of random episodes. Each time step has the action that led to it."""
    env, steps = TwoRooms(), []
    actions = random_actions(env, hold=5, seed=seed)
    for episode in range(episodes):
        frame, _ = env.reset(seed=seed * episodes + episode)
        steps.append((frame, np.zeros(2, np.float32), True))
        for action in (next(actions) for _ in range(env.length)):
            steps.append((env.step(action)[0], action, False))
    frames, prev_actions, starts = map(np.array, zip(*steps, strict=True))
    np.savez_compressed(path, obs=frames, prev_action=prev_actions, is_first=starts)


def reach(folder, goals, seed):
    model = wn.accelerate(wn.load(folder))
    planner = wn.CEM(model, horizon=8, candidates=100, elites=10, iterations=3)
    controller = wn.planning.Controller(planner, replan=2)
    report = wn.evaluation.reach_goals(
        controller, TwoRooms, TwoRooms.reached, goals=goals, seed=seed
    )
    print(report)
    report.draw().save(folder / "goals.gif")
    rates = {"planning": report.success, "random": report.random_success}
    (folder / "goals.json").write_text(json.dumps(rates))
    return rates


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("job", choices=["record", "reach"])
    parser.add_argument("path", type=Path, help="the file to write, or the run's folder")
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--goals", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.job == "record":
        record(args.path, args.episodes, args.seed)
    else:
        reach(args.path, args.goals, args.seed)


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    main()
