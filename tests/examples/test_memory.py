import importlib
from pathlib import Path

import pytest
import torch


@pytest.fixture
def memory(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("memory")


def test_only_the_first_row_tells_the_last_reward(memory):
    batch = memory.episodes(6, 8, torch.Generator())
    obs, reward = batch["obs"], batch["reward"]
    assert torch.equal(obs[:, 0, 0], reward[:, 8]) and sorted(reward[:, 8]) == [-1] * 3 + [1] * 3
    assert (obs[:, 1:] == obs[0, 1:]).all() and not reward[:, :8].any()


def test_barely_trained_models_fill_the_table_at_chance(memory, capsys):
    results = memory.main(["--delays", "3", "5", "--updates", "2"])
    assert len(results) == 6 and len(capsys.readouterr().out.splitlines()) == 8
    assert all(0.3 < share < 0.7 and error > 0.9 for share, error in results.values())


@pytest.mark.slow
@pytest.mark.lengthy
def test_each_kind_of_dynamics_learns_a_short_delay(memory):
    results = memory.main(["--delays", "8"])
    assert all(share > 0.8 and error < 0.5 for share, error in results.values())


@pytest.mark.slow
@pytest.mark.lengthy
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_state_space_recalls_over_64_steps(memory, seed):
    assert memory.trial("state_space", 64, seed)[0] >= 0.9
