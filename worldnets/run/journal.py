"""The progress of a command: it logs, saves now and then, and stops cleanly on a signal."""

import importlib.util
import json
import math
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, SupportsFloat

import torch

from worldnets._base.files import atomic_path
from worldnets.core.saveable import Saveable
from worldnets.io import save
from worldnets.io.folders import WEIGHTS
from worldnets.replay import SequenceReplay
from worldnets.run.folder import METRICS, REPLAY, STATE, RunFolder, read_metrics, write_state
from worldnets.run.progress import Progress


class Journal(Progress):
    """Weights, optimiser, replay, random state and log are saved as one whole.

    Args:
        keeps_replay: False for data that is read again on resuming; only its sampler is saved.
        save_every: Seconds.

    Attributes:
        on_step: Also called between steps, with the fraction that is done.
    """

    def __init__(
        self,
        folder: RunFolder,
        module: Saveable,
        optimizer: torch.optim.Optimizer,
        replay: SequenceReplay,
        *,
        keeps_replay: bool,
        save_every: float,
        seconds: float | None = None,
    ) -> None:
        super().__init__(seconds)
        self.folder, self.module, self.optimizer, self.replay = folder, module, optimizer, replay
        self.keeps_replay, self.save_every = keeps_replay, save_every
        self.on_step: Callable[[float], None] = lambda done: None
        self.records: list[dict[str, Any]] = []
        self._saved_at = time.monotonic()
        self._board: Any = None

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from a save, and forget what was logged after it. The rates stay as they are."""
        groups = [
            {k: x for k, x in group.items() if k in ("lr", "capturable")}
            for group in self.optimizer.param_groups
        ]
        self.optimizer.load_state_dict(state["optimizer"])
        for group, own in zip(self.optimizer.param_groups, groups, strict=True):
            group.update(own, initial_lr=own["lr"])
        self.steps, self.updates, self.elapsed = (
            state["steps"],
            state["updates"],
            state.get("elapsed", 0.0),
        )
        torch.set_rng_state(state["random"])
        if torch.cuda.is_available():
            torch.cuda.set_rng_state_all(state.get("cuda_random", [])[: torch.cuda.device_count()])
        if "sampler" in state:
            self.replay._rng.bit_generator.state = json.loads(state["sampler"])
        earlier = [
            record for record in read_metrics(self.folder.path) if record["step"] <= self.steps
        ]
        self.records = earlier[: state.get("records")]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Saves before and after the block. In it, Ctrl-C and SIGTERM only set `stopped`."""
        with atomic_path(self.folder.path / METRICS) as temporary:
            temporary.write_text("".join(f"{json.dumps(x)}\n" for x in self.records), "utf-8")
        if importlib.util.find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(self.folder.path), purge_step=self.steps + 1)
        numbers = signal.SIGINT, signal.SIGTERM
        before = {x: signal.signal(x, lambda *_: setattr(self, "stopped", True)) for x in numbers}
        try:
            if not self.steps:
                self.save()
            yield
            self.save()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def close(self) -> None:
        """Write out what TensorBoard still holds."""
        if self._board is not None:
            self._board.close()

    def write(self, values: Mapping[str, SupportsFloat]) -> None:
        super().write(values)
        numbers = {name: float(x) for name, x in values.items()}
        self.records.append(
            {"step": self.steps, **{k: x if math.isfinite(x) else None for k, x in numbers.items()}}
        )
        with open(self.folder.path / METRICS, "a", encoding="utf-8") as file:
            print(json.dumps(self.records[-1]), file=file)
        for name, x in numbers.items() if self._board is not None else ():
            self._board.add_scalar(name, x, self.steps)

    def after_step(self, done: float) -> None:
        self.on_step(done)
        if time.monotonic() - self._saved_at > self.save_every:
            self.save()

    def save(self) -> None:
        """Replace the folder's save."""
        with open(self.folder.path / METRICS, "ab") as log:
            os.fsync(log.fileno())
        state = {
            "optimizer": self.optimizer.state_dict(),
            "steps": self.steps,
            "updates": self.updates,
            "elapsed": self.elapsed,
            "records": len(self.records),
            "random": torch.get_rng_state(),
            "cuda_random": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
            "sampler": json.dumps(self.replay._rng.bit_generator.state),
        }
        writers = {WEIGHTS: partial(save, self.module), STATE: partial(write_state, state)}
        self.folder.save(writers | ({REPLAY: self.replay.save} if self.keeps_replay else {}))
        self._saved_at = time.monotonic()

    def series(self, name: str) -> list[tuple[int, float]]:
        """The steps and the values of one metric."""
        return [(x["step"], x[name]) for x in self.records if x.get(name) is not None]
