"""How far a long job has come: a bar on a terminal, and a plain line now and then in a log."""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm

_LOG_SECONDS = 60


class _Lines:
    """Writes each redraw as a line of its own."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


def meter(title: str, total: int, unit: str, done: int = 0, shown: bool | None = None) -> "tqdm":
    """By default it appears once the job has taken a while."""
    from tqdm import tqdm

    style: dict[str, Any] = {"mininterval": 0.5, "delay": 2}
    if not sys.stderr.isatty() and "ipykernel" not in sys.modules:
        text = "{desc}: {n:,} of {total:,} {unit}s, {elapsed} so far, {remaining} left{postfix}"
        style = {"file": _Lines(), "bar_format": text, "miniters": 1}
        style |= dict.fromkeys(("mininterval", "maxinterval", "delay"), _LOG_SECONDS)
    style |= {"delay": 0} if shown else {}
    return tqdm(desc=title, total=total, initial=done, unit=unit, disable=shown is False, **style)
