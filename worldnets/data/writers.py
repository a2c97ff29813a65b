"""The programs that write episodes: the signature by which each is known, and its rule."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from worldnets.data import naming
from worldnets.data.arrays import MAX_EPISODES, Arrays, blocks, check_count, is_series, where
from worldnets.data.recording import Recording

ALIGNMENTS = {
    "after": "action, reward and flags t follow observation t",
    "before": "action, reward and flags t came with observation t",
    "dreamerv3": "action t follows observation t; reward and flags t came with it",
    "rlds": "action and reward t follow observation t; flags t came with it",
}


def ambiguous(cause: str) -> ValueError:
    choices = "".join(f"\n  alignment={name!r}: {meaning}" for name, meaning in ALIGNMENTS.items())
    return ValueError(
        f"{cause}, and no known writer's signature says how they line up. Pass one of:{choices}"
    )


class Spans(NamedTuple):
    """A range of entries for each episode."""

    starts: np.ndarray
    stops: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        return self.stops - self.starts


@dataclass(frozen=True)
class Rule:
    """How to read one writer's arrays.

    Attributes:
        alignment: One of `ALIGNMENTS`, or None if it is not known.
        spans: Finds the episodes, given the arrays and their length. By default, flags end them.
        unused: A pattern for the keys that are neither flags nor, by default, observations.
        beside_obs: What arrays beside a group of observations are: "state" that can be left out,
            more "observations", or "unknown", in which case the user must choose.
        actions: A pattern for the keys of the actions, if they have names of their own.
        is_scaled: Whether bounded actions are stored scaled to ±1.
        has_choice_column: Whether a single choice is stored with the shape `(1,)`.
        goes_on: The key of an array that is 0 at a true end, past which the recording goes on.
    """

    alignment: str | None
    spans: Callable[[Arrays, int], Spans] | None = None
    unused: str = ""
    beside_obs: str = "unknown"
    actions: str = ""
    is_scaled: bool = False
    has_choice_column: bool = False
    goes_on: str | None = None

    def uses(self, key: str) -> bool:
        return not re.fullmatch(self.unused, key)


def _integers(arrays: Arrays, key: str) -> np.ndarray:
    """An array with one entry for each episode."""
    if len(arrays[key].shape) == 1 and is_series(arrays[key]):
        check_count(arrays[key].shape[0], MAX_EPISODES, "episodes")
        if not ((values := arrays[key][:]) % 1).any():
            return values.astype(np.int64)
    raise ValueError(f"{key!r} must hold one whole number for each episode")


def between(cuts: np.ndarray, length: int) -> Spans:
    """The spans that rising `cuts` make of `length` steps."""
    edges = np.concatenate([[0], cuts[(cuts > 0) & (cuts < length)], [length]])
    return Spans(edges[:-1], edges[1:])


def _whole(arrays: Arrays, length: int) -> Spans:
    return Spans(np.array([0]), np.array([length]))


def by_ends(arrays: Arrays, length: int, key: str = "episode_ends") -> Spans:
    ends = _integers(arrays, key)
    if not len(ends) or ends[-1] != length:
        raise ValueError(f"{key!r} must end with the number of steps, {length}; got {ends[-3:]}")
    return Spans(np.append(0, ends[:-1]), ends)


def _by_offsets(arrays: Arrays, length: int) -> Spans:
    starts, lengths = _integers(arrays, "ep_offset"), _integers(arrays, "ep_len")
    if starts.shape != lengths.shape:
        raise ValueError(f"'ep_offset' has {len(starts)} episodes, and 'ep_len' {len(lengths)}")
    return Spans(starts, starts + lengths)


def _by_flag(key: str, at_end: bool) -> Callable[[Arrays, int], Spans]:
    def spans(arrays: Arrays, length: int) -> Spans:
        if arrays[key].shape[:1] != (length,):
            raise ValueError(f"{key!r} must have {length} steps")
        return between(where(arrays[key], lambda flags: (flags != 0) == at_end) + 1, length)

    return spans


def _by_indices(arrays: Arrays, length: int) -> Spans:
    splits = _integers(arrays, "indices")  # of the actions; each episode has one more observation
    starts = np.append(0, splits + np.arange(1, len(splits) + 1))
    return Spans(starts, np.append(starts[1:], length))


_STABLE_WORLDMODEL = Rule(
    "dreamerv3", _by_offsets, "ep_len|ep_offset|id|render_time", "observations"
)
_D3RLPY = Rule(
    "after", _by_flag("episode_terminals", True), "episode_terminals", has_choice_column=True
)
_OGBENCH = Rule(
    "after",
    _by_flag("terminals", True),
    "terminals|masks|valids|qpos|qvel|button_states|oracle_reps",
    goes_on="masks",
)
_ROBOTWIN_LOGS = "joint_action/.*|pointcloud|observation/.*/((in|ex)trinsic_cv|cam2world_gl)"
_LEROBOT_INDICES = r"timestamps?|(task_)?index|(annotation|complementary_info|actions?)\..*"

RULES = {
    "LeRobot": Rule("after", None, _LEROBOT_INDICES, actions=r"actions?\..*"),
    "diffusion_policy": Rule("after", by_ends, "timestamps?", "observations"),
    "stable-worldmodel": _STABLE_WORLDMODEL,
    "stable-worldmodel, with no rewards": replace(
        _STABLE_WORLDMODEL, unused=f"{_STABLE_WORLDMODEL.unused}|reward"
    ),
    "d3rlpy before 1.0": replace(_D3RLPY, alignment=None),  # its users did either
    "d3rlpy 1": _D3RLPY,
    "d3rlpy 2": _D3RLPY,
    "D4RL": Rule("after"),
    "D4RL's antmaze": Rule("after", unused="terminals"),  # they only mark being near the goal
    "OGBench": _OGBENCH,
    "OGBench, compact": replace(_OGBENCH, spans=_by_flag("valids", False)),
    # Its "actions" are the joints as they were at each observation.
    "RoboTwin": Rule("before", _whole, _ROBOTWIN_LOGS, "observations", "joint_action/vector"),
    "robomimic or Isaac Lab": Rule("after"),
    "LIBERO": Rule("before"),
    "ALOHA": Rule("after", _whole, "compress_len", "state", "action|base_action"),
    "Minari": Rule("after", _whole),
    "Stable Baselines": Rule("after", has_choice_column=True),
    "imitation": Rule("after", _by_indices, "indices|terminal"),  # a time limit sets `terminal` too
    "DreamerV1 or V2": Rule("before", _whole, "", "observations", is_scaled=True),
    "DreamerV3": Rule("dreamerv3", None, "id|consec", "observations", is_scaled=True),
    "Crafter": Rule("before", _whole, "semantic|player_pos|achievement_.*|ainventory_.*"),
    "prev_action": Rule("before"),
    "transitions": Rule("after"),
    "unknown": Rule(None),
}


def recognise(recording: Recording, arrays: Arrays) -> tuple[str, Rule]:
    """The writer's name, and its rule."""
    name = recording.writer or _by_keys(arrays)
    if recording.is_episode:
        return name, replace(RULES[name], spans=_whole, beside_obs="state")
    return name, RULES[name]


