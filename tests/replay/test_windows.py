import collections

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.replay.rows import counting, row


def episodes_of(lengths, capacity=1000, num_envs=1):
    replay, step = counting(capacity, num_envs), 0
    for length in lengths:
        for t in range(length):
            replay.add(**row(step, num_envs, first=t == 0, last=t == length - 1))
            step += 1
    return replay


@given(st.lists(st.integers(1, 9), min_size=1, max_size=8), st.integers(1, 9), st.integers(9, 40))
def test_exactly_the_windows_inside_an_episode_are_drawn(lengths, length, size):
    replay = episodes_of(lengths, 2 * size, num_envs=2)
    owner = [i for i, n in enumerate(lengths) for _ in range(n)]
    held = range(max(0, len(owner) - size), len(owner))
    wanted = {t for t in held if t + length <= len(owner) and owner[t] == owner[t + length - 1]}
    if not wanted:
        longest = max(collections.Counter(owner[t] for t in held).values())
        with pytest.raises(ValueError, match=f"the longest has {longest}"):
            replay.sample(1, length, within_episode=True)
        return
    starts = replay.sample(2000, length, within_episode=True)["obs"][:, 0].long().tolist()
    assert set(map(tuple, starts)) == {(env, t) for env in (0, 1) for t in wanted}


@pytest.mark.parametrize("short", [0, 300])
def test_the_draw_is_uniform_however_rare_such_windows_are(short):
    replay = episodes_of([5, 7, *[1] * short])
    starts = replay.sample(4000, 5, within_episode=True)["obs"][:, 0, 1].long()
    assert starts.bincount()[[0, 5, 6, 7]].tolist() == pytest.approx([1000] * 4, rel=0.1)
