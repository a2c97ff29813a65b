"""Decide what entry t of the actions, rewards and flags means, where the user has not said."""

from collections.abc import Sequence
from typing import NamedTuple

from worldnets.replay.columns import FLAGS
from worldnets.replay.reading import naming, npz
from worldnets.replay.reading.scan import Scan, Zeros

ALIGNMENTS = ("before", "after", "dreamerv3", "rlds")
_MEANING = {
    "before": "the action and reward at step t led to",
    "after": "the action and reward at step t came after",
    "dreamerv3": "the action at step t came after, and the reward with,",
    "rlds": "the action and reward at step t came after, and the flags with,",
}


class Alignment(NamedTuple):
    name: str
    reason: str
    is_settled: bool = True

    def doubt(self, place: str) -> str:
        return (
            f"{place}: assuming that {_MEANING[self.name]} observation t, as {self.reason}. Pass "
            f"alignment={self.name!r} to confirm, or another of {ALIGNMENTS}."
        )


def _joined(parts: Sequence[Zeros | None]) -> Zeros | None:
    found = [part for part in parts if part]
    if not found:
        return None
    at_starts, at_ends, *counts = zip(*found, strict=True)
    return Zeros(all(at_starts), all(at_ends), *map(sum, counts))


def _by_format(scan: Scan) -> Alignment | None:
    layout, recording = scan.layout, scan.recording
    if naming.root(next(iter(layout.actions.values()))).lower() == "prev_action":
        return Alignment("before", "the actions are called prev_action")
    if npz.chunk_ids(recording.file) or scan.has_step_ids:
        return Alignment("dreamerv3", "these are DreamerV3's chunks")
    if recording.is_demo:
        return Alignment("after", "robomimic and Isaac Lab write it so")
    if layout.scalars.get("is_first", "").startswith("episode_start"):
        return Alignment("after", "Stable Baselines writes it so")
    if recording.is_container and {"observations", "terminals"} <= layout.found.keys():
        return Alignment("after", "D4RL writes it so")
    if scan.has_next:
        return Alignment("after", "each step has its next observation")
    return None


def guess(scans: Sequence[Scan]) -> Alignment:
    """For recordings that all have, or all lack, an action for every observation."""
    first = scans[0]
    scalars = first.layout.scalars
    idle, unpaid = _joined([s.idle for s in scans]), _joined([s.unpaid for s in scans])
    starts_unpaid = unpaid is None or unpaid.at_starts
    if not first.layout.actions:
        return Alignment("before", "there are no actions")
    if idle is None:
        reason = "each episode has one more observation than actions"
        return Alignment("before", reason, starts_unpaid)
    if known := _by_format(first):
        return known

    if idle.at_starts and starts_unpaid:
        reason = "every episode starts with a zero action"
        # RLDS has a discount too, but pads the last step.
        is_like_rlds = "is_first" in scalars and idle.at_ends
        if npz.is_dreamer_episode(first.recording.file) or (
            "discount" in scalars and not is_like_rlds
        ):
            return Alignment("before", f"{reason}, which is Dreamer's and Crafter's padding")
        if idle.steps and (idle.elsewhere / idle.steps) ** idle.starts < 1e-3 and not is_like_rlds:
            return Alignment("before", reason, False)
    is_real = not idle.at_starts or (idle.elsewhere == idle.steps and unpaid is None)
    if not set(FLAGS) & set(scalars.values()):
        return Alignment("after", "transitions are mostly logged so", is_real and not unpaid)
    if unpaid and unpaid.at_ends and not unpaid.at_starts:
        return Alignment("rlds", "the first step has a reward, and the last has none", False)
    # A reward on a last row without an action has no later step to belong to.
    is_clear = unpaid is None or (starts_unpaid and idle.at_ends and not unpaid.at_ends)
    return Alignment("dreamerv3", "the flags have DreamerV3's names", is_real and is_clear)
