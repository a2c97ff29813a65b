import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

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


def test_a_contenders_figure_is_printed_before_the_next_one_is_built(monkeypatch, capsys):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    jobs = {"plain": lambda: torch.ones(2**20)}
    workload = SimpleNamespace(name="update", device="cpu", job=jobs.__getitem__)
    with pytest.raises(KeyError):
        runpy.run_path(SCRIPT)["race"](workload, ["plain", "never ready"], 1)
    assert re.fullmatch(r"update, one call of plain: [\d.]+ ms, 4 MiB\n", capsys.readouterr().out)


def gpu_check():
    return runpy.run_path(SCRIPT.with_name("gpu_check.py"))


def test_the_gpu_check_goes_on_past_a_failure_and_a_hang(tmp_path):
    check = gpu_check()["check"]
    stages = {
        "A": (60, ["-c", "1 / 0"]),
        "B": (0.1, ["-c", "import time; time.sleep(60)"]),
        "C": (60, ["-c", "print(6 * 7)"]),
    }
    assert not check(stages, "Title", tmp_path / "report.md")
    text = (tmp_path / "report.md").read_text()
    assert re.findall(r"## \w: ([\w ]+),", text) == ["failed", "out of time", "passed"]
    assert "ZeroDivisionError" in text and "    42" in text


def test_a_figure_is_in_the_report_while_its_stage_still_runs(tmp_path):
    report = tmp_path / "report.md"
    program = f"""
import pathlib, time
print(6 * 7)
report = pathlib.Path({str(report)!r})
while not (report.exists() and "    42" in report.read_text()):
    time.sleep(0.05)
"""
    assert gpu_check()["check"]({"A": (5, ["-c", program])}, "Title", report)


@pytest.mark.parametrize("has_gpu", [False, True])
def test_a_rehearsal_is_never_taken_for_a_gpu_run(has_gpu, tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "echo 'GPU 0: H100'" * has_gpu)
    (tmp_path / "nvidia-smi").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--out", str(tmp_path)])
    main = gpu_check()["main"]
    main.__globals__["stages"] = lambda *_: {"A": (60, ["-c", ""])}
    with pytest.raises(SystemExit) as end:
        main()
    if has_gpu:
        assert "make gpu-check PYTHON=" in end.value.code and not (tmp_path / "gpu-check").exists()
    else:
        assert (tmp_path / "gpu-check/report.md").read_text().startswith("# REHEARSAL on a CPU")
        assert "nothing here ran on a GPU" in capsys.readouterr().out.splitlines()[-1]


def test_make_prefers_the_machines_own_torch(tmp_path):
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/python").touch()
    command = ["make", "-sn", "-f", SCRIPT.parents[1] / "Makefile", "gpu-check"]
    for python, chosen in ("true", "true"), ("false", ".venv/bin/python"):
        line = subprocess.check_output([*command, f"PYTHON={python}"], cwd=tmp_path, text=True)
        assert line.split() == [chosen, "benchmarks/gpu_check.py"]


@pytest.mark.slow
def test_the_gpu_checks_tests_are_collected_without_optional_packages():
    files = [*gpu_check()["TWINS"], *gpu_check()["OTHERS"]]
    absent = ["gymnasium", "torchinfo", "chardet", "scipy", "yaml", "omegaconf"]
    program = f"import sys, pytest; sys.modules.update(dict.fromkeys({absent})); "
    program += f"pytest.main(['--collect-only', '-q', *{files}])"
    options = {
        "cwd": SCRIPT.parents[1],
        "env": os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
    }
    found = subprocess.check_output([sys.executable, "-c", program], text=True, **options)
    assert "error" not in found.splitlines()[-1] and all(file in found for file in files)
