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
from pathlib import Path
from typing import Any, SupportsFloat

import numpy as np
import torch

from worldnets._base.files import atomic_path
from worldnets.core.saveable import Saveable
from worldnets.io import save
from worldnets.io.folders import WEIGHTS, saves
from worldnets.replay import SequenceReplay, parts
from worldnets.run.folder import METRICS, REPLAY, STATE, RunFolder, read_metrics, write_state
from worldnets.run.progress import Progress
from worldnets.run.team import Team

_OWN = "lr", "capturable"  # what an optimiser keeps when it loads a save


def replay_name(rank: int) -> str:
    return f"{REPLAY}.{rank}" if rank else REPLAY


class Journal(Progress):
    """Weights, optimiser, replay, random state and log are saved as one whole.

    Every rank has one, and the first writes all but the others' replays.

    Args:
        keeps_replay: False for data that is read again on resuming; only its sampler is saved.
        save_every: Seconds.

    Attributes:
        on_step: Also called between steps on the first rank, with the fraction that is done.
        kept: Plain values of the command's own, which a save keeps.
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
        team: Team | None = None,
    ) -> None:
        super().__init__(seconds)
        self.folder, self.module, self.optimizer, self.replay = folder, module, optimizer, replay
        self.keeps_replay, self.save_every, self.team = keeps_replay, save_every, team or Team()
        self.on_step: Callable[[float], None] = lambda done: None
        self.records: list[dict[str, Any]] = []
        self.kept: dict[str, Any] = {}
        self._saved_at, self._is_signalled = time.monotonic(), False
        self._is_shown = None if self.team.leads else False
        self._board: Any = None

    def start(self, state: Mapping[str, Any] | None, seed: int) -> None:
        """Afresh, or from a save's `state`."""
        if state:
            self.restore(state, seed)
        else:
            self._part_ways(seed)

    def _part_ways(self, seed: int) -> None:
        """Give each rank but the first its own noise and its own windows."""
        if not self.team.leads:
            self.replay._rng = np.random.default_rng([seed, self.team.rank, self.steps])
            torch.manual_seed(self.replay._rng.integers(2**62))

    def restore(self, state: Mapping[str, Any], seed: int = 0) -> None:
        """Go on from a save, and forget what was logged after it. The rates stay as they are."""
        rates = [
            {k: x for k, x in group.items() if k in _OWN} for group in self.optimizer.param_groups
        ]
        self.optimizer.load_state_dict(state["optimizer"])
        groups = self.optimizer.param_groups  # an older save may have one, with the agent's rate
        for group, own in zip(groups, rates[-len(groups) :], strict=True):
            group.update(own, initial_lr=own["lr"])
        self.steps, self.updates = state["steps"], state["updates"]
        self.elapsed, self.kept = state.get("elapsed", 0.0), dict(state.get("kept", {}))
        earlier = [x for x in read_metrics(self.folder.path) if x["step"] <= self.steps]
        self.records = earlier[: state.get("records")]
        ranks = [state, *state.get("other_ranks", ())]
        if self.team.rank >= len(ranks):
            self._part_ways(seed)
            return
        torch.set_rng_state((drawn := ranks[self.team.rank])["random"])
        if torch.cuda.is_available():
            torch.cuda.set_rng_state_all(drawn.get("cuda_random", [])[: torch.cuda.device_count()])
        if "sampler" in drawn:
            self.replay._rng.bit_generator.state = json.loads(drawn["sampler"])

    @contextmanager
    def running(self) -> Iterator[None]:
        """Saves before and after the block. In it, Ctrl-C and SIGTERM only set `stopped`."""
        if self.team.leads:
            self._open_logs()
        numbers = signal.SIGINT, signal.SIGTERM
        # Ranks must stop at the same update, so among them a signal waits for their next vote.
        flag = "stopped" if self.team.size == 1 else "_is_signalled"
        before = {x: signal.signal(x, lambda *_: setattr(self, flag, True)) for x in numbers}
        try:
            if not self.steps:
                self.save()
            yield
            self.save()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _open_logs(self) -> None:
        with atomic_path(self.folder.path / METRICS) as temporary:
            temporary.write_text("".join(f"{json.dumps(x)}\n" for x in self.records), "utf-8")
        if importlib.util.find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(self.folder.path), purge_step=self.steps + 1)

    def close(self) -> None:
        """Write out what TensorBoard still holds."""
        if self._board is not None:
            self._board.close()

    def write(self, values: Mapping[str, SupportsFloat]) -> None:
        if not self.team.leads:
            return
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
        if self.team.leads:
            self.on_step(done)

    def _goes_on(self) -> bool:
        is_due = time.monotonic() - self._saved_at > self.save_every
        is_due, is_over, is_signalled = self.team.any(
            is_due, not super()._goes_on(), self._is_signalled
        )
        self.stopped |= is_signalled
        if is_due and not (is_over or is_signalled):
            self.save()
        return not (is_over or is_signalled)

    def save(self) -> None:
        """Replace the folder's save."""
        drawn = {
            "random": torch.get_rng_state(),
            "cuda_random": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
            "sampler": json.dumps(self.replay._rng.bit_generator.state),
        }
        others, writers = self.team.gather(drawn)[1:], dict[str, Callable[[Path], object]]()
        if self.team.leads:
            with open(self.folder.path / METRICS, "ab") as log:
                os.fsync(log.fileno())
            state = {"optimizer": self.optimizer.state_dict(), "other_ranks": others, **drawn}
            state |= {name: getattr(self, name) for name in ("steps", "updates", "elapsed", "kept")}
            state["records"] = len(self.records)
            writers = {WEIGHTS: partial(save, self.module), STATE: partial(write_state, state)}
        if self.keeps_replay:
            writers[replay_name(self.team.rank)] = self._save_replay
        self.folder.save(writers, self.team)
        self._saved_at = time.monotonic()

    def _save_replay(self, path: Path) -> None:
        """Beside links to its earlier parts. The replays of ranks that have left are kept too."""
        for last in saves(self.folder.path)[-1:]:
            if (last / path.name).is_dir():
                parts.link(last / path.name, path)
            for idle in last.glob(f"{REPLAY}.*") if self.team.leads else ():
                if int(idle.suffix[1:]) >= self.team.size:
                    parts.link(idle, path.with_name(idle.name))
        path.mkdir(exist_ok=True)
        self.replay.save(path)

    def series(self, name: str) -> list[tuple[int, float]]:
        """The steps and the values of one metric."""
        return [(x["step"], x[name]) for x in self.records if x.get(name) is not None]
