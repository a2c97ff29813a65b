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


def test_an_absent_chunk_is_zeros_only_where_its_writer_leaves_such_out(store):
    for key, chunk in ("state", "1.0"), ("img", "2.0.0.0"):
        (store / "data" / key / chunk).unlink()
        with pytest.raises(ValueError, match=f"{key}/{chunk}.*absent"):
            from_episodes(store)
        change(store / "data" / key, dimension_separator=".")
        if key == "state":
            assert contents(from_episodes(store))["obs"]["state"][:, 0].tolist() == [
                0,
                1,
                2,
                0,
                0,
                0,
                7,
                8,
            ]
    with pytest.raises(ValueError, match="absent"):
        from_episodes(store)


@pytest.mark.parametrize("file", ["data/img/1.0.0.0", "data/state/.zarray", "meta/episode_ends/0"])
def test_a_cut_file_is_named(store, file):
    whole = (store / file).read_bytes()
    for size in (0, 9, len(whole) - 1):
        (store / file).write_bytes(whole[:size])
        with pytest.raises(ValueError, match=file):
            from_episodes(store)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"compressor": {"id": "pickle"}}, "codec 'pickle' is none of"),
        ({"shape": [10**12, 2]}, "limit"),
        ({"shape": [8, 10**12]}, "limit"),
        ({"chunks": [10**12, 2]}, "limit"),
        ({"chunks": [0, 2]}, "do not fit"),
        ({"chunks": [4, 2]}, "not that in its header"),
        ({"shape": [7, 2]}, "'state' has 7 steps"),
        ({"dimension_separator": "/../"}, "no separator"),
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
    (store / "data/state/.zarray").unlink()
    with pytest.raises(ValueError, match="data/state has chunks, but no .zarray"):
        EpisodeFolder(store)
