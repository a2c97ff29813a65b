from pathlib import Path

import pytest

from tests import official
from tests.test_docs import blocks

PAGE = Path(__file__).parents[2] / "docs" / "saving.md"


def test_the_checkpoint_examples_run(tmp_path, monkeypatch):
    checkpoint, own, *_ = blocks(PAGE)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(checkpoint + own, names)
    assert "sigreg" in names["own"].loss_weights


@pytest.mark.slow
def test_the_other_examples_run(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    checkpoint, _, run, onnx, program = blocks(PAGE)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(checkpoint + onnx, names)
    assert names["deter"].shape == (1, 512)
    exec(program, names)
    assert names["action"].shape == (1,)

    batch = official.inputs()
    names |= {name: batch[name] for name in ("obs", "prev_action", "is_first")}
    names |= {"run": official.load(), "state": None}
    exec(run.split("\n", 1)[1], names)
    assert names["value"].shape == (2, 4)
