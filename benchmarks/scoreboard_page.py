"""The scoreboard's tables and picture, from its CSV file."""

import csv
import math
import re
import statistics
from pathlib import Path
from typing import NamedTuple

import worldnets as wn

TABLE = Path(__file__).resolve().parent / "scoreboard.csv"
FIELDS = ["task", "model", "seed", "figure", "value", "commit", "cpu"]
OLDER = {"dreamer_v1", "dreamer_v2", "dreamer_v3_2023"}
NO_REWARDS = {"lewm", "dino_wm"}
GENERATED = re.compile(r"(?<=<!-- scoreboard -->\n).*(?=<!-- end -->)", re.DOTALL)


class Column(NamedTuple):
    title: str
    task: str
    figure: str
    style: str
    better: str | None = None  # "lower" or "higher", if the picture shows it
    floor: float = 0  # where its bars start
    ceiling: float = math.inf  # where they are cut off

    def applies(self, model):
        return applies("goals" if self.figure == "planning" else self.task, model)


GROUPS = {
    "Prediction": [
        Column("Pendulum, probe", "pendulum", "probe", ".2f", "lower", ceiling=1),
        Column("PushT, probe", "pusht", "probe", ".2f", "lower", ceiling=1),
        Column("Pendulum, frames", "pendulum", "frames", ".2f"),
        Column("Shuffled", "pendulum", "shuffled", ".1f"),
        Column("Two rooms, frames", "rooms", "frames", ".2f"),
        Column("Shuffled", "rooms", "shuffled", ".1f"),
    ],
    "Memory, goals and control": [
        Column("Longest delay", "memory", "delay", ".0f", "higher"),
        Column("Goals reached", "rooms", "planning", ".0%", "higher"),
        Column("CartPole", "cartpole", "return", ".0f", "higher"),
        Column("Pendulum swing-up", "swing-up", "return", ".0f", "higher", floor=-1600),
        Column("Cartpole balance", "balance", "return", ".0f", "higher"),
    ],
    "Cost": [
        Column("Parameters", "cost", "parameters", ",.0f"),
        Column("Update, ms", "cost", "update_ms", ",.0f", "lower"),
        Column("Planning step, ms", "cost", "plan_ms", ",.0f", "lower"),
        Column("Peak MiB", "cost", "peak_mib", ",.0f"),
    ],
}


def applies(task, model):
    """The older Dreamers only predict, pets has no camera, and "rooms" holds "goals"."""
    if model == "pets":
        return task in ("cartpole", "swing-up", "balance", "cost")
    if model in ("flow", "diamond") and task in ("memory", "cartpole", "swing-up", "balance"):
        return False
    if task in ("pendulum", "pusht", "rooms", "cost") or (task == "goals" and model not in OLDER):
        return True
    return model not in OLDER | NO_REWARDS and (task, model) != ("memory", "tdmpc2")


def read(path):
    lines = path.read_text("utf-8").splitlines() if path.exists() else []
    return list(csv.DictReader(lines))


def values(rows, model, column):
    cell = {"task": column.task, "model": model, "figure": column.figure}
    return [float(row["value"]) for row in rows if cell.items() <= row.items()]


def absence(rows, model, column):
    """Why a cell has no figure."""
    has_run = values(rows, model, column._replace(figure="cpu_seconds"))
    return "n/a" if has_run or not column.applies(model) else "not run"


def text(rows, model, column):
    """The mean, and the range of several seeds."""
    if not (found := values(rows, model, column)):
        return absence(rows, model, column)
    mean, low, high = (format(f(found), column.style) for f in (statistics.mean, min, max))
    return f"{mean} ({low} to {high})" if len(found) > 1 else mean


def markdown(rows):
    lines = []
    for group, columns in GROUPS.items():
        lines += ["", f"| {group} | {' | '.join(x.title for x in columns)} |"]
        lines += ["|---" * (1 + len(columns)) + "|"]
        for model in wn.list_models():
            if any(x.applies(model) for x in columns):
                lines += [f"| `{model}` | {' | '.join(text(rows, model, x) for x in columns)} |"]
    hours = sum(float(row["value"]) for row in rows if row["figure"] == "cpu_seconds") / 3600
    cpus = " and ".join(sorted({row["cpu"] for row in rows}))
    return "\n".join([*lines, "", f"These runs took {hours:.1f} hours on one core of {cpus}.\n\n"])


def draw(rows, path):
    from matplotlib.figure import Figure

    models, columns = wn.list_models(), [x for each in GROUPS.values() for x in each if x.better]
    figure = Figure(figsize=(15, 1.3 + 0.3 * len(models)), layout="constrained")
    figure.suptitle("Tiny models with default settings. Lines span the seeds.", size=11)
    for axes, column in zip(figure.subplots(1, len(columns), sharey=True), columns, strict=True):
        every = [x for model in models for x in values(rows, model, column)] or [1]
        left, colour = column.floor, "#0969da" if column.better == "higher" else "#bc4c00"
        width = (min(max(every), column.ceiling) - left) or 1
        for place, model in enumerate(models):
            if not (found := values(rows, model, column)):
                axes.text(left, place, absence(rows, model, column), va="center", color="gray")
                continue
            mean = statistics.mean(found)
            bar, low, high = (min(x, column.ceiling) for x in (mean, min(found), max(found)))
            axes.barh(place, bar - left, 0.7, left, color=colour, alpha=0.75)
            axes.plot([low, high], [place] * 2, "k|-", linewidth=1, markersize=3 * (len(found) > 1))
            axes.text(high + 0.08 * width, place, format(mean, column.style), va="center")
        axes.set(xticks=[], xlim=(left, left + 1.6 * width), ylim=(len(models) - 0.5, -0.5))
        axes.set_yticks(range(len(models)), models)
        axes.set_title(f"{column.title}\n{column.better} is better", loc="left", size=10)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=100)


def publish(rows, docs):
    page = docs / "results.md"
    page.write_text(GENERATED.sub(lambda _: markdown(rows), page.read_text("utf-8")), "utf-8")
    draw(rows, docs / "pictures" / "scoreboard.png")
