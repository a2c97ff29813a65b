"""Last steps whose observation is missing. Every placeholder here is 999, so that it shows."""

import copy
import json

import numpy as np
import pytest

from tests.replay.rows import add_steps, assert_same, contents, counting, row
from tests.replay.test_hindsight import hindsight, play, reached
from worldnets.replay import SequenceReplay
from worldnets.replay.goals import STRATEGIES


def end_unseen(replay, step):
    last = row(step, replay.num_envs, last=True, terminal=True)
    replay.add(**last | {"obs": last["obs"] * 0 + 999}, obs_missing=last["is_last"])
    return replay


def version(path):
    with np.load(path) as arrays:
        return json.loads(arrays["header.json"])["version"]


def test_the_flag_appears_with_the_first_placeholder_and_stays():
    replay = add_steps(counting(4), range(2))
    replay.add(**row(2), obs_missing=[False])
    assert "obs_missing" not in contents(replay)
    found = contents(end_unseen(replay, 3))
    assert found["obs_missing"].tolist() == found["is_terminal"].tolist() == [0, 0, 0, 1]
    assert found["reward"].tolist() == [0, 0.5, 1, 1.5]
    for held in add_steps(replay, range(4)), copy.deepcopy(replay):
        assert contents(held)["obs_missing"].tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("flags", "missing"),
    [({}, [1]), ({"first": True, "last": True}, [1]), ({"last": True}, [2]), ({"last": True}, 1)],
)
def test_only_a_last_step_can_lack_its_observation(flags, missing):
    replay = add_steps(counting(), range(2))
    with pytest.raises(ValueError, match="obs_missing must be flags of shape .1,., set only"):
        replay.add(**row(2, **flags), obs_missing=missing)
    assert len(replay) == 2


def test_only_a_save_that_holds_a_placeholder_has_the_new_format(tmp_path):
    replay = end_unseen(add_steps(counting(4), range(3)), 3)
    replay.save(path := tmp_path / "replay.npz")
    assert version(path) == 2
    assert_same(contents(SequenceReplay.load(path)), contents(replay))
    assert contents(SequenceReplay.load(path, capacity=2))["obs_missing"].tolist() == [0, 1]
    add_steps(replay, range(4)).save(path)
    assert version(path) == 1


@pytest.mark.parametrize("length", [1, 2, 3])
@pytest.mark.parametrize("others", [0, 300], ids=["by trying", "by listing"])
def test_windows_within_an_episode_hold_no_placeholder(length, others):
    replay = counting(2000, 2)
    for _ in range(others if length > 1 else 0):
        replay.add(**row(0, 2, first=True, last=True))
    end_unseen(add_steps(replay, range(3)), 3)
    steps = replay.sample(200, length, within_episode=True)["obs"][..., 1]
    assert set(steps[:, -1].tolist()) == set(range(length - 1, 3))
    with pytest.raises(ValueError, match="the longest has 3"):
        replay.sample(1, 4, within_episode=True)


def test_a_column_of_observations_leaves_placeholders_out():
    replay = end_unseen(add_steps(counting(3), range(3)), 3)  # alone beyond the seam
    assert [block[:, 1].tolist() for block in replay._column("obs")] == [[1, 2]]
    assert np.concatenate([*replay._column("reward")]).tolist() == [0.5, 1, 1.5]


def unseen_goal(capacity=50, **options):
    replay = hindsight(capacity, **options)
    play(replay, [0, 1, 2], finished=False)
    flags = {"is_first": [0], "is_last": [1], "is_terminal": [1], "obs_missing": [1]}
    obs = {"achieved_goal": [[999]], "desired_goal": [[-1]]}
    replay.add(obs=obs, prev_action=[1], reward=[7], **flags)
    return replay


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_placeholder_is_no_goal_and_no_next_observation(strategy):
    replay = unseen_goal(strategy=strategy)
    goals = {"final": {2}, "random": {0, 1, 2}}.get(strategy, {1, 2})
    batch = replay.sample_transitions(200)
    assert set(batch["next_obs"]["achieved_goal"].flatten().tolist()) == {1, 2}
    assert set(batch["next_obs"]["desired_goal"].flatten().tolist()) == goals
    for length in (1, 2):
        batch = replay.sample(200, length)
        assert batch["is_relabeled"].equal(~batch["obs_missing"])
        assert set(batch["obs"]["desired_goal"].flatten().tolist()) == goals | {-1}
    assert not contents(unseen_goal(1, strategy=strategy))["is_relabeled"].any()


def test_a_relabelled_episode_stops_before_its_placeholder():
    names = "reward", "is_first", "is_last", "is_terminal"
    found = contents(unseen_goal(strategy="final", compute_terminated=reached))
    wanted = [[0, 1 - 4, 2 - 4, 0], [1, 0, 0, 1], [0, 0, 1, 1], [0, 0, 1, 0]]
    assert [found[name].tolist() for name in names] == wanted
    found = contents(unseen_goal(relabel_prob=0))
    wanted = [[0, 0.25, 0.25, 7], [1, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 1]]
    assert [found[name].tolist() for name in names] == wanted
