"""The ways in which other programs lay out episodes, and episodes in memory."""

import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import worldnets as wn
from tests.replay.rows import add_steps, assert_same, contents, counting
from tests.replay.test_episodes import OBS, T, lists, write
from worldnets.replay import EpisodeFolder, HindsightReplay, SequenceReplay, from_episodes
from worldnets.replay.reading import recording, rows
from worldnets.spaces import Discrete, Schema, Vector

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FIELDS = "obs", "prev_action", "reward", "is_first", "is_last", "is_terminal"


def truth(lengths):
    """Rows of episodes with that many steps, of which every other one comes to a true end."""
    t = np.concatenate([np.arange(n + 1) for n in lengths])
    first, last, row = t == 0, np.append(t[1:] == 0, True), np.arange(len(t))
    terminal = last & (first.cumsum() % 2 == 1)
    return row / 1, (row + 1) * ~first, 10.0 * row * ~first, first, last, terminal


def stored_as(layout, obs, action, reward, first, last, terminal):
    """One file of those rows, and the alignment to state."""
    flags = {"is_first": first, "is_last": last, "is_terminal": terminal}
    if layout == "before":
        return {"obs": obs, "action": action, "reward": reward, **flags}, layout
    if layout in ("dreamerv3", "rlds"):
        reward = np.roll(reward, -1) if layout == "rlds" else reward
        return {"obs": obs, "action": np.roll(action, -1), "reward": reward, **flags}, layout
    steps = {"acts": action[~first], "rews": reward[~first]}
    if layout == "imitation":
        ends = {"indices": (~first).cumsum()[last][:-1], "terminal": np.ones(last.sum(), bool)}
        return {"obs": obs, "infos": np.array([{}] * len(steps["acts"])), **steps, **ends}, None
    ends = {"terminals": terminal[~first], "timeouts": (last & ~terminal)[~first]}
    return {"observations": obs[~last], "next_observations": obs[~first], **steps, **ends}, None


@pytest.mark.parametrize("layout", ["before", "dreamerv3", "rlds", "imitation", "transitions"])
@settings(max_examples=12)
@given(lengths=st.lists(st.integers(2, 7), min_size=1, max_size=4), block=st.integers(1, 200))
def test_each_layout_gives_the_rows_it_was_made_of(tmp_path, layout, lengths, block):
    wanted = [column.tolist() for column in truth(lengths)]
    arrays, alignment = stored_as(layout, *truth(lengths))
    if layout == "imitation":
        wanted[-1] = [False] * len(wanted[-1])
    with pytest.MonkeyPatch.context() as patch:  # so small that episodes span blocks
        patch.setattr(recording, "BLOCK_BYTES", block)
        patch.setattr(rows, "_HELD_BYTES", block)
        folder = EpisodeFolder(write(tmp_path, arrays), alignment=alignment)
        assert lists(folder.to_replay(), *FIELDS) == wanted
        assert (len(folder), folder.has_terminal) == (len(lengths), layout != "imitation")
        if len(lengths) > 1:
            assert lists(folder.split(1)[1], *FIELDS) == [x[-lengths[-1] - 1 :] for x in wanted]


@pytest.mark.parametrize("first_action", [0, 1])
def test_rlds_files_are_guessed_with_a_warning(tmp_path, first_action):
    columns = truth([3, 4])
    columns[1][[1, 5]] = first_action
    arrays, _ = stored_as("rlds", *columns)
    with pytest.warns(UserWarning, match="alignment='rlds' to confirm"):
        folder = EpisodeFolder(write(tmp_path, arrays | {"discount": 1.0 * ~columns[4]}))
    assert lists(folder.to_replay(), *FIELDS) == [column.tolist() for column in columns]


def test_a_real_first_action_of_zero_is_no_padding_if_it_has_a_reward(tmp_path):
    episode = {"obs": OBS, "action": T / 4, "reward": T + 1, "discount": T * 0 + 1}
    with pytest.warns(UserWarning, match="alignment='after' to confirm"):
        replay = EpisodeFolder(write(tmp_path, *[episode] * 9)).split(1)[1]
    assert lists(replay, "prev_action", "reward") == [[0, 0, 0.25, 0.5], [0, 1, 2, 3]]


