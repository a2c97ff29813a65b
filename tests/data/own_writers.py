"""Write `EPISODES` with the other projects' own libraries.

They need versions of torch and Gymnasium of their own, so `written/` keeps what they wrote. To
write it again, run `python -m tests.data.own_writers NAME FOLDER` where the library is installed.
"""

import sys
from pathlib import Path

import numpy as np

from tests.data import layouts, truth

EPISODES = truth.make([4, 6, 3])


def lerobot(folder):
    from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset

    picture = {"shape": (64, 64, 3), "names": ["height", "width", "channels"]}
    vector = {"dtype": "float32", "shape": (2,), "names": None}
    features = {
        "observation.state": vector,
        "action": vector,
        "next.reward": vector | {"shape": (1,)},
    }
    features["observation.images.top"] = {"dtype": "video", **picture}
    features["observation.images.wrist"] = {"dtype": "image", **picture}
    features["language"] = {"dtype": "string", "shape": (1,), "names": None}
    features["joints"] = vector | {"shape": (1, 2)}
    dataset = LeRobotDataset.create("test/test", 10, features, folder)
    for n, (obs, action, reward, _) in enumerate(EPISODES):
        for t, frame in enumerate(truth.frames(obs[:-1], (64, 64))):
            step = {"observation.state": obs[t], "action": action[t], "next.reward": reward[[t]]}
            step |= {"observation.images.top": frame, "observation.images.wrist": frame}
            step |= {"language": "go", "joints": obs[[t]]}
            if CODEBASE_VERSION == "v2.1":
                dataset.add_frame(step, layouts.TASKS[n % 2])
            else:
                dataset.add_frame(step | {"task": layouts.TASKS[n % 2]})
        dataset.save_episode()
    if CODEBASE_VERSION != "v2.1":
        dataset.finalize()


def d3rlpy(folder):
    from d3rlpy.dataset import MDPDataset

    folder.mkdir()
    with open(folder / "d3rlpy.h5", "w+b") as file:
        MDPDataset(**layouts.joined(EPISODES, layouts.transitions)).dump(file)


def stable_worldmodel(folder):
    from stable_worldmodel.data.formats.hdf5 import HDF5Writer

    with HDF5Writer(folder / "worldmodel.h5") as writer:
        writer.write_episodes(map(layouts.worldmodel_columns, EPISODES))


def zarr(folder):
    import zarr

    arrays, ends = layouts.zarr_columns(EPISODES)
    group = zarr.open_group(folder, mode="w", zarr_format=2)
    for key, array in arrays.items():
        # Chunks that divide no axis evenly, in Fortran order and in nested folders.
        options = {"chunks": (3, *np.minimum(array.shape[1:], 7).tolist()), "order": "F"}
        encoding = {"name": "v2", "separator": "/"}
        group.create_array(f"data/{key}", data=array, chunk_key_encoding=encoding, **options)
    group.create_array("meta/episode_ends", data=ends)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
