"""Decoded datasets on disk, which runs and ranks share."""

import errno
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from worldnets._base.files import flush_folder, lock_if_possible
from worldnets._base.version import __version__
from worldnets.core.model import Model
from worldnets.replay import SequenceReplay
from worldnets.replay.memory import Existing
from worldnets.replay.parts import link
from worldnets.spaces import Schema

Split = tuple[list[SequenceReplay], dict[str, Any]]  # replays, and what JSON can say of them
_LAYOUT = 1  # of an entry, and of the rules by which its rows were read


def root() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "worldnets", "data")
    return Path(os.environ.get("WORLDNETS_DATA_CACHE") or usual).expanduser()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def _fingerprint(source: Path) -> list[object]:
    """Of every file. Its time of change moves even where its time of modification is set back."""
    files, seen = [source] * source.is_file(), set()
    for folder, below, names in os.walk(source, followlinks=True):
        if (real := os.path.realpath(folder)) in seen or "run.json" in names:
            below.clear()
            continue
        seen.add(real)
        below[:] = [name for name in below if not name.startswith(".")]
        files += [Path(folder, name) for name in names if not name.startswith(".")]
    stats = ((str(file), file.stat()) for file in sorted(files) if file.exists())
    return [(name, x.st_size, x.st_mtime_ns, x.st_ctime_ns, x.st_ino) for name, x in stats]


def cached(
    source: Path, options: Mapping[str, object], build: Callable[[Path], Split]
) -> tuple[Split, Path]:
    """What `build` fills in a folder, once for each state of `source`; and the entry's folder.

    An entry appears by one rename, and replaces those of the source's earlier states.
    """
    home, state = root() / _digest([str(source), options]), _fingerprint(source)
    home.mkdir(parents=True, exist_ok=True, mode=0o700)
    entry = home / _digest([state, __version__, _LAYOUT])
    with open(home / ".lock", "ab") as held:
        is_alone = lock_if_possible(held, wait=True)
        if not entry.exists():
            for outdated in (path for path in home.iterdir() if path.is_dir() and is_alone):
                shutil.rmtree(outdated, ignore_errors=True)
            with tempfile.TemporaryDirectory(dir=home) as scratch:
                _write(build(Path(scratch)), partial := Path(scratch, "entry"))
                if _fingerprint(source) != state:
                    raise ValueError(f"{source} changed while it was read. Start again.")
                try:
                    partial.rename(entry)
                except OSError as error:  # without locks, another process may have been first
                    if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                        raise
            flush_folder(home)
        return _read(entry), entry


def _write(split: Split, folder: Path) -> None:
    folder.mkdir()
    described = []
    for number, replay in enumerate(split[0]):
        replay._ring._block.flush()
        link(Path(str(replay._ring.path)), folder / str(number))
        spaces = replay.obs_space.to_json(), replay.action_space.to_json()
        described.append([*spaces, replay.capacity, replay.stride])
    with open(folder / "about.json", "w", encoding="utf-8") as file:
        json.dump([described, split[1]], file)
        file.flush()
        os.fsync(file.fileno())


def _read(folder: Path) -> Split:
    (described, facts), replays = json.loads((folder / "about.json").read_bytes()), []
    for number, (obs, actions, capacity, stride) in enumerate(described):
        spaces = Schema.from_json(obs), Schema.from_json(actions, "prev_action")
        replays.append(SequenceReplay(*spaces, capacity, directory=Existing(folder / str(number))))
        replays[-1].stride = stride
    return replays, facts


def features_folder(entry: Path | None, model: Model) -> Path | None:
    """Within an entry, the place for what this model's frozen weights make of the frames."""
    if entry is None or type(model).precompute is Model.precompute:
        return None
    about = model.describe()
    found = hashlib.sha256(
        json.dumps(
            [about["config"], list(model.obs_space.leaves), about.get("conditions")]
        ).encode()
    )
    for weight in (x for x in model.parameters() if not x.requires_grad):
        found.update(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return entry / f"features-{found.hexdigest()[:24]}"
