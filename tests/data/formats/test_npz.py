"""`.npz` files, and DreamerV3's chunks."""

import zipfile

import numpy as np
import pytest

from tests.data.truth import OBS, T, lists, write
from tests.replay.rows import contents
from worldnets.data import arrays as limits
from worldnets.replay import EpisodeFolder, SequenceReplay, from_episodes
from worldnets.spaces import Discrete, Image, Schema, Vector

pytestmark = pytest.mark.filterwarnings("error::UserWarning:worldnets", "error::UserWarning:tests")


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
    assert rows["reward"].tolist() == [0, 1, 2, 3, 4, 5, 0, 1, 2, 2, 3, 4]
    ends = [
        rows[flag].nonzero().flatten().tolist() for flag in ("is_first", "is_last", "is_terminal")
    ]
    assert ends == [[0, 6, 9], [5, 8, 11], [5]]

    alone = folder.to_replay(folder.files[2:])
    assert lists(alone, "prev_action", "is_first") == [[0, 5, 0, 7, 8], [1, 0, 1, 0, 0]]
    bare = EpisodeFolder(tmp_path, Image((8, 8, 3)), {"action": Discrete(30)}).to_replay()
    assert contents(bare)["prev_action"]["action"].tolist() == rows["prev_action"].tolist()


def test_damage_anywhere_is_an_error_or_harmless(tmp_path):
    file = write(tmp_path, {"obs": OBS, "prev_action": T, "reward": T}) / "episode_0.npz"
    whole = file.read_bytes()
    for at in range(0, len(whole), 3):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :]):
            file.write_bytes(damaged)
            try:
                found = lists(from_episodes(file), "obs", "prev_action", "reward")
            except ValueError as error:
                assert str(file) in str(error)
            else:
                assert found == [OBS.tolist(), T.tolist(), T.tolist()]


def test_a_flipped_bit_stores_no_episode_of_a_file_that_is_read_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 800)
    obs, path = np.arange(3000.0), tmp_path / "a.npz"
    np.savez(path, obs=obs, is_first=obs % 100 == 0)
    path.write_bytes(path.read_bytes().replace(obs[5].tobytes(), obs[6].tobytes(), 1))
    replay = SequenceReplay(Vector((), "float64"), Discrete(1), 3000)
    with pytest.raises(ValueError, match="a.npz.*CRC"):
        EpisodeFolder(path).add_to(replay)
    assert len(replay) == 0
    with pytest.raises(ValueError, match="a.npz.*CRC"):  # though the checksum lies far beyond it
        EpisodeFolder(path, episodes=[0]).to_replay()


def test_claims_beyond_the_file_or_the_limits_are_refused_unread(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as file, file.open("obs.npy", "w") as member:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**12, 3)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(ValueError, match="a.npz.*does not fit its shape"):
        EpisodeFolder(tmp_path)
    np.savez(tmp_path / "a.npz", **{"a/" * 3000 + "b": T})
    with pytest.raises(ValueError, match="a.npz.*more than 64 levels"):
        EpisodeFolder(tmp_path)
    monkeypatch.setattr(limits, "MAX_ARRAYS", 2)
    np.savez(tmp_path / "a.npz", T, T, T)
    with pytest.raises(ValueError, match="a.npz.*more than 2 arrays"):
        EpisodeFolder(tmp_path)
