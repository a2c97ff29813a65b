"""Where a run's folder keeps its saves."""

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from worldnets.core.saveable import Saveable

SAVES, WEIGHTS = "saves", "model.safetensors"
OLD_CHECKPOINT = "checkpoint.pt"

# The family whose example wrote `OLD_CHECKPOINT` adds what builds its agent from such a folder.
OLD_READERS: list[Callable[[Path], Saveable]] = []


def saves(folder: Path) -> list[Path]:
    """The whole saves, oldest first. One that is being written has another name."""
    found = (path for path in (folder / SAVES).glob("*") if path.name.isdecimal())
    return sorted(found, key=lambda path: int(path.name))


def read_state(path: Path) -> dict[str, Any]:
    """A dict of tensors and plain values from `torch.save`, checked against its zip's checksums."""
    open(path, "rb").close()  # for Python's own errors about a missing file
    try:
        with zipfile.ZipFile(path) as archive:
            if (damaged := archive.testzip()) is not None:
                raise ValueError(f"{damaged} does not match its checksum")
        return dict(torch.load(path, "cpu", weights_only=True))
    except Exception as error:  # a damaged zip can fail in any way
        reason = str(error).partition("\n")[0]
        raise ValueError(
            f"{path} is cut short or damaged ({reason}). Restore it from a copy."
        ) from None
