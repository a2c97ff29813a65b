"""HDF5 files: a group for each episode, or flat arrays. Nothing outside the file is opened."""

import functools
import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from worldnets._base import trees
from worldnets.data import arrays
from worldnets.data.arrays import Arrays, Unread
from worldnets.data.recording import (
    Recording,
    blame,
    check_claim,
    natural_order,
    require,
    require_data,
)

if TYPE_CHECKING:
    import h5py

SUFFIXES = (".hdf5", ".h5", ".hdf")
_KIND = "HDF5 file of episodes"
_EPISODE = re.compile(r"(?:demo|traj|episode)_\d+")
_D3RLPY_ARRAY = re.compile(r"([a-z_]+)_(\d+)(?:_(\d+))?")  # a field, an episode, a tuple's item
_CACHE = {"rdcc_nbytes": 2**25, "rdcc_nslots": 2003}  # or each episode unpacks its chunks again


def open_file(path: Path) -> "h5py.File":
    with blame(path, _KIND):
        return require("h5py", "hdf5").File(path, "r", **_CACHE)


def check_storage(path: Path) -> None:
    """Refuse links, which can point into any file on the machine, and load the filters needed."""
    h5py = require("h5py", "hdf5")
    require_data(path)
    with open_file(path) as file, blame(path, _KIND):
        names: list[str] = []
        claimed = 0
        file.visit_links(names.append)  # which follows none of them
        for name in names:
            link = file.get(name, getlink=True)
            node = file[name] if isinstance(link, h5py.HardLink) else None
            is_array = isinstance(node, h5py.Dataset)
            if isinstance(link, h5py.ExternalLink) or (is_array and _is_stored_away(node)):
                raise ValueError(f"{name!r} is a link to another file; copy its data into this one")
            if is_array and not all(map(h5py.h5z.filter_avail, _filters(node))):
                require("hdf5plugin", "hdf5")
            if isinstance(node, h5py.Dataset):
                claimed += math.prod(node.shape or ()) * node.dtype.itemsize
        check_claim([path], claimed)


def _is_stored_away(dataset: "h5py.Dataset") -> bool:
    return bool(dataset.is_virtual or dataset.external)


def _filters(dataset: "h5py.Dataset") -> list[int]:
    settings = dataset.id.get_create_plist()
    return [settings.get_filter(number)[0] for number in range(settings.get_nfilters())]


def recordings(path: Path) -> list[Recording]:
    """The file's episodes in numeric order, if it keeps them apart, or else the whole of it."""
    check_storage(path)

    def recording(part: str, members: Mapping[str, str], writer: str | None) -> Recording:
        label = f"{path}, {part}" if part else str(path)
        open_part = functools.partial(_open, path, members, label)
        return Recording(label, path, open_part, writer, is_episode=bool(part), facts=facts)

    with open_file(path) as file, blame(path, _KIND):
        facts = _facts(file)
        if "columns" in file and "num_episodes" in file:
            episodes = sorted(_d3rlpy_episodes(file).items())
            return [recording(f"episode {n}", members, "d3rlpy 2") for n, members in episodes]
        for parent in filter(lambda node: isinstance(node, Mapping), (file.get("data"), file)):
            names = sorted(filter(_EPISODE.fullmatch, parent), key=natural_order)
            groups = (parent[name] for name in names)
            # Isaac Lab can leave a last group that has nothing but an initial state.
            if found := [g.name for g in groups if g.attrs.get("num_samples", 1) or "obs" in g]:
                is_libero = {"bddl_file_name", "problem_info"} <= parent.attrs.keys()
                writer = "robomimic or Isaac Lab" if "/demo_" in found[0] else None
                return [recording(g[1:], {"": g}, "LIBERO" if is_libero else writer) for g in found]
    return [recording("", {"": "/"}, None)]


def _facts(file: "h5py.File") -> dict[str | tuple[str, str], object]:
    """robomimic and LIBERO record the simulator's settings."""
    try:
        settings = json.loads(file["data"].attrs["env_args"])["env_kwargs"]
        return {"frame rate": settings.get("control_freq"), "robot": settings.get("robots")}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}


def _d3rlpy_episodes(file: "h5py.File") -> dict[int, dict[str, str]]:
    episodes: dict[int, dict[str, str]] = defaultdict(dict)
    for match in filter(None, map(_D3RLPY_ARRAY.fullmatch, file)):
        field, number, item = match.groups()
        episodes[int(number)][f"{field}/{item}" if item else field] = match.string
    return episodes


@contextmanager
def _open(path: Path, members: Mapping[str, str], label: str) -> Iterator[Arrays]:
    """The arrays at or below each of `members`, which go by the keys that it gives them."""
    entries = itertools.count()

    def children(route: trees.Path, node: object) -> trees.Branch | None:
        arrays.check_count(next(entries), arrays.MAX_ARRAYS, "arrays")
        if node is None:
            raise ValueError(f"{trees.key(route[1:])!r} is damaged, or a link that leads nowhere")
        return trees.containers(route, node)

    with open_file(path) as file:
        with blame(label, _KIND):
            leaves = trees.leaves({key: file[name] for key, name in members.items()}, children)
            found = {trees.key(route).lstrip("/"): _array(node) for route, node in leaves}
        yield found


def _array(node: "h5py.HLObject") -> arrays.Array:
    return Unread("no data") if getattr(node, "shape", None) is None else node
