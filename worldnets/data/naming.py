"""The names that programs give to observations, actions, rewards and flags."""

from collections.abc import Iterable, Mapping, Sequence

from worldnets._base import trees
from worldnets.data.arrays import Arrays

OBS = ("obs", "observation", "observations")
ACTION = ("prev_action", "action", "actions")
SCALARS = {
    "reward": ("next.reward", "reward", "rewards"),
    "is_first": ("is_first", "episode_starts", "episode_start"),
    "is_last": ("is_last", "done", "dones", "next.done"),
    "is_terminal": (
        "is_terminal",
        "terminated",
        "terminal",
        "terminals",
        "terminations",
        "next.terminated",
    ),
    "truncated": ("truncated", "truncations", "timeout", "timeouts", "next.truncated"),
    "discount": ("discount",),
    "obs_missing": ("obs_missing",),
    "episode": ("episode_index", "episode_idx", "ep_idx", "episode_id"),
    "step": ("frame_index", "step_idx"),
    "ends": ("episode_ends",),
}
# These, and other letter cases, count only where the usual names are absent: beside `action`,
# `act` may well be an observation of muscles.
_SHORT = {"prev_action": ("acts", "act"), "next.reward": ("rews", "rew")}
_RESERVED = {*ACTION, *(name for names in SCALARS.values() for name in names)}
_RESERVED |= {"stepid", "reset", "logprob", "log", "info", "infos", "enc", "dyn", "dec"}
_RESERVED |= {"episode_returns", "metadata"}


def root(key: str) -> str:
    return key.partition("/")[0]


def next_key(key: str) -> str:
    return f"next_{key}"


def is_observation(key: str) -> bool:
    """Whether the name says so."""
    return root(key) in OBS or key.startswith("observation.")


def is_reserved(key: str) -> bool:
    """Whether the name is that of an action, a reward, a flag, a log or an agent's own state."""
    return root(key) in _RESERVED or key.startswith(("log_", "next_", "next."))


def _spelling(names: Sequence[str], present: Iterable[str]) -> str | None:
    """The first of a field's `names` that is present, or else another spelling of one."""
    present = list(present)
    by_lower_case = {key.lower(): key for key in present}
    exact = [name for name in names if name in present]
    loose = map(by_lower_case.get, (*names, *_SHORT.get(names[0], ())))
    return next(filter(None, (*exact, *loose)), None)


def action_keys(arrays: Arrays) -> list[str]:
    name = _spelling(ACTION, map(root, arrays))
    return [key for key in arrays if root(key) == name]


def scalar_keys(keys: Iterable[str]) -> dict[str, str]:
    """The array of each field of `SCALARS` that is there."""
    present = list(keys)
    found = {field: _spelling(names, present) for field, names in SCALARS.items()}
    return {field: key for field, key in found.items() if key}


def nested(leaves: Mapping[str, object], outer_names: Sequence[str]) -> object:
    """Turn keys such as "obs/arm/joints" into dicts, less a shared outer one such as "obs"."""
    groups: dict[str, dict[str, object]] = {"": {}}
    for key, leaf in leaves.items():
        *parents, last = key.split("/", trees.MAX_DEPTH + 1)
        group, path = groups[""], ""
        for parent in parents:
            path += f"{parent}/"
            if path[:-1] in leaves:
                raise ValueError(f"{path[:-1]!r} is both an array and a group of them; rename one")
            group[parent] = groups.setdefault(path, {})
            group = groups[path]
        group[last] = leaf
    (outer, inner), *others = groups[""].items()
    return inner if not others and outer in outer_names else groups[""]
