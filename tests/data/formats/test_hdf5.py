"""HDF5 files."""

import subprocess
import sys

import h5py
import numpy as np
import pytest

from tests.data import layouts, truth
from tests.data.truth import OBS, T, assert_holds, expected, lists
from tests.replay.demos import write_demos, write_flat
from tests.replay.rows import contents
from tests.test_docs import ROOT
from worldnets.replay import EpisodeFolder, from_episodes
from worldnets.spaces import Image, Schema, Vector

pytestmark = pytest.mark.filterwarnings("error::UserWarning:worldnets", "error::UserWarning:tests")


@pytest.mark.parametrize("next_obs", [True, False])
def test_robomimic_demos_are_one_episode_each_in_numeric_order(tmp_path, next_obs):
    folder = EpisodeFolder(write_demos(tmp_path / "a.hdf5", 12, 5, next_obs))
    space = {"agentview_image": Image((16, 16, 3)), "robot0_joint_pos": Vector(2, "float64")}
    assert (folder.obs_space, folder.alignment, len(folder)) == (Schema(space), "after", 12)
    found, t = contents(folder.to_replay()), np.tile(np.arange(6), 12)
    codes = 10 * np.arange(12).repeat(6) + t
    seen = codes if next_obs else np.where(t == 5, codes - 1, codes)
    assert found["obs"]["agentview_image"][:, 3, 3, 0].tolist() == seen.tolist()
    before = np.where(t, codes - 1, 0).tolist()
    assert found["reward"].tolist() == (256 * found["prev_action"][:, 0]).tolist() == before
    assert found["is_first"].tolist() == (t == 0).tolist()
    assert found["is_last"].tolist() == (t == t.max()).tolist() and not found["is_terminal"].any()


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


def test_other_groups_are_episodes_but_tell_no_alignment(tmp_path):
    group = {"traj_0/obs": OBS, "traj_0/terminated": [1, 0, 1], "traj_0/env_states": OBS}
    path = write_flat(tmp_path / "a.h5", **group, **{"traj_0/actions": T[1:]})  # as ManiSkill's
    assert lists(from_episodes(path), "prev_action", "is_terminal") == [[0, 1, 2, 3], [0, 0, 0, 1]]
    with pytest.raises(ValueError, match="(?s)a.h5, traj_0.*alignment="):
        EpisodeFolder(write_flat(path, **group, **{"traj_0/actions": T}))


def test_mobile_alohas_frames_get_their_colours_back(tmp_path):
    episodes = truth.make([3])  # OpenCV takes the recorder's RGB for BGR
    layouts.aloha(tmp_path, episodes, lambda x: layouts.encoded(x[..., ::-1], "JPEG", quality=50))
    assert_holds(from_episodes(tmp_path), expected(episodes, ""), 4)


@pytest.mark.parametrize("dtype", ["S900", h5py.vlen_dtype(np.uint8)])
def test_pictures_of_any_length_are_frames_and_text_is_listed(tmp_path, dtype):
    files = [layouts.encoded(frame, "PNG") for frame in truth.frames(OBS)]
    with h5py.File(
        path := write_flat(tmp_path / "a.h5", prev_action=T, say=[b"go"] * 4), "a"
    ) as file:
        camera = file.create_dataset("camera", (4,), dtype)
        for t, data in enumerate(files):
            camera[t] = data if dtype == "S900" else np.frombuffer(data, np.uint8)
    folder = EpisodeFolder(path)
    assert "say (text)" in str(folder)
    np.testing.assert_array_equal(contents(folder.to_replay())["obs"]["camera"], truth.frames(OBS))


@pytest.mark.parametrize(
    "spoil",
    [lambda data: data[:-30], lambda _: layouts.encoded(np.zeros((8, 8, 3), np.uint8), "JPEG")],
    ids=["cut", "another size"],
)
def test_a_bad_picture_is_named(tmp_path, spoil):
    pictures = np.random.default_rng(0).integers(256, size=(2, 16, 16, 3), dtype=np.uint8)
    good, bad = (layouts.encoded(picture, "JPEG") for picture in pictures)
    camera = np.uint8([list(data.ljust(900, b"\0")) for data in (good, spoil(bad))])
    with pytest.raises(ValueError, match="a.h5"):
        from_episodes(write_flat(tmp_path / "a.h5", obs=camera))


@pytest.mark.slow  # only a new process lacks the filters
def test_a_plugins_compression_is_read(tmp_path):
    import hdf5plugin

    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("obs", data=np.ones((999, 2)), **hdf5plugin.Blosc())
    code = (
        f"import worldnets as wn; print(wn.replay.EpisodeFolder({str(tmp_path)!r}).ranges()['obs'])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "1 to 1\n"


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
        (
            lambda file: file.create_dataset("obs", (10**12, 3), "f4", chunks=(9, 3)),
            "claims|the limit",
        ),
        (
            lambda file: file.create_dataset("obs", (2, 10**12), "f4", chunks=(1, 9)),
            "claims|the limit",
        ),
    ],
    ids=["cycle", "dangling", "long", "wide"],
)
def test_a_file_beyond_the_limits_is_refused_unread(tmp_path, spoil, message):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        spoil(file)
    with pytest.raises(ValueError, match=f"a.hdf5.*({message})"):
        EpisodeFolder(tmp_path)
