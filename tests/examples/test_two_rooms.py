import importlib
import json
from pathlib import Path

import numpy as np
import pytest

from worldnets.run import cli
from worldnets.run.two_rooms import TwoRooms


def test_the_wall_stops_the_dot_and_the_door_does_not():
    env = TwoRooms()
    env.reset(seed=0)
    for row, crosses in (10, False), (32, True):
        env._position = np.array([20.0, row])
        for _ in range(10):
            frame, *_, info = env.step(np.array([1.0, 0.0]))
        assert (info["position"][0] > 34) == crosses
        assert frame[row, int(info["position"][0])].tolist() == [220, 30, 30]


@pytest.mark.slow
def test_recorded_play_is_fitted_and_planned_in(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example, data, run = importlib.import_module("two_rooms"), tmp_path / "a.npz", tmp_path / "run"
    example.main(["record", str(data), "--episodes", "5"])
    briefly = ["--updates", "2", "--horizon", "2", "--context", "2"]
    assert cli.run(["fit", str(data), "--model", "lewm", "--logdir", str(run), *briefly]) == 0
    example.main(["reach", str(run), "--goals", "2"])
    assert json.loads((run / "goals.json").read_text()).keys() == {"planning", "random"}
    assert (run / "goals.gif").stat().st_size
