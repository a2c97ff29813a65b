"""Time a controller's step in `pets` beside a plain planner, and count the deadlines that it meets.

The plain planner is the cross-entropy method around an `nn.Sequential` of the same size.
"""

import argparse
import time

import numpy as np
import torch
from families import milliseconds
from timing import hardware, warm_allocator
from torch import nn

import worldnets as wn

STATE, ACTION, WIDTH = 6, 2, 192
HORIZON, CANDIDATES, ITERATIONS = 15, 200, 4
DEADLINE = 0.05


def plain_planner():
    hidden = [x for _ in range(2) for x in (nn.Linear(WIDTH, WIDTH), nn.SiLU())]
    first, last = nn.Linear(2 * STATE + ACTION, WIDTH), nn.Linear(WIDTH, STATE)
    network = nn.Sequential(first, nn.SiLU(), *hidden, last)

    @torch.no_grad()
    def search(obs, goal):
        mean, std = torch.zeros(HORIZON, 1, ACTION), 1
        for _ in range(ITERATIONS):
            plans = (mean + std * torch.randn(HORIZON, CANDIDATES, ACTION)).clamp(-1, 1)
            now, change, cost = obs.expand(CANDIDATES, -1), torch.zeros(CANDIDATES, STATE), 0
            for actions in plans:
                change = network(torch.cat((now, change, actions), -1))
                now = now + change
                cost = cost + (now - goal).norm(dim=-1)
            std, mean = torch.std_mean(plans[:, cost.argsort()[:20]], 1, keepdim=True)
        return mean[0, 0]

    return search


def walks():
    """Episodes whose actions are positions."""
    steps = np.random.default_rng(0).normal(0, 0.02, (20, 40, STATE + ACTION)).astype(np.float32)
    episodes = [{"obs": x[:, :STATE], "prev_action": x[:, STATE:]} for x in steps.cumsum(1)]
    return wn.replay.from_episodes(episodes)


def pets(data, **changes):
    heads = {"reward": False, "continuation": False}
    spaces = data.obs_space, data.action_space
    return wn.create_model("pets", *spaces, data=data, **heads, **changes).eval()


def race(rounds):
    data, plain, (obs, goal) = walks(), plain_planner(), torch.randn(2, STATE)

    def ours(accelerated, **search):
        model = wn.accelerate(pets(data, members=1, width=WIDTH), accelerated)
        sizes = {"horizon": HORIZON, "candidates": CANDIDATES, "iterations": ITERATIONS}
        controller = wn.Controller(wn.ICEM(model, **sizes, **search))
        controller(obs, True, goal)
        return lambda: controller(obs, False, goal)

    jobs = {
        "plain": lambda: plain(obs, goal),
        "default": ours(False, decay=1),
        "accelerated": ours(True, decay=1),
        "accelerated, with ICEM's decay": ours(True),
    }
    times = milliseconds(jobs, "cpu", rounds)
    for name, each in times.items():
        print(f"{name:32} {each:6.1f} ms {times['plain'] / each:5.2f}x")


def deadlines(steps):
    controller, met = wn.Controller(pets(walks()), deadline=DEADLINE), 0
    for step, (obs, goal) in enumerate(torch.randn(steps, 2, STATE)):
        began = time.perf_counter()
        controller(obs, step % 50 == 0, goal)
        met += time.perf_counter() - began <= DEADLINE
    candidates = controller.planner.candidates
    print(f"{met} of {steps} steps took at most {DEADLINE} s; {candidates} candidates remain.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--steps", type=int, default=1000, help="with a deadline")
    args = parser.parse_args()
    warm_allocator()
    torch.set_num_threads(1)
    print(hardware("cpu"))
    race(args.rounds)
    deadlines(args.steps)
