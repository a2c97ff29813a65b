"""Read HDF5 files: a group for each episode, or flat arrays. Nothing outside the file is opened."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from worldnets import _tree
from worldnets.replay.reading.recording import (
    Arrays,
    Headers,
    Recording,
    check_count,
    natural_order,
    readable,
)

if TYPE_CHECKING:
    import h5py

SUFFIXES = (".hdf5", ".h5", ".hdf")
_KIND = "HDF5 file of episodes"
_EPISODE = re.compile(r"(?:demo|traj|episode)_\d+")


def open_file(path: Path) -> "h5py.File":
    try:
        import h5py
    except ImportError:
        raise ImportError(f"Reading {path} needs h5py: pip install 'worldnets[hdf5]'.") from None
    open(path, "rb").close()  # for Python's own errors about a missing file
    with readable(path, _KIND):
        return h5py.File(path, "r")


def refuse_links(path: Path) -> None:
    """A link or a dataset can point into any other file on the machine."""
    with open_file(path) as file, readable(path, _KIND):
        import h5py

        names: list[str] = []
        file.visit_links(names.append)  # which follows none of them
        for name in names:
            link = file.get(name, getlink=True)
            node = file[name] if isinstance(link, h5py.HardLink) else None
            is_stored_away = isinstance(node, h5py.Dataset) and (node.is_virtual or node.external)
            if isinstance(link, h5py.ExternalLink) or is_stored_away:
                raise ValueError(f"{name!r} is a link to another file; copy its data into this one")


def recordings(path: Path) -> list[Recording]:
    """The file's episode groups in numeric order, or else the whole of it."""
    refuse_links(path)
    with open_file(path) as file, readable(path, _KIND):
        for parent in ("data", "/"):
            group = file.get(parent)
            names = filter(_EPISODE.fullmatch, group.keys() if hasattr(group, "keys") else ())
            groups = (group[name] for name in sorted(names, key=natural_order))
            # Isaac Lab can leave a last group that has nothing but an initial state.
            if found := [g.name for g in groups if g.attrs.get("num_samples", 1) or "obs" in g]:
                return [_Group(path, name) for name in found]
    return [_Group(path, "/")]


class _Group(Recording):
    is_container = True

    def __init__(self, path: Path, name: str) -> None:
        super().__init__(str(path) if name == "/" else f"{path}, {name[1:]}", path)
        self._path, self._name = path, name
        self.is_episode, self.is_demo = name != "/", "/demo_" in name

    @contextmanager
    def open(self) -> Iterator[Arrays]:
        with open_file(self._path) as file:
            yield _Datasets(file, self._name, self.label)


class _Datasets:
    def __init__(self, file: "h5py.File", group: str, label: str) -> None:
        self._file, self._group, self._label = file, group, label

    def headers(self) -> Headers:
        entries = itertools.count()

        def children(path: _tree.Path, node: object) -> _tree.Branch | None:
            check_count(next(entries))
            if node is None:
                raise ValueError(f"{_tree.key(path)!r} is damaged, or is a link that leads nowhere")
            return _tree.containers(path, node)

        with readable(self._label, _KIND):
            return {
                _tree.key(path): (node.shape or (), node.dtype)
                for path, node in _tree.leaves(self._file[self._group], children)
                if hasattr(node, "shape") and hasattr(node, "dtype")
            }

    def read(self, key: str, start: int, stop: int) -> np.ndarray:
        with readable(self._label, _KIND):
            dataset = self._file[f"{self._group}/{key}"]
            return dataset[start:stop] if dataset.shape else np.atleast_1d(dataset[()])
