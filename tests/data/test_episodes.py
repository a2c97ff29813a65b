"""Where episodes end, and which action and reward go with which observation."""

import numpy as np
import pytest

from tests.data import layouts, truth
from tests.data.truth import OBS, T, assert_holds, expected, lists, write
from worldnets.replay import EpisodeFolder, from_episodes
from worldnets.spaces import Discrete, Schema, Vector

pytestmark = pytest.mark.filterwarnings("error::UserWarning:worldnets", "error::UserWarning:tests")


# The same episode each time: action t leads to observation t, and earns 10 t.
@pytest.mark.parametrize(
    ("arrays", "alignment"),
    [
        ({"prev_action": T, "reward": 10 * T, "is_terminal": T == 3}, None),
        ({"actions": T[1:], "rewards": 10 * T[1:], "terminated": T[1:] == 3}, None),
        ({"action": T, "reward": 10 * T, "discount": 1.0 * (T < 3), "done": T == 3}, "before"),
        (
            {"action": [1, 2, 3, 0], "reward": 10 * T[:, None], "is_terminal": 1.0 * (T == 3)},
            "dreamerv3",
        ),
        ({"action": T, "reward": 10 * T, "terminal": T == 3}, "before"),
    ],
)
def test_every_layout_gives_the_same_rows(tmp_path, arrays, alignment):
    folder = EpisodeFolder(write(tmp_path, {"obs": OBS, **arrays}), alignment=alignment)
    assert (folder.obs_space, folder.action_space) == (Schema(Vector(2)), Schema(Discrete(4)))
    assert folder.has_reward and folder.has_terminal
    assert lists(
        folder.to_replay(), "prev_action", "reward", "is_first", "is_last", "is_terminal"
    ) == [
        [0, 1, 2, 3],
        [0, 10, 20, 30],
        [1, 0, 0, 0],
        [0, 0, 0, 1],
        [0, 0, 0, 1],
    ]


@pytest.mark.parametrize(
    "source",
    [
        {"action": T, "reward": T, "discount": T * 0 + 1},
        {"action": T},
        {"reward": T},
        {"action": T[1:], "reward": T},
        {"action": T, "reward": T[1:]},
        {"action": T[1:], "terminated": [1, 0, 0]},
        {"action": T[1:], "is_first": [1, 0, 1, 0]},
    ],
)
def test_what_the_lengths_leave_open_is_refused(source):
    with pytest.raises(ValueError, match="(?s)no known writer's.*alignment='before'"):
        EpisodeFolder({"obs": OBS} | source)


@pytest.mark.parametrize(
    ("alignment", "obs", "reward"),
    [("after", [0, 0, 1, 2, 3], [0, 5, 0, 0, 7]), ("before", [0, 1, 2, 3], [0, 5, 0, 7])],
)
def test_an_end_among_one_more_observation(alignment, obs, reward):
    source = {"obs": T, "action": T[1:], "reward": [5, 0, 7], "terminated": [1, 0, 1]}
    found = lists(from_episodes(source, alignment=alignment), "obs", "reward", "is_terminal")
    assert found == [obs, reward, [value > 0 for value in reward]]


def test_one_more_observation_in_each_of_several_episodes():
    replay = from_episodes({"obs": T, "action": [1, 2], "is_first": [1, 0, 1, 0]})
    assert lists(replay, "prev_action") == [[0, 1, 0, 2]]


def test_a_last_reward_is_kept_or_refused():
    source = {"obs": OBS, "action": T, "reward": T == 3, "is_terminal": T == 3}
    found = lists(from_episodes(source, alignment="rlds"), "reward", "is_terminal", "obs_missing")
    assert found == [[0, 0, 0, 0, 1]] * 3
    with pytest.raises(ValueError, match="entry 3 of 'reward' is not zero, but belongs to no step"):
        from_episodes(source | {"action": T[1:]}, alignment="after")


def test_without_rewards_only_a_true_end_gets_a_placeholder():
    episodes = truth.make([2, 3])
    source = layouts.joined(episodes, layouts.padded("after"))
    del source["reward"]
    source["action"][-1] = np.nan  # which leads to nothing that is stored
    assert_holds(from_episodes(source, alignment="after"), expected(episodes, "terminal"))


def test_a_replays_own_steps_come_back_with_their_placeholders():
    steps = expected(truth.make([2, 3]), "reward terminal")
    assert_holds(from_episodes(steps), steps)


@pytest.mark.parametrize(
    "marks", [{"episode_id": [7, 7, 3, 3]}, {"step_idx": [0, 1, 0, 1]}, {"episode_ends": [2, 4]}]
)
def test_counters_mark_episodes_and_are_no_observations(marks):
    assert lists(from_episodes({"obs": T} | marks), "obs", "is_first") == [
        [0, 1, 2, 3],
        [1, 0, 1, 0],
    ]


def test_a_run_of_dones_is_refused_until_its_meaning_is_given():
    source = {"obs": np.zeros(6), "dones": [0, 1, 1, 0, 1, 1]}
    with pytest.raises(ValueError, match="several steps in a row.*'is_last'"):
        from_episodes(source)
    replay = from_episodes({"obs": source["obs"], "is_last": source["dones"]})
    assert lists(replay, "is_first") == [[1, 0, 1, 1, 0, 1]]


def test_next_observations_that_run_into_the_next_episode_are_not_used():
    arrays = {"obs": T, "next_obs": T + 1, "action": T, "timeouts": T % 2}
    assert lists(from_episodes([arrays]), "obs", "is_first") == [[0, 1, 2, 3], [1, 0, 1, 0]]


def test_next_observations_tell_of_ends_that_no_flag_marks():
    replay = from_episodes({"obs": [0, 1, 10, 20], "next_obs": [1, 2, 11, 21], "action": T})
    assert lists(replay, "obs", "is_first") == [[0, 1, 2, 10, 11, 20, 21], [1, 0, 0, 1, 0, 1, 0]]


def test_a_reset_observation_at_only_some_ends_is_no_final_one():
    source = {"obs": [0, 10, 20], "next_obs": [10, 11, 21], "action": T[1:], "reward": T[1:]}
    assert lists(from_episodes(source | {"is_last": [1, 1, 1]}), "obs", "obs_missing") == [
        [0, 0, 10, 11, 20, 21],
        [0, 1, 0, 0, 0, 0],
    ]


@pytest.mark.parametrize("order", [1, -1])
def test_files_with_and_without_a_last_observation_load_as_each_does_alone(tmp_path, order):
    episodes = [{"obs": OBS, "action": T[1:]}, {"obs": OBS, "action": T + 5}][::order]
    wanted = [[0, 1, 2, 3], [0, 5, 6, 7]][::order]
    replay = EpisodeFolder(write(tmp_path, *episodes), alignment="after").to_replay()
    assert lists(replay, "prev_action") == [wanted[0] + wanted[1]]
