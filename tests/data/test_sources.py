"""Folders, lists and generators of episodes."""

import sys
import tracemalloc

import numpy as np
import pytest

import worldnets as wn
from tests.data import layouts, truth
from tests.data.truth import OBS, T, lists
from tests.replay.demos import write_flat
from tests.replay.rows import contents, counting
from worldnets.replay import EpisodeFolder, from_episodes
from worldnets.spaces import Discrete, Schema

pytestmark = pytest.mark.filterwarnings("error::UserWarning:worldnets", "error::UserWarning:tests")


def test_a_folder_gives_all_that_lies_in_it_and_below_it(tmp_path):
    for number, name in enumerate(["episode_2.npz", "more/9/a.npz", "more/10/a.npz", ".old/a.npz"]):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        np.savez(tmp_path / name, obs=T[:1] + number)
    write_flat(tmp_path / "z.h5", obs=[7])
    (tmp_path / "more" / "back").symlink_to(tmp_path)
    assert lists(from_episodes(tmp_path), "obs") == [[0, 1, 2, 7]]


def test_other_files_and_saved_replays_are_explained(tmp_path):
    (tmp_path / "a.parquet").write_text("PAR1")
    with pytest.raises(ValueError, match="a.parquet is of no known format.*HDF5.*zarr.*LeRobot"):
        EpisodeFolder(tmp_path / "a.parquet")
    with pytest.raises(FileNotFoundError, match="holds no episodes.*LeRobot"):
        EpisodeFolder(tmp_path)
    counting().save(tmp_path / "saved.npz")
    with pytest.raises(ValueError, match="saved.npz.*SequenceReplay.load"):
        EpisodeFolder(tmp_path)


@pytest.mark.parametrize(
    ("layout", "module", "extra"),
    [
        (layouts.d4rl, "h5py", "hdf5"),
        (layouts.aloha_jpeg, "PIL.Image", "pictures"),
        (layouts.zarr, "zarr", "zarr"),
        (layouts.lerobot, "pyarrow", "lerobot"),
        (layouts.lerobot, "av", "lerobot"),
    ],
)
def test_a_missing_extra_is_one_line(tmp_path, monkeypatch, layout, module, extra):
    layout(tmp_path, truth.make([2]))
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"^[^\n]*pip install 'worldnets\[{extra}\]'$"):
        EpisodeFolder(tmp_path)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_generator_that_reuses_its_arrays_becomes_a_replay(on_disk, tmp_path):
    def generate(state):
        for number in range(1, 41):
            state[:] = number
            yield {"obs": {"arm": {"file": state}}, "action": [number], "info": "text"}

    state = np.zeros((2, 20_000))
    tracemalloc.start()
    try:
        replay = wn.replay.from_episodes(
            generate(state), None, "discrete", directory=tmp_path if on_disk else None
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (peak < 10 * state.nbytes) == on_disk
    assert replay.action_space == Schema(Discrete(41))
    assert contents(replay)["obs"]["arm"]["file"][::2, 7].tolist() == list(range(1, 41))
    assert [file.suffix for file in tmp_path.iterdir()] == [".ring"] * on_disk


def test_a_bad_episode_is_named_by_its_place():
    with pytest.raises(ValueError, match="Episode 1: obs must hold numbers"):
        from_episodes([{"obs": OBS}, {"obs": OBS + np.nan}])
    with pytest.raises(ValueError, match="Episode 0 must be a path, or a dict"):
        from_episodes([OBS])
