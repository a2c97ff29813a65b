"""A replay that is saved to a folder, a part at a time."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import worldnets as wn
from worldnets.spaces import Discrete, Vector


def make(capacity, online=False):
    return wn.SequenceReplay(
        Vector(8), Discrete(2), capacity, 2, seed=0, extras={"h": Vector(1)}, online=online
    )


def add(replay, steps):
    for t in range(replay.total_added, replay.total_added + steps):
        flags = {"is_first": [t % 7 == 0] * 2, "is_last": [False] * 2, "is_terminal": [False] * 2}
        replay.add(obs=np.full((2, 8), t), prev_action=[t % 2] * 2, reward=[t, -t], **flags)


@given(
    counts=st.lists(st.integers(0, 150), max_size=4),
    online=st.booleans(),
    capacity=st.sampled_from([None, 60]),
)
def test_the_parts_give_what_one_file_does(tmp_path_factory, counts, online, capacity):
    replay, folder = make(240, online), tmp_path_factory.mktemp("parts")
    for count in [100, *counts]:
        add(replay, count)
        replay.update(replay.sample(2, 3)["index"], {"h": np.full((2, 3, 1), count)})
        replay.save(folder)
    replay.save(folder / "whole.npz")
    one, other = (
        wn.SequenceReplay.load(x, capacity=capacity) for x in (folder, folder / "whole.npz")
    )
    assert_close(one.sample(64, 5), other.sample(64, 5), atol=0, rtol=0)
    assert (len(one), one.total_added) == (len(other), other.total_added)


def test_a_later_save_writes_only_what_is_new_and_a_cut_one_is_named(tmp_path):
    add(replay := make(4000), 1900)
    replay.save(tmp_path)
    add(replay, 10)
    replay.save(tmp_path)
    whole, changes = sorted(tmp_path.iterdir())
    assert changes.stat().st_size < whole.stat().st_size / 20
    changes.write_bytes(changes.read_bytes()[:-30])
    with pytest.raises(ValueError, match=f"damaged {changes.name}"):
        wn.SequenceReplay.load(tmp_path)
    make(10).save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 1 and not len(wn.SequenceReplay.load(tmp_path))
