"""How the time and memory of a training step grow with the length, for each kind of dynamics.

A step is the forward and the backward pass, on 64 numbers and 6 continuous actions per row. It runs
on one thread and is timed in CPU seconds, so that other work on the machine matters less.
"""

import argparse
import itertools
import os
import sys
import time
from functools import partial

import torch
from speed import WARM_ALLOCATOR, peak_bytes

import worldnets as wn

PRESETS = "dreamer_v3", "transformer", "state_space"
OBS, ACTIONS = wn.spaces.Vector((64,)), wn.spaces.Vector((6,), low=-1, high=1)


def train_step(model, batch):
    model(batch).loss.backward()
    model.zero_grad()


def cpu_seconds(job):
    start = time.process_time()
    job()
    return time.process_time() - start


def measure(model, batch_size, lengths, rounds):
    """For each length: the least seconds of `rounds`, and the peak bytes of live tensors."""
    jobs = []
    for length in lengths:
        batch = model.example_batch(batch_size, length)
        batch["obs"], batch["prev_action"] = batch["obs"].normal_(), batch["prev_action"].uniform_()
        jobs.append(partial(train_step, model, batch))
    jobs[0]()  # builds whatever is built on first use
    turns = [[cpu_seconds(job) for job in jobs] for _ in range(rounds)]
    return list(map(min, zip(*turns, strict=True))), [peak_bytes(job, "cpu") for job in jobs]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--presets", nargs="+", choices=PRESETS, default=PRESETS)
    add(
        "--paths", nargs="+", choices=["default", "accelerated"], default=["default", "accelerated"]
    )
    add("--size", default="1m", help="of the presets")
    add("--batch", type=int, default=4)
    add("--lengths", nargs="+", type=int, default=[64, 256, 1024])
    add("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)

    print(f"{'preset':12} {'path':12} length       ms  per row  peak MiB  KiB per row")
    for preset, path in itertools.product(args.presets, args.paths):
        model = wn.WorldModel(OBS, ACTIONS, getattr(wn.presets, preset)(args.size))
        wn.accelerate(model, path == "accelerated")
        figures = measure(model, args.batch, args.lengths, args.rounds)
        for length, seconds, peak in zip(args.lengths, *figures, strict=True):
            ms, rows = 1e3 * seconds, args.batch * length
            cells = f"{ms:8,.0f} {ms / rows:8.3f} {peak / 2**20:9,.1f} {peak / 2**10 / rows:12.1f}"
            print(f"{preset:12} {path:12} {length:6} {cells}", flush=True)


if __name__ == "__main__":
    if not WARM_ALLOCATOR.keys() <= os.environ.keys():  # glibc reads them only as a process starts
        os.execve(sys.executable, [sys.executable, *sys.argv], WARM_ALLOCATOR | dict(os.environ))
    main()
