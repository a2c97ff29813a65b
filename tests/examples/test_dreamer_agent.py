import importlib
import json
import os
import signal
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

BRIEFLY = ["--envs", "2", "--batch", "2", "--length", "4", "--train-ratio", "1", "--episodes", "1"]
BRIEFLY += ["--no-accelerate"]  # which would compile the acting step


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(torch, "set_flush_denormal", lambda on: None)  # it would outlast the test
    return importlib.import_module("dreamer_agent")


def main(example, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["dreamer_agent.py", *arguments, "--logdir", "run"])
        example.main()
    return example.read_checkpoint(Path("run"))


@pytest.mark.parametrize(
    "env",
    [
        ["CartPole-v1", "--online", "--evaluation", "sample"],
        ["Pendulum-v1", "--repeat", "20", "--preset", "transformer", "--capture"],
        ["CartPole-v1", "--pixels", "--preset", "r2dreamer"],
        ["CartPole-v1", "--preset", "state_space", "--bfloat16"],
    ],
)
def test_a_short_run_trains_every_network(example, capsys, env):
    saved = main(example, *env, *BRIEFLY, "--steps", "40")
    assert "Mean return" in capsys.readouterr().out and Path("run/curve.png").stat().st_size
    assert (saved["steps"], saved["updates"]) == (40, 4)
    logged = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert logged.keys() == {"step", "evaluation_return"}
    assert '"loss/policy"' in Path("run/metrics.jsonl").read_text()
    fresh = example.Run(example.parse_args([*env, *BRIEFLY])).agent.state_dict()
    changed = {k.split(".")[0] for k, x in fresh.items() if not x.equal(saved["agent"][k])}
    assert changed == {"model", "actor", "critic", "return_norm"}


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_an_interrupted_run_resumes_with_all_its_state(example, monkeypatch):
    runs, update = [], example.Run.update

    def interrupted(run):
        if run.updates == 3 and not runs:
            runs.append(run)
            os.kill(os.getpid(), signal.SIGINT)
        update(run)

    monkeypatch.setattr(example.Run, "update", interrupted)
    with pytest.raises(SystemExit) as stop:
        main(example, *BRIEFLY, "--steps", "80")
    (before,), after = runs, example.Run(example.parse_args(["--resume", "--logdir", "run"]))
    assert stop.value.code == 130 and (after.steps, after.updates) == (before.steps, 4)
    assert_close(after.agent.state_dict(), before.agent.state_dict(), atol=0, rtol=0)
    states = (run.optimizer.state_dict()["state"] for run in (after, before))
    assert_close(*states, atol=0, rtol=0)
    assert_close(after.replay.sample(4, 4), before.replay.sample(4, 4), atol=0, rtol=0)

    saved = main(example, "--resume")
    assert (saved["steps"], saved["updates"]) == (80, 9)


def test_a_run_of_the_first_release_goes_on(example):
    with zipfile.ZipFile(Path(__file__).parents[1] / "fixtures/459c94a/agent_run.zip") as archive:
        archive.extractall("run")
    before = example.read_checkpoint(Path("run"))
    run = example.Run(example.parse_args(["--resume", "--logdir", "run", "--no-accelerate"]))
    assert_close(run.agent.state_dict(), before["agent"], atol=0, rtol=0)
    after = main(example, "--resume", "--steps", "64", "--no-accelerate")
    assert after["steps"] == 64 and after["updates"] > before["updates"]


def test_one_flag_gives_the_papers_settings_and_others_overrule_it(example):
    args = example.parse_args(["--paper", "--size", "12m"])
    assert (args.size, args.batch, args.length, args.lr) == ("12m", 16, 64, 4e-5)
    assert (args.schedule, args.evaluation, args.online) == ("constant", "sample", True)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--resume"], "no checkpoint to resume"),
        (["--lr", "0"], "--lr must be positive"),
        (["CartPol-v1"], "CartPol"),
    ],
)
def test_a_mistake_is_one_line(example, capsys, arguments, message):
    with pytest.raises(SystemExit) as stop:
        main(example, *arguments)
    assert message in f"{stop.value.code}{capsys.readouterr().err}"
