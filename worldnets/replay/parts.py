"""A replay saved as a folder: one whole archive, and then a file of changes for each later save."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from worldnets._base.files import atomic_path
from worldnets.replay.archive import Reader
from worldnets.replay.ring import Ring

_NAME = re.compile(r"(\d{8})-[0-9a-f]{8}\.(whole|changes)")
_MOST = 256  # files of changes, before they are folded into a new whole


def current(folder: Path) -> list[Path]:
    """The newest whole, and the changes after it."""
    files = sorted(path for path in folder.iterdir() if _NAME.fullmatch(path.name))
    wholes = [i for i, path in enumerate(files) if path.suffix == ".whole"]
    return files[wholes[-1] :] if wholes else []


def next_path(folder: Path, last_written: str | None) -> Path:
    """A file of changes, if the folder ends with this replay's last save and they are still few."""
    files = current(folder)
    goes_on = 0 < len(files) <= _MOST and files[-1].name == last_written
    goes_on = goes_on and sum(x.stat().st_size for x in files[1:]) < files[0].stat().st_size
    number = int(files[-1].name[:8]) + 1 if files else 0
    return folder / f"{number:08}-{secrets.token_hex(4)}.{'changes' if goes_on else 'whole'}"


def remove_outdated(folder: Path) -> None:
    for path in {*folder.iterdir()} - {*current(folder)}:
        if _NAME.fullmatch(path.name):
            path.unlink()


def link(source: Path, target: Path) -> None:
    """Let `target` hold a saved replay, at no cost where the file system has hard links."""
    if source.is_dir():
        target.mkdir()
        for path in current(source):
            link(path, target / path.name)
        return
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def write_changes(
    path: Path,
    ring: Ring,
    slots: np.ndarray,
    names: Collection[str],
    settings: Mapping[str, object],
) -> None:
    lanes, places = np.divmod(slots, ring.size)
    steps = ring.stop[lanes] - 1 - (ring.stop[lanes] - 1 - places) % ring.size
    rows = {f"rows/{name}": x for name, x in ring.read([*names, "obs_missing"], slots).items()}
    header = np.frombuffer(json.dumps(settings).encode(), np.uint8)
    arrays: dict[str, Any] = {"header": header, "lanes": lanes, "steps": steps, **rows}
    with atomic_path(path) as temporary, open(temporary, "wb") as file:
        np.savez(file, start=ring.start, stop=ring.stop, **arrays)


def apply_changes(path: Path, ring: Ring, saved: Reader) -> None:
    """Bring `ring`, and the state of sampling in `saved`, up to that save."""
    with saved.checking(f"is followed by a damaged {path.name}"), np.load(path) as changes:
        header = json.loads(changes["header"].tobytes())
        lanes = changes["lanes"]
        steps = changes["steps"]
        ring.stop[:] = changes["stop"]
        ring.start[:] = np.maximum.reduce([ring.start, changes["start"], ring.stop - ring.size])
        is_held = steps >= ring.start[lanes]
        slots = ring.slots(lanes[is_held], steps[is_held])
        for name in (name for name in ring.data if f"rows/{name}" in changes):
            ring.data[name][slots] = changes[f"rows/{name}"][is_held]
        ring.has_placeholders |= changes["rows/obs_missing"].any()
        saved.rng.bit_generator.state = header["generator"]
        saved.queue = np.array(header["queue"]) if "queue" in header else None
