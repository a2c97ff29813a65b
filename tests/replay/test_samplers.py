import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.replay.rows import add_steps, assert_same, counting, row
from worldnets.replay import HindsightReplay, SequenceReplay, dataset
from worldnets.replay.sumtree import SumTree
from worldnets.spaces import Discrete, Vector


def starts(batch):
    """The environment and the step at which each window begins."""
    return [tuple(pair) for pair in batch["obs"][:, 0].long().tolist()]


def add_to(replay, env, step):
    replay.add(**{k: v[env : env + 1] for k, v in row(step, replay.num_envs).items()}, envs=[env])


@given(st.lists(st.integers(0, 3), min_size=20, max_size=60), st.integers(1, 4), st.integers(4, 9))
def test_the_queue_gives_what_a_list_of_windows_does(events, length, size):
    replay, added, queue = counting(3 * size, 3, online=True), [0, 0, 0], []
    for event in events:
        if event < 3:
            add_to(replay, event, added[event])
            added[event] += 1
            if added[event] % length == 0:
                queue.append((event, added[event] - length))
        elif replay.can_sample(length):
            queue = [(env, step) for env, step in queue if step >= added[env] - size]
            assert starts(replay.sample(2, length))[: len(queue)] == queue[:2]
            queue = queue[2:]


def test_a_batch_is_filled_up_uniformly_and_other_draws_leave_the_queue_alone():
    replay = add_steps(counting(20, online=True), range(9))
    replay.sample(8, 4, within_episode=True)
    replay._batch(8, 4, None, np.random.default_rng(0))
    with pytest.raises(ValueError, match="more than 9"):
        replay.sample(1, 10)
    steps = replay.sample(6002, 4)["index"][:, 0]
    assert steps[:2].tolist() == [0, 4]
    assert steps[2:].bincount().tolist() == pytest.approx([1000] * 6, rel=0.12)