@pytest.mark.parametrize("actions", [[3, 0, 1], [0, 0, 0]])
def test_a_file_of_crafters_own_recorder_is_one_episode(tmp_path, actions):
    crafter = pytest.importorskip("crafter")
    env = crafter.Env(area=(9, 9), length=3, seed=0)
    env = crafter.Recorder(env, tmp_path, save_stats=False, save_video=False)
    frames = [env.reset(), *(env.step(action)[0] for action in actions)]
    found = contents(EpisodeFolder(tmp_path, obs_keys=["image"]).to_replay())
    np.testing.assert_array_equal(found["obs"]["image"], frames)
    assert [found[field].tolist() for field in FIELDS[3:]] == [[1, 0, 0, 0], [0, 0, 0, 1], [0] * 4]
    assert found["prev_action"].tolist() == [0, *actions]


@pytest.mark.parametrize("space", [None, Discrete(5)])
def test_stable_baselines_experts(tmp_path, space):
    arrays = {"obs": OBS, "actions": T[:, None] + 1, "rewards": T + 1.0}
    arrays |= {"episode_starts": T % 2 == 0, "episode_returns": [3, 7]}
    folder = EpisodeFolder(write(tmp_path, arrays), action_space=space)
    assert (folder.obs_space, folder.action_space) == (Schema(Vector(2)), Schema(Discrete(5)))
    assert lists(folder.to_replay(), *FIELDS[1:4]) == [[0, 1, 0, 3], [0, 1, 0, 3], [1, 0, 1, 0]]


def test_beside_obs_other_arrays_are_left_out_with_a_warning(tmp_path):
    write(tmp_path, {"obs": OBS, "timestamp": T, "value": T, "success": T[:1]})
    with pytest.warns(UserWarning, match=r"\['timestamp', 'value', 'success'\] are left out"):
        assert EpisodeFolder(tmp_path).obs_space == Schema(Vector(2))
    assert len(EpisodeFolder(tmp_path, obs_keys=["obs", "value"]).obs_space.leaves) == 2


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


@pytest.mark.parametrize("order", [1, -1])
def test_files_with_and_without_a_last_observation_load_as_each_does_alone(tmp_path, order):
    episodes = [{"obs": OBS, "action": T[1:]}, {"obs": OBS, "action": T + 5}][::order]
    wanted = [[0, 1, 2, 3], [0, 5, 6, 7]][::order]
    replay = EpisodeFolder(write(tmp_path, *episodes)).to_replay()
    assert lists(replay, "prev_action") == [wanted[0] + wanted[1]]


def test_files_in_subfolders_are_not_skipped_in_silence(tmp_path):
    (tmp_path / "a" / "b").mkdir(parents=True)
    for folder in (tmp_path, tmp_path / "a" / "b"):
        write(folder, {"obs": OBS})
    with pytest.warns(UserWarning, match="subfolders.*b.episode_0.npz"):
        assert len(EpisodeFolder(tmp_path)) == 1
    assert len(EpisodeFolder(sorted(tmp_path.rglob("*.npz")))) == 2


def test_a_run_of_dones_is_the_tail_of_one_episode():
    def starts(key, flags):
        replay = from_episodes([{"obs": np.zeros(len(flags)), key: flags}])
        return contents(replay)["is_first"].nonzero().flatten().tolist()

    assert starts("dones", [0, 0, 1, 1, 1]) == [0]
    with pytest.warns(UserWarning, match="several steps in a row.*'is_last'"):
        assert starts("dones", [0, 1, 1, 0, 1, 1]) == [0, 3]
    assert starts("is_last", [0, 1, 1, 0, 1, 1]) == [0, 2, 3, 5]


def test_next_observations_that_run_into_the_next_episode_are_not_used():
    arrays = {"obs": T, "next_obs": T + 1, "action": T, "terminals": T % 2}
    assert lists(from_episodes([arrays]), "obs", "is_first") == [[0, 1, 2, 3], [1, 0, 1, 0]]


@pytest.mark.parametrize("actions", [[50, 450, 90], [0.5, -1.5, 0]])
def test_actions_beyond_one_without_a_space_give_a_warning(tmp_path, actions):
    write(tmp_path, {"obs": OBS, "action": np.float32(actions)})
    with pytest.warns(UserWarning, match=f"runs from {min(actions)} .*action_space="):
        assert EpisodeFolder(tmp_path).action_space == Schema(Vector(()))
    replay = EpisodeFolder(tmp_path, action_space=Vector((), low=-500, high=500)).to_replay()
    assert lists(replay, "prev_action") == [[0, *actions]]


