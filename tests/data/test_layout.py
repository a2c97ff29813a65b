"""Which array is what, and what must agree among files."""

import numpy as np
import pytest
import torch

from tests.data import truth
from tests.data.truth import OBS, T, lists, write
from tests.replay.demos import write_flat
from tests.replay.rows import assert_same, contents
from worldnets.replay import EpisodeFolder, from_episodes
from worldnets.spaces import Discrete, Image, Schema, Vector

pytestmark = pytest.mark.filterwarnings("error::UserWarning:worldnets", "error::UserWarning:tests")


def test_frames_alone_are_enough(tmp_path):
    folder = EpisodeFolder(write(tmp_path, {"image": np.ones((3, 8, 8, 3), np.uint8), "seed": 7}))
    assert folder.action_space == Schema(Discrete(1))
    assert not (folder.has_action or folder.has_reward or folder.has_terminal)
    again = EpisodeFolder(tmp_path, folder.obs_space, folder.action_space)
    assert lists(again.to_replay(), "reward", "is_first", "is_last") == [
        [0] * 3,
        [1, 0, 0],
        [0, 0, 1],
    ]


def test_nested_keys_chosen_keys_and_unusual_arrays(tmp_path):
    arrays = {
        "obs/arm/joints": np.asfortranarray(OBS.astype(">f8")),
        "obs/grid": np.zeros((4, 5, 5, 5), np.uint8),
        "prev_action/move": OBS / 4,
        "prev_action/grip": np.stack([T, T // 2 - 1], 1),
        "note": np.array([{}] * 4),
    }
    with pytest.raises(ValueError, match="episode_0.npz.*overrides="):
        EpisodeFolder(write(tmp_path, arrays))
    folder = EpisodeFolder(tmp_path, overrides={"grid": Image((5, 5, 5), layout="CHW")})
    move = Vector(2, low=0.25, high=0.75)
    assert folder.action_space == Schema({"move": move, "grip": Discrete([4, 2], [0, -1])})
    assert contents(folder.to_replay())["obs"]["arm"]["joints"].tolist() == OBS.tolist()
    chosen = EpisodeFolder(tmp_path, obs_keys=["obs/arm/joints"])
    assert list(chosen.obs_space.leaves) == ["arm/joints"]


def test_an_array_called_observation_does_not_hide_the_others(tmp_path):
    write(tmp_path, {"observation": OBS, "desired_goal": OBS, "next_observation": OBS})
    assert list(EpisodeFolder(tmp_path).obs_space.leaves) == ["desired_goal", "observation"]


@pytest.mark.parametrize("key", ["obs", "obs/arm", "observations/arm"])
def test_an_array_beside_the_observations_is_not_dropped_unasked(key):
    source = {key: OBS, "image": truth.frames(OBS), "prev_action": T}
    with pytest.raises(ValueError, match=rf"Pass obs_keys=\['{key}', 'image'\] to read them all"):
        EpisodeFolder(source)
    assert_same(
        contents(from_episodes(source, obs_keys=[key, "image"]))["obs"]["image"],
        torch.tensor(source["image"]),
    )


def test_nor_are_frames_beside_a_demos_observations(tmp_path):
    demo = {"obs": OBS, "actions": OBS, "states": OBS, "video": truth.frames(OBS)}
    path = write_flat(tmp_path / "a.hdf5", **{f"data/demo_0/{k}": x for k, x in demo.items()})
    with pytest.raises(ValueError, match=r"it has \['video'\] beside"):
        EpisodeFolder(path)


@pytest.mark.parametrize("key", ["image", "reward", "action"])
def test_nor_is_an_array_that_only_a_later_file_has(key):
    with pytest.raises(ValueError, match=rf"Episode 1: it has \['{key}'\], which Episode 0 lacks"):
        EpisodeFolder([{"state": OBS}, {"state": OBS, key: T}], alignment="before")


@pytest.mark.parametrize("names", ["acts rews", "Action Reward", "ACTIONS Rewards", "act rew"])
def test_other_spellings_are_read_as_what_they_are(tmp_path, names):
    arrays = {"state": OBS, **dict.fromkeys(names.split(), T[1:]), "Terminated": T[1:] == 3}
    for space in (None, Discrete(4)):
        replay = EpisodeFolder(write(tmp_path, arrays), action_space=space).to_replay()
        assert list(replay.obs_space.leaves) == ["state"]
        assert lists(replay, "prev_action", "reward", "is_terminal") == [[0, 1, 2, 3]] * 2 + [
            [0, 0, 0, 1]
        ]


def test_a_short_spelling_beside_the_usual_one_is_an_observation(tmp_path):
    folder = EpisodeFolder(write(tmp_path, {"qpos": OBS, "act": OBS, "prev_action": T}))
    assert list(folder.obs_space.leaves) == ["act", "qpos"]


@pytest.mark.parametrize("key", ["obs", "observations", "obs/arm"])
@pytest.mark.parametrize("value", [[{"x": 1}] * 4, {"x": OBS}])
def test_observations_that_are_objects_are_named(tmp_path, key, value):
    with pytest.raises(ValueError, match=f"episode_0.npz: '{key}' must be numbers"):
        EpisodeFolder(write(tmp_path, {key: np.array(value), "t": T}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": T[:2]}, "'reward' has 2 steps"),
        ({"reward": None}, "'reward' is missing"),
        ({"reward": T * np.nan}, "reward must be finite"),
        ({"obs": np.where(OBS == 2, -np.inf, OBS)}, "obs must hold numbers that are finite"),
        ({"obs": OBS.astype(float) * 1e300}, "obs must fit its dtype"),
        ({"reward": T * 1e300}, "reward must fit its dtype"),
        ({"reward": OBS}, "one number per step"),
        ({"reward": np.array([{}] * 4)}, "must be numbers"),
        ({"obs": np.zeros((4, 3))}, "obs must have shape"),
        ({"prev_action": OBS}, "prev_action"),
        ({"prev_action": T / 2}, "prev_action"),
        ({"obs": OBS[:0], "prev_action": T[:0], "reward": T[:0]}, "no steps"),
    ],
)
def test_a_bad_file_is_named(tmp_path, change, message):
    good = {"obs": OBS, "prev_action": T, "reward": T}
    write(tmp_path, good, {k: v for k, v in (good | change).items() if v is not None})
    with pytest.raises(ValueError, match=f"episode_1.npz.*{message}"):
        EpisodeFolder(tmp_path).to_replay()
