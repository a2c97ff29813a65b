"""How far a loop has come."""

import math
import time
from collections.abc import Iterator, Mapping
from typing import SupportsFloat

from worldnets._base.meter import meter


class Progress:
    """A loop's counters and its progress bar. A subclass can log and save too.

    Args:
        seconds: Ends the loop after so long, if its steps have not. A schedule follows the steps.

    Attributes:
        steps, updates: So far. Set them to go on from a save.
        stopped: Set it, as from a signal handler, to end the loop after its current step.
    """

    def __init__(self, seconds: float | None = None) -> None:
        self.seconds, self.elapsed = seconds, 0.0
        self.steps = self.updates = 0
        self.stopped = False
        self._is_shown: bool | None = None
        self._shown: dict[str, str] = {}

    def until(self, total: int, unit: str) -> Iterator[float]:
        """Yields the fraction that is done, until `steps` reaches `total`."""
        started = time.monotonic() - self.elapsed
        with meter("Training", total, unit, self.steps, self._is_shown) as bar:
            while self.steps < total and self._goes_on():
                yield self.done(total)
                self.elapsed = time.monotonic() - started
                self.after_step(self.done(total))
                bar.set_postfix(self._shown, refresh=False)
                bar.update(self.steps - bar.n)

    def _goes_on(self) -> bool:
        return not self.stopped and self.elapsed < (self.seconds or math.inf)

    def done(self, total: int) -> float:
        """The fraction of the steps."""
        return self.steps / total

    def write(self, values: Mapping[str, SupportsFloat]) -> None:
        """Take note of metrics."""
        for name in values.keys() & {"loss", "episode_return"}:
            self._shown[name] = f"{float(values[name]):.4g}"

    def after_step(self, done: float) -> None:
        """Called between two steps, when weights, optimiser and replay agree."""
