"""Time and memory of loading recorded episodes into a replay on disk (Linux only).

The largest case needs twice `--gigabytes` of room in `--directory`. With `--video`, it times a
LeRobot dataset instead, beside bare decoding and, if that is installed, LeRobot's own reader.
"""

import argparse
import importlib.util
import json
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import worldnets as wn

STEPS, FRAME = 200, (96, 96, 3)


def episode(shape, dtype):
    rng = np.random.default_rng(0)
    obs = rng.integers(256, size=(STEPS, *shape)).astype(dtype)
    return {"observations": obs, "actions": rng.random((STEPS, 6), "f"), "rewards": np.ones(STEPS)}


def write_demos(folder, count, arrays):
    import h5py

    with h5py.File(folder / "demos.hdf5", "w") as file:
        for number in range(count):
            file.create_group(f"data/demo_{number}").update(arrays)


def write_flat(folder, count, arrays):
    import h5py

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


def write_zarr(folder, count, arrays):
    import zarr

    group = zarr.open_group(folder / "replay.zarr", mode="w", zarr_format=2)
    group.create_array("meta/episode_ends", data=STEPS * np.arange(1, count + 1))
    for key, value in arrays.items():
        sizes = {"shape": (count * STEPS, *value.shape[1:]), "chunks": (161, *value.shape[1:])}
        whole = group.create_array(f"data/{key}", dtype=value.dtype, **sizes)
        for start in range(0, count * STEPS, STEPS):
            whole[start : start + STEPS] = value


def write_lerobot(folder, count, arrays):
    """v2.1, in which every episode has a table and a video of its own."""
    import av
    import pyarrow.parquet

    (folder / "meta").mkdir()
    columns, features = {"action": arrays["actions"], "next.reward": arrays["rewards"]}, {}
    if arrays["observations"].ndim == 2:
        columns["observation.state"] = arrays["observations"]
    else:
        features["observation.image"] = {"dtype": "video"}
        with av.open(folder / "video.mp4", "w") as file:
            stream = file.add_stream("libx264", 10, height=FRAME[0], width=FRAME[1])
            for frame in [*map(av.VideoFrame.from_ndarray, arrays["observations"]), None]:
                file.mux(stream.encode(frame))
    table = pyarrow.table({key: value.tolist() for key, value in columns.items()})
    for number in range(count):
        pyarrow.parquet.write_table(table, folder / f"{number}.parquet")
    lines = (json.dumps({"episode_index": number, "length": STEPS}) for number in range(count))
    (folder / "meta/episodes.jsonl").write_text("\n".join(lines))
    info = {"codebase_version": "v2.1", "fps": 10, "features": features}
    info |= {"data_path": "{episode_index}.parquet", "video_path": "video.mp4"}
    (folder / "meta/info.json").write_text(json.dumps(info))


def cpu_seconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def load(folder, directory=None):
    source = wn.replay.EpisodeFolder(folder, alignment="after")
    source.to_replay(directory=directory, progress=False)


def measure_here(folder):
    wn.replay.EpisodeFolder(folder, alignment="after", episodes=[0])  # imports are not timed
    seconds = cpu_seconds(load, folder, folder)
    return seconds, int(
        re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    ) / 1e3


def measure(write, count, arrays, directory):
    """Seconds of CPU, and the peak resident memory of a whole new process in MB."""
    with tempfile.TemporaryDirectory(dir=directory) as folder:
        write(Path(folder), count, arrays)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(measure_here, folder).result()


def decode(folder, to_rgb):
    import av

    for path in sorted(folder.glob("videos/**/*.mp4")):
        with av.open(str(path)) as file:
            for frame in file.decode(video=0):
                if to_rgb:
                    frame.to_ndarray(format="rgb24")


def read_with_lerobot(folder):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    dataset = LeRobotDataset("local/local", folder, video_backend="pyav")
    for index in range(len(dataset)):
        dataset[index]


def compare_video(folder, rounds):
    contenders = {
        "worldnets": lambda: load(folder),
        "av, to RGB": lambda: decode(folder, True),
        "av, decoding only": lambda: decode(folder, False),
    }
    if importlib.util.find_spec("lerobot"):
        contenders["LeRobot"] = lambda: read_with_lerobot(folder)
    times = [[cpu_seconds(run) for run in contenders.values()] for _ in range(rounds + 1)]
    for name, seconds in zip(contenders, np.median(times[1:], 0), strict=True):
        print(f"{name}: {seconds:.3f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--directory", default=".")
    parser.add_argument("--video", type=Path, help="the folder of a LeRobot dataset")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.video:
        return compare_video(args.video, args.rounds)
    states, frames = episode((17,), "f"), episode(FRAME, "u1")
    large = round(args.gigabytes * 1e9 / frames["observations"].nbytes)
    for write in (write_demos, write_flat, write_files, write_one_file, write_zarr, write_lerobot):
        usual, tenfold = (measure(write, n, states, args.directory)[0] for n in (500, 5000))
        seconds, peak = measure(write, large, frames, args.directory)
        print(
            f"{write.__name__[6:]}: 500 episodes {usual:.2f} s, 5,000 {tenfold:.2f} s; "
            f"{args.gigabytes:g} GB {seconds:.0f} s, {peak:.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
