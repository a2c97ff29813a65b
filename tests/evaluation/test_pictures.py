import io

import numpy as np
import PIL.Image
import pytest
import torch

import worldnets as wn
from tests.evaluation.test_scores import ACTIONS, add_episode, model_for, one_window
from worldnets.evaluation import strips, what_if


@pytest.fixture(scope="module")
def report():
    return wn.evaluate(model_for(), one_window(), context=2, horizon=2, windows=1)


def count(pixels, grey):
    return (np.asarray(pixels) == grey).all(-1).sum()


def test_a_strip_shows_the_true_frames_and_an_animation_one_at_a_time(report):
    tile = 128 * 128
    assert count(report.draw(), 51) >= tile and count(report.draw(), 102) >= tile
    frames = report.draw(animated=True).pixels
    assert [count(frame, 102) >= tile for frame in frames] == [False, False, True, False]


@pytest.mark.parametrize("key", ["obs/eye", "obs/arm/tool"])
def test_a_notebook_a_logger_and_a_file_get_the_same_picture(report, key, tmp_path):
    still, movie = report.draw(key), report.draw(key, animated=True)
    still.save(tmp_path / "a.png")
    movie.save(tmp_path / "a.gif")
    for source in tmp_path / "a.png", io.BytesIO(still._repr_png_()):
        assert np.array_equal(PIL.Image.open(source), np.asarray(still))
    with PIL.Image.open(tmp_path / "a.gif") as saved:
        assert saved.n_frames == len(np.asarray(movie)) > 1 and "image/gif" in movie._repr_html_()
    with pytest.raises(ValueError, match="saved as .gif"):
        movie.save(tmp_path / "b.png")


def test_each_plan_gets_a_row_of_its_own():
    model, start = model_for(), one_window().sample(1, 2)
    left, right = torch.full((1, 3, 1), -1.0), torch.ones(1, 3, 1)
    same, different = (what_if(model, start, {"a": left, "b": b}).pixels for b in (left, right))
    changed = np.flatnonzero((same != different).any((1, 2)))
    assert len(changed) and changed.min() > len(same) - 160  # only the last row of frames
    with pytest.raises(ValueError, match="of one shape"):
        what_if(model, start, {"a": left, "b": right[:, :2]})


def test_a_key_stays_text():
    space = {"$\\broken{$\nx": wn.spaces.Vector(())}
    replay = wn.SequenceReplay(space, ACTIONS, 3)
    add_episode(replay, dict.fromkeys(space, torch.arange(3.0)), torch.zeros(3, 1), [0] * 3)
    report = wn.evaluate(model_for(space, reward=False), replay, 1, 2, 1)
    assert len(str(report).splitlines()) == 4
    assert report.plot().pixels.std() > 0 and report.draw().pixels.std() > 0
    with pytest.raises(ValueError, match="`key` must be one of"):
        report.draw("x")


@pytest.mark.parametrize("layout", ["HW", "HWC", "CHW", "THWC", "TCHW"])
def test_every_layout_is_drawn_upright(layout):
    shape = [{"T": 2, "H": 4, "W": 6, "C": 3}[axis] for axis in layout]
    x = torch.zeros(3, 1, 1, *shape)
    x.select(3 + layout.index("H"), 0).fill_(5)
    rgb = strips.to_rgb(wn.spaces.Image(shape, float, layout), x)
    assert rgb.shape == (3, 1, 1, 4, 6, 3)
    assert (rgb[..., 0, :, :] == 255).all() and not rgb[..., 1:, :, :].any()
