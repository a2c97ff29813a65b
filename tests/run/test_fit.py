"""`worldnets fit`, `demo` and `inspect`."""

import errno
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import worldnets as wn
from worldnets.run import fit_command, progress
from worldnets.run.journal import Journal

BRIEFLY = "--updates 3 --batch 2 --length 4 --context 2 --horizon 2 --no-accelerate --logdir run"


@pytest.fixture
def episodes(command):
    rng = np.random.default_rng(0)
    Path("data").mkdir()
    for i in range(5):
        obs = {
            "obs/eye": rng.integers(256, size=(9, 16, 16, 3), dtype=np.uint8),
            "obs/arm": 100 + 5 * rng.normal(size=(9, 2)),
        }
        np.savez(
            f"data/{i}.npz", **obs, action=rng.uniform(0, 10, (8, 1)), reward=rng.normal(size=8)
        )


@pytest.fixture
def no_pictures(monkeypatch):
    blank = wn.evaluation.Picture(np.zeros((1, 1, 3), np.uint8))
    monkeypatch.setattr(wn.evaluation.Picture, "save", lambda *_: None)
    for owner, name in (
        (wn.evaluation.Report, "draw"),
        (wn.evaluation.Report, "plot"),
        (fit_command.plots, "history"),
    ):
        monkeypatch.setattr(owner, name, lambda *_, **__: blank)


@pytest.mark.parametrize("name", wn.list_models())
def test_every_registered_model_is_fitted(command, episodes, no_pictures, name):
    offline = (
        "--set encoder=None encoder_layers=1 encoder_width=12 image_size=14"
        if name == "dino_wm"
        else ""
    )
    status, out, errors = command(f"fit data --model {name} {BRIEFLY} {offline}")
    assert status == 0, errors
    report, model = json.loads(Path("run/report.json").read_text()), wn.load("run")
    assert "reward" in report if model.has_reward else "dynamics" in report
    assert all(
        len(x) == 2 and np.isfinite(x).all() for each in report.values() for x in each.values()
    )
    assert out.rstrip().endswith(Path("run/diagnosis.txt").read_text().rstrip())
    assert model.obs_space.leaves["arm"].mean == pytest.approx((100, 100), abs=3)


def test_it_leaves_pictures_and_inspect_shows_each_thing(command, episodes, metrics):
    np.savez(
        "data/4.npz",
        **{k: np.resize(x, (len(x) + 60, *x.shape[1:])) for k, x in np.load("data/4.npz").items()},
    )
    assert (
        command(f"fit data {BRIEFLY} --model dreamer_v3 --hide arm --set units=12 optimizer=adam")[
            0
        ]
        == 0
    )
    assert {"data.png", "data.gif", "errors.png", "losses.png"} <= {
        x.name for x in Path("run").iterdir()
    }
    model = wn.load("run")
    assert list(model.obs_space.leaves) == ["eye"] and model.config.units == 12
    assert "obs/arm" in json.loads(Path("run/embedding.json").read_text())["probes"]
    assert "loss/obs/eye" in metrics()[0] and "held_out/reward" in metrics()[-1]
    assert "Saved at 3 of 3 updates" in command("inspect run")[1]
    shown = command(f"inspect {next(Path('run').rglob('*.safetensors'))}")[1]
    assert f"Total params: {wn.training.numel(model):,}" in shown and "free_nats" in shown
    shown = command("inspect data")[1]
    assert "5 episodes" in shown and "0 to 255" in shown


def test_an_interrupted_fit_ends_where_a_whole_one_does(
    command, episodes, no_pictures, monkeypatch, metrics
):
    assert command(f"fit data {BRIEFLY} --logdir whole")[0] == 0
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "after_step", lambda self, done: setattr(self, "stopped", True))
        assert command(f"fit data {BRIEFLY}")[0] == 130
    assert command("fit --resume --logdir run")[0] == 0
    assert_close(wn.load("run").state_dict(), wn.load("whole").state_dict(), atol=0, rtol=0)


