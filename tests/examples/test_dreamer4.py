import importlib
import json
from pathlib import Path

import worldnets as wn


def test_both_stages_train_and_the_report_and_the_model_are_written(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    briefly = ["--frames", "50", "--tokenizer-steps", "2", "--dynamics-steps", "2"]
    example, evaluate = importlib.import_module("dreamer4"), wn.evaluate
    monkeypatch.setattr(wn, "evaluate", lambda *args: evaluate(*args, windows=4))
    example.main([*briefly, "--device", "cpu", "--out", str(tmp_path)])
    errors = json.loads((tmp_path / "report.json").read_text())["obs"]
    assert len(errors["prediction"]) == 8 and " dB" in capsys.readouterr().out
    assert wn.load(tmp_path / "model.safetensors").tokenizer.latent_shape == (1, 32)
