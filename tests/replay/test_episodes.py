import numpy as np
import pytest

from tests.replay.rows import contents, counting
from worldnets.replay import EpisodeFolder, SequenceReplay
from worldnets.spaces import Discrete, Image, Schema, Vector

pytestmark = pytest.mark.filterwarnings("error")
T = np.arange(4)
OBS = np.stack([T, T], 1).astype(np.float32)


def write(folder, *episodes):
    for number, arrays in enumerate(episodes):
        np.savez_compressed(folder / f"episode_{number}.npz", **arrays)
    return folder


def lists(replay, *fields):
    rows = contents(replay)
    return [rows[field].tolist() for field in fields]


# The same episode each time: action t leads to observation t, and earns 10 t.
@pytest.mark.parametrize(
    ("arrays", "alignment"),
    [
        ({"prev_action": T, "reward": 10 * T, "is_terminal": T == 3}, None),
        ({"actions": T[1:], "rewards": 10 * T[1:], "terminated": T[1:] == 3}, None),
        ({"action": T, "reward": 10 * T, "discount": 1.0 * (T < 3), "done": T == 3}, None),
        ({"action": [1, 2, 3, 0], "reward": 10 * T[:, None], "is_terminal": 1.0 * (T == 3)}, None),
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


def test_logged_transitions_are_shifted_with_a_warning_unless_confirmed(tmp_path):
    write(tmp_path, {"obs": OBS, "action": T + 1, "reward": T + 10, "terminals": T == 1})
    with pytest.warns(UserWarning, match="alignment='after' to confirm"):
        EpisodeFolder(tmp_path)
    replay = EpisodeFolder(tmp_path, alignment="after").to_replay()
    assert lists(replay, "prev_action", "reward", "is_last", "is_terminal") == [
        [0, 1, 0, 3],
        [0, 10, 0, 12],
        [0, 1, 0, 1],
        [0, 0, 0, 0],
    ]


def test_zero_first_actions_suggest_padding_but_cannot_prove_it(tmp_path):
    episode = {"obs": OBS, "action": np.array([0, 0, 1, 1]), "is_first": T == 0}
    for files, guess in (1, "dreamerv3"), (8, "before"):
        with pytest.warns(UserWarning, match=f"assuming.*alignment='{guess}' to confirm"):
            assert EpisodeFolder(write(tmp_path, *[episode] * files)).alignment == guess


def write_chunk(folder, time, name, successor, steps, episode_length=6):
    steps = np.asarray(steps)
    last = steps % episode_length == episode_length - 1
    np.savez_compressed(
        folder / f"20250101T00000{time}F000000-{name}-{successor}-{len(steps)}.npz",
        image=np.broadcast_to(steps[:, None, None, None], (len(steps), 8, 8, 3)).astype(np.uint8),
        action=np.where(last, 0, steps + 1).astype(np.int32),
        reward=np.float32(steps % episode_length),
        is_first=steps % episode_length == 0,
        is_last=last,
        is_terminal=last,
        stepid=np.zeros((len(steps), 20), np.uint8),
        **{"dyn/deter": np.zeros((len(steps), 5)), "log/score": steps},
    )


def test_dreamerv3_chunks_are_chained_and_their_actions_moved_on_by_one(tmp_path):
    write_chunk(tmp_path, 1, "aa", "ab", range(4))
    write_chunk(tmp_path, 2, "ba", "bb", range(20, 23))  # another worker, in mid-episode
    write_chunk(tmp_path, 3, "ab", "ac", range(4, 9))
    folder = EpisodeFolder(tmp_path)
    assert folder.obs_space == Schema({"image": Image((8, 8, 3))})
    rows = contents(folder.to_replay())
    assert rows["obs"]["image"][:, 0, 0, 0].tolist() == [*range(9), 20, 21, 22]
    assert rows["prev_action"].tolist() == [0, 1, 2, 3, 4, 5, 0, 7, 8, 0, 21, 22]
    assert rows["reward"].tolist() == [0, 1, 2, 3, 4, 5, 0, 1, 2, 0, 3, 4]
    ends = [
        rows[flag].nonzero().flatten().tolist() for flag in ("is_first", "is_last", "is_terminal")
    ]
    assert ends == [[0, 6, 9], [5, 8, 11], [5]]

    alone = folder.to_replay(folder.files[2:])
    assert lists(alone, "prev_action", "is_first") == [[0, 5, 0, 7, 8], [1, 0, 1, 0, 0]]
    bare = EpisodeFolder(tmp_path, Image((8, 8, 3)), {"action": Discrete(30)}).to_replay()
    assert contents(bare)["prev_action"]["action"].tolist() == rows["prev_action"].tolist()


def test_frames_alone_are_enough(tmp_path):
    folder = EpisodeFolder(write(tmp_path, {"image": np.ones((3, 8, 8, 3), np.uint8), "seed": 7}))
    assert folder.action_space == Schema(Discrete(1))
    assert not folder.has_reward and not folder.has_terminal
    again = EpisodeFolder(tmp_path, folder.obs_space, folder.action_space)
    assert lists(again.to_replay(), "reward", "is_first", "is_last") == [
        [0] * 3,
        [1, 0, 0],
        [0, 0, 1],
    ]


def test_held_out_files_share_the_spaces_of_the_whole_folder(tmp_path):
    write(tmp_path, *({"obs": OBS + n, "prev_action": T * 0 + n} for n in range(11)))
    (tmp_path / "._episode_0.npz").write_text("a macOS resource fork")
    folder = EpisodeFolder(str(tmp_path))
    train, test = folder.to_replay(folder.files[:-1]), folder.to_replay(folder.files[-1:])
    assert (len(train), train.action_space) == (40, Schema(Discrete(11)))
    assert lists(test, "prev_action") == [[0, 10, 10, 10]]
    with pytest.raises(ValueError, match="empty"):
        folder.to_replay([])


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
    assert folder.action_space == Schema({"move": Vector(2), "grip": Discrete([4, 2], [0, -1])})
    assert contents(folder.to_replay())["obs"]["arm"]["joints"].tolist() == OBS.tolist()
    chosen = EpisodeFolder(tmp_path, obs_keys=["obs/arm/joints"])
    assert list(chosen.obs_space.leaves) == ["arm/joints"]


def test_an_array_called_observation_does_not_hide_the_others(tmp_path):
    write(tmp_path, {"observation": OBS, "desired_goal": OBS, "next_observation": OBS})
    assert list(EpisodeFolder(tmp_path).obs_space.leaves) == ["desired_goal", "observation"]


def test_one_hot_actions_become_indices_of_a_discrete_space(tmp_path):
    write(tmp_path, {"obs": OBS, "prev_action": np.eye(4)[::-1]})
    replay = EpisodeFolder(tmp_path, action_space=Discrete(4)).to_replay()
    assert lists(replay, "prev_action") == [[0, 2, 1, 0]]


def test_episodes_spread_over_the_environments_of_a_smaller_replay(tmp_path):
    write(tmp_path, *({"obs": OBS + 10 * n, "prev_action": T} for n in range(2)))
    EpisodeFolder(tmp_path).add_to(replay := counting(6, 2))
    assert {tuple(w) for w in replay.sample(20, 3)["obs"][..., 0].tolist()} == {
        (1, 2, 3),
        (11, 12, 13),
    }
    with pytest.raises(ValueError, match="Pass replay.obs_space"):
        EpisodeFolder(tmp_path).add_to(SequenceReplay({"x": Vector(2)}, Discrete(4), 9))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": T[:2]}, "'reward' has 2 steps"),
        ({"reward": None}, "'reward' is missing"),
        ({"reward": T * np.nan}, "reward must be finite"),
        ({"obs": np.where(OBS == 2, -np.inf, OBS)}, "obs must hold numbers that are finite"),
        ({"obs": OBS.astype(float) * 1e300}, "obs must fit its dtype"),
        ({"reward": T * 1e300}, "reward must fit its dtype"),
        ({"done": T == 3}, "has .'done'., which .*episode_0.npz lacks"),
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


def test_damage_anywhere_is_an_error_or_harmless(tmp_path):
    file = write(tmp_path, {"obs": OBS, "prev_action": T}) / "episode_0.npz"
    whole = file.read_bytes()
    for at in range(0, len(whole), 3):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x15]) + whole[at + 1 :]):
            file.write_bytes(damaged)
            try:
                replay = EpisodeFolder(file, Vector(2), Discrete(4)).to_replay()
            except ValueError as error:
                assert str(file) in str(error)
            else:
                assert lists(replay, "obs", "prev_action") == [OBS.tolist(), T.tolist()]


def test_the_wrong_folder_or_a_saved_replay_is_explained(tmp_path):
    (tmp_path / "replay").mkdir()
    counting().save(tmp_path / "replay" / "saved.npz")
    with pytest.raises(FileNotFoundError, match="no .npz files. Did you mean .*replay"):
        EpisodeFolder(tmp_path)
    with pytest.raises(ValueError, match="saved.npz.*SequenceReplay.load"):
        EpisodeFolder(tmp_path / "replay")
