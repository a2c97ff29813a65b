"""diffusion_policy's replay buffers."""

import json
import shutil

import numpy as np
import pytest

from tests.data import layouts, truth
from tests.data.truth import assert_holds, expected
from tests.replay.rows import contents
from worldnets.replay import EpisodeFolder, from_episodes
from worldnets.spaces import Image

pytestmark = pytest.mark.filterwarnings("error::UserWarning:worldnets", "error::UserWarning:tests")


EPISODES = truth.make([4, 4])


@pytest.fixture
def store(tmp_path):
    return layouts.zarr(tmp_path, EPISODES)


def change(array, **changes):
    meta = json.loads((array / ".zarray").read_text())
    (array / ".zarray").write_text(json.dumps(meta | changes))


def test_whole_floats_become_pixels_and_others_stay(store):
    assert EpisodeFolder(store).obs_space.leaves["img"] == Image((16, 16, 3))
    images, floats = layouts.zarr_columns(EPISODES)[0]["img"], Image((16, 16, 3), "float32")
    layouts.zarr_array(store / "data/img", images / 255, (3, 16, 16, 3))
    assert EpisodeFolder(store).obs_space.leaves["img"] == floats
    images[1] += 0.5
    layouts.zarr_array(store / "data/img", images, (3, 16, 16, 3))
    with pytest.raises(ValueError, match="'img' must hold whole numbers.*96.5.*`overrides`"):
        from_episodes(store)
    replay = from_episodes(store, overrides={"img": floats})
    np.testing.assert_array_equal(contents(replay)["obs"]["img"], images)


def test_jpeg_2000_frames_chunks_across_axes_and_a_zip_of_the_folder_itself(store):
    import imagecodecs

    columns, codec = layouts.zarr_columns(EPISODES)[0], {"id": "imagecodecs_jpeg2k", "level": 50}
    encode = lambda chunk: imagecodecs.jpeg2k_encode(chunk[0])  # noqa: E731
    layouts.zarr_array(store / "data/img", np.uint8(columns["img"]), (1, 16, 16, 3), codec, encode)
    layouts.zarr_array(store / "data/state", columns["state"], (5, 1), {"id": "zlib"})
    archive = shutil.make_archive(str(store.parent / "a"), "zip", store.parent, store.name)
    assert_holds(from_episodes(archive), expected(EPISODES, ""))


@pytest.mark.parametrize(
    "options", [{}, {"zarr_format": 2}, {"shards": True}, {"zipped": True}], ids=str
)
def test_stores_as_the_zarr_package_writes_them_without_their_chunks_of_zeros(tmp_path, options):
    zarr = pytest.importorskip("zarr", "3")
    (columns, ends), path = layouts.zarr_columns(EPISODES), tmp_path / "new.zarr"
    columns["state"][:4], columns["img"][:4] = 0, 0
    root = zarr.open_group(path, mode="w", zarr_format=options.get("zarr_format"))
    for key, x in columns.items():
        shards = (4, *x.shape[1:]) if "shards" in options else None
        root.create_array(f"data/{key}", data=x, chunks=(2, *x.shape[1:]), shards=shards)
    root.create_array("data/notes", shape=(8,), dtype=str)
    root.create_array("meta/episode_ends", data=ends)
    if "zipped" in options:
        path = shutil.make_archive(str(path), "zip", path)
    found = contents(from_episodes(path))
    for key in "state", "img":
        np.testing.assert_array_equal(found["obs"][key], columns[key])
    assert found["is_first"].nonzero().flatten().tolist() == [0, 4]


def test_a_pickle_codec_of_format_3_is_refused(tmp_path):
    root = pytest.importorskip("zarr", "3").open_group(tmp_path / "new.zarr", mode="w")
    root.create_array("meta/episode_ends", data=np.array([4]))
    file = tmp_path / "new.zarr/meta/episode_ends/zarr.json"
    file.write_text(file.read_text().replace('"zstd"', '"numcodecs.pickle"'))
    with pytest.raises(ValueError, match="codec is pickle"):
        EpisodeFolder(tmp_path / "new.zarr")


def test_a_store_of_holes_beyond_the_disk_is_refused_unread(store):
    change(store / "data/img", shape=[10**9, 640, 480, 3])
    with pytest.raises(ValueError, match="claims 3,433,2.* GiB"):
        EpisodeFolder(store)


@pytest.mark.parametrize("file", ["data/img/1.0.0.0", "data/state/.zarray", "meta/episode_ends/0"])
def test_a_cut_file_is_named(store, file):
    whole = (store / file).read_bytes()
    for size in (0, 9, len(whole) - 1):
        (store / file).write_bytes(whole[:size])
        with pytest.raises(ValueError, match=file.rpartition("/")[0]):
            from_episodes(store)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"compressor": {"id": "pickle"}}, "codec is pickle"),
        ({"shape": [10**12, 2]}, "limit"),
        ({"shape": [8, 10**12]}, "limit"),
        ({"chunks": [10**12, 2]}, "limit"),
        ({"chunks": [0, 2]}, "state"),
        ({"chunks": [4, 2]}, "state"),
        ({"shape": [7, 2]}, "'state' has 7 steps"),
        ({"dimension_separator": "/../"}, "state"),
    ],
)
def test_a_bad_description_is_refused(store, changes, message):
    change(store / "data/state", **changes)
    with pytest.raises(ValueError, match=f"replay.zarr.*{message}"):
        from_episodes(store)


@pytest.mark.parametrize(("ends", "message"), [([4, 7], "must end with"), ([9, 8], "overlap")])
def test_episode_ends_must_fit(store, ends, message):
    layouts.zarr_array(store / "meta/episode_ends", np.array(ends), (2,))
    with pytest.raises(ValueError, match=message):
        EpisodeFolder(store)


def test_a_lost_description_and_a_link_out_of_the_store_are_refused(store):
    chunk = store / "data/state/0.0"
    chunk.symlink_to(chunk.rename(store.parent / "elsewhere"))
    with pytest.raises(ValueError, match="outside"):
        from_episodes(store)
    chunk.resolve().replace(chunk)
    (store / "data/state/.zarray").unlink()
    with pytest.raises(ValueError, match="data/state has chunks, but no .zarray"):
        EpisodeFolder(store)
