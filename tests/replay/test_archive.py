import io
import json
import pickle
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.replay.rows import add_steps, assert_same, contents, counting, row
from worldnets.replay import HindsightReplay, SequenceReplay, archive
from worldnets.spaces import Discrete, Image, Schema, Vector

ROOT = Path(__file__).parents[2]


@pytest.fixture
def saved(tmp_path):
    add_steps(counting(4), range(6)).save(tmp_path / "replay.npz")
    return tmp_path / "replay.npz"


def rewrite(path, members=(), **changes):
    with zipfile.ZipFile(path) as file:
        old = {name: file.read(name) for name in file.namelist()}
    old["header.json"] = json.dumps(json.loads(old["header.json"]) | changes)
    with zipfile.ZipFile(path, "w") as file:
        for name, data in (old | dict(members)).items():
            file.writestr(name, data)


@pytest.mark.parametrize("on_disk", [False, True])
def test_data_cursors_and_random_state_survive_in_mid_episode(on_disk, tmp_path):
    directory = tmp_path if on_disk else None
    replay = add_steps(counting(10, 2, directory=directory, extras={"z": Vector(())}), range(7))
    batch = replay.sample(3, 2)
    replay.update(batch["index"], {"z": batch["reward"]})
    replay.save(tmp_path / "replay.npz")
    add_steps(replay, [7, 8])  # must not reach the save
    loaded = add_steps(SequenceReplay.load(tmp_path / "replay.npz", directory), [7, 8])
    assert (loaded.obs_space, loaded.total_added) == (replay.obs_space, 18)
    assert_same(loaded.sample(30, 3), replay.sample(30, 3))


def test_only_the_rows_held_are_written_and_numpy_reads_them(saved, tmp_path):
    with np.load(saved) as arrays:
        assert arrays["obs"][:, 1].tolist() == [2, 3, 4, 5]
    counting(10**6).save(tmp_path / "empty")
    assert (tmp_path / "empty").stat().st_size < 4000
    assert SequenceReplay.load(tmp_path / "empty").capacity == 10**6


