"""The bounds of recorded actions, and the codes that they come in."""

import numpy as np
import pytest
import torch

from tests.data.truth import OBS, T, lists
from tests.replay.rows import row
from worldnets.observations.actions import encode_actions
from worldnets.replay import EpisodeFolder, SequenceReplay, from_episodes
from worldnets.spaces import Discrete, Schema, Vector

pytestmark = pytest.mark.filterwarnings("error::UserWarning:worldnets", "error::UserWarning:tests")


def test_bounds_come_from_the_data_and_keep_actions_distinct():
    actions = np.float32([[0, 5, -0.01], [4, 5, 0], [10, 5, 0.01]])
    space = EpisodeFolder({"obs": OBS, "action": actions}).action_space
    assert space == Schema(Vector(3, low=actions[0], high=actions[2]))
    codes = encode_actions(space, actions)
    np.testing.assert_allclose(codes[:, [0, 2]], [[-1, -1], [-0.2, 0], [1, 1]], atol=1e-6)
    assert codes.abs().max() <= 1


UNIT = Vector((), low=-1, high=1)


@pytest.mark.parametrize("actions", [[-10, 0.5, 10], [-3, 2, 3], [0] * 99 + [9]])
def test_actions_far_beyond_their_bounds_are_refused_with_their_range(actions):
    episode = {"obs": np.zeros((len(actions) + 1, 2)), "action": np.float32(actions)}
    replay = SequenceReplay(Vector(2), UNIT, 200)
    for load in (
        lambda: EpisodeFolder(episode, action_space=UNIT),
        lambda: EpisodeFolder(episode).add_to(replay),
        lambda: replay.add_episode(**episode),
    ):
        with pytest.raises(ValueError, match=f"from {min(actions)} to {max(actions)}, .* -1 to 1"):
            load()
    assert len(replay) == 0


def test_nor_are_they_added_one_by_one():
    replay = SequenceReplay(Vector(2), UNIT, 9)
    replay.add(**row(0, first=True) | {"prev_action": [99]})  # which no model reads
    for action in [10.0], torch.tensor([10.0]):
        with pytest.raises(ValueError, match="prev_action runs from 10 to 10, far beyond"):
            replay.add(**row(1) | {"prev_action": action})
    assert len(replay) == 1


def test_a_gaussian_policys_overshoot_is_kept():
    actions = np.random.default_rng(0).normal(0.8, 1, 9999).astype("f")
    replay = from_episodes({"obs": np.zeros(10_000), "action": actions}, action_space=UNIT)
    assert lists(replay, "prev_action") == [[0, *actions]] and actions.max() > 4


SCALED = np.float32([[1, 1, 1], [-0.5, -1, -3], [1.5, 0, 0.5], [0, 0, 0]])
BOUNDED = Vector(3, low=[-2, 10, -np.inf], high=[2, 20, np.inf])
RAW = [[0, 0, 0], [2, 20, 1], [-1, 10, -3], [2, 15, 0.5]]


def test_the_actions_of_dreamerv3_chunks_are_scaled_back_to_their_bounds(tmp_path):
    np.savez(tmp_path / "20250101T000000F000000-aa-bb-4.npz", obs=OBS, action=SCALED)
    assert lists(EpisodeFolder(tmp_path, action_space=BOUNDED).to_replay(), "prev_action") == [RAW]
    EpisodeFolder(tmp_path).add_to(replay := SequenceReplay(Vector(2), BOUNDED, 4))
    assert lists(replay, "prev_action") == [RAW]
    with pytest.raises(ValueError, match="far beyond"):
        EpisodeFolder(tmp_path, action_space=BOUNDED, scaled_actions=False)
    folder = EpisodeFolder(tmp_path, scaled_actions=False)
    assert lists(folder.to_replay(), "prev_action")[0][1:] == SCALED[:3].tolist()


def test_so_are_those_of_earlier_dreamers_unless_only_their_keys_tell(tmp_path):
    episode, space = {"obs": OBS, "action": T / 3, "is_first": T == 0}, Vector((), low=-2, high=2)
    np.savez(path := tmp_path / f"20210101T000000-{'0' * 32}-3.npz", **episode)
    assert lists(from_episodes(path, None, space), "prev_action")[0][-1] == 2
    with pytest.raises(ValueError, match="Pass scaled_actions=True if"):
        from_episodes(episode, None, space, alignment="before")
    for is_scaled, last in (True, 2), (False, 1):
        replay = SequenceReplay(Vector(2), space, 4)
        replay.add_episode(**episode, alignment="before", scaled_actions=is_scaled)
        assert lists(replay, "prev_action")[0][-1] == last
    with pytest.raises(ValueError, match="only some files are a Dreamer's"):
        EpisodeFolder([path, episode], alignment="before")


def test_an_infinite_action_is_not_scaled_into_range():
    with pytest.raises(ValueError, match="prev_action must hold numbers that are finite"):
        from_episodes(
            {"obs": OBS, "action": SCALED[:3] + np.inf}, None, BOUNDED, scaled_actions=True
        )


@pytest.mark.parametrize("actions", [np.eye(4)[::-1], 3.0 - T, 3 - T[:, None]])
def test_one_hot_codes_floats_and_columns_become_the_choices_of_a_discrete_space(actions):
    source = {"obs": OBS, "prev_action": actions}
    assert lists(from_episodes(source, None, Discrete(4)), "prev_action") == [[0, 2, 1, 0]]
    replay = from_episodes(source, None, Discrete(4), stride=3)
    assert replay.action_space == Schema(Discrete(4, shape=(3,)))
    assert lists(replay, "prev_action") == [[[0, 0, 0], [2, 1, 0]]]
