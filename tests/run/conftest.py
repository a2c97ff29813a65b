import json
import sys

import pytest

from worldnets.run import cli


@pytest.fixture
def command(monkeypatch, tmp_path, capsys):
    """Runs `worldnets ...` in a fresh folder, and gives its status, output and errors."""
    pytest.importorskip("gymnasium")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setitem(sys.modules, "tensorboard", None)  # whose import takes seconds

    def run(text):
        try:
            status = cli.run(text.split())
        except SystemExit as end:
            status = end.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def metrics(tmp_path):
    return lambda: [
        json.loads(x) for x in (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    ]
