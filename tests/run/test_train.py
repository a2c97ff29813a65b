"""`worldnets train`, and the safety of its folder."""

import errno
import os
import random
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import worldnets as wn
from worldnets.run import folder
from worldnets.run.journal import Journal

BRIEFLY = "--envs 2 --batch 2 --length 4 --train-ratio 1 --episodes 1 --no-accelerate --logdir run"
FIXTURES = Path(__file__).parents[1] / "fixtures"


def saved():
    """The newest save's state, after checking that its weights, replay and log are of its step."""
    state, path = folder.newest(Path("run"))
    replay = wn.SequenceReplay.load(path / "replay")
    starts = sum(int(x.sum()) for x in replay._column("is_first"))
    assert (
        len(replay) - starts == state["steps"]
        and len(folder.read_metrics(Path("run"))) >= state["records"]
    )
    assert all(int(x["step"]) == state["updates"] for x in state["optimizer"]["state"].values())
    assert isinstance(wn.load("run"), wn.Dreamer | wn.TDMPC2)
    return state


@pytest.mark.parametrize(
    "text, updates",
    [
        ("CartPole-v1 --online --evaluation sample", 4),
        ("Pendulum-v1 --repeat 20 --preset transformer --capture", 4),
        ("CartPole-v1 --pixels --model r2dreamer", 4),
        ("CartPole-v1 --model state_space --bfloat16", 4),
        ("CartPole-v1 --model dreamer4", 4),
        ("CartPole-v1 --model tdmpc2 --pixels --set random_steps=30 candidates=20", 5),
    ],
)
def test_a_short_run_trains_every_network(command, metrics, text, updates):
    assert command(f"train {text} {BRIEFLY} --steps 2 --logdir fresh")[0] == 0
    status, out, errors = command(f"train {text} {BRIEFLY} --steps 40")
    assert status == 0 and "Mean return" in out and Path("run/curve.png").stat().st_size, errors
    assert (saved()["steps"], saved()["updates"]) == (40, updates)
    assert metrics()[-1].keys() == {"step", "frames", "evaluation_return"}
    assert any("loss/policy" in x for x in metrics())
    fresh, trained = wn.load("fresh").state_dict(), wn.load("run").state_dict()
    changed = {key.split(".")[0] for key, x in fresh.items() if not x.equal(trained[key])}
    assert changed >= (
        {"model", "q", "target_q", "policy"} if "tdmpc2" in text else {"model", "actor", "critic"}
    )


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_run_resumes_with_all_its_state(
    command, monkeypatch, metrics, number
):
    journals = []

    def after_step(journal, done):
        if journal.steps == 30:
            journals.append(journal)
            os.kill(os.getpid(), number)

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "after_step", after_step)
        status, out, _ = command(f"train CartPole-v1 {BRIEFLY} --steps 60")
    assert status == 130 and "--resume" in out and saved()["steps"] == 30
    assert_close(wn.load("run").state_dict(), journals[0].module.state_dict())
    before = metrics()
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"step": 30, "late": 1}\n{"step": 31, "cut')
    assert "already holds a run" in command(f"train CartPole-v1 {BRIEFLY}")[2]
    assert "cannot change" in command("train --resume --logdir run --envs 3")[2]
    assert command("train --resume --logdir run")[0] == 0
    assert saved()["steps"] == 60 and metrics()[: len(before)] == before
    assert not any("late" in x for x in metrics())


def test_a_busy_folder_is_refused_and_left_as_it_is(command):
    with folder.RunFolder(Path("run")):
        Path("run/metrics.jsonl").write_text("mine")
        status, _, errors = command(f"train CartPole-v1 {BRIEFLY}")
    assert (
        status == 1
        and "in use by another run" in errors
        and Path("run/metrics.jsonl").read_text() == "mine"
    )


def test_a_full_disk_leaves_the_earlier_save(command, monkeypatch):
    assert command(f"train CartPole-v1 {BRIEFLY} --steps 20")[0] == 0

    def full(replay, path):
        (path / "part").write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(wn.SequenceReplay, "save", full)
        status, _, errors = command("train --resume --logdir run --steps 30")
    assert status == 1 and "No space left" in errors.splitlines()[-1] and saved()["steps"] == 20
    assert command("train --resume --logdir run")[0] == 0 and saved()["steps"] == 30


@pytest.mark.parametrize("name", ["model.safetensors", "state.pt", "replay"])
def test_a_damaged_file_is_named_in_one_line(command, name):
    assert command(f"train CartPole-v1 {BRIEFLY} --steps 20")[0] == 0
    path = next(Path("run").rglob(name))
    path = max(path.iterdir(), key=lambda x: x.stat().st_size) if path.is_dir() else path
    whole = path.read_bytes()
    at = whole.index(b"obs.npy") + 200 if name == "replay" else len(whole) // 2
    if name == "state.pt":
        at = whole.index(torch.load(path)["random"].numpy().tobytes()) + 100
    for damaged in whole[: len(whole) // 2], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]:
        path.write_bytes(damaged)
        status, _, errors = command("train --resume --logdir run")
        assert status == 1 and name in errors and errors.count("\n") == 1


@pytest.mark.parametrize("release, steps", [("459c94a", 40), ("0a49a6e", 160)])
def test_a_run_of_each_release_opens_and_resumes(command, release, steps):
    with zipfile.ZipFile(FIXTURES / release / "agent_run.zip") as archive:
        archive.extractall("run")
    old = torch.load("run/checkpoint.pt")
    found = wn.load("run").state_dict()
    for key, x in old["agent"].items():
        assert torch.equal(found[key.replace(".rssm.", ".dynamics.")], x)
    assert f"Saved at {steps} of {steps} steps" in command("inspect run")[1]
    status, _, errors = command(f"train --resume --logdir run --steps {steps + 16} --no-accelerate")
    assert status == 0, errors
    assert saved()["steps"] == steps + 16 and saved()["updates"] > old["updates"]


@pytest.mark.slow
@pytest.mark.lengthy
@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_twenty_kills_each_leave_a_whole_save(command):
    start = [
        sys.executable,
        "-m",
        "worldnets",
        "train",
        "CartPole-v1",
        *BRIEFLY.split(),
        "--save-every",
        "0.01",
    ]
    environment = os.environ | {"PYTHONPATH": str(Path(wn.__file__).parents[1])}
    rng, last, during_a_save = random.Random(0), 0, 0
    for kill in range(20):
        before = [x.name for x in folder.saves(Path("run"))]
        with subprocess.Popen(
            start + ["--resume"] * (kill > 0), env=environment, stderr=subprocess.DEVNULL
        ) as process:
            while [x.name for x in folder.saves(Path("run"))] == before and process.poll() is None:
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 0.5))
            process.kill()
        assert process.returncode == -signal.SIGKILL and saved()["steps"] >= last
        last, during_a_save = saved()["steps"], during_a_save + Path("run/saves/partial").exists()
    assert last > 0 and during_a_save >= 3


def test_a_paper_is_the_chosen_models(command):
    assert (
        command(
            "train Pendulum-v1 --paper --model tdmpc2 --steps 1 --episodes 1 --no-accelerate "
            "--set candidates=32 elites=4 iterations=1 width=16 --logdir run"
        )[0]
        == 0
    )
    assert wn.load("run").model.config.q_heads == 5


def test_asking_for_an_episodes_length_chooses_no_renderer(monkeypatch):
    from worldnets.run.environments import episode_length

    monkeypatch.delenv("MUJOCO_GL", raising=False)
    assert episode_length("dm_control/walker-stand-v0", 2) == 500 and "MUJOCO_GL" not in os.environ
