"""Random episodes in every layout come back exactly, or are refused."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data import layouts, truth
from tests.data.truth import OBS, T, assert_holds, expected, lists, write
from tests.replay.demos import write_flat
from tests.replay.rows import contents
from worldnets.data import arrays
from worldnets.data.writers import ALIGNMENTS
from worldnets.replay import EpisodeFolder, from_episodes
from worldnets.spaces import Discrete, Schema, Vector

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
EVERYTHING = "final reward terminal"
# What each layout keeps of an episode, and how many levels its codec may be off.
LAYOUTS = {
    "one more observation": (layouts.one_more_observation, EVERYTHING, 0),
    "D4RL": (layouts.d4rl, "reward terminal", 0),
    "D4RL with next_observations": (layouts.d4rl_with_next, EVERYTHING, 0),
    "d3rlpy 1": (layouts.d3rlpy_1, "reward terminal", 0),
    "d3rlpy 2": (layouts.d3rlpy_2, "reward terminal", 0),
    "stable-worldmodel": (layouts.stable_worldmodel, EVERYTHING, 0),
    "robomimic": (layouts.robomimic, "final reward", 0),
    "LIBERO": (layouts.libero, "final reward", 0),
    "ALOHA": (layouts.aloha, "", 0),
    "ALOHA with JPEG": (layouts.aloha_jpeg, "", 2),
    "Stable Baselines": (layouts.stable_baselines, "reward", 0),
    "imitation": (layouts.imitation, "final reward", 0),
    "DreamerV1": (layouts.dreamer_v1, EVERYTHING, 0),
    "DreamerV3": (layouts.dreamer_v3, EVERYTHING, 0),
    "zarr": (layouts.zarr, "", 0),
    "zipped zarr": (layouts.zarr_zip, "", 0),
    "LeRobot v3.0": (layouts.lerobot, "reward", 3),
    "LeRobot v2.1": (functools.partial(layouts.lerobot, version="v2.1"), "reward", 3),
    "LeRobot v3.0 with images": (functools.partial(layouts.lerobot, kind="image"), "reward", 0),
}
CASES = {
    "episodes": st.builds(
        truth.make,
        st.lists(st.integers(1, 7), min_size=1, max_size=4),
        st.lists(st.booleans(), min_size=4, max_size=4),
        st.integers(0, 999),
    ),
    "stride": st.sampled_from([1, 1, 2, 3]),
    "block": st.sampled_from([1, 40, 3000, 2**24]),  # so that episodes span blocks, or share one
}


def check_layout(name, episodes, stride, block):
    write_layout, keeps, levels = LAYOUTS[name]
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "BLOCK_BYTES", block)
        write_layout(Path(folder), episodes)
        found = EpisodeFolder(folder, stride=stride)
        assert (len(found), found.stride, found.has_action) == (len(episodes), stride, True)
        assert (found.has_reward, found.has_terminal) == ("reward" in keeps, "terminal" in keeps)
        assert_holds(found.to_replay(), expected(episodes, keeps, stride), levels)
        if len(episodes) > 1:
            last = EpisodeFolder(folder, episodes=[len(episodes) - 1], stride=stride)
            assert_holds(last.to_replay(), expected(episodes[-1:], keeps, stride), levels)


@pytest.mark.parametrize("name", LAYOUTS)
@settings(max_examples=5)
@given(**CASES)
def test_a_known_writers_episodes_come_back_exactly(name, episodes, stride, block):
    check_layout(name, episodes, stride, block)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
@settings(max_examples=20)
@given(**CASES)
def test_many_more_come_back_exactly(name, episodes, stride, block):
    check_layout(name, episodes, stride, block)


@pytest.mark.parametrize("alignment", ALIGNMENTS)
@settings(max_examples=15)
@given(**CASES, form=st.sampled_from(["joined", "apart", "discount"]), idles=st.booleans())
def test_plain_arrays_need_their_alignment(alignment, episodes, stride, block, form, idles):
    for episode in episodes if idles else ():  # which looks like padding
        episode.action[0] = episode.reward[0] = 0
    source = list(map(layouts.padded(alignment), episodes))
    for part in source if form == "discount" else ():
        terminal = part.pop("terminated" if alignment == "after" else "is_terminal")
        part["discount"] = 1.0 - (np.roll(terminal, -1) if alignment == "rlds" else terminal)
    source = source if form == "apart" else [layouts.joined(source, dict)]
    with pytest.raises(ValueError, match="(?s)Episode 0: .*alignment='after'.*alignment='rlds'"):
        from_episodes(source)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "BLOCK_BYTES", block)
        replay = from_episodes(source, alignment=alignment, stride=stride)
    keeps = "reward terminal" if alignment == "after" else EVERYTHING
    assert_holds(replay, expected(episodes, keeps, stride))


def test_d4rl_keeps_its_last_reward_and_true_end():
    flags = [0, 0, 1]
    source = {"observations": OBS[:3], "actions": T[1:], "rewards": flags, "terminals": flags}
    assert lists(from_episodes(source), "obs", *truth.FIELDS) == [
        OBS[[0, 1, 2, 2]].tolist(),
        [0, 1, 2, 3],
        [0, 0, 0, 1],
        [1, 0, 0, 0],
        *[[0, 0, 0, 1]] * 3,
    ]


@pytest.mark.parametrize("shift", [0, -1])
def test_antmazes_runs_end_only_at_their_timeouts(tmp_path, shift):
    near, t = np.array([0, 0, 1, 1, 1, 0] * 2), np.arange(12.0)
    source = {"observations": t, "actions": t, "rewards": near + shift, "terminals": near}
    folder = EpisodeFolder(write_flat(tmp_path / "a.hdf5", **source, timeouts=t % 6 == 5))
    assert (len(folder), folder.has_terminal) == (2, False)
    assert lists(folder.to_replay(), "reward", "is_terminal") == [
        [0, *near[:6] + shift] * 2,
        [False] * 14,
    ]


def test_d3rlpy_before_its_first_version_had_no_one_rule(tmp_path):
    source = {"observations": OBS, "actions": T, "rewards": T, "terminals": T == 3}
    path = write_flat(tmp_path / "a.h5", **source, episode_terminals=T == 3, discrete_action=True)
    with pytest.raises(ValueError, match="(?s)a.h5.*alignment="):
        EpisodeFolder(path)
    assert lists(EpisodeFolder(path, alignment="dreamerv3").to_replay(), "reward") == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ep_len": [3, 2]}, "overlap, or do not lie among its 4 steps"),
        ({"ep_offset": [0, 1]}, "overlap"),
        ({"ep_len": [-2, 2]}, "overlap"),
        ({"ep_len": [2.5, 1.5]}, "one whole number for each episode"),
        ({"ep_len": [4]}, "2 episodes, and 'ep_len' 1"),
        ({"reward": [np.nan, 1, 1, np.nan]}, "reward must be finite"),
    ],
)
def test_stable_worldmodels_marks_must_fit(change, message):
    with pytest.raises(ValueError, match=message):
        from_episodes({"state": OBS, "action": T, "ep_len": [2, 2], "ep_offset": [0, 2]} | change)


def test_stable_worldmodels_first_reward_counts_unless_it_is_nan():
    source = {"state": OBS, "action": [1, -(2**63), 2, 0], "ep_len": [2, 2], "ep_offset": [0, 2]}
    replay = from_episodes(source | {"reward": [np.nan, 1, 2, 3]})
    assert replay.action_space == Schema(Discrete(3))
    assert lists(replay, "prev_action", "reward") == [[0, 1, 0, 2], [0, 1, 2, 3]]
    assert not EpisodeFolder(source | {"reward": T * np.nan}).has_reward


def test_lerobots_columns_in_a_dict():
    episodes = truth.make([3, 4, 2])
    parts = [layouts.lerobot_columns(episode, n) for n, episode in enumerate(episodes)]
    columns = layouts.joined(parts, dict) | {"index": np.arange(9), "task": ["push"] * 9}
    assert list(EpisodeFolder(columns).obs_space.leaves) == ["observation.state"]
    assert_holds(from_episodes(columns), expected(episodes, "reward"))
    del columns["episode_index"]
    columns |= layouts.joined(
        episodes, lambda e: {"next.done": e.last, "next.truncated": e.truncated}
    )
    assert_holds(from_episodes(columns), expected(episodes, "reward terminal"))


def test_lerobots_other_names():
    split = {"observation.state": OBS, "action.arm": OBS, "action.grip": T, "next.success": T > 2}
    assert list(EpisodeFolder(split).action_space.leaves) == ["action.arm", "action.grip"]
    plain = {
        "state": OBS,
        "actions": OBS,
        "episode_index": T // 2,
        "frame_index": T % 2,
        "index": T,
    }
    assert (len(folder := EpisodeFolder(plain)), list(folder.obs_space.leaves)) == (2, ["state"])


def test_the_base_of_mobile_aloha_is_part_of_the_action():
    replay = from_episodes({"observations/qpos": OBS, "action": OBS, "base_action": -OBS})
    assert contents(replay)["prev_action"]["base_action"][1:].tolist() == (-OBS[:3]).tolist()


@pytest.mark.parametrize("actions", [[3, 0, 1], [0, 0, 0]])
def test_a_file_of_crafters_own_recorder_is_one_episode(tmp_path, actions):
    crafter = pytest.importorskip("crafter")
    env = crafter.Env(area=(9, 9), length=3, seed=0)
    env = crafter.Recorder(env, tmp_path, save_stats=False, save_video=False)
    frames = [env.reset(), *(env.step(action)[0] for action in actions)]
    found = contents(EpisodeFolder(tmp_path, obs_keys=["image"]).to_replay())
    np.testing.assert_array_equal(found["obs"]["image"], frames)
    flags = [found[field].tolist() for field in ("is_first", "is_last", "is_terminal")]
    assert flags == [[1, 0, 0, 0], [0, 0, 0, 1], [0] * 4]
    assert found["prev_action"].tolist() == [0, *actions]


@pytest.mark.parametrize("space", [None, Discrete(5)])
def test_stable_baselines_stores_choices_as_a_column(tmp_path, space):
    source = {
        "obs": OBS,
        "actions": T[:, None] + 1,
        "rewards": T + 1.0,
        "episode_starts": T % 2 == 0,
    }
    folder = EpisodeFolder(write(tmp_path, source), action_space=space)
    assert (folder.obs_space, folder.action_space) == (Schema(Vector(2)), Schema(Discrete(5)))
    assert lists(folder.to_replay(), "prev_action", "reward") == [[0, 1, 2, 0, 3, 4]] * 2
