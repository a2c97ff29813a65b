import importlib
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

BRIEFLY = ["--steps", "2", "--batch-size", "2", "--length", "4", "--device", "cpu"]


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("encode_decode")


def errors(key="obs"):
    return json.loads(Path("outputs/report.json").read_text())[key]


def check_pictures(stem, frames):
    with Image.open(f"outputs/{stem}.png") as still, Image.open(f"outputs/{stem}.gif") as movie:
        assert len(still.getcolors(2**24)) > 50 and movie.n_frames == frames


@pytest.mark.parametrize(
    "env, stem",
    [
        ("pendulum-pixels", "pendulum-pixels"),
        pytest.param("crafter", "crafter", marks=pytest.mark.slow),
        pytest.param("Pendulum-v1", "Pendulum-v1", marks=pytest.mark.slow),
        pytest.param("FrozenLake-v1", "FrozenLake-v1", marks=pytest.mark.slow),
        pytest.param("ALE/Pong-v5", "ALE_Pong-v5", marks=pytest.mark.slow),
    ],
)
def test_it_reports_and_draws_an_environment(example, capsys, monkeypatch, env, stem):
    monkeypatch.setattr(example, "CONTEXT", 1)
    monkeypatch.setattr(example, "HORIZON", 2)
    example.main(["--env", env, "--frames", "20", *BRIEFLY])
    table = capsys.readouterr().out.splitlines()
    printed = next(line for line in table if line.startswith("obs")).split()[-5:]
    means = [np.mean(each) for each in errors().values()]
    assert list(map(float, printed)) == pytest.approx(means, rel=0.01)
    check_pictures(stem, 3)


def test_it_learns_own_short_episodes_without_actions_or_rewards(example):
    Path("mine").mkdir()
    for i, level in enumerate([0, 200] * 5):
        np.savez(f"mine/{i}.npz", frame=np.full((6, 8, 8, 3), level, np.uint8))
    example.main(
        ["--data", "mine", *BRIEFLY, "--steps", "40", "--batch-size", "8", "--length", "2"]
    )
    found = errors("obs/frame")
    assert found["mean_value"] == pytest.approx([(100 / 255) ** 2] * 3)
    assert found["reconstruction"][0] < 0.4 * found["mean_value"][0]
    check_pictures("mine", 6)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--env", "Pendulm-v1"], "Pendulm"),
        (["--data", "absent"], "absent"),
        (["--data", "."], "at least two .npz files"),
        (["--steps", "0"], "must be at least 1"),
    ],
)
def test_a_mistake_is_one_line(example, capsys, arguments, message):
    np.savez("only.npz", obs=np.zeros((5, 2)))
    with pytest.raises(SystemExit):
        example.main(arguments)
    assert message in capsys.readouterr().err.splitlines()[-1]
