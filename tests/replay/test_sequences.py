import copy
import gc
import pickle
import shutil
import sys
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import worldnets as wn
from tests.replay.rows import add_steps, assert_same, contents, counting, row
from worldnets.replay import SequenceReplay, memory, ring
from worldnets.replay.ring import Ring
from worldnets.spaces import Discrete, Image, Vector


@pytest.mark.parametrize("on_disk", [False, True])
def test_windows_are_consecutive_in_one_environment_and_never_cross_the_head(on_disk, tmp_path):
    replay, step = counting(10, 2, directory=tmp_path if on_disk else None), 0
    for length in (7, 7, 1):
        for t in range(length):
            replay.add(**row(step, 2, first=t == 0, last=t == length - 1))
            step += 1
            if step >= 4:
                drawn = {tuple(map(tuple, w)) for w in replay.sample(100, 4)["obs"].tolist()}
                starts = range(max(step - 5, 0), step - 3)
                assert drawn == {
                    tuple((env, s + i) for i in range(4)) for env in (0, 1) for s in starts
                }
    batch = replay.sample(100, 4)
    assert (batch["is_first"] & batch["is_last"]).any()  # the episode of one step
    assert (len(replay), replay.total_added) == (10, 30)


def test_windows_are_uniform_over_environments_of_unequal_length():
    replay = add_steps(counting(100, 2), range(4))
    for step in range(4, 10):
        replay.add(**{k: v[1:] for k, v in row(step, 2).items()}, envs=[1])
    _, counts = replay.sample(12_000, 2)["index"][:, 0].unique(return_counts=True)
    assert len(counts) == 3 + 9
    assert (counts - 1000).abs().max() < 120


def test_the_size_of_a_million_frames_is_known_and_refused_before_allocating(monkeypatch, tmp_path):
    spaces = Image((64, 64, 3)), Discrete(17)
    nbytes = SequenceReplay.required_bytes(*spaces, 1e6)
    assert nbytes == 10**6 * (64 * 64 * 3 + 8 + 4 + 4)
    assert SequenceReplay(*spaces, 10).nbytes == nbytes // 10**5

    monkeypatch.setattr(memory, "available_memory", lambda: 2**33)
    with pytest.raises(MemoryError, match=r"11\.5 GiB.*8\.0 GiB.*directory="):
        SequenceReplay(*spaces, 10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**30))
    with pytest.raises(OSError, match=r"11\.5 GiB.*1\.0 GiB free"):
        SequenceReplay(*spaces, 10**6, directory=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="the free memory is not known")
def test_more_than_any_machine_has_is_refused():
    with pytest.raises(MemoryError, match="Lower `capacity`"):
        SequenceReplay(Image((64, 64, 3)), Discrete(2), 10**12)


def test_replays_share_a_directory_and_clean_up(tmp_path):
    (tmp_path / "worldnets-killed.ring").write_bytes(b"left over")
    a = add_steps(counting(directory=tmp_path), range(3))
    b = add_steps(counting(directory=tmp_path), range(5, 8))
    assert len(list(tmp_path.iterdir())) == 2
    assert [contents(r)["obs"][:, 1].tolist() for r in (a, b)] == [[0, 1, 2], [5, 6, 7]]
    del a, b
    gc.collect()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": np.zeros((2, 3))}, r"obs must have shape"),
        ({"obs": np.zeros(2)}, r"obs must have shape \(2, 2\)"),
        ({"obs": np.full((2, 2), np.nan)}, "obs must hold numbers"),
        ({"obs": np.full((2, 2), 1e300)}, "obs must fit its dtype"),
        ({"obs": np.full((2, 2), -np.inf, np.float32)}, "obs must hold numbers that are finite"),
        ({"obs": torch.tensor([[0, 0], [0, torch.inf]])}, "obs must hold numbers that are finite"),
        ({"obs": torch.full((2, 2), 1e300, dtype=torch.float64)}, "obs must fit its dtype"),
        ({"is_last": [0, np.nan]}, "is_last must hold numbers"),
        ({"prev_action": [1, 5]}, "prev_action must be from 0 to 4, got 5"),
        ({"prev_action": [1.0, 0.0]}, "integer indices"),
        ({"reward": [0, np.nan]}, "reward must be finite"),
        ({"reward": [0, np.inf]}, "reward must be finite"),
        ({"reward": 0.0}, "reward must have shape"),
        ({"reward": None}, "reward must be a tensor"),
        ({"is_terminal": [0, 0.5]}, "is_terminal must fit"),
        ({"is_last": [0, 2]}, "is_last must be from 0 to 1"),
        ({"extras": {"deter": [0, 0]}}, "Declare each"),
        ({"envs": [0, 0]}, "distinct"),
        ({"envs": [0, 2]}, "from 0 to 1"),
        ({"envs": [True, False]}, "distinct integers"),
    ],
)
def test_a_rejected_add_changes_nothing(change, message):
    replay, untouched = (add_steps(counting(8, 2), range(6)) for _ in range(2))
    with pytest.raises((ValueError, TypeError), match=message):
        replay.add(**row(6, 2) | change)
    assert replay.total_added == 12
    assert_same(replay.sample(20, 4), untouched.sample(20, 4))


