"""What a folder tells of itself, and its options."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from tests.data import layouts, truth
from tests.data.truth import OBS, T, lists, write
from tests.replay.demos import write_demos
from tests.replay.rows import contents
from tests.test_docs import ROOT, blocks
from worldnets.data import dataset
from worldnets.replay import EpisodeFolder, from_episodes
from worldnets.spaces import Image, Schema, Vector

pytestmark = pytest.mark.filterwarnings("error::UserWarning:worldnets", "error::UserWarning:tests")


def test_printing_shows_what_was_found_and_a_bar_the_progress(tmp_path, capsys):
    folder = EpisodeFolder(path := write_demos(tmp_path / "a.hdf5"))
    page = (ROOT / "docs" / "data.md").read_text("utf-8")
    assert f"```text\n{folder}\n```".replace(str(path), "demos.hdf5") in page
    folder.to_replay(progress=False)
    assert not capsys.readouterr().err
    folder.to_replay(progress=True)
    assert "125 of 125" in capsys.readouterr().err


@pytest.mark.parametrize("source", ["demos.hdf5", "pusht"])
def test_under_ten_lines_lead_from_a_dataset_to_the_table(tmp_path, monkeypatch, capsys, source):
    monkeypatch.chdir(tmp_path)
    write_demos("demos.hdf5")
    layouts.lerobot(Path("pusht"), truth.make([24, 24]))
    example = blocks(ROOT / "docs" / "data.md")[0]
    assert len([line for line in example.splitlines() if line]) < 10
    exec(example.replace('"demos.hdf5"', repr(source)), {})
    camera = layouts.CAMERA if source == "pusht" else "agentview_image"
    assert f"obs/{camera}" in (table := capsys.readouterr().out) and "prediction" in table


def test_ranges_are_exact_unless_a_key_is_large(monkeypatch):
    source = [
        {"x": OBS + n, "image": truth.frames(OBS + n), "action": T[1:] + n} for n in (0, 9, 20)
    ]
    wanted = {"obs/image": (20, 228, True), "obs/x": (0, 23, True), "prev_action": (1, 23, True)}
    assert EpisodeFolder(source).ranges() == wanted
    monkeypatch.setattr(dataset, "_RANGE_BYTES", 1000)
    ranges = EpisodeFolder(source).ranges()
    assert ranges == wanted | {"obs/image": (20, 162, False)}
    assert str(ranges["obs/image"]) == "20 to 162 in the first steps"


def test_episodes_are_chosen_by_number_and_later_files_stay_shut(tmp_path):
    write(tmp_path, *({"obs": T[:1] + n} for n in range(4)))
    assert lists(EpisodeFolder(tmp_path, episodes=np.array([3, 1])).to_replay(), "obs") == [[1, 3]]
    with pytest.raises(ValueError, match="has 4, but there are only 4"):
        EpisodeFolder(tmp_path, episodes=[4])
    (tmp_path / "episode_3.npz").write_text("not downloaded")
    folder = EpisodeFolder(tmp_path, episodes=range(3))
    assert len(folder) == 3
    with pytest.raises(ValueError, match="not by both"):
        folder.to_replay(folder.files[:1])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("episodes", value) for value in (3, [], [-1], [0, 0], [0.5], [True])),
        *(("stride", value) for value in (0, 1.5, "2")),
        *(("resize", value) for value in (0, (8,), (8, 8, 3), (8, 0.5))),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must"):
        EpisodeFolder({"obs": OBS}, **{name: value})


@pytest.mark.parametrize(("layout", "axes"), [("HWC", (0, 1, 2, 3)), ("CHW", (0, 3, 1, 2))])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_colours_are_resized_as_pillow_does(layout, axes, dtype):
    pictures = np.random.default_rng(0).integers(256, size=(2, 24, 36, 3), dtype=np.uint8)
    source = {"image": pictures.transpose(axes).astype(dtype), "state": OBS[:2]}
    replay = from_episodes(source, resize=(8, 10))
    wanted = [PIL.Image.fromarray(x).resize((10, 8), PIL.Image.BILINEAR) for x in pictures]
    wanted = np.transpose(wanted, axes)
    assert replay.obs_space == Schema(
        {"image": Image(wanted.shape[1:], dtype, layout), "state": Vector(2)}
    )
    np.testing.assert_allclose(contents(replay)["obs"]["image"].float(), wanted, rtol=0, atol=1.01)


def test_depths_are_picked_and_files_of_several_sizes_meet():
    depths = [np.kron([[1, 5], [9, 2]], np.ones((1, n, n), "f")) for n in (8, 12)]
    replay = from_episodes([{"obs": depth} for depth in depths], resize=2)
    assert lists(replay, "obs") == [[[[1, 5], [9, 2]]] * 2]
