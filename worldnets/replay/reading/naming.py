"""Work out which array holds which field, and what the space of the observations is."""

from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace

import numpy as np

from worldnets import _tree
from worldnets.replay.reading.recording import Header, Headers
from worldnets.spaces import Schema
from worldnets.spaces.nesting import space_children

OBS = ("obs", "observation", "observations")
ACTION = ("prev_action", "action", "actions")
SCALARS = {
    "reward": ("reward", "rewards"),
    "is_first": ("is_first", "episode_starts", "episode_start"),
    "is_last": ("is_last", "done", "dones"),
    "is_terminal": ("is_terminal", "terminated", "terminal", "terminals", "terminations"),
    "truncated": ("truncated", "truncations", "timeout", "timeouts"),
    "discount": ("discount",),
}
# These, and other letter cases, count only where the usual names are absent: beside `action`,
# `act` may well be an observation of muscles.
_SHORT = {"prev_action": ("acts", "act"), "reward": ("rews", "rew")}
_RESERVED = {*ACTION, *(name for names in SCALARS.values() for name in names)}
_RESERVED |= {"stepid", "reset", "logprob", "log", "info", "infos", "enc", "dyn", "dec"}
_RESERVED |= {"episode_returns", "metadata"}


def root(key: str) -> str:
    return key.partition("/")[0]


def is_series(header: Header) -> bool:
    return bool(header[0]) and header[1].kind in "biuf"


def is_reserved(key: str) -> bool:
    """Whether the name is that of an action, a reward, a flag, a log or an agent's own state."""
    return root(key) in _RESERVED or key.startswith(("log_", "next_"))


def _spelling(names: Sequence[str], present: Iterable[str]) -> str | None:
    """The first of a field's `names` that is present, or else another spelling of one."""
    present = list(present)
    exact = [name for name in names if name in present]
    spellings = (*names, *_SHORT.get(names[0], ()))
    loose = [key for name in spellings for key in present if key.lower() == name]
    return next(iter(exact + loose), None)


def action_keys(found: Headers) -> list[str]:
    name = _spelling(ACTION, map(root, found))
    return [key for key in found if root(key) == name]


def scalar_keys(found: Headers) -> dict[str, str]:
    """The array of the reward and of each flag that is there."""
    keys = {field: _spelling(names, found) for field, names in SCALARS.items()}
    return {field: key for field, key in keys.items() if key}


def candidates(found: Headers, taken: Iterable[str]) -> list[str]:
    """The arrays that may be observations."""
    free = found.keys() - set(taken)
    keys = [k for k in found if k in free and is_series(found[k]) and not is_reserved(k)]
    return [key for key in keys if "/" in key and root(key) in OBS] or keys


def refuse_objects(found: Headers) -> None:
    """Arrays that are called observations must not give way to whatever lies beside them."""
    named = [key for key in found if root(key) in OBS]
    if any(is_series(found[key]) for key in named):
        return
    for key in named:
        if root(key) == "obs" or found[key][1].kind == "O":
            raise ValueError(
                f"{key!r} must be numbers over time, got {found[key][1]}. Python objects are never "
                "loaded: store one array per key, as 'obs/<key>', or choose others with `obs_keys`"
            )


def locate(
    schema: Schema, prefixes: Sequence[str], found: Headers, candidates: Sequence[str]
) -> dict[str, str]:
    """The array of each leaf, by column. A bare space takes the only candidate that fits it."""
    sources = {}
    for key, spec in schema.leaves.items():
        names = [f"{prefix}/{key}" for prefix in prefixes] + [key] if key else list(prefixes)
        source = next((name for name in names if name in found), None)
        if source is None and not key:
            fits = [name for name in candidates if found[name][0][1:] == spec.shape]
            source = fits[0] if len(fits) == 1 else None
        if source is None:
            raise ValueError(
                f"no array holds {schema.label(key)}: expected one of {names}, found {list(found)}"
            )
        sources[schema.label(key)] = source
    return sources


def nested(leaves: Mapping[str, object], prefixes: Sequence[str]) -> object:
    """Turn keys such as "obs/arm/joints" into dicts, and drop a shared outer "obs"."""
    groups: dict[str, dict[str, object]] = {"": {}}
    for key, leaf in leaves.items():
        *parents, last = key.split("/", _tree.MAX_DEPTH + 1)
        group, path = groups[""], ""
        for parent in parents:
            path += f"{parent}/"
            if path[:-1] in leaves:
                raise ValueError(f"{path[:-1]!r} is both an array and a group of them; rename one")
            group[parent] = groups.setdefault(path, {})
            group = groups[path]
        group[last] = leaf
    (outer, inner), *others = groups[""].items()
    return inner if not others and outer in prefixes else groups[""]


def box(shape: tuple[int, ...], dtype: np.dtype) -> object:
    """What `Schema` needs to treat an array as it would a Gymnasium Box."""
    low, high = (0, 255) if dtype == np.uint8 else (-np.inf, np.inf)
    return SimpleNamespace(shape=shape[1:], dtype=dtype.name, low=low, high=high)


def numeric_part(space: object, found: Headers) -> object:
    """A declared observation space, less the entries of its dicts that are text."""

    def keep(path: _tree.Path, leaf: object) -> object:
        header = found.get(_tree.key(("observations", *path)))
        return leaf if not path or (header and is_series(header)) else None

    def prune(_: _tree.Branch, built: _tree.Branch) -> _tree.Branch:
        if isinstance(built, tuple):
            return built
        return {name: part for name, part in built.items() if part is not None}

    return _tree.map_leaves(keep, space, space_children, prune)