def test_missing_keys_and_rescaled_pixels_are_named():
    replay = SequenceReplay({"image": Image((8, 8, 3)), "speed": Vector(())}, Discrete(5), 4)
    with pytest.raises(ValueError, match="obs/speed"):
        replay.add(**row(0) | {"obs": {"image": np.zeros((1, 8, 8, 3), np.uint8)}})
    with pytest.raises(ValueError, match="obs/image must be uint8"):
        replay.add(**row(0) | {"obs": {"image": np.zeros((1, 8, 8, 3)), "speed": [0]}})
    assert len(replay) == 0


def test_a_first_row_takes_any_placeholder_action():
    replay = SequenceReplay(Vector((2,)), Discrete(3, start=2), 4)
    replay.add(**row(0, first=True))
    with pytest.raises(ValueError, match="from 2 to 4, got 0"):
        replay.add(**row(0))
    assert len(replay) == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e300])
def test_a_placeholder_action_that_is_not_finite_is_stored_as_zero(bad):
    replay = SequenceReplay(Vector(2), Vector(2), 4)
    replay.add(**row(0, first=True) | {"prev_action": [[bad, 3]]})
    with pytest.raises(ValueError, match="prev_action must"):
        replay.add(**row(1) | {"prev_action": [[bad, 3]]})
    assert contents(replay)["prev_action"].tolist() == [[0, 3]]


def test_an_interrupted_add_leaves_no_half_written_row(monkeypatch):
    replay = add_steps(counting(4), range(4))

    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Ring, "commit", interrupt)
        add_steps(replay, [99])
    assert contents(replay)["obs"][:, 1].tolist() == [1, 2, 3]
    assert contents(add_steps(replay, [4]))["obs"][:, 1].tolist() == [1, 2, 3, 4]


def test_too_little_data_and_bad_sizes_say_what_to_do():
    replay = add_steps(counting(10, 2), range(3))
    assert replay.can_sample(3) and not replay.can_sample(4)
    with pytest.raises(ValueError, match="more than 3. Add more rows"):
        replay.sample(1, 4)
    with pytest.raises(ValueError, match="= 5: raise `capacity`"):
        replay.sample(1, 6)
    with pytest.raises(ValueError, match="`batch_size` must be a positive integer"):
        replay.sample(0, 1)
    with pytest.raises(ValueError, match="at least num_envs=4"):
        counting(3, 4)


@pytest.mark.parametrize("threads", [1, 2])
def test_large_frames_come_back_exactly(threads):
    frames = np.random.default_rng(0).integers(256, size=(40, 1, 64, 64, 3), dtype=np.uint8)
    replay = SequenceReplay(Image((64, 64, 3)), Discrete(5), 32, seed=0)
    for step, frame in enumerate(frames):
        replay.add(**row(step) | {"obs": frame[:, ::-1]})
    torch.set_num_threads(threads)
    try:
        batch = replay.sample(8, 16)
    finally:
        torch.set_num_threads(1)
    assert batch["obs"].dtype == torch.uint8
    np.testing.assert_array_equal(batch["obs"], frames[batch["index"], 0, ::-1])


def test_a_sample_is_a_copy_and_is_freed_at_once():
    replay = add_steps(counting(), range(4))
    gc.disable()
    try:
        sampled = weakref.ref(replay.sample(1, 4)["obs"].zero_())
        assert sampled() is None
    finally:
        gc.enable()
    assert contents(replay)["obs"][:, 1].tolist() == [0, 1, 2, 3]


