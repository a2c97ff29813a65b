"""What the package needs in order to be imported, and what it declares."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_importing_needs_only_torch_numpy_einops_and_safetensors():
    program = """
import sys, torch, numpy.random, einops, safetensors.torch
sys.modules["tqdm"] = None  # which torch imports if it can
before = set(sys.modules)
import worldnets
print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    found = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert set(found.split()) - {"torch", "numpy", "einops", "safetensors"} == {"worldnets"}


def test_the_export_extra_rules_out_an_onnxscript_that_cannot_export():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    parse = pytest.importorskip("packaging.requirements").Requirement
    allowed = {x.name: x.specifier for x in map(parse, project["optional-dependencies"]["export"])}
    assert list(allowed["onnxscript"].filter(["0.5.0", "0.7.2"])) == ["0.7.2"]
