"""Minari datasets, through Minari's own interface."""

import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from worldnets.data.arrays import Arrays
from worldnets.data.formats import hdf5, memory
from worldnets.data.recording import Recording, blame, require, require_data

if TYPE_CHECKING:
    from minari import MinariDataset

_METADATA, _ARRAYS, _MAX_METADATA_BYTES = "metadata.json", "main_data.hdf5", 2**26


def _metadata(folder: Path) -> bytes:
    with open(folder / _METADATA, "rb") as file:
        return file.read(_MAX_METADATA_BYTES)


def data_folder(path: Path) -> Path | None:
    """The `data` folder of the dataset that `path` is, holds or is the main file of."""
    for folder in path.parent if path.name == _ARRAYS else path, path / "data":
        require_data(folder / _METADATA)
        if (folder / _METADATA).is_file() and b'"minari_version"' in _metadata(folder):
            return folder
    return None


def load(folder: Path) -> "MinariDataset":
    minari = require("minari", "minari")
    with _readable(folder):
        # Without them, Minari would import and run the environment that the file names.
        if {"observation_space", "action_space"} - set(json.loads(_metadata(folder))):
            raise ValueError(
                "it does not record its spaces; if you trust it, pass minari.load_dataset(...)"
            )
        return minari.MinariDataset(folder)


@contextmanager
def _readable(label: object) -> Iterator[None]:
    with blame(label, "Minari dataset"):
        try:
            yield
        except (AssertionError, AttributeError) as error:  # by which Minari reports bad contents
            raise ValueError(repr(error)) from error


def recordings(dataset: "MinariDataset") -> list[Recording]:
    folder = Path(dataset.storage.data_path)
    spaces = dataset.observation_space, dataset.action_space
    if is_hdf5 := (folder / _ARRAYS).exists():
        hdf5.check_storage(folder / _ARRAYS)

    @contextmanager
    def open_episode(number: int, label: str) -> Iterator[Arrays]:
        # Minari opens its file for each episode, which is cheap only while it is open already.
        with hdf5.open_file(folder / _ARRAYS) if is_hdf5 else nullcontext():
            with _readable(label):
                (episode,) = dataset.iterate_episodes([number])
            yield memory.flat(episode, label)

    labels = {int(number): f"{folder}, episode {number}" for number in dataset.episode_indices}
    return [
        Recording(
            label,
            folder,
            functools.partial(open_episode, number, label),
            "Minari",
            spaces,
            facts={"action space": spaces[1]},
        )
        for number, label in labels.items()
    ]
