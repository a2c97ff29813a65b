"""Everything worth knowing on a new GPU, in under 10 minutes. On a CPU it is a small rehearsal.

Each stage runs in its own process with its own time limit, so a failure costs only that stage.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
TWINS = ["tests/accel", "tests/agents/test_dreamer.py", "tests/training/test_graphs.py"]
OTHERS = ["tests/test_contract.py", "tests/io/test_checkpoint.py", "tests/replay/test_sequences.py"]


def stages(device, folder):
    """By title: the limit in seconds, and Python's arguments."""
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    speed = ["benchmarks/speed.py", "update-pixels", "--device", device]
    speed += ["--only", "default", "accelerated", "captured"]
    agent = ["examples/dreamer_agent.py", "--device", device, "--logdir", str(folder / "agent")]
    agent += ["--capture", "--bfloat16", "--no-accelerate"]
    if device == "cuda":
        tests, twins, steps = "cuda", "cuda", "10000"
    else:
        tests, twins, steps = "cpu and MLP", "official or replayed", "600"
        speed += ["--size", "1m", "--batch", "2", "--length", "4", "--rounds", "1"]
    return {
        "Tests on the device": (100, [*pytest, *OTHERS, "-k", tests]),
        "Parity of every path": (140, [*pytest, *TWINS, "-k", twins]),
        "Speed in bfloat16": (130, [*speed, "--dtype", "bfloat16"]),
        "Speed in float32": (130, [*speed, "--dtype", "float32"]),
        "Learning CartPole (random play gets 22)": (80, [*agent, "--steps", steps]),
    }


def run(arguments, limit):
    """The verdict and the output."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path, "TQDM_DISABLE": "1"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "cwd": ROOT, "env": env}
    try:
        done = subprocess.run([sys.executable, "-u", *arguments], timeout=limit, **options)
    except subprocess.TimeoutExpired as late:
        return "out of time", late.stdout or b""
    return "failed" if done.returncode else "passed", done.stdout


def check(stages, title, path):
    """Whether all passed. The report is rewritten after each stage, in case the machine dies."""
    sections, passed = [f"# {title}"], True
    for name, (limit, arguments) in stages.items():
        start = time.monotonic()
        verdict, output = run(arguments, limit)
        print(heading := f"{name}: {verdict}, {time.monotonic() - start:.0f} s", flush=True)
        lines = output.decode(errors="replace").splitlines()[-300:]
        sections += [f"## {heading}", "\n".join(f"    {line}" for line in lines)]
        path.with_suffix(".tmp").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
        path.with_suffix(".tmp").replace(path)
        passed &= verdict == "passed"
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("outputs"), help="gets a folder gpu-check")
    folder = parser.parse_args().out.resolve() / "gpu-check"
    shutil.rmtree(folder / "agent", ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    name = torch.cuda.get_device_name() if device == "cuda" else "A rehearsal on a CPU"
    report = folder / "report.md"
    passed = check(stages(device, folder), f"{name}, torch {torch.__version__}", report)
    print(f"Wrote {report}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
