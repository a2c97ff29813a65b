"""mypy flags the mistakes that users make, and nothing in a correct script."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPT = """
import torch
import worldnets as wn

config = wn.presets.dreamer_v3("1m", deter=256, activation="silu")
model = wn.WorldModel({"x": wn.spaces.Vector((2,))}, wn.spaces.Discrete(3), config)
batch = model.example_batch(2, 4)
out = model(batch, state=model.dynamics.initial(2))
out.loss.backward()
dream = model.rssm.imagine(out.last.detach(), torch.zeros(2, 5).long())
total = model.reward.predict(dream.features).mean + out.embed.sum() + out.states.deter.sum()
total = total + model.decoder.predict(dream.features)["x"].mode
action = wn.Actor.from_preset(config, model.action_space).predict(dream.features).sample()
dynamics: wn.Dynamics = model.rssm

wn.presets.dreamer_v3("1m", detre=256)  # mistake
wn.presets.dreamer_v3("1m", activation="swish")  # mistake
wn.Actor(8, model.action_space, activation="swish")  # mistake
model({"obs": batch["obs"], "prev_action": batch["prev_action"]})  # mistake
model(batch, state=out.last.deter)  # mistake
model.step(batch["obs"], 0, True, (out.last.deter, out.last.stoch))  # mistake
torch.sum(model.reward.predict(dream.features))  # mistake
model.decoder.predict(dream.features)["x"] - 1  # mistake
"""


@pytest.mark.slow
def test_mypy_flags_exactly_the_mistakes(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "mypy", str(tmp_path / "script.py")]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    flagged = set(map(int, re.findall(r"script.py:(\d+): error", output)))
    lines = enumerate(SCRIPT.splitlines(), 1)
    assert flagged == {number for number, line in lines if "# mistake" in line}, output