@pytest.mark.slow
def test_the_demo_plays_at_random_and_may_run_again(command, no_pictures):
    for _ in range(2):
        assert (
            command("demo --frames 30 --updates 1 --context 2 --horizon 2 --no-accelerate")[0] == 0
        )
    assert wn.load("outputs").obs_space.leaves[""].shape == (64, 64, 3)
    assert list(json.loads(Path("outputs/report.json").read_text())) == ["obs", "reward"]


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "required"),
        ("fit", "Name the episodes"),
        ("fit missing.npz", "missing.npz"),
        ("fit NoSuchEnv-v0", "NoSuchEnv"),
        ("fit data --model dreamer_v4", "Did you mean"),
        ("fit data --size huge", "`size` must be one of"),
        ("fit data --set window=3", "means nothing"),
        ("fit data --set dter=3", "Did you mean `deter`"),
        ("fit data --set deter", "FIELD=VALUE"),
        ("fit data --updates 0", "at least 1"),
        ("fit data --lr nan", "finite"),
        ("fit data --device nowhere", "--device nowhere"),
        ("fit data --hide leg", "leg"),
        ("fit data/0.npz", "two episodes"),
        ("fit CartPole-v1 --stride 2", "--stride is for recorded"),
        ("fit data --resume", "no checkpoint to resume"),
        ("train CartPole-v1 --model lewm", "no reward"),
        ("train CartPole-v1 --capacity 8", "--length must be"),
        ("inspect missing", "missing"),
    ],
)
def test_a_mistake_gets_one_line(command, episodes, text, message):
    status, _, errors = command(text)
    assert status in (1, 2) and message in errors and errors.count("\n") == 1


def test_the_loop_runs_on_its_own_and_learns():
    rng = np.random.default_rng(0)
    moves = rng.uniform(-1, 1, (20, 12, 1))
    data = [{"obs": np.cumsum(x, 0), "prev_action": x} for x in moves]
    replay = wn.replay.from_episodes(data, seed=0)
    model = wn.create_model("lewm", replay.obs_space, replay.action_space, layers=1)
    from worldnets.run import fit

    fit(model, replay, wn.training.Recipe(lr=3e-3, updates=150, length=4, batch_size=32))
    assert wn.evaluate(model, replay, 2, 2, 64).ratio("dynamics") < 0.3 and torch.is_grad_enabled()


def test_the_demo_spares_other_runs(command, episodes, no_pictures):
    for folder, flags in ("run", "--logdir run"), ("outputs", ""):
        assert command(f"fit data {BRIEFLY} --logdir {folder}")[0] == 0
        assert "already holds a run" in command(f"demo {flags}")[2]


def test_a_run_does_not_go_on_with_other_episodes(command, episodes, no_pictures):
    assert command(f"fit data {BRIEFLY}")[0] == 0
    Path("data/5.npz").write_bytes(Path("data/0.npz").read_bytes())
    assert "have changed since" in command("fit --resume --logdir run --updates 5")[2]


def test_the_clock_steers_nothing(command, episodes, no_pictures, monkeypatch):
    flags = BRIEFLY.replace("--updates 3", "--seconds 0.1")
    for folder, pace in ("run", 1e-6), ("busy", 4e-4):
        ticks = iter(np.arange(10**5) * pace)
        monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=ticks.__next__))
        assert command(f"fit data {flags} --logdir {folder}")[0] == 0
    assert 1 < json.loads(Path("run/run.json").read_text())["updates"] < 50
    assert_close(wn.load("run").state_dict(), wn.load("busy").state_dict(), atol=0, rtol=0)


def test_it_runs_without_locks_in_little_memory_and_logs_no_bars(
    command, episodes, no_pictures, monkeypatch
):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", refuse)
    for module in "run.sources", "replay.memory":
        monkeypatch.setattr(f"worldnets.{module}.available_memory", lambda: 1000)
    status, _, errors = command(f"fit data {BRIEFLY}")
    assert (status, errors) == (0, "")


def test_odd_keys_stay_text_and_keep_their_pictures(command):
    Path("data").mkdir()
    for i, x in enumerate(np.random.default_rng(0).normal(size=(5, 9, 1))):
        arrays = {f"obs/{key}": x for key in ("a.b", "a,b", "c\x1b[2J")}
        np.savez(f"data/{i}.npz", **arrays, action=x[1:])
    status, out, errors = command(f"fit data {BRIEFLY} --model dreamer_v3")
    assert status == 0 and "\x1b" not in out + errors + command("inspect run")[1]
    assert len(list(Path("run").glob("data*.png"))) == 3


def test_a_few_long_episodes_do_not_set_the_window_and_advice_names_flags(command, no_pictures):
    Path("data").mkdir()
    for i in range(20):
        x = np.random.default_rng(i).integers(512, size=(20 if i in (0, 19) else 11, 2))
        np.savez(f"data/{i}.npz", obs=x / 512, action=x[1:])
    flags = "--updates 1 --no-accelerate"
    assert "Pass --action-space continuous or" in command(f"fit data {flags}")[2]
    assert "5 steps seen, then 6" in command(f"fit data {flags} --action-space continuous")[1]
