"""HDF5 files and Minari datasets."""

import importlib
import json
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import worldnets as wn
from tests.replay.demos import write_demos, write_flat
from tests.replay.rows import assert_same, contents
from tests.replay.test_episodes import OBS, T, lists
from tests.replay.test_layouts import FIELDS, stored_as, truth
from tests.test_docs import ROOT, blocks
from worldnets import _tree
from worldnets.replay import EpisodeFolder, SequenceReplay
from worldnets.replay.reading import recording, rows
from worldnets.spaces import Image, Schema, Vector

gym = pytest.importorskip("gymnasium")

pytestmark = pytest.mark.filterwarnings("error::UserWarning:worldnets", "error::UserWarning:tests")


@pytest.mark.parametrize("next_obs", [True, False])
def test_robomimic_demos_are_one_episode_each_in_numeric_order(tmp_path, next_obs):
    folder = EpisodeFolder(write_demos(tmp_path / "a.hdf5", 12, 5, next_obs))
    space = {"agentview_image": Image((16, 16, 3)), "robot0_joint_pos": Vector(2, "float64")}
    assert (folder.obs_space, folder.alignment, len(folder)) == (Schema(space), "after", 12)
    found, t = contents(folder.to_replay()), np.tile(np.arange(5 + next_obs), 12)
    codes = 10 * np.arange(12).repeat(5 + next_obs) + t
    assert found["obs"]["agentview_image"][:, 3, 3, 0].tolist() == codes.tolist()
    before = np.where(t, codes - 1, 0).tolist()
    assert found["reward"].tolist() == (256 * found["prev_action"][:, 0]).tolist() == before
    assert found["is_first"].tolist() == (t == 0).tolist()
    assert found["is_last"].tolist() == (t == t.max()).tolist() and not found["is_terminal"].any()


def test_printing_shows_what_was_found_and_a_bar_the_progress(tmp_path, capsys):
    folder = EpisodeFolder(path := write_demos(tmp_path / "a.hdf5"))
    page = (ROOT / "docs" / "data.md").read_text("utf-8")
    assert f"```text\n{folder}\n```".replace(str(path), "demos.hdf5") in page
    folder.to_replay(progress=False)
    assert not capsys.readouterr().err
    folder.to_replay(progress=True)
    assert "125/125" in capsys.readouterr().err


