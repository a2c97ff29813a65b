"""What a run writes for people to watch: JSON lines, TensorBoard if installed, and a curve."""

import importlib.util
import json
import math

import numpy as np
from matplotlib.figure import Figure


class RunLog:
    """A run that resumes at `step` forgets what was logged after its checkpoint."""

    def __init__(self, logdir, step):
        logdir.mkdir(parents=True, exist_ok=True)
        self.logdir, self.path, self.board = logdir, logdir / "metrics.jsonl", None
        if self.path.exists():
            whole_lines = self.path.read_text().split("\n")[:-1]
            kept = [f"{line}\n" for line in whole_lines if json.loads(line)["step"] <= step]
            (logdir / "metrics.tmp").write_text("".join(kept))
            (logdir / "metrics.tmp").replace(self.path)
        if importlib.util.find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(logdir, purge_step=step + 1)

    def write(self, step, values):
        values = {name: float(value) for name, value in values.items()}
        valid = {name: x if math.isfinite(x) else None for name, x in values.items()}
        with self.path.open("a") as file:
            print(json.dumps({"step": step, **valid}), file=file)
        if self.board is not None:
            for name, value in values.items():
                self.board.add_scalar(name, value, step)
            self.board.flush()

    def draw(self, curve, title):
        axes = Figure(figsize=(6, 3.5), layout="constrained").subplots()
        axes.plot(*np.reshape(curve, (-1, 2)).T, ".", alpha=0.5)
        axes.set(xlabel="Agent steps", ylabel="Return of each episode")
        axes.set_title(title, parse_math=False)
        axes.figure.savefig(self.logdir / "curve.png", dpi=120)