def test_a_file_of_format_1_opens():
    path = ROOT / "tests/fixtures/replay/format_1.npz"
    replay = SequenceReplay.load(path)
    goal = Vector((), "int32")
    space = {"achieved_goal": goal, "desired_goal": goal, "eye": {"left": Image((2, 2, 3))}}
    assert replay.obs_space == Schema(space)
    assert replay.action_space == Schema((Discrete(3, start=1), Vector(2, low=-1, high=1)))
    assert (len(replay), replay.capacity, replay.total_added) == (8, 8, 12)
    batch = replay.sample(8, 4)
    index = batch["index"]
    assert {tuple(window) for window in index.tolist()} == {(4, 6, 8, 10), (5, 7, 9, 11)}
    assert (batch["obs"]["eye"]["left"] == index[..., None, None, None]).all()
    assert (batch["prev_action"][0] == 1 + index % 3).all()
    assert (batch["prev_action"][1] == index[..., None] / 16).all()
    assert (batch["reward"] == -index).all() and (batch["extras"]["z"] == index / 2).all()
    assert (batch["is_first"] == (index // 2 == 4)).all()
    assert (batch["is_last"] == (index // 2 == 3)).all()
    assert (batch["is_terminal"] == (index == 6)).all()

    batch = HindsightReplay.load(path, compute_reward=lambda a, d, info: a - d).sample(8, 4)
    assert (batch["obs"]["desired_goal"] == batch["index"][:, [1, 1, 3, 3]]).all()


def test_a_replay_that_the_first_release_pickled_goes_on(tmp_path):
    replay = pickle.loads((ROOT / "tests/fixtures/replay/first_release.pkl").read_bytes())
    batch = replay.sample(3, 2)
    assert batch["index"].tolist() == [[9, 11], [5, 7], [5, 7]]  # as that release drew
    assert batch["extras"]["z"].tolist() == [[-4, -5], [-2, -3], [-2, -3]]
    replay.add(**row(6, 2) | {"obs": {"a": {"b": row(6, 2)["obs"]}}})
    replay.save(tmp_path / "r.npz")
    steps = SequenceReplay.load(tmp_path / "r.npz").sample(1, 4)["obs"]["a"]["b"][0, :, 1]
    assert steps.tolist() == [3, 4, 5, 6]


@pytest.mark.parametrize("capacity", [2, 7, 10, 40])
def test_another_capacity_keeps_the_newest_rows_and_goes_on(capacity, tmp_path):
    add_steps(counting(10, 2, prioritized=True), range(8)).save(tmp_path / "r.npz")
    replay, size = SequenceReplay.load(tmp_path / "r.npz", capacity=capacity), capacity // 2
    assert (replay.capacity, replay.total_added) == (2 * size, 16)
    for steps in (range(3, 8), range(3, 30)):
        add_steps(replay, range(8, steps.stop))
        windows = replay.sample(40, len(replay) // 2)["obs"].long().tolist()
        wanted = {tuple((env, step) for step in steps[-size:]) for env in (0, 1)}
        assert {tuple(map(tuple, window)) for window in windows} == wanted


def test_hindsight_finds_its_episodes_again_in_another_capacity():
    path, options = (
        ROOT / "tests/fixtures/replay/format_1.npz",
        {"compute_reward": lambda a, d, _: a},
    )
    for capacity, goals in (6, [0, 2, 2]), (100, [1, 1, 3, 3]):
        batch = HindsightReplay.load(path, capacity=capacity, **options).sample(8, len(goals))
        assert (batch["obs"]["desired_goal"] == batch["index"][:, goals]).all()


def test_an_infinity_that_the_first_release_stored_opens_with_a_warning(saved):
    np.save(spoilt := io.BytesIO(), np.full((4, 2), np.inf, np.float32))
    rewrite(saved, {"obs.npy": spoilt.getvalue()})
    with pytest.warns(UserWarning, match="replay.npz: obs holds values that are not finite"):
        assert len(SequenceReplay.load(saved)) == 4


def test_a_header_over_the_limit_is_refused_unread(saved, monkeypatch):
    monkeypatch.setattr(archive, "MAX_HEADER_BYTES", 100)
    with pytest.raises(ValueError, match="replay.npz.*over the limit of 100 bytes"):
        SequenceReplay.load(saved)


SAVER = """
import sys
from tests.replay.rows import add_steps, counting
from worldnets.replay import archive

folder = sys.argv[1]
replay = add_steps(counting(600, directory=folder), range(600))
replay.save(folder + "/replay.npz")
add_steps(replay, range(600, 800))
blocks = archive.Ring.blocks

def stall(ring, name):
    if name == "reward":
        print("half way", flush=True)
        sys.stdin.read()
    return blocks(ring, name)

archive.Ring.blocks = stall
replay.save(folder + "/replay.npz")
"""


def test_a_process_killed_while_saving_leaves_the_earlier_save_whole(tmp_path):
    command, pipe = [sys.executable, "-c", SAVER, str(tmp_path)], subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, text=True) as process:
        try:
            assert process.stdout.readline() == "half way\n"
            (partial,) = tmp_path.glob(".*.part/*")
            assert partial.stat().st_size > 0
        finally:
            process.kill()
            process.wait()
    replay = SequenceReplay.load(tmp_path / "replay.npz", tmp_path)
    assert_same(contents(replay), contents(add_steps(counting(600), range(600))))
    replay.save(tmp_path / "replay.npz")
    assert sorted(file.suffix for file in tmp_path.iterdir()) == [".npz", ".ring"]  # no litter


def test_a_write_that_runs_out_of_room_leaves_the_earlier_save_whole(saved):
    resource = pytest.importorskip("resource")
    replay, before = add_steps(counting(500), range(500)), saved.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        with pytest.raises(OSError, match="too large"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limits[1]))
            replay.save(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_damage_anywhere_is_an_error_or_harmless(saved):
    whole, expected, refused = saved.read_bytes(), contents(SequenceReplay.load(saved)), 0
    for at in range(0, len(whole), 7):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x15]) + whole[at + 1 :]):
            saved.write_bytes(damaged)
            try:
                replay = SequenceReplay.load(saved)
            except ValueError as error:
                assert str(saved) in str(error)
                refused += 1
            else:
                assert_same(contents(replay), expected)
    assert refused > len(whole) / 7


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3}, "format 3.*Upgrade"),
        ({"version": 2}, "obs_missing.npy"),
        ({"format": "other"}, "not a saved worldnets replay"),
        ({"stop": [99]}, "cursors"),
        ({"stop": [5]}, "obs does not match"),
        ({"start": [], "stop": []}, "damaged"),
        ({"start": [[2]], "stop": [[6]]}, "damaged"),
        ({"generator": {}}, "damaged"),
        ({"queue": [0, 0]}, "its queue"),
        ({"prioritized": True}, "priority.npy"),
        ({"capacity": 10**15, "stop": [10**14]}, "obs does not match"),
        ({"obs_space": 3}, "damaged"),
        ({"extras": {"kind": "Vector", "shape": [1]}}, "damaged"),
    ],
)
def test_a_newer_or_inconsistent_header_is_named(saved, changes, message):
    rewrite(saved, **changes)
    with pytest.raises(ValueError, match=f"replay.npz.*{message}"):
        SequenceReplay.load(saved)


@pytest.mark.skipif(sys.platform == "win32", reason="the free memory is not known")
def test_a_file_that_claims_a_huge_capacity_is_refused_before_allocating(saved):
    rewrite(saved, capacity=10**15)
    with pytest.raises(MemoryError, match="replay.npz"):
        SequenceReplay.load(saved)


def test_foreign_files_and_pickles_are_refused(saved, tmp_path):
    np.savez(tmp_path / "episode.npz", obs=np.zeros(3))
    with pytest.raises(ValueError, match="episode.npz.*EpisodeFolder"):
        SequenceReplay.load(tmp_path / "episode.npz")
    np.save(pickled := io.BytesIO(), np.array([{}] * 4))
    rewrite(saved, {"reward.npy": pickled.getvalue()})
    with pytest.raises(ValueError, match="reward does not match"):
        SequenceReplay.load(saved)
    with pytest.raises(FileNotFoundError, match="absent"):
        SequenceReplay.load(tmp_path / "absent")
