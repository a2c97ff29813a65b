"""Everything worth knowing on a new GPU, in under 10 minutes. Without one it is a small rehearsal.

Each stage runs in its own process with its own time limit, so a failure costs only that stage.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
TWINS = ["tests/accel", "tests/agents/test_dreamer.py", "tests/training/test_graphs.py"]
OTHERS = ["tests/test_contract.py", "tests/io/test_checkpoint.py", "tests/replay/test_sequences.py"]
# By title: the limit in seconds, and the arguments of speed.py.
WORKLOADS = {
    "Speed in bfloat16": (120, "update-pixels --dtype bfloat16"),
    "Speed in float32": (100, "update-pixels --dtype float32"),
}
REHEARSAL = "REHEARSAL on a CPU: nothing here ran on a GPU"


def stages(device):
    """By title: the limit in seconds, and Python's arguments."""
    pytest = ["-m", "pytest", "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider"]
    speed = ["--device", device, "--only", "default", "accelerated", "captured"]
    if device == "cuda":
        tests, twins, zoo = "cuda", "cuda", []
    else:
        tests, twins = "cpu and MLP", "official or replayed or (world_model_twins and default)"
        zoo = ["--rounds", "1"]
        speed += ["--size", "1m", "--batch", "2", "--length", "4", "--rounds", "1"]
    return {
        "Tests on the device": (90, [*pytest, *OTHERS, "-m", "not slow", "-k", tests]),
        "Parity of every path": (120, [*pytest, *TWINS, "-k", twins]),
        "Learning a corridor": (60, ["benchmarks/corridor.py", "--device", device]),
        "Every model's update and search": (
            100,
            ["benchmarks/families.py", "--device", device, *zoo],
        ),
        "fit and train": (80, ["benchmarks/commands.py", "--device", device]),
        **{
            title: (limit, ["benchmarks/speed.py", *workload.split(), *speed])
            for title, (limit, workload) in WORKLOADS.items()
        },
    }


def run(arguments, limit):
    """Yield the verdict and the output so far, twice a second until the process ends."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    options = {"stderr": subprocess.STDOUT, "cwd": ROOT, "env": os.environ | {"PYTHONPATH": path}}
    deadline, verdict = time.monotonic() + limit, "running"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        log = Path(folder, "log")
        with log.open("wb") as file:
            process = subprocess.Popen([sys.executable, "-u", *arguments], stdout=file, **options)
        while verdict == "running":
            with suppress(subprocess.TimeoutExpired):
                verdict = "failed" if process.wait(0.5) else "passed"
            if verdict == "running" and time.monotonic() > deadline:
                process.kill()
                process.wait()
                verdict = "out of time"
            yield verdict, log.read_text(encoding="utf-8", errors="replace")


def check(stages, title, path):
    """Whether all passed. The report is kept up to date throughout, in case the machine dies."""
    report, passed = f"# {title}\n", True
    for name, (limit, arguments) in stages.items():
        start, shown = time.monotonic(), 0
        for verdict, output in run(arguments, limit):
            print(output[shown:], end="", flush=True)
            shown = len(output)
            heading = f"{name}: {verdict}, {time.monotonic() - start:.0f} s"
            lines = "".join(f"    {line}\n" for line in output.splitlines()[-300:])
            section = f"\n## {heading}\n\n{lines}"
            path.with_suffix(".tmp").write_text(report + section, encoding="utf-8")
            path.with_suffix(".tmp").replace(path)
        print(f"== {heading}\n", flush=True)
        report, passed = report + section, passed and verdict == "passed"
    return passed


def machine_has_gpu():
    tool = shutil.which("nvidia-smi")
    return tool is not None and b"GPU" in subprocess.run([tool, "-L"], capture_output=True).stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("outputs"), help="gets a folder gpu-check")
    folder = parser.parse_args().out.resolve() / "gpu-check"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and machine_has_gpu():
        sys.exit(
            f"This machine has a GPU, but torch {torch.__version__} in {sys.executable} cannot use "
            "it. Name a Python whose torch can: make gpu-check PYTHON=/path/to/python"
        )
    name = torch.cuda.get_device_name() if device == "cuda" else REHEARSAL
    print(title := f"{name} (torch {torch.__version__})", flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    passed = check(stages(device), title, folder / "report.md")
    print(f"{title}. {'Every stage passed' if passed else 'FAILED'}; see {folder / 'report.md'}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
