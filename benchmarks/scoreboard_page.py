"""The scoreboard's tables and picture, from its CSV file. Each shows the models that have run."""

import csv
import re
import statistics
from pathlib import Path
from typing import NamedTuple

import worldnets as wn

TABLE = Path(__file__).resolve().parent / "scoreboard.csv"
FIELDS = ["task", "model", "seed", "figure", "value", "commit", "cpu"]
GENERATED = re.compile(r"(?<=<!-- scoreboard -->\n).*(?=<!-- end -->)", re.DOTALL)


class Column(NamedTuple):
    title: str
    figure: str
    style: str


class Board(NamedTuple):
    """The picture shows its first column."""

    title: str
    better: str
    columns: list[Column]
    baseline: str | None = None
    trivial: str | float = "random"  # the baseline's score, or the figure that holds it
    floor: float = 0  # where its bars start


ERROR, PSNR = Column("Error", "frames", ".2f"), Column("PSNR, dB", "psnr", ".1f")
SHUFFLED, GOALS = Column("Shuffled", "shuffled", ".1f"), Column("Reached", "planning", ".0%")
RETURN, CPU = Column("Return", "return", ".0f"), Column("CPU, s", "cpu_seconds", ",.0f")
COSTS = [
    Column("Update, ms", "update_ms", ",.0f"),
    Column("Search, ms", "plan_ms", ",.0f"),
    Column("Parameters", "parameters", ",.0f"),
    Column("Peak MiB", "peak_mib", ",.0f"),
]
BOARDS = {
    "robot": Board("A robot's camera", "lower", [ERROR, PSNR, CPU], "Trivial", 1),
    "pusht": Board("PushT's frames", "lower", [ERROR, PSNR, CPU], "Trivial", 1),
    "goals": Board("PushT's goals", "higher", [GOALS, CPU], "Random"),
    "rooms": Board("Two rooms", "lower", [ERROR, SHUFFLED, GOALS, CPU], "Trivial", 1),
    "memory": Board("Memory", "higher", [Column("Delay", "delay", ".0f")]),
    "swing-up": Board("Pendulum", "higher", [RETURN, CPU], "Random", floor=-1600),
    "cartpole": Board("CartPole", "higher", [RETURN, CPU], "Random"),
    "cost": Board("Cost", "lower", COSTS),
}


def read(path):
    lines = path.read_text("utf-8").splitlines() if path.exists() else []
    return list(csv.DictReader(lines))


def values(rows, **cell):
    return [float(row["value"]) for row in rows if cell.items() <= row.items()]


def entries(rows, task):
    """For each model that has run, and then the baseline: each column's values."""
    board = BOARDS[task]
    found = {
        model: [values(rows, task=task, model=model, figure=x.figure) for x in board.columns]
        for model in wn.list_models()
        if values(rows, task=task, model=model)
    }
    if found and board.baseline:
        is_named = isinstance(board.trivial, str)
        scores = values(rows, task=task, figure=board.trivial) if is_named else [board.trivial]
        found[board.baseline] = [[statistics.mean(scores)], *[[]] * (len(board.columns) - 1)]
    return found


def text(found, column):
    """The mean, and the range of several seeds."""
    if not found:
        return ""
    mean, low, high = (format(f(found), column.style) for f in (statistics.mean, min, max))
    return (
        f"{mean} ({low} to {high})"
        if len(found) > 1 and column not in (CPU, PSNR, SHUFFLED)
        else mean
    )


def markdown(rows):
    lines = []
    for task, board in BOARDS.items():
        if found := entries(rows, task):
            lines += ["", f"| {board.title} | {' | '.join(x.title for x in board.columns)} |"]
            lines += ["|---" * (1 + len(board.columns)) + "|"]
        for name, cells in found.items():
            label = name if name == board.baseline else f"`{name}`"
            lines += [f"| {label} | {' | '.join(map(text, cells, board.columns))} |"]
    hours = sum(values(rows, figure="cpu_seconds")) / 3600
    cpus = " and ".join(sorted({row["cpu"] for row in rows}))
    return "\n".join([*lines, "", f"These runs took {hours:.1f} hours on one core of {cpus}.\n\n"])


def draw_board(axes, board, found):
    column, left = board.columns[0], board.floor
    width = (max(x for cells in found.values() for x in cells[0]) - left) or 1
    for place, (name, (scores, *_)) in enumerate(found.items()):
        mean, low, high = statistics.mean(scores), min(scores), max(scores)
        colour = "#0969da" if board.better == "higher" else "#bc4c00"
        axes.barh(place, mean - left, 0.7, left, color="gray" if name == board.baseline else colour)
        axes.plot([low, high], [place] * 2, "k|-", linewidth=1, markersize=4 * (len(scores) > 1))
        axes.text(high + 0.04 * width, place, format(mean, column.style), va="center")
    axes.set(xticks=[], xlim=(left, left + 1.3 * width), ylim=(max(len(found), 6) - 0.5, -0.5))
    axes.set_yticks(range(len(found)), found)
    axes.set_title(f"{board.title}\n{column.title}: {board.better} is better", loc="left", size=10)
    axes.tick_params(length=0)


def draw(rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(14, 6), layout="constrained")
    figure.suptitle("Tiny models with default settings. Lines span the seeds.", size=11)
    grid = figure.subplots(2, len(BOARDS) // 2, height_ratios=(2, 3)).flat
    for axes, (task, board) in zip(grid, BOARDS.items(), strict=True):
        axes.spines[:].set_visible(False)
        axes.set_visible(bool(found := entries(rows, task)))
        if found:
            draw_board(axes, board, found)
    figure.savefig(path, dpi=100)


def publish(rows, docs):
    page = docs / "results.md"
    page.write_text(GENERATED.sub(lambda _: markdown(rows), page.read_text("utf-8")), "utf-8")
    draw(rows, docs / "pictures" / "scoreboard.png")
