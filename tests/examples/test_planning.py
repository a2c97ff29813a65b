import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
BRIEFLY = ["--updates", "2", "--horizon", "1", "--candidates", "4", "--iterations", "1"]


@pytest.fixture
def main(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return runpy.run_path(str(EXAMPLES / "planning.py"))["main"]


@pytest.mark.parametrize("planner, rounds", [("cem", 1), ("mppi", 2)])
def test_a_short_run_plays_whole_episodes(main, capsys, planner, rounds):
    returns = main([planner, "--rounds", str(rounds), "--evaluations", "1", *BRIEFLY])
    # An untrained planner leaves the pendulum low for 200 steps, none of which costs over 16.3.
    assert len(set(returns)) == 10 and -3260 < returns.min() < returns.mean() < -800
    text = capsys.readouterr().out
    assert text.count("Mean return") == rounds + 1
    assert f"{planner} on 10 fresh episodes: {returns.mean():.0f}" in text


@pytest.mark.parametrize("flag", ["--horizon", "--rounds"])
def test_a_count_of_zero_is_refused(main, capsys, flag):
    with pytest.raises(SystemExit):
        main(["cem", flag, "0"])
    assert flag[2:] in capsys.readouterr().err.splitlines()[-1]
