"""Data that could be misread, mixed or dropped without a word."""

import json
import os

import h5py
import numpy as np
import pytest

import worldnets as wn
from tests.data import layouts, truth
from tests.replay.rows import contents
from worldnets.replay import EpisodeFolder, from_episodes
from worldnets.spaces import Discrete, Schema, Vector

EPISODES, CAMERA = truth.make([5, 6, 4]), layouts.CAMERA
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def walks(stray=None):
    actions = np.random.default_rng(0).uniform(-1, 1, (20, 30, 1)).astype(np.float32)
    if stray is not None:
        actions[stray, 3] = 1000
    return [{"obs": np.zeros((31, 2)), "action": x} for x in actions]


def edit_info(folder, **changes):
    info = json.loads((folder / "meta/info.json").read_text())
    info["features"] |= changes.pop("features", {})
    (folder / "meta/info.json").write_text(json.dumps(info | changes))


def test_a_stray_action_is_refused_by_its_value():
    with pytest.raises(ValueError, match="holds 1000, where nearly all"):
        from_episodes(walks(0))
    assert from_episodes(walks(0), None, "continuous").action_space.leaves[""].high == (1000,)


def test_a_held_out_action_shapes_no_space():
    clean, dirty = (EpisodeFolder(walks(x)).split(0.2)[0].action_space for x in (None, -1))
    assert clean == dirty and dirty.leaves[""].high[0] <= 1


def test_positions_stored_as_integers_wait_for_their_kind():
    episodes = [{"obs": np.zeros((4, 2)), "action": np.array([[0, 9], [200, 511], [7, 3]])}]
    with pytest.raises(ValueError, match="action_space='continuous'"):
        from_episodes(episodes)
    wanted = Vector(2, low=[0, 3], high=[200, 511])
    assert from_episodes(episodes, None, "continuous").action_space == Schema(wanted)
    assert from_episodes(episodes, None, "discrete").action_space == Schema(Discrete([201, 512]))


def test_a_file_that_two_paths_reach_counts_once(tmp_path):
    np.savez(tmp_path / "a.npz", **walks()[0])
    (tmp_path / "b.npz").symlink_to("a.npz")
    os.link(tmp_path / "a.npz", tmp_path / "c.npz")
    assert len(EpisodeFolder(tmp_path)) == len(EpisodeFolder([tmp_path, tmp_path / "a.npz"])) == 1


@pytest.mark.parametrize("changes, message", [("fps", "frame rate 50"), ("names", "'action'")])
def test_datasets_whose_metadata_disagree_are_not_mixed(tmp_path, changes, message):
    for name, fps, joints in ("a", 10, ["x", "y"]), ("b", 50, ["y", "x"]):
        folder = layouts.lerobot(tmp_path / name, EPISODES, kind="image")
        features = {"action": {"dtype": "float32", "shape": [2], "names": joints}}
        edit_info(folder, **{"fps": fps} if changes == "fps" else {"features": features})
    with pytest.raises(ValueError, match=message):
        EpisodeFolder(tmp_path)


def test_depth_pictures_in_millimetres_come_in_metres(tmp_path):
    folder = layouts.lerobot(tmp_path, EPISODES[:1], "v2.1", "image")
    picture = {"bytes": layouts.encoded(np.full((16, 16), 1500, np.uint16), "PNG"), "path": "a"}
    columns = layouts.lerobot_columns(EPISODES[0], 0) | {CAMERA: [picture] * 5}
    layouts.write_table(folder / "data/chunk-000/episode_000000.parquet", columns)
    info = {"is_depth_map": True, "depth_unit": "mm"}
    edit_info(folder, features={CAMERA: {"dtype": "image", "shape": [16, 16, 1], "info": info}})
    assert contents(from_episodes(folder))["obs"][CAMERA].unique().tolist() == [1.5]


def test_two_episodes_may_not_name_the_same_frames(tmp_path):
    import pyarrow.parquet

    listing = layouts.lerobot(tmp_path, EPISODES) / "meta/episodes/chunk-000/file-000.parquet"
    entries = pyarrow.parquet.read_table(listing).to_pydict()
    entries[f"videos/{CAMERA}/from_timestamp"][2] = 0.0
    entries[f"videos/{CAMERA}/to_timestamp"][2] = 0.4
    layouts.write_table(listing, entries)
    with pytest.raises(ValueError, match="both name second 0"):
        from_episodes(tmp_path)


