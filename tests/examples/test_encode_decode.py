import runpy
from pathlib import Path

from PIL import Image

SCRIPT = Path(__file__).parents[2] / "examples" / "encode_decode.py"


def test_a_short_run_beats_the_mean_of_each_key(capsys, tmp_path):
    runpy.run_path(str(SCRIPT))["main"](["--steps", "80", "--out", str(tmp_path / "discs.png")])
    lines = capsys.readouterr().out.splitlines()
    assert all(float(line.split()[-1]) < 0.75 for line in lines[-2:])
    assert sum("Total params" in line for line in lines) == 2
    assert Image.open(tmp_path / "discs.png").size == (384, 64)
