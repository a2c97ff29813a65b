"""Recorded episodes into replays."""

import tracemalloc

import h5py
import numpy as np
import pytest
import torch

from tests.data import truth
from tests.data.truth import OBS, T, lists, write
from tests.replay.demos import write_demos, write_flat
from tests.replay.rows import add_steps, assert_same, contents, counting
from worldnets.data import arrays as limits
from worldnets.replay import EpisodeFolder, HindsightReplay, SequenceReplay
from worldnets.spaces import Discrete, Schema, Vector

pytestmark = pytest.mark.filterwarnings("error::UserWarning:worldnets", "error::UserWarning:tests")


def test_held_out_files_share_the_spaces_of_the_whole_folder(tmp_path):
    write(tmp_path, *({"obs": OBS + n, "prev_action": T * 0 + n} for n in range(11)))
    (tmp_path / "._episode_0.npz").write_text("a macOS resource fork")
    folder = EpisodeFolder(str(tmp_path))
    train, test = folder.to_replay(folder.files[:-1]), folder.to_replay(folder.files[-1:])
    assert (len(train), train.action_space) == (40, Schema(Discrete(11)))
    assert lists(test, "prev_action") == [[0, 10, 10, 10]]
    with pytest.raises(ValueError, match="empty"):
        folder.to_replay([])


def test_episodes_spread_over_the_environments_of_a_smaller_replay(tmp_path):
    write(tmp_path, *({"obs": OBS + 10 * n, "prev_action": T} for n in range(2)))
    EpisodeFolder(tmp_path).add_to(replay := counting(6, 2))
    assert {tuple(w) for w in replay.sample(20, 3)["obs"][..., 0].tolist()} == {
        (1, 2, 3),
        (11, 12, 13),
    }
    with pytest.raises(ValueError, match="Pass replay.obs_space"):
        EpisodeFolder(tmp_path).add_to(SequenceReplay({"x": Vector(2)}, Discrete(4), 9))


def test_the_share_or_count_that_is_held_out():
    folder = EpisodeFolder([{"obs": OBS}] * 10)
    for held_out, count in (0.3, 3), (0.01, 1), (0.99, 9), (4, 4):
        assert [len(part) // 4 for part in folder.split(held_out)] == [10 - count, count]
    for held_out in (0, -0.2, 1.0, 2.5, 10):
        with pytest.raises(ValueError, match="Cannot hold out"):
            folder.split(held_out)


@pytest.mark.parametrize("block", [2000, 2**25])
def test_a_failing_episode_leaves_the_replay_as_it_was(tmp_path, monkeypatch, block):
    monkeypatch.setattr(limits, "BLOCK_BYTES", block)
    with h5py.File(write_demos(path := tmp_path / "a.hdf5", 3, 9), "a") as file:
        file["data/demo_2/next_obs/robot0_joint_pos"][-1, 1] = np.inf
    folder = EpisodeFolder(path)
    replay = SequenceReplay(folder.obs_space, folder.action_space, 99)
    with pytest.raises(ValueError, match="a.hdf5, data/demo_2: obs/robot0_joint_pos must hold"):
        folder.add_to(replay)
    assert replay.total_added == 0


def test_blocks_stream_to_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 2**17)
    obs = np.arange(2.0**20).reshape(-1, 256)
    np.savez(tmp_path / "a.npz", obs=obs)
    folder = EpisodeFolder(tmp_path)
    folder.to_replay()  # whose imports do not count
    tracemalloc.start()
    try:
        replay = folder.to_replay(directory=tmp_path)
        assert tracemalloc.get_traced_memory()[1] < obs.nbytes / 8
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(contents(replay)["obs"], obs)


@pytest.mark.parametrize(
    "arrays",
    [
        {"obs": OBS, "action": [1, 2, 3], "reward": (10, 20, 30), "terminated": True},
        {"obs": list(OBS), "prev_action": T, "reward": 10 * T, "is_terminal": T == 3},
        {"obs": OBS[:3], "next_obs": OBS[1:], "action": T[1:], "rews": 10 * T[1:], "terminal": 1},
        {
            "obs": torch.tensor(OBS, requires_grad=True),
            "action": torch.arange(1, 4),
            "reward": torch.tensor([10, 20, 30], dtype=torch.bfloat16),
            "terminated": True,
            "alignment": "after",
        },
    ],
)
def test_an_episode_is_added_in_either_alignment(arrays):
    replay = add_steps(counting(extras={"z": Vector(())}), [0])
    replay.add_episode(**arrays, extras={"z": T[: len(arrays["obs"])]})
    assert lists(replay, "obs", *truth.FIELDS[:-1]) == [
        [[0, 0], *OBS.tolist()],
        [0, 0, 1, 2, 3],
        [0, 0, 10, 20, 30],
        [1, 1, 0, 0, 0],
        [1, 0, 0, 0, 1],
        [0, 0, 0, 0, 1],
    ]
    assert contents(replay)["extras"]["z"].tolist()[:4] == [0, 0, 1, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": [0, 0, np.inf]}, "reward must be finite"),
        ({"action": [1, 2, 5]}, "prev_action must be from 0 to 4"),
        ({"action": [1, 2]}, "'action' has 2 steps"),
        ({"action": None}, "no array holds prev_action"),
        ({"discount": [1, np.nan, 1]}, "'discount' must be finite"),
        ({"done": [0, 0.5, 1]}, "'done' must be from 0 to 1"),
        ({"rewrad": [0, 0, 1]}, "no use for .'rewrad'."),
        ({"extras": {"z": T}}, "Declare each"),
        ({"alignment": "later"}, "`alignment` must be one of"),
    ],
)
def test_a_rejected_episode_changes_nothing(change, message):
    replay, untouched = (add_steps(counting(), range(3)) for _ in range(2))
    with pytest.raises(ValueError, match=message):
        replay.add_episode(**{"obs": OBS, "action": T[1:]} | change)
    assert_same(contents(replay), contents(untouched))


def test_episodes_with_nested_spaces_go_into_hindsight():
    space = {"achieved_goal": Vector(()), "desired_goal": Vector(())}
    options = {"compute_reward": lambda a, d, _: a - d, "strategy": "final", "relabel_prob": 1}
    replay = HindsightReplay(space, (Discrete(4), Vector(2)), 8, **options)
    for shift in (0, 10):
        replay.add_episode(obs=dict.fromkeys(space, T + shift), action=(T[1:], OBS[1:]))
    assert contents(replay)["obs"]["desired_goal"].tolist() == [3] * 4 + [13] * 4


def test_a_single_file_of_each_format_is_split(tmp_path):
    t = np.arange(20.0)[:, None]
    arrays = {"observations": t, "next_observations": t + 1 - (t % 4 == 3) / 2, "actions": t / 20}
    arrays |= {"rewards": t[:, 0], "terminals": t[:, 0] % 4 == 3}
    np.savez(tmp_path / "flat.npz", **arrays)
    write_flat(tmp_path / "flat.hdf5", **arrays)
    write_demos(tmp_path / "demos.hdf5", steps=4)
    for name in ("flat.npz", "flat.hdf5", "demos.hdf5"):
        assert list(map(len, EpisodeFolder(tmp_path / name).split(0.2))) == [20, 5]
