"""Replay speed beside SheepRL's sequential buffer, cost against size, and memory against data.

Needs the `peers` extra, and about 1.5 GiB of memory. The memory figure needs Linux.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from worldnets.replay import HindsightReplay, SequenceReplay
from worldnets.spaces import Discrete, Image, Vector

BATCH, LENGTH, ENVS, EPISODE = 16, 64, 16, 50
FRAME, ACTION = Image((64, 64, 3)), Discrete(6)


def race(contenders, rounds, calls):
    """Median seconds per call. Contenders take turns, so that all meet the same disturbances."""
    times = {name: [] for name in contenders}
    for turn in range(rounds + 1):
        for name in list(contenders)[:: 1 if turn % 2 else -1]:
            started = time.perf_counter()
            for _ in range(calls):
                contenders[name]()
            times[name].append((time.perf_counter() - started) / calls)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def row(obs, step):
    phase = np.full(ENVS, step % EPISODE)
    return {
        "obs": obs,
        "prev_action": np.zeros(ENVS, np.int64),
        "reward": np.zeros(ENVS, np.float32),
        "is_first": phase == 0,
        "is_last": phase == EPISODE - 1,
        "is_terminal": np.zeros(ENVS, bool),
    }


def fill(replay, obs):
    rows = [row(obs, step) for step in range(EPISODE)]
    for step in range(replay.capacity // ENVS + EPISODE):  # past the seam
        replay.add(**rows[step % EPISODE])
    return replay


def frames():
    return np.random.default_rng(0).integers(256, size=(ENVS, *FRAME.shape), dtype=np.uint8)


def against_sheeprl(capacity, rounds):
    from sheeprl.data.buffers import SequentialReplayBuffer

    obs = frames()
    ours = fill(SequenceReplay(FRAME, ACTION, capacity, ENVS, seed=0), obs)
    theirs = SequentialReplayBuffer(capacity // ENVS, ENVS, obs_keys=("obs",), seed=0)
    for step in range(capacity // ENVS + EPISODE):
        theirs.add(
            {k: v[None] if v.ndim > 1 else v[None, :, None] for k, v in row(obs, step).items()}
        )
    times = race(
        {
            "worldnets sample": lambda: ours.sample(BATCH, LENGTH),
            "SheepRL sample (NumPy)": lambda: theirs.sample(BATCH, sequence_length=LENGTH),
            "SheepRL sample_tensors": lambda: theirs.sample_tensors(
                BATCH, sequence_length=LENGTH, from_numpy=True
            ),
        },
        rounds,
        calls=5,
    )
    print(f"{BATCH} x {LENGTH} frames of 64x64x3 from {capacity:,} steps")
    for name, seconds in times.items():
        ratio = seconds / times["worldnets sample"]
        print(f"  {name:26} {seconds * 1e3:7.2f} ms  {ratio:5.2f}x our time")


def against_size(small, large, rounds):
    def distance(achieved, desired, info):
        return -np.abs(achieved - desired).sum(-1)

    goals = {"observation": Vector((26,)), "achieved_goal": Vector(3), "desired_goal": Vector(3)}
    vector = np.ones((ENVS, 32), np.float32)
    goal_obs = {key: vector[:, : spec.width] for key, spec in goals.items()}
    print(f"Vector observations: {small:,} steps against {large:,}")
    for kind, space, obs, options in (
        (SequenceReplay, Vector((32,)), vector, {}),
        (HindsightReplay, goals, goal_obs, {"compute_reward": distance}),
    ):
        replays = [fill(kind(space, ACTION, n, ENVS, **options), obs) for n in (small, large)]
        new = row(obs, 1)
        jobs = {"sample": lambda replay: replay.sample(BATCH, LENGTH)}
        if kind is HindsightReplay:
            jobs["sample_transitions"] = lambda replay: replay.sample_transitions(256)
        jobs["add"] = lambda replay, new=new: replay.add(**new)
        for name, job in jobs.items():
            contenders = {i: lambda r=r, job=job: job(r) for i, r in enumerate(replays)}
            first, second = race(contenders, rounds, calls=20).values()
            print(
                f"  {kind.__name__ + '.' + name:36} {first * 1e6:6.0f} us  {second * 1e6:6.0f} us"
                f"  {second / first:5.2f}x"
            )


def saving_again(capacity):
    """The seconds of a save after a thousand new steps, over those of the first."""
    obs = np.zeros((ENVS, 256), np.float32)
    replay, times = fill(SequenceReplay(Vector(256), ACTION, capacity, ENVS), obs), []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            started = time.perf_counter()
            replay.save(folder)
            times.append(time.perf_counter() - started)
            for step in range(1024 // ENVS):
                replay.add(**row(obs, step))
    print(
        f"Saving {capacity:,} steps: {times[0]:.2f} s, and then {times[1] / times[0]:.3f} of that"
    )


def peak_resident_bytes():
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status["VmHWM"].split()[0])


def against_raw_data(capacity):
    obs = frames()
    before = peak_resident_bytes()
    replay = fill(SequenceReplay(FRAME, ACTION, capacity, ENVS), obs)
    for _ in range(20):
        replay.sample(BATCH, LENGTH)
    used = peak_resident_bytes() - before
    raw = sum(value.nbytes for value in row(obs, 0).values()) * (capacity // ENVS)
    print(f"Peak memory while filling and sampling {capacity:,} frames")
    print(f"  {used / 2**20:,.0f} MiB for {raw / 2**20:,.0f} MiB of data  {used / raw:.3f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=50_000, help="capacity of the image buffers")
    parser.add_argument("--steps", type=int, default=1_000_000, help="the larger vector capacity")
    parser.add_argument("--rounds", type=int, default=60)
    args = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} thread(s)")
    against_sheeprl(args.frames, args.rounds)
    against_size(args.steps // 10, args.steps, args.rounds)
    saving_again(args.steps)
    if Path("/proc/self/status").exists():  # in a fresh process, whose peak is still low
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=against_raw_data, args=(2 * args.frames,))
        process.start()
        process.join()
        raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
