"""The scoreboard's tasks. Each takes a model's name, a seed and a folder, and gives its figures.

Run as a program, it does one of them on one thread: TASK MODEL SEED FOLDER.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path

import families
import gymnasium
import numpy as np
import torch

import worldnets as wn
from worldnets.run import cli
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


def sources(task, runs):
    """Record what the task needs, once for all its models."""
    if task == "rooms" and not (runs / "rooms.npz").exists():
        two_rooms.record(runs / "rooms.npz", 200, 0)
    if task == "goals" and not (runs / "replays.npz").exists():
        import pusht

        pusht.record(
            pusht.demonstrations(runs / "pusht.zarr"), runs / "replays.npz", 2000, 1, False
        )


def predict(data, flags, model, seed, folder):
    """The first camera's error over the better trivial baseline's."""
    command(["fit", folder.parent / data, "--horizon", 8, *flags.split()], model, seed, folder)
    keys = json.loads((folder / "report.json").read_text()).values()
    mean = next({k: np.mean(x) for k, x in errors.items()} for errors in keys if "psnr" in errors)
    return {
        "frames": mean["prediction"] / min(mean["last_value"], mean["mean_value"]),
        "shuffled": mean["shuffled_actions"] / mean["prediction"],
        "psnr": mean["psnr"],
    }


def goals(model, seed, folder):
    import pusht

    command(["fit", folder.parent / "replays.npz"], model, seed, folder)
    fitting = time.process_time()
    figures = pusht.goals(pusht.demonstrations(folder.parent / "pusht.zarr"), folder, 50, 1, seed)
    return figures | {"fit_seconds": fitting}


def rooms(model, seed, folder):
    figures = predict("rooms.npz", "", model, seed, folder)
    return figures if model == "diamond" else figures | two_rooms.reach(folder, 50, seed)


def remember(model, seed, folder):
    """The longest delay before the first that it fails."""
    longest = 0
    for delay in DELAYS:
        if memory.trial(model, delay, seed)[0] < RECALLED:
            break
        longest = delay
    return {"delay": longest}


def control(name, steps, model, seed, folder):
    command(["train", name, "--steps", steps], model, seed, folder)
    return {"return": read_metrics(folder)[-1]["evaluation_return"], "random": random_return(name)}


def random_return(name, episodes=50):
    env, total = gymnasium.make(name), 0.0
    env.action_space.seed(0)
    for episode in range(episodes):
        env.reset(seed=episode)
        ends = ()
        while not any(ends):
            _, reward, *ends, _ = env.step(env.action_space.sample())
            total += float(reward)
    return total / episodes


SMALL = "--resize 48 --context 2"
TASKS = {
    "robot": partial(predict, "robot", f"--stride 5 {SMALL}"),
    "pusht": partial(predict, "pusht.zarr", f"--keys img {SMALL}"),
    "goals": goals,
    "rooms": rooms,
    "memory": remember,
    "swing-up": partial(control, "Pendulum-v1", 8000),
    "cartpole": partial(control, "CartPole-v1", 24000),
    "cost": lambda model, seed, folder: families.cost(model),
}
CORES = "dreamer_v3", "transformer", "state_space"
MODELS = {
    "robot": ("flow", "diamond", "dreamer_v3", "lewm"),
    "pusht": ("flow", "diamond", "dreamer_v3", "lewm"),
    "goals": ("pets", "tdmpc2", "dreamer_v3", "lewm"),
    "rooms": ("diamond", "dreamer_v3", "lewm"),
    "memory": CORES,
    "swing-up": (*CORES, "r2dreamer", "dreamer4", "tdmpc2", "pets"),
    "cartpole": (*CORES, "r2dreamer"),
    "cost": wn.list_models(),
}

if __name__ == "__main__":
    task, model, seed, folder = sys.argv[1:]
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    figures = TASKS[task](model, int(seed), Path(folder))
    print(f"\n{json.dumps(figures | {'cpu_seconds': time.process_time()})}")
