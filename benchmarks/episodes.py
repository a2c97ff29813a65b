"""Time and anonymous memory of loading recorded episodes into a replay on disk (Linux only).

The largest case needs twice `--gigabytes` of room in `--directory`.
"""

import argparse
import re
import tempfile
import threading
import time
from pathlib import Path

import h5py
import numpy as np

import worldnets as wn

STEPS, FRAME = 200, (84, 84, 3)


def episode(shape, dtype):
    rng = np.random.default_rng(0)
    obs = rng.integers(256, size=(STEPS, *shape)).astype(dtype)
    return {"observations": obs, "actions": rng.random((STEPS, 6), "f"), "rewards": np.ones(STEPS)}


def write_demos(folder, count, arrays):
    with h5py.File(folder / "demos.hdf5", "w") as file:
        for number in range(count):
            file.create_group(f"data/demo_{number}").update(arrays)


def write_flat(folder, count, arrays):
    with h5py.File(folder / "flat.hdf5", "w") as file:
        for key, value in (arrays | {"terminals": np.arange(STEPS) == STEPS - 1}).items():
            whole = file.create_dataset(key, (count * STEPS, *value.shape[1:]), value.dtype)
            for start in range(0, len(whole), STEPS):
                whole[start : start + STEPS] = value


def write_files(folder, count, arrays):
    for number in range(count):
        np.savez(folder / f"{number}.npz", **arrays)


def write_one_file(folder, count, arrays):
    arrays = arrays | {"episode_starts": np.arange(STEPS) == 0}
    np.savez(folder / "all.npz", **{k: np.concatenate([v] * count) for k, v in arrays.items()})


def anonymous_megabytes():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def measure(write, count, arrays, directory):
    """Seconds of CPU, and the peak of the whole process's anonymous memory in MB."""
    peaks, done = [0], threading.Event()

    def watch():
        while not done.wait(0.005):
            peaks.append(anonymous_megabytes())

    with tempfile.TemporaryDirectory(dir=directory) as folder:
        write(Path(folder), count, arrays)
        threading.Thread(target=watch, daemon=True).start()
        start = time.thread_time()
        source = wn.replay.EpisodeFolder(folder, alignment="after")
        source.to_replay(directory=folder, progress=False)
        done.set()
        return time.thread_time() - start, max(peaks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--directory", default=".")
    args = parser.parse_args()
    states, frames = episode((17,), "f"), episode(FRAME, "u1")
    large = round(args.gigabytes * 1e9 / frames["observations"].nbytes)
    for write in (write_demos, write_flat, write_files, write_one_file):
        usual, tenfold = (measure(write, n, states, args.directory)[0] for n in (500, 5000))
        seconds, peak = measure(write, large, frames, args.directory)
        print(
            f"{write.__name__[6:]}: 500 episodes {usual:.2f} s, 5,000 {tenfold:.2f} s; "
            f"{args.gigabytes:g} GB {seconds:.0f} s, {peak:.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
