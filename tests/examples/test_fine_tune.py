import runpy
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "fine_tune.py"


@pytest.mark.slow
def test_an_adapted_model_beats_a_fresh_one(capsys):
    runpy.run_path(str(SCRIPT))["main"](["--pretraining", "400", "--updates", "50"])
    adapted, fresh = (float(x.split()[-1]) for x in capsys.readouterr().out.splitlines()[-2:])
    assert adapted < 0.7 * fresh
