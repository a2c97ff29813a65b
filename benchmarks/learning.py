"""Rerun the learning curves of docs/agent.md, and draw them from the CSV files in `curves/`."""

import argparse
import csv
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

ROOT = Path(__file__).resolve().parents[1]
CURVES = ROOT / "benchmarks" / "curves"
POINTS = 25  # of a curve, each the mean return of the episodes that ended in its span


class Experiment(NamedTuple):
    arguments: str
    seeds: tuple[int, ...] = (0,)


STEADY = "--envs 4 --train-ratio 32 --lr 1e-3 --schedule constant"
CONTROL = f"--repeat 2 {STEADY}"
GRID = "minigrid:MiniGrid-Empty-Random-6x6-v0 --pixels --train-ratio 16 --schedule constant"
EXPERIMENTS = {
    "walker-stand": Experiment(
        f"dm_control/walker-stand-v0 {CONTROL} --compile --steps 200000", (0, 1, 2)
    ),
    "cartpole-balance": Experiment(f"dm_control/cartpole-balance-v0 {CONTROL} --steps 20000"),
    "minatar-breakout": Experiment(f"MinAtar/Breakout-v1 {STEADY} --steps 60000"),
    "minigrid-pixels": Experiment(f"{GRID} --steps 12064"),
    "cartpole": Experiment("CartPole-v1"),
    "cartpole-transformer": Experiment(
        "CartPole-v1 --preset transformer --length 32 --batch 16 --train-ratio 32 --steps 40000",
        (0, 1),
    ),
    "cartpole-state-space": Experiment(
        "CartPole-v1 --preset state_space --train-ratio 16 --lr 1e-3 --steps 32000", (0, 1)
    ),
}


def train(name, seed, folder):
    """A run that the folder already holds is continued."""
    command = [sys.executable, ROOT / "examples/dreamer_agent.py", "--logdir", folder]
    fresh = [*EXPERIMENTS[name].arguments.split(), "--seed", str(seed)]
    subprocess.run(
        command + (["--resume"] if (folder / "checkpoint.pt").exists() else fresh), check=True
    )


def read_curve(folder):
    """Rows of the last step of a span, its episodes, and their mean and deviation."""
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    episodes = [(x["step"], x["episode_return"]) for x in records if "episode_return" in x]
    steps, returns = np.array(episodes).T
    spans = np.ceil(steps / steps[-1] * POINTS)
    for inside in (spans == span for span in np.unique(spans)):
        found = returns[inside]
        yield int(steps[inside][-1]), len(found), round(found.mean(), 2), round(found.std(), 2)


def write_curves(name, folders):
    with (CURVES / f"{name}.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["seed", "step", "episodes", "mean", "deviation"])
        for seed, folder in folders.items():
            writer.writerows([seed, *row] for row in read_curve(folder))


def draw(path):
    names = [name for name in EXPERIMENTS if (CURVES / f"{name}.csv").exists()]
    rows, columns = -(-len(names) // 4), min(len(names), 4)
    figure = Figure(figsize=(3.2 * columns, 0.4 + 2.6 * rows), layout="constrained")
    figure.supxlabel(
        "Agent steps. Lines are means, and bands one deviation over episodes.", size=10
    )
    figure.supylabel("Training return", size=10)
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, place)
        table = np.loadtxt(CURVES / f"{name}.csv", delimiter=",", skiprows=1)
        for seed in np.unique(table[:, 0]):
            _, steps, _, mean, deviation = table[table[:, 0] == seed].T
            axes.plot(steps, mean, label=f"seed {seed:.0f}")
            axes.fill_between(steps, mean - deviation, mean + deviation, alpha=0.2)
        axes.set_title(name, loc="left", size=10, weight="bold")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize=8)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"to rerun, of {', '.join(EXPERIMENTS)}; none only draws")
    add("--runs", type=Path, default=Path("outputs/learning"), help="the folder of the runs")
    add("--picture", type=Path, default=ROOT / "docs/pictures/agent.png")
    args = parser.parse_args()
    if unknown := set(args.names) - set(EXPERIMENTS):
        parser.error(f"choose from {list(EXPERIMENTS)}; got {sorted(unknown)}")
    for name in args.names:
        folders = {seed: args.runs / f"{name}-{seed}" for seed in EXPERIMENTS[name].seeds}
        for seed, folder in folders.items():
            train(name, seed, folder)
        write_curves(name, folders)
    draw(args.picture)


if __name__ == "__main__":
    main()