def test_samples_go_into_a_world_model_and_its_states_come_back():
    obs = {"camera": Image((16, 16, 3)), "arm": {"joints": Vector(3), "tool": Discrete(3, start=1)}}
    action = {"move": Vector(2, low=-1, high=1), "grip": Discrete(2)}
    model = wn.WorldModel(obs, action, wn.presets.dreamer_v3("1m"))
    extras = {"deter": Vector(model.config.deter, "float16")}
    replay = SequenceReplay(model.obs_space, model.action_space, 8, 2, extras=extras)
    for step in range(4):
        values = {"obs": model.obs_space.example(2), "prev_action": model.action_space.example(2)}
        replay.add(**row(step, 2, first=step == 0) | values)
    batch = replay.sample(1, 4)
    out = model(batch)
    assert out.loss.isfinite() and out.losses["obs/camera"].shape == (1, 4)
    assert replay.update(batch["index"], {"deter": out.states.deter}) == 4
    again = replay.sample(20, 4)
    same = (again["index"] == batch["index"]).all(1)
    assert_same(again["extras"]["deter"][same][0], out.states.deter[0].detach().half())
    assert not again["extras"]["deter"][~same].any()


def test_updates_to_overwritten_rows_are_dropped():
    replay = add_steps(counting(4, extras={"a": Vector(()), "b": Vector(())}), range(4))
    index = replay.sample(1, 4)["index"]
    assert replay.update(index, {"a": torch.ones(1, 4, dtype=torch.bfloat16)}) == 4
    add_steps(replay, [4])
    replay.add(**row(5), extras={"a": [7]})
    assert replay.update(index, {"b": [[1, 2, 3, 4]]}) == 2
    assert replay.update([3, 3], {"b": [5, 6]}) == 1
    with pytest.raises(ValueError, match="extras/b must have shape"):
        replay.update([2], {"a": [9], "b": [9, 9]})
    with pytest.raises(ValueError, match="names no row"):
        replay.update([2, 6], {"a": [9, 9]})
    extras = contents(replay)["extras"]
    assert (extras["a"].tolist(), extras["b"].tolist()) == ([1, 1, 0, 7], [3, 6, 0, 0])


@pytest.mark.parametrize("kind", [torch.tensor, np.array])
@pytest.mark.parametrize("bad", [np.nan, -np.inf, 70_000])
def test_a_bad_state_is_refused_and_nothing_is_written(kind, bad):
    extras = dict.fromkeys("ab", Vector(40, "float16"))
    replay = add_steps(counting(4, extras=extras), range(4))
    good, spoilt = np.full((4, 40), 0.1), np.full((4, 40), 0.1)
    spoilt[2, 17] = bad
    with pytest.raises(ValueError, match="extras/b must"):
        replay.update([0, 1, 2, 3], {"a": kind(good), "b": kind(spoilt)})
    assert not contents(replay)["extras"]["a"].any()


def test_only_the_first_row_of_the_extras_is_given_on_request():
    replay, twin = (add_steps(counting(extras={"z": Vector(2)}), range(10)) for _ in range(2))
    for each in replay, twin:
        each.update(np.arange(10), {"z": torch.arange(20.0).view(10, 2)})
    whole = twin.sample(5, 4)
    first = {"z": 2.0 * whole["index"][:, :1, None] + torch.arange(2)}
    assert_same(replay.sample(5, 4, first_extras=True), whole | {"extras": first})


def test_the_seed_alone_decides_the_draws():
    a, b, c = (add_steps(counting(50, seed=seed), range(50)) for seed in (1, 1, 2))
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    assert_same(first := a.sample(8, 2), b.sample(8, 2))
    assert not torch.equal(first["index"], c.sample(8, 2)["index"])
    assert_same(before, (torch.get_rng_state(), np.random.get_state()[1]))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_replay_on_disk_is_independent(clone, tmp_path):
    replay = add_steps(counting(4, directory=tmp_path), range(6))
    other = add_steps(clone(replay), [6])
    assert contents(replay)["obs"][:, 1].tolist() == [2, 3, 4, 5]
    assert contents(other)["obs"][:, 1].tolist() == [3, 4, 5, 6]


