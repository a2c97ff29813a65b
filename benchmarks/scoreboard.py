"""Run each task's models with default settings, and publish the table.

Each figure goes into scoreboard.csv at once, and what that file holds is not run again: delete rows
to repeat them.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import scoreboard_page
from scoreboard_page import FIELDS, TABLE, read
from scoreboard_tasks import MODELS, TASKS, sources
from timing import WARM_ALLOCATOR, cpu_name

import worldnets as wn
from worldnets._base.files import atomic_path

HERE = Path(__file__).resolve().parent
SEEDS = 1, 2, 3  # choose defaults on others
QUICK = 300  # CPU seconds, under which a run gets every seed
_writing = threading.Lock()


def measure(task, model, seed, runs, table):
    """The CPU seconds of that run, which happens now unless the table has it."""
    cell = {"task": task, "model": model, "seed": str(seed)}
    for row in read(table):
        if cell.items() <= row.items() and row["figure"] == "cpu_seconds":
            return float(row["value"])
    folder = runs / f"{task}-{model}-{seed}"
    print("Running", folder.name, flush=True)
    describe = ["git", "-C", HERE, "describe", "--always", "--exclude=*"]
    origin = {"commit": subprocess.check_output(describe, text=True).strip(), "cpu": cpu_name()}
    program = [sys.executable, HERE / "scoreboard_tasks.py", *cell.values(), folder]
    with open(log := folder.with_suffix(".log"), "wb") as file:
        options = {"stdout": file, "stderr": file, "env": os.environ | WARM_ALLOCATOR}
        if subprocess.run(program, **options).returncode:
            raise RuntimeError(f"{folder.name} failed; see {log}")
    figures = json.loads(log.read_text("utf-8").splitlines()[-1])
    found = [cell | origin | {"figure": k, "value": f"{x:.7g}"} for k, x in figures.items()]
    with _writing, atomic_path(table) as path, path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, FIELDS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(sorted(read(table) + found, key=lambda row: [row[k] for k in FIELDS]))
    return figures["cpu_seconds"]


def fill(task, model, runs, table, every_seed):
    seconds = measure(task, model, SEEDS[0], runs, table)
    for seed in SEEDS[1:] if task != "cost" and (seconds < QUICK or every_seed) else ():
        measure(task, model, seed, runs, table)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--tasks", nargs="*", choices=TASKS, default=list(TASKS), help="none only draws")
    add("--models", nargs="+", choices=wn.list_models(), help="in place of each task's own")
    add("--robot", type=Path, help="a LeRobot dataset; without it that task is left")
    add("--pusht", type=Path, help="Diffusion Policy's PushT zarr; without it its tasks are left")
    add("--every-seed", action="store_true", help="for the long runs too")
    add("--jobs", type=int, default=1, help="runs at once; costs are always timed alone")
    add("--runs", type=Path, default=Path("outputs/scoreboard"), help="their folder")
    add("--table", type=Path, default=TABLE)
    add("--docs", type=Path, default=HERE.parent / "docs", help="has results.md and pictures/")
    args = parser.parse_args(argv)
    args.runs.mkdir(parents=True, exist_ok=True)
    for name, path in ("robot", args.robot), ("pusht.zarr", args.pusht):
        if path and not (args.runs / name).exists():
            (args.runs / name).symlink_to(path.resolve(strict=True))
    needs = {"robot": args.robot, "pusht": args.pusht, "goals": args.pusht}
    for task in (tasks := [task for task in args.tasks if needs.get(task, True)]):
        sources(task, args.runs)
    cells = [(task, model) for task in tasks for model in args.models or MODELS[task]]
    failures, options = [], (args.runs, args.table, args.every_seed)
    for is_timed, jobs in (False, args.jobs), (True, 1):
        with ThreadPoolExecutor(jobs) as pool:
            work = [pool.submit(fill, *x, *options) for x in cells if (x[0] == "cost") == is_timed]
        failures += [str(error) for each in work if (error := each.exception())]
    scoreboard_page.publish(read(args.table), args.docs)
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