def test_ten_lines_lead_from_demos_to_the_table(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_demos("demos.hdf5")
    example = blocks(ROOT / "docs" / "data.md")[0]
    assert len([line for line in example.splitlines() if line]) <= 10
    exec(example, {})
    assert "obs/agentview_image" in (table := capsys.readouterr().out) and "prediction" in table


def demo_replays(data, monkeypatch):
    """What the demo trains on and holds out, given `--data`."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    demo = importlib.import_module("encode_decode")
    return demo.load_episodes(demo.make_parser().parse_args(["--data", str(data)]))[:2]


def test_the_demo_takes_a_single_file_of_each_format(tmp_path, monkeypatch):
    t = np.arange(20.0)[:, None]
    arrays = {"observations": t, "next_observations": t + 0.5, "actions": t / 20}
    arrays |= {"rewards": t[:, 0], "terminals": t[:, 0] % 4 == 3}
    np.savez(tmp_path / "flat.npz", **arrays)
    write_flat(tmp_path / "flat.hdf5", **arrays)
    write_demos(tmp_path / "demos.hdf5", steps=4)
    for name in ("flat.npz", "flat.hdf5", "demos.hdf5"):
        assert list(map(len, demo_replays(tmp_path / name, monkeypatch))) == [20, 5]


def test_isaac_lab_files_in_a_folder(tmp_path):
    for number in (2, 10):
        demo = {"obs": OBS + number, "actions": OBS / 4, "processed_actions": OBS}
        demo |= {"states/articulation/robot/root_pose": OBS, "initial_state/robot": OBS[:1]}
        arrays = {f"data/demo_0/{key}": value for key, value in demo.items()}
        path = write_flat(tmp_path / f"run{number}.h5", **arrays)
        with h5py.File(path, "a") as file:
            file.create_group("data/demo_1").attrs["num_samples"] = 0
    folder = EpisodeFolder(tmp_path)
    assert [file.name for file in folder.files] == ["run2.h5", "run10.h5"]
    assert lists(folder.to_replay(folder.files[1:]), "obs", "prev_action") == [
        (OBS + 10).tolist(),
        [[0, 0], *(OBS[:3] / 4).tolist()],
    ]


def test_d4rl_arrays_with_and_without_next_observations(tmp_path):
    arrays, _ = stored_as("transitions", *(columns := truth([3, 4, 2])))
    arrays |= {"actions": arrays.pop("acts"), "rewards": arrays.pop("rews")[:, None]}
    arrays |= {"infos/qpos": np.zeros((9, 2)), "metadata/fc0": OBS, "metadata/algorithm": "SAC"}
    folder = EpisodeFolder(write_flat(tmp_path / "a.hdf5", **arrays))
    assert lists(folder.to_replay(), *FIELDS) == [column.tolist() for column in columns]
    del arrays["next_observations"]
    folder = EpisodeFolder(write_flat(tmp_path / "a.hdf5", **arrays))
    assert lists(folder.to_replay(), *FIELDS[:4]) == [x[~columns[4]].tolist() for x in columns[:4]]
    assert not folder.has_terminal and "last step is left out" in str(folder)


@pytest.mark.parametrize("block", [2000, 2**25])
def test_no_part_of_a_failing_episode_is_stored(tmp_path, monkeypatch, block):
    monkeypatch.setattr(recording, "BLOCK_BYTES", block)
    monkeypatch.setattr(rows, "_HELD_BYTES", block)
    with h5py.File(write_demos(path := tmp_path / "a.hdf5", 3, 9), "a") as file:
        file["data/demo_1/next_obs/robot0_joint_pos"][-1, 1] = np.inf
    folder = EpisodeFolder(path)
    replay = SequenceReplay(folder.obs_space, folder.action_space, 99)
    with pytest.raises(ValueError, match="a.hdf5, data/demo_1: obs/robot0_joint_pos must hold"):
        folder.add_to(replay)
    assert replay.total_added == 10


def test_cut_and_foreign_files_are_named(tmp_path):
    whole = write_demos(path := tmp_path / "a.hdf5", 2, 3).read_bytes()
    for content in (b"", b"a,b\n1,2\n", *(whole[:size] for size in range(9, len(whole), 2500))):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="a.hdf5 is not a readable HDF5"):
            EpisodeFolder(path)
    path.write_bytes(whole.replace(b"SNOD", b"????"))  # the lists of each group's members
    with pytest.raises(ValueError, match="a.hdf5 is not a readable HDF5"):
        EpisodeFolder(path)
    for arrays in ({}, {"dense/kernel": OBS, "dense/bias": T}):
        with pytest.raises(ValueError, match="a.hdf5: it does not seem to hold episodes"):
            EpisodeFolder(write_flat(path, **arrays))


@pytest.mark.parametrize("way", ["link", "link to a link", "virtual", "storage"])
def test_data_in_another_file_is_refused(tmp_path, way):
    other = str(write_flat(tmp_path / "other.hdf5", x=OBS))
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        demo = file.create_group("data/demo_0")
        if way == "link":
            demo["obs"] = h5py.ExternalLink(other, "x")
        elif way == "link to a link":
            file["away"], demo["obs"] = h5py.ExternalLink(other, "/"), h5py.SoftLink("/away/x")
        elif way == "virtual":
            layout = h5py.VirtualLayout(OBS.shape, OBS.dtype)
            layout[:] = h5py.VirtualSource(other, "x", OBS.shape)
            demo.create_virtual_dataset("obs", layout)
        else:
            demo.create_dataset("obs", (4, 2), "u1", external=[(other, 0, 8)])
    with pytest.raises(ValueError, match="a.hdf5.*another file"):
        EpisodeFolder(tmp_path / "a.hdf5")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.update(again=file["/"]), "more than 64 levels"),
        (lambda file: file.update(obs=h5py.SoftLink("/absent")), "'obs'.*leads nowhere"),
        (lambda file: file.create_dataset("obs", (10**12, 3), "f4", chunks=(9, 3)), "the limit"),
        (lambda file: file.create_dataset("obs", (2, 10**12), "f4", chunks=(1, 9)), "the limit"),
    ],
    ids=["cycle", "dangling", "long", "wide"],
)
def test_a_file_beyond_the_limits_is_refused_unread(tmp_path, spoil, message):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        spoil(file)
    with pytest.raises(ValueError, match=f"a.hdf5.*{message}"):
        EpisodeFolder(tmp_path)


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    write_flat(tmp_path / "a.hdf5", obs=OBS)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"worldnets\[hdf5\]"):
        EpisodeFolder(tmp_path)


def with_text(env):
    space = gym.spaces.Dict(state=env.observation_space, task=gym.spaces.Text(9))
    return gym.wrappers.TransformObservation(env, lambda x: {"state": x, "task": "play"}, space)


@pytest.mark.slow  # the collector imports JAX
@pytest.mark.filterwarnings("ignore::UserWarning:minari", "ignore::UserWarning:gymnasium")
@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "text"])
def test_minaris_own_collector_gives_the_recorders_rows(name, tmp_path, monkeypatch):
    pytest.importorskip("jax")
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = gym.make("CartPole-v1" if name == "text" else name, max_episode_steps=14)
    space = {"state": env.observation_space} if name == "text" else env.observation_space
    env = minari.DataCollector(with_text(env) if name == "text" else env)
    recorder = wn.Recorder(env, recorded := SequenceReplay(space, env.action_space, 999))
    recorder.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(6):
        while not any(recorder.step(env.action_space.sample())[2:4]):
            pass
    dataset = env.create_dataset("test/play-v0")
    # The recorder has already begun a seventh episode.
    wanted = _tree.map_leaves(lambda _, column: column[:-1], contents(recorded))
    data = Path(dataset.storage.data_path)
    for source in (dataset, data.parent, data / "main_data.hdf5"):
        replay = EpisodeFolder(source).to_replay()
        assert (replay.obs_space, replay.action_space) == (
            recorded.obs_space,
            recorded.action_space,
        )
        assert_same(contents(replay), wanted)
    assert len(EpisodeFolder(dataset.filter_episodes(lambda episode: episode.id > 3))) == 2
    assert sum(map(len, demo_replays(data.parent, monkeypatch))) == len(replay)

    metadata = json.loads((data / "metadata.json").read_text())
    (data / "main_data.hdf5").write_bytes((data / "main_data.hdf5").read_bytes()[:999])
    with pytest.raises(ValueError, match="main_data.hdf5 is not a readable"):
        EpisodeFolder(data)
    del metadata["action_space"]
    (data / "metadata.json").write_text(json.dumps(metadata))
    with pytest.raises(ValueError, match="play-v0.*does not record its spaces"):
        EpisodeFolder(data)