SCALED = np.float32([[1, 1, 1], [-0.5, -1, -3], [1.5, 0, 0.5], [0, 0, 0]])
BOUNDED = Vector(3, low=[-2, 10, -np.inf], high=[2, 20, np.inf])
RAW = [[0, 0, 0], [2, 20, 1], [-1, 10, -3], [2, 15, 0.5]]


def test_the_actions_of_dreamerv3_chunks_are_scaled_back_to_their_bounds(tmp_path):
    np.savez(tmp_path / "20250101T000000F000000-aa-bb-4.npz", obs=OBS, action=SCALED)
    assert lists(EpisodeFolder(tmp_path, action_space=BOUNDED).to_replay(), "prev_action") == [RAW]
    EpisodeFolder(tmp_path).add_to(replay := SequenceReplay(Vector(2), BOUNDED, 4))
    assert lists(replay, "prev_action") == [RAW]
    folder = EpisodeFolder(tmp_path, action_space=BOUNDED, scaled_actions=False)
    assert lists(folder.to_replay(), "prev_action")[0][1:] == SCALED[:3].tolist()


def test_other_files_that_look_scaled_give_a_warning_and_take_a_keyword(tmp_path):
    write(tmp_path, {"obs": OBS, "action": np.minimum(SCALED[:3], 1)})
    with pytest.warns(UserWarning, match="scaled_actions=True"):
        EpisodeFolder(tmp_path, action_space=BOUNDED)
    folder = EpisodeFolder(tmp_path, action_space=BOUNDED, scaled_actions=True)
    assert lists(folder.to_replay(), "prev_action") == [RAW]
    write(tmp_path, {"obs": OBS, "action": SCALED[:3] + np.inf})
    with pytest.raises(ValueError, match="prev_action must hold numbers that are finite"):
        EpisodeFolder(tmp_path, action_space=BOUNDED, scaled_actions=True).to_replay()


def test_a_flipped_bit_stores_no_episode_of_a_file_that_is_read_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "BLOCK_BYTES", 800)
    obs, path = np.arange(3000.0), tmp_path / "a.npz"
    np.savez(path, obs=obs, is_first=obs % 100 == 0)
    path.write_bytes(path.read_bytes().replace(obs[5].tobytes(), obs[6].tobytes(), 1))
    replay = SequenceReplay(Vector((), "float64"), Discrete(1), 3000)
    with pytest.raises(ValueError, match="a.npz.*CRC"):
        EpisodeFolder(path).add_to(replay)
    assert len(replay) == 0


def test_claims_beyond_the_file_or_the_limits_are_refused_unread(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as file, file.open("obs.npy", "w") as member:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**12, 3)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(ValueError, match="a.npz.*does not fit its shape"):
        EpisodeFolder(tmp_path)
    np.savez(tmp_path / "a.npz", **{"a/" * 3000 + "b": T})
    with pytest.raises(ValueError, match="a.npz.*more than 64 levels"):
        EpisodeFolder(tmp_path)
    monkeypatch.setattr(recording, "MAX_ARRAYS", 2)
    np.savez(tmp_path / "a.npz", T, T, T)
    with pytest.raises(ValueError, match="a.npz.*more than 2 arrays"):
        EpisodeFolder(tmp_path)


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
    assert lists(replay, *FIELDS) == [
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
        ({"reward": [0, 0, np.inf], "done": [1, 0, 0]}, "reward must be finite"),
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


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_generator_that_reuses_its_arrays_becomes_a_replay(on_disk, tmp_path):
    def generate(state):
        for number in range(1, 41):
            state[:] = number
            yield {"obs": {"arm": {"file": state}}, "action": [number], "info": "text"}

    state = np.zeros((2, 20_000))
    tracemalloc.start()
    try:
        replay = wn.replay.from_episodes(generate(state), directory=tmp_path if on_disk else None)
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


def test_the_share_or_count_that_is_held_out():
    folder = EpisodeFolder([{"obs": OBS}] * 10)
    for held_out, count in (0.3, 3), (0.01, 1), (0.99, 9), (4, 4):
        assert [len(part) // 4 for part in folder.split(held_out)] == [10 - count, count]
    for held_out in (0, -0.2, 1.0, 2.5, 10):
        with pytest.raises(ValueError, match="Cannot hold out"):
            folder.split(held_out)
