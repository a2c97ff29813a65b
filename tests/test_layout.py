"""The direction of imports, the families' walls, and the names that the manual shows."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import worldnets as wn
from tests.observations.samples import random_batch

PACKAGE = Path(wn.__file__).parent
SOURCES = {path: path.relative_to(PACKAGE).parts for path in sorted(PACKAGE.rglob("*.py"))}
# Each may import only from those before it.
ORDER = """_base spaces functional init distributions layers observations training objectives data
replay core accel fast planning evaluation agents io testing models __init__ run __main__ compat"""
FAMILY_NAMES = {"WorldModel", "RSSM", "RSSMState", "CarriedState", "Dreamer4", "Tokenizer"}
FAMILY_NAMES |= {"ShortcutDynamics", "TDMPC2", "TDMPC2Model", "LeWM", "DinoWM"}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("worldnets"):
            yield from ([*node.module.split("."), alias.name][1:] for alias in node.names)


def test_imports_run_one_way():
    order = ORDER.split()
    for path, (top, *_) in SOURCES.items():
        own = top.removesuffix(".py")
        for target, *_ in imported(path):
            assert order.index(target if target in order else "__init__") <= order.index(own), path
            is_fast = own in ("accel", "__init__") or {"fast", "fast.py"} & set(SOURCES[path])
            assert target != "accel" or is_fast, path


def test_only_models_and_compat_know_a_family():
    for path, parts in SOURCES.items():
        if parts[0] in ("models", "compat", "__init__.py"):
            continue
        assert all(target[0] != "models" for target in imported(path)), path
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            name = getattr(node, "id", None) or getattr(node, "attr", None)
            assert name not in FAMILY_NAMES and name != "rssm", path
            if isinstance(node, ast.Compare):
                compared = {getattr(x, "value", None) for x in (node.left, *node.comparators)}
                assert not compared & {*FAMILY_NAMES, *wn.list_models()}, path


def test_no_family_imports_another():
    for path, parts in SOURCES.items():
        if parts[0] == "models" and len(parts) > 2:
            assert all(x[1] == parts[1] for x in imported(path) if x[0] == "models"), path


def test_a_plain_forward_pass_crosses_no_more_functions_than_it_does_today():
    spaces = (
        {"eye": wn.spaces.Image((64, 64, 3)), "arm": wn.spaces.Vector(7)},
        wn.spaces.Discrete(5),
    )
    model = wn.set_fast(wn.create_model("dreamer_v3", *spaces), False)
    batch, crossed = random_batch(model, 2, 3), set()

    def note(frame, event, _):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(str(PACKAGE)) and code.co_name[0] != "<":
            crossed.add(code)

    sys.setprofile(note)
    try:
        model(batch)
    finally:
        sys.setprofile(None)
    assert len(crossed) <= 150 and len({code.co_filename for code in crossed}) <= 40


def test_five_files_lie_at_the_top():
    names = {parts[0] for parts in SOURCES.values() if len(parts) == 1}
    assert names == {"__init__.py", "__main__.py", "fast.py", "functional.py", "init.py"}


@pytest.mark.parametrize("source", ["today's manual", "0a49a6e", "797cd7e"])
def test_every_name_that_a_manual_shows_exists(source):
    if source != "today's manual":
        text = (Path(__file__).parent / f"fixtures/{source}/documented_names.txt").read_text(
            "utf-8"
        )
    else:
        pages = [PACKAGE.parent / "README.md", *PACKAGE.parent.glob("docs/*.md")]
        text = "".join(page.read_text("utf-8") for page in pages)
    for name in set(re.findall(r"\bwn((?:\.\w+)+)", text)):
        value = wn
        for part in name.split(".")[1:]:
            value = getattr(value, part)


def test_importing_loads_no_extra_and_changes_no_setting():
    code = """
import sys, torch
def settings(): return torch.get_num_threads(), torch.get_rng_state().tolist()
before = settings()
import worldnets
extras = {"gymnasium", "yaml", "onnx", "matplotlib", "sheeprl", "mpi4py", "torch._inductor"}
print(extras & set(sys.modules), settings() == before)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.strip() == "set() True", result.stderr