def test_a_camera_in_the_wrong_folder_is_not_dropped(tmp_path):
    (layouts.lerobot(tmp_path, EPISODES) / "videos").rename(tmp_path / "video")
    with pytest.raises(ValueError, match=f"{CAMERA}.*obs_keys="):
        EpisodeFolder(tmp_path)
    assert len(EpisodeFolder(tmp_path, obs_keys=["observation.state"])) == 3


def test_only_the_chosen_episodes_need_their_files(tmp_path):
    for file in list(layouts.lerobot(tmp_path, EPISODES, "v2.1").rglob("episode_000000.*")):
        file.unlink()
    truth.assert_holds(
        EpisodeFolder(tmp_path, episodes=[1, 2]).to_replay(),
        truth.expected(EPISODES[1:], "reward"),
        3,
    )


@pytest.mark.parametrize("pattern", ["info.json", "tasks.parquet", "file-001.parquet", "*.mp4"])
def test_a_pointer_of_git_lfs_is_named(tmp_path, pattern):
    (file := next(layouts.lerobot(tmp_path, EPISODES).rglob(pattern))).write_text(POINTER)
    with pytest.raises(ValueError, match=f"{file.name} is a Git LFS pointer"):
        from_episodes(tmp_path)
    with pytest.raises(ValueError, match=f"{file.name} is a Git LFS pointer"):
        wn.load(file)


def test_ogbenchs_time_limits_are_no_deaths_and_its_masks_no_observation(tmp_path):
    t = np.arange(8.0)
    obs = (t + 10 * (t > 3))[:, None]
    arrays = {"observations": obs, "next_observations": obs + 1, "actions": obs / 20}
    arrays |= {"terminals": t % 4 == 3, "masks": 1.0 * (t != 7), "rewards": -1.0 * (t != 7)}
    np.savez(tmp_path / "a.npz", **arrays)
    found = contents(from_episodes(tmp_path))
    assert found["obs"][:, 0].tolist() == [0, 1, 2, 3, 4, 14, 15, 16, 17, 18]
    assert found["is_terminal"].nonzero().flatten().tolist() == [9]
    assert found["is_last"].nonzero().flatten().tolist() == [4, 9]


def test_robotwins_colours_and_actions(tmp_path):
    stored = layouts.encoded(np.full((16, 16, 3), (10, 100, 240), np.uint8), "JPEG", quality=100)
    with h5py.File(tmp_path / "episode0.hdf5", "w") as file:
        file["joint_action/vector"] = np.arange(6.0).reshape(3, 2)
        file["observation/head_camera/rgb"] = np.array([stored] * 3, f"S{len(stored)}")
    found = contents(from_episodes(tmp_path))
    np.testing.assert_allclose(found["obs"]["head_camera"]["rgb"][0, 8, 8], (240, 100, 10), atol=3)
    assert found["prev_action"][1:].tolist() == [[2, 3], [4, 5]]


def test_actions_under_another_name_are_not_lost_with_the_advised_keys():
    episode = {"camera": np.zeros((4, 8, 8, 3), np.uint8), "motor_cmd": np.ones((3, 2))}
    with pytest.raises(ValueError, match=r"action_keys=\['motor_cmd'\]"):
        from_episodes([episode], obs_keys=["camera"])
    replay = from_episodes([episode], obs_keys=["camera"], action_keys=["motor_cmd"])
    assert contents(replay)["prev_action"][1:].tolist() == [[1, 1]] * 3


def test_a_file_of_crafters_recorder(tmp_path):
    arrays = {"image": np.zeros((4, 64, 64, 3), np.uint8), "semantic": np.zeros((4, 64, 64), "u1")}
    arrays |= {"action": np.arange(4), "reward": np.arange(4.0), "done": np.arange(4) == 3}
    arrays |= {
        name: np.ones(4) for name in ("discount", "achievement_wake_up", "ainventory_health")
    }
    np.savez(tmp_path / "a.npz", **arrays, player_pos=np.zeros((4, 2), int))
    found = contents(from_episodes(tmp_path))
    assert list(found["obs"]) == ["image"] and found["prev_action"].tolist() == [0, 1, 2, 3]


def test_a_sparse_file_beyond_the_disk_is_refused_unread(tmp_path):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.create_dataset("obs", (10**8, 128, 128, 3), "u1", chunks=(1, 128, 128, 3))
    with pytest.raises(ValueError, match="claims 4,578 GiB"):
        EpisodeFolder(tmp_path)
