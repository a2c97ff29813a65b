"""The scoreboard's tasks. Each takes a model's name, a seed and a folder, and gives its figures.

Run as a program, it does one of them on one thread: TASK MODEL SEED FOLDER.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path

import families
import numpy as np
import torch
from scoreboard_page import applies

from worldnets.evaluation.goals import random_actions
from worldnets.run import cli
from worldnets.run.environments import make_env
from worldnets.run.folder import has_save, read_metrics

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
import memory
import two_rooms

DELAYS, RECALLED = (4, 8, 16, 32, 64, 128), 0.9


def command(arguments, model, seed, folder):
    """With default settings. A run that was cut short goes on."""
    flags = ["--model", model, "--seed", seed, "--logdir", folder, *["--resume"] * has_save(folder)]
    if status := cli.run([str(x) for x in (*arguments, *flags)]):
        sys.exit(status)


def record(folder):
    """The datasets that all models share: 200 episodes of random play each."""
    if not (folder / "rooms.npz").exists():
        record_pendulum(folder / "pendulum.npz")
        two_rooms.record(folder / "rooms.npz", 200, 0)


def record_pendulum(path):
    """The demo's frames and rewards, and the true state for the probe."""
    env, steps = make_env("pendulum-pixels"), []
    actions = random_actions(env, hold=5, seed=0)
    for episode in range(200):
        frame, action, reward = env.reset(seed=episode)[0], np.zeros(1, np.float32), 0.0
        for t in range(41):
            steps.append((frame, env.unwrapped._get_obs(), action, reward, t == 0))
            frame, reward, *_ = env.step(action := next(actions))
    names = "obs/image", "obs/state", "prev_action", "reward", "is_first"
    np.savez_compressed(path, **dict(zip(names, zip(*steps, strict=True), strict=True)))


def predict(data, frames, flags, model, seed, folder):
    command(["fit", folder.parent / data, "--horizon", 8, *flags], model, seed, folder)
    figures = {}
    if errors := json.loads((folder / "report.json").read_text()).get(frames):
        mean = {kind: np.mean(each) for kind, each in errors.items()}
        figures["frames"] = mean["prediction"] / min(mean["last_value"], mean["mean_value"])
        figures["shuffled"] = mean["shuffled_actions"] / mean["prediction"]
    if probe := json.loads((folder / "embedding.json").read_text())["probes"].get("obs/state"):
        figures["probe"] = probe["prediction"]
    return figures


def rooms(model, seed, folder):
    figures = predict("rooms.npz", "obs", [], model, seed, folder)
    if not applies("goals", model):
        return figures
    two_rooms.reach(folder, 50, seed)
    return figures | json.loads((folder / "goals.json").read_text())


def remember(model, seed, folder):
    """The longest delay before the first that it fails."""
    longest = 0
    for delay in DELAYS:
        if memory.trial(model, delay, seed)[0] < RECALLED:
            break
        longest = delay
    return {"delay": longest}


def control(arguments, model, seed, folder):
    command(["train", *arguments.split()], model, seed, folder)
    return {"return": read_metrics(folder)[-1]["evaluation_return"]}


HIDDEN = ["--hide", "state"]
TASKS = {
    "pendulum": partial(predict, "pendulum.npz", "obs/image", HIDDEN),
    "pusht": partial(predict, "pusht.zarr", "obs/img", ["--keys", "img", "state", *HIDDEN]),
    "memory": remember,
    "rooms": rooms,
    "cartpole": partial(control, "CartPole-v1 --steps 24000"),
    "swing-up": partial(control, "Pendulum-v1 --steps 8000"),
    "balance": partial(control, "dm_control/cartpole-balance-v0 --repeat 2 --steps 8000"),
    "cost": lambda model, seed, folder: families.cost(model),
}

if __name__ == "__main__":
    task, model, seed, folder = sys.argv[1:]
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    figures = TASKS[task](model, int(seed), Path(folder))
    print(f"\n{json.dumps(figures | {'cpu_seconds': time.process_time()})}")
