"""Arrays, tensors and lists in nested dicts."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from worldnets._base import trees
from worldnets.data.arrays import Arrays, Rows, as_array
from worldnets.data.recording import Recording


def recording(episode: object, label: str, copy: bool = False) -> Recording:
    arrays = {key: array.copy() if copy else array for key, array in flat(episode, label).items()}
    return Recording(label, None, functools.partial(_open, arrays))


@contextmanager
def _open(arrays: Arrays) -> Iterator[Arrays]:
    yield arrays


def flat(episode: object, label: str) -> Rows:
    """The arrays of a dict, or of an episode that Minari has read."""
    if hasattr(episode, "terminations"):
        episode = {k: v for k, v in vars(episode).items() if k not in ("id", "infos")}
    if not isinstance(episode, Mapping):
        raise ValueError(
            f"{label} must be a path, or a dict of arrays such as {{'obs': ..., 'action': ...}}; "
            f"got {type(episode).__name__}."
        )
    leaves = trees.leaves(episode, _parts)
    return {trees.key(path): _array(value) for path, value in leaves if value is not None}


def _parts(_: trees.Path, node: object) -> trees.Branch | None:
    """A tuple of series belongs to a Tuple space, but a list or a tuple of numbers is a series."""
    if isinstance(node, tuple) and any(np.ndim(x) or isinstance(x, Mapping) for x in node):
        return node
    return node if isinstance(node, Mapping) else None


def _array(value: object) -> np.ndarray:
    try:
        return as_array(value, "")
    except TypeError:
        return np.array("")  # enough to say that it is there, and is not numbers
