import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "speed.py"


@pytest.mark.slow
@pytest.mark.lengthy
def test_the_speed_benchmark_reports_every_workload_and_draws(tmp_path):
    options = "--size 1m --batch 2 --length 2 --rounds 1 --only default sheeprl torchrl --chart"
    command = [sys.executable, SCRIPT, *options.split(), tmp_path / "chart.png"]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    text = subprocess.run(command, capture_output=True, text=True, check=True, env=env).stdout
    assert len(re.findall(r"^  plain +[\d,.]+ +1\.00x", text, re.M)) == 8
    assert (tmp_path / "chart.png").stat().st_size


def test_the_gpu_check_goes_on_past_a_failure_and_a_hang(tmp_path):
    check = runpy.run_path(SCRIPT.with_name("gpu_check.py"))["check"]
    stages = {
        "A": (60, ["-c", "1 / 0"]),
        "B": (0.1, ["-c", "import time; time.sleep(60)"]),
        "C": (60, ["-c", "print(6 * 7)"]),
    }
    assert not check(stages, "Title", tmp_path / "report.md")
    text = (tmp_path / "report.md").read_text()
    assert re.findall(r"## \w: ([\w ]+),", text) == ["failed", "out of time", "passed"]
    assert "ZeroDivisionError" in text and "    42" in text