def _by_keys(arrays: Arrays) -> str:
    def has(*keys: str) -> bool:
        return all(key in arrays for key in keys)

    if any(naming.root(key).lower() == "prev_action" for key in naming.action_keys(arrays)):
        return "prev_action"
    if has("ep_len", "ep_offset"):
        is_void = has("reward") and not len(where(arrays["reward"], np.isfinite))
        return "stable-worldmodel, with no rewards" if is_void else "stable-worldmodel"
    if has("episode_terminals"):
        return "d3rlpy before 1.0" if has("discrete_action") and not has("version") else "d3rlpy 1"
    if has("episode_index", "frame_index") or any(
        key.startswith(("observation.", "next.")) for key in arrays
    ):
        return "LeRobot"
    if has("observations/qpos", "action") and not naming.scalar_keys(arrays).keys() - {"reward"}:
        return "ALOHA"
    if has("obs", "acts", "indices"):
        return "imitation"
    if has("episode_starts", "obs", "actions"):
        return "Stable Baselines"
    if has("stepid", "is_first"):
        return "DreamerV3"
    if has("image", "achievement_wake_up", "ainventory_health"):
        return "Crafter"
    if has("joint_action/vector") and "observation" in map(naming.root, arrays):
        return "RoboTwin"
    if has("observations", "actions", "terminals") and _is_ogbench(arrays):
        return "OGBench, compact" if has("valids") else "OGBench"
    if has("actions", "rewards", "terminals") and "observations" in map(naming.root, arrays):
        may_be_antmaze = has("timeouts") and not has("next_observations")
        return "D4RL's antmaze" if may_be_antmaze and _is_antmaze(arrays) else "D4RL"
    if any(naming.next_key(key) in arrays for key in arrays if not naming.is_reserved(key)):
        return "transitions"
    return "unknown"


def _is_ogbench(arrays: Arrays) -> bool:
    """Its `terminals` are time limits. Without `masks` it has no rewards, and equal episodes."""
    if "timeouts" in arrays or "masks" in arrays or "valids" in arrays:
        return "timeouts" not in arrays
    lengths = np.diff(where(arrays["terminals"], lambda x: x != 0), prepend=-1)
    return "rewards" not in arrays and ("qpos" in arrays or len(lengths) > len(set(lengths)) == 1)


def _is_antmaze(arrays: Arrays) -> bool:
    """Whether `terminals` come in runs between timeouts, and just where the reward is higher."""
    terminals, timeouts = (
        where(arrays[key], lambda x: x != 0) for key in ("terminals", "timeouts")
    )
    if not len(timeouts) or not np.isin(np.setdiff1d(terminals, timeouts) + 1, terminals).any():
        return False
    lowest = min(values.min() for _, values in blocks(arrays["rewards"]))
    return np.array_equal(where(arrays["rewards"], lambda x: x > lowest), terminals)
