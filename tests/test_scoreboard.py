import importlib
import json
from pathlib import Path

import pytest

import worldnets as wn

ROOT = Path(__file__).parents[1]


@pytest.fixture
def board(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("scoreboard")


def test_the_page_is_what_the_table_gives(board):
    page = board.scoreboard_page
    shown = page.GENERATED.search((ROOT / "docs/results.md").read_text("utf-8"))[0]
    assert shown == page.markdown(board.read(board.TABLE))
    assert all(f"`{name}`" in shown for name in wn.list_models())


def test_the_table_has_every_cell_and_every_seed_of_the_quick_ones(board, tmp_path, monkeypatch):
    monkeypatch.delattr(board, "subprocess")  # so a missing run cannot start
    for task, models in board.MODELS.items():
        assert {row["model"] for row in board.read(board.TABLE) if row["task"] == task} == {*models}
        for model in models:
            board.fill(task, model, tmp_path, board.TABLE, every_seed=False)


def test_a_table_has_the_models_that_ran_their_range_and_the_baseline(board):
    cell = {"task": "cartpole", "model": "dreamer_v3", "cpu": "any"}
    figures = [("return", "500"), ("return", "440"), ("return", "470"), ("random", "22")]
    rows = [cell | {"figure": name, "value": x} for name, x in [*figures, ("cpu_seconds", "9")]]
    lines = board.scoreboard_page.markdown(rows).splitlines()
    assert lines[3:6] == ["| `dreamer_v3` | 470 (440 to 500) | 9 |", "| Random | 22 |  |", ""]


@pytest.mark.parametrize("seconds, seeds", [(299, ["1", "2", "3"]), (301, ["1"])])
def test_quick_runs_get_three_seeds_and_none_runs_twice(
    board, seconds, seeds, tmp_path, monkeypatch
):
    started = []

    def run(program, stdout, **_):
        started.append(program[-2])
        stdout.write(json.dumps({"return": 7, "cpu_seconds": seconds}).encode())
        return board.subprocess.CompletedProcess(program, 0)

    monkeypatch.setattr(board.subprocess, "check_output", lambda *_, **__: "abc\n")
    monkeypatch.setattr(board.subprocess, "run", run)
    for _ in range(2):
        board.fill("cartpole", "tdmpc2", tmp_path, tmp_path / "table.csv", every_seed=False)
    rows = [row for row in board.read(tmp_path / "table.csv") if row["figure"] == "return"]
    assert started == seeds == [row["seed"] for row in rows]
    assert {(row["value"], row["commit"]) for row in rows} == {("7", "abc")}