@pytest.mark.parametrize("size", [1, 32, 33, 2000])
def test_a_sum_tree_draws_in_proportion(size):
    tree, rng, weights = SumTree(size), np.random.default_rng(0), np.zeros(size)
    tree.set(np.arange(size), np.full(size, 1e30))  # which must leave no rounding error behind
    places = np.unique([0, size // 2, size - 1])
    weights[places] = np.arange(1, len(places) + 1)
    tree.set(np.arange(size), weights)
    shares = np.bincount(tree.draw(20_000, rng), minlength=size) / 20_000
    assert shares == pytest.approx(weights / weights.sum(), rel=0.05)


EVENTS = st.sampled_from(["add", "add", "add", "train", "train"])


@given(st.lists(st.tuples(EVENTS, st.integers(0, 1), st.integers(1, 3)), min_size=9, max_size=30))
def test_windows_are_drawn_by_curious_replays_rule(events):
    replay, rng = add_steps(counting(12, 2, prioritized=True), range(3)), np.random.default_rng(0)
    added, visits, priority = [3, 3], {}, {}
    for event, env, length in events:
        if event == "add":
            for _ in range(length):
                add_to(replay, env, added[env])
                added[env] += 1
            continue
        index = replay.sample(3, length)["index"]
        losses = rng.uniform(-1e6, 1e6, index.shape)
        replay.update_priorities(index, losses)
        for i, loss in dict(zip(index.flatten().tolist(), losses.flat, strict=True)).items():
            visits[i] = visits.get(i, 0) + 1
            priority[i] = 1e4 * 0.7 ** visits[i] + (abs(loss) + 0.01) ** 0.7
    wanted = np.zeros(2 * max(added))
    for env, count in enumerate(added):
        for last in range(max(count - 6, 0) + 1, count):
            wanted[2 * last + env] = priority.get(2 * last + env, 1e5)
    drawn = np.bincount(replay.sample(10_000, 2)["index"][:, -1], minlength=len(wanted))
    assert drawn / 10_000 == pytest.approx(wanted / wanted.sum(), abs=0.02)
    assert not drawn[wanted == 0].any()


def test_priorities_have_the_published_values_and_refuse_a_bad_loss(tmp_path):
    replay = add_steps(counting(3, prioritized=True), range(4))
    assert replay.update_priorities([[0, 1, 2]], torch.tensor([[5, 0.99, 0]]).requires_grad_()) == 2
    replay.update_priorities([1], [0.99])
    for loss in (np.nan, np.inf, -1e300):
        with pytest.raises(ValueError, match="`loss` must be finite"):
            replay.update_priorities([1, 2], [0, loss])
    with pytest.raises(ValueError, match="not their mean"):
        replay.update_priorities([1, 2], 0.5)
    with pytest.raises(ValueError, match="prioritized=True"):
        counting().update_priorities([0], [0])
    replay.save(tmp_path / "r.npz")
    with np.load(tmp_path / "r.npz") as saved:
        assert saved["priority"].tolist() == pytest.approx([4901, 7000.0398, 1e5], rel=1e-7)


@pytest.mark.parametrize("form", ["file", "pickle"])
def test_the_queue_and_the_priorities_survive_saving(form, tmp_path):
    options = {"online": True, "prioritized": True}
    replay = add_steps(counting(20, 2, **options), range(13))
    assert replay.nbytes == SequenceReplay.required_bytes(Vector(2), Discrete(5), 20, **options)
    replay.update_priorities(replay.sample(3, 3)["index"], torch.rand(3, 3) * 1e6)
    replay.save(tmp_path / "r.npz")
    saved = SequenceReplay.load(tmp_path / "r.npz") if form == "file" else None
    results = []
    for each in (saved or pickle.loads(pickle.dumps(replay)), replay):
        batch = add_steps(each, [13, 14]).sample(8, 3)
        each.update_priorities(batch["index"], batch["reward"])
        results.append([batch, each.sample(200, 3)])
    assert_same(*results)
    assert starts(results[0][0])[:4] == [(1, 6), (0, 9), (1, 9), (0, 12)]


def test_loading_can_switch_either_on_or_off(tmp_path):
    add_steps(counting(20), range(8)).save(tmp_path / "r.npz")
    replay = SequenceReplay.load(tmp_path / "r.npz", online=True, prioritized=True)
    steps = add_steps(replay, [8, 9]).sample(500, 2)["index"][:, 0]
    assert steps[0] == 8 and set(steps.tolist()) == set(range(9))
    replay.save(tmp_path / "r.npz")
    replay = SequenceReplay.load(tmp_path / "r.npz", online=False)
    assert (replay.online, replay.prioritized, len(replay)) == (False, True, 10)


def test_hindsight_takes_the_queue_and_gives_first_extras():
    space = dict.fromkeys(["achieved_goal", "desired_goal"], Vector(()))
    options = {"extras": {"z": Vector(())}, "online": True, "relabel_prob": 1}
    replay = HindsightReplay(
        space, Discrete(5), 9, compute_reward=lambda a, d, info: info["z"], **options
    )
    for t in range(6):
        replay.add(**row(t) | {"obs": {key: [t] for key in space}}, extras={"z": [10 * t]})
    batch = replay.sample(2, 3, first_extras=True)
    assert batch["extras"]["z"].tolist() == [[0], [30]]
    assert batch["reward"].tolist() == [[0, 10, 20], [30, 40, 50]]


def test_a_dataset_takes_the_queue_but_its_workers_cannot(monkeypatch):
    batches = add_steps(counting(online=True), range(6)).dataset(1, 2, batches=3)
    assert [starts(batch) for batch in batches] == [[(0, 0)], [(0, 2)], [(0, 4)]]
    monkeypatch.setattr(dataset, "get_worker_info", lambda: "a worker")
    with pytest.raises(ValueError, match="num_workers=0"):
        list(batches)