def test_a_window_overwritten_while_it_is_read_is_drawn_again(monkeypatch):
    replay, read, pending = add_steps(counting(4), range(4)), Ring.read, [4]

    def read_during_an_add(*args):
        add_steps(replay, [pending.pop()] if pending else [])
        return read(*args)

    monkeypatch.setattr(Ring, "read", read_during_an_add)
    assert contents(replay)["obs"][:, 1].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("is_owner", [True, False])
def test_a_full_ring_of_one_window_is_sampled_in_the_middle_of_a_write(is_owner, monkeypatch):
    replay, commit = add_steps(counting(4), range(4)), Ring.commit
    replay._ring._owner += not is_owner  # as in a worker, which cannot take the lock
    writing, waiting = threading.Event(), threading.Event()

    def slow_commit(*args):
        writing.set()
        waiting.wait()
        commit(*args)

    monkeypatch.setattr(Ring, "commit", slow_commit)
    monkeypatch.setattr(
        ring, "time", SimpleNamespace(sleep=lambda _: (waiting.set(), writer.join()))
    )
    (writer := threading.Thread(target=add_steps, args=(replay, [4]), daemon=True)).start()
    writing.wait()
    assert len(replay) == 3
    assert replay.sample(1, 4)["index"].tolist() == [[1, 2, 3, 4]]


@pytest.mark.parametrize(("size", "prioritized"), [(64, False), (16, False), (16, True)])
def test_one_thread_samples_while_another_adds(size, prioritized):
    replay = add_steps(counting(size, prioritized=prioritized), range(64))
    writer = threading.Thread(target=add_steps, args=(replay, range(64, 600)))
    writer.start()
    while writer.is_alive():
        assert replay.can_sample(16)
        batch = replay.sample(4, 16)
        assert_same(batch["obs"][..., 1].long(), batch["index"])
    assert replay.total_added == 600


def test_a_dataloader_without_workers_draws_as_sample_does():
    replay, twin = (add_steps(counting(), range(10)) for _ in range(2))
    loader = DataLoader(replay.dataset(2, 3, batches=3), batch_size=None)
    assert_same(list(loader), [twin.sample(2, 3) for _ in range(3)])


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
def test_workers_and_epochs_draw_different_windows():
    dataset = add_steps(counting(200), range(200)).dataset(4, 3, batches=5)
    loader = DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context="fork")
    assert len({str(batch["index"]) for _ in range(2) for batch in loader}) == 10


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_see_later_rows_of_a_replay_on_disk(start, tmp_path):
    replay = add_steps(counting(directory=tmp_path), range(10))
    dataset = replay.dataset(2, 3, batches=8)
    batches = iter(DataLoader(dataset, None, num_workers=1, multiprocessing_context=start))
    assert next(batches)["obs"].max() < 10
    add_steps(replay, range(10, 30))
    assert list(batches)[-1]["obs"][..., 1].min() >= 20


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("change", "start"),
    [
        *((change, "fork") for change in ("add", "update", "end_episodes")),
        pytest.param("add", "spawn", marks=pytest.mark.slow),
    ],
)
def test_workers_refuse_a_stale_copy_of_a_replay_in_memory(change, start):
    replay = add_steps(counting(extras={"z": Vector(())}), range(10))
    dataset = replay.dataset(2, 3, batches=8)
    loader = DataLoader(dataset, None, num_workers=1, multiprocessing_context=start)
    next(batches := iter(loader))
    {
        "add": lambda: add_steps(replay, [10]),
        "update": lambda: replay.update([9], {"z": [1.0]}),
        "end_episodes": replay.end_episodes,
    }[change]()
    with pytest.raises(RuntimeError, match="has changed.*directory="):
        list(batches)
    assert len(list(loader)) == 8  # new workers get a new copy


def test_a_dataset_that_ends_has_a_length():
    replay = add_steps(counting(), range(10))
    dataset = replay.dataset(4, 8, batches=6)
    assert len(dataset) == len(DataLoader(dataset, batch_size=None)) == len(list(dataset)) == 6
    assert not hasattr(replay.dataset(4, 8), "__len__")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_samples_go_to_the_device_and_updates_come_from_it():
    replay = add_steps(counting(4, extras={"a": Vector(())}), range(4))
    batch = replay.sample(1, 4, device="cuda")
    replay.update(batch["index"], {"a": batch["reward"]})
    assert batch["obs"].is_cuda and contents(replay)["extras"]["a"].tolist() == [0, 0.5, 1, 1.5]
