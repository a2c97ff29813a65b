"""A run's folder: one process holds it, and each save is whole or absent.

run.json        the settings
metrics.jsonl   one line for each record
saves/<n>/      model.safetensors, state.pt, and for an agent its replay
"""

import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from typing_extensions import Self

from worldnets._base.files import atomic_path, flush_folder, lock_if_possible
from worldnets.io.folders import OLD_CHECKPOINT, SAVES, read_state, saves
from worldnets.run.team import Team

SETTINGS, METRICS, STATE, REPLAY = "run.json", "metrics.jsonl", "state.pt", "replay"


class RunFolder:
    """Within a `with` block, no other process can hold `path`. A killed one lets go of it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __enter__(self) -> Self:
        self.path.mkdir(parents=True, exist_ok=True)
        self._held = open(self.path / ".lock", "ab")
        try:
            lock_if_possible(self._held, wait=False)
        except (BlockingIOError, PermissionError):
            self._held.close()
            raise ValueError(
                f"{self.path} is in use by another run. Wait for it, or choose another --logdir."
            ) from None
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def write_settings(self, settings: Mapping[str, object]) -> None:
        """Record what `read_settings` gives."""
        with atomic_path(self.path / SETTINGS) as temporary:
            temporary.write_text(json.dumps(settings, indent=1), "utf-8")

    def save(self, writers: Mapping[str, Callable[[Path], object]], team: Team) -> None:
        """Each rank writes a file with each of its `writers`. One rename makes them all current."""
        root, before, failure = self.path / SAVES, saves(self.path), None
        partial = root / "partial"
        if team.leads:
            shutil.rmtree(partial, ignore_errors=True)
        team.gather(None)
        try:
            partial.mkdir(parents=True, exist_ok=True)
            for name, write in writers.items():
                write(partial / name)
        except (OSError, RuntimeError) as error:  # torch reports a full disk as the second
            failure = str(error).rstrip(".")
        if failures := [x for x in team.gather(failure) if x is not None]:
            shutil.rmtree(partial, ignore_errors=True)
            kept = " The earlier save is whole; go on from it with --resume." if before else ""
            raise OSError(f"Cannot save in {self.path}: {failures[0]}.{kept}")
        if team.leads:
            self._publish(partial, before)
        team.gather(None)

    def _publish(self, partial: Path, before: list[Path]) -> None:
        partial.rename(partial.with_name(str(int(before[-1].name) + 1 if before else 0)))
        flush_folder(partial.parent)
        for old in before:
            shutil.rmtree(old, ignore_errors=True)
        if (self.path / OLD_CHECKPOINT).exists():
            for name in OLD_CHECKPOINT, REPLAY:
                (self.path / name).unlink(missing_ok=True)


def write_state(state: Mapping[str, object], path: Path) -> None:
    """What `read_state` reads."""
    with atomic_path(path) as temporary:
        torch.save(state, temporary)


def newest(folder: Path) -> tuple[dict[str, Any], Path] | None:
    """The newest save's state and its folder, if there is one."""
    if found := saves(folder):
        return read_state(found[-1] / STATE), found[-1]
    return (
        (read_state(folder / OLD_CHECKPOINT), folder)
        if (folder / OLD_CHECKPOINT).exists()
        else None
    )


def has_save(folder: Path) -> bool:
    """Whether a new run there would destroy work."""
    return bool(saves(folder)) or (folder / OLD_CHECKPOINT).exists()


def read_settings(folder: Path) -> dict[str, Any] | None:
    """A run's settings, or None if the folder holds no run."""
    if not (folder / SETTINGS).exists():
        if not (folder / OLD_CHECKPOINT).exists():
            return None
        flags = read_state(folder / OLD_CHECKPOINT)["args"]
        named = {"model": flags.pop("preset", "dreamer_v3"), "batch_size": flags.pop("batch")}
        old = {"optimizer": "laprop", "schedule": "decay", "online": False, "random_steps": 0}
        return {"command": "train", "changes": {}, **old, **flags, **named}
    try:
        settings = json.loads((folder / SETTINGS).read_bytes())
        return {"command": settings["command"], **settings}
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(
            f"{folder / SETTINGS} is damaged ({error!r}). Restore it from a copy."
        ) from None


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The whole records. A kill may have cut the last one."""
    records = []
    for line in (folder / METRICS).read_bytes().splitlines() if (folder / METRICS).exists() else ():
        try:
            records.append({"step": json.loads(line)["step"], **json.loads(line)})
        except (ValueError, TypeError, KeyError):
            continue
    return records
