"""Read Minari datasets, through Minari's own interface."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from worldnets.replay.archive import MAX_HEADER_BYTES
from worldnets.replay.reading import hdf5
from worldnets.replay.reading.recording import Arrays, InMemory, Recording, readable

if TYPE_CHECKING:
    from minari import MinariDataset

_KIND, _METADATA, _ARRAYS = "Minari dataset", "metadata.json", "main_data.hdf5"


def _metadata(folder: Path) -> bytes:
    with open(folder / _METADATA, "rb") as file:
        return file.read(MAX_HEADER_BYTES)


def data_folder(path: Path) -> Path | None:
    """The `data` folder of the dataset that `path` is, holds or is the main file of."""
    for folder in path.parent if path.name == _ARRAYS else path, path / "data":
        if (folder / _METADATA).is_file() and b'"minari_version"' in _metadata(folder):
            return folder
    return None


def load(folder: Path) -> "MinariDataset":
    try:
        from minari import MinariDataset
    except ImportError:
        raise ImportError(f"Reading {folder} needs: pip install 'worldnets[minari]'.") from None
    with _readable(folder):
        # Without them, Minari would import and run the environment that the file names.
        if {"observation_space", "action_space"} - set(json.loads(_metadata(folder))):
            raise ValueError(
                "it does not record its spaces; if you trust it, pass minari.load_dataset(...)"
            )
        return MinariDataset(folder)


@contextmanager
def _readable(label: object) -> Iterator[None]:
    with readable(label, _KIND):
        try:
            yield
        except (AssertionError, AttributeError) as error:  # by which Minari reports bad contents
            raise ValueError(repr(error)) from error


def recordings(dataset: "MinariDataset") -> list[Recording]:
    folder = Path(dataset.storage.data_path)
    if (folder / _ARRAYS).exists():
        hdf5.refuse_links(folder / _ARRAYS)
    return [_Episode(dataset, int(number), folder) for number in dataset.episode_indices]


class _Episode(Recording):
    is_episode = True

    def __init__(self, dataset: "MinariDataset", number: int, folder: Path) -> None:
        super().__init__(f"{folder}, episode {number}", folder)
        self._dataset, self._number, self._arrays = dataset, number, folder / _ARRAYS
        self.spaces = dataset.observation_space, dataset.action_space

    @contextmanager
    def open(self) -> Iterator[Arrays]:
        # Minari opens its file for each episode, which is cheap only while it is open already.
        with hdf5.open_file(self._arrays) if self._arrays.exists() else nullcontext():
            with _readable(self.label):
                (episode,) = self._dataset.iterate_episodes([self._number])
            yield InMemory(episode, self.label)
