"""HDF5 files in other projects' layouts. Step t of episode e has the code 10 e + t everywhere."""

import h5py
import numpy as np


def write_demos(path, count=5, steps=24, next_obs=True):
    """As robomimic's dataset_states_to_obs.py does, with the task solved for the last 3 steps."""
    with h5py.File(path, "w") as file:
        for number in range(count):
            demo, t = file.create_group(f"data/demo_{number}"), 10 * number + np.arange(steps + 1)
            frames = np.broadcast_to(t[:, None, None, None], (steps + 1, 16, 16, 3)).astype("u1")
            obs = {"agentview_image": frames, "robot0_joint_pos": np.stack([t, -t], 1) / 1}
            for key, value in obs.items():
                demo.create_dataset(f"obs/{key}", data=value[:-1], compression="gzip")
                if next_obs:
                    demo[f"next_obs/{key}"] = value[1:]
            demo["actions"], demo["rewards"] = t[:-1, None] / 256, t[:-1] / 1
            demo["dones"] = (np.arange(steps) >= steps - 3).astype(int)
            demo["states"], demo.attrs["num_samples"] = np.zeros((steps, 5)), steps
        file["mask/train"] = np.array([b"demo_0"])
    return path


def write_flat(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path
