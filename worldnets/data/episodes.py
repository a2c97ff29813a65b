"""A recording's episodes, and which action and reward belong to which observation."""

from typing import NamedTuple

import numpy as np

from worldnets.data import naming, writers
from worldnets.data.arrays import Arrays, blocks
from worldnets.data.flags import Flags
from worldnets.data.layout import Layout
from worldnets.data.recording import Recording
from worldnets.data.writers import Rule, Spans


class Episode(NamedTuple):
    """Places in the arrays of a recording.

    Attributes:
        start, stop: Of its observations.
        has_next: Whether one more observation ends it, from the `next_*` arrays at `stop - 1`.
        steps: The actions taken. The observation that the last one led to may be lacking.
        first_action, first_reward: Those that followed the first observation. If `first_reward`
            is beyond `start`, the reward before it came with that observation.
    """

    recording: Recording
    start: int
    stop: int
    has_next: bool
    steps: int
    first_action: int
    first_reward: int
    is_terminal: bool

    @property
    def observations(self) -> int:
        return self.stop - self.start + int(self.has_next)


class Timeline:
    """The `episodes` of one recording under a rule.

    Attributes:
        alignment: The rule's, which is None only if the lengths leave no choice.
        next_keys: The `next_*` arrays, if they hold the observation after each step.
    """

    def __init__(self, recording: Recording, arrays: Arrays, layout: Layout, rule: Rule) -> None:
        self._arrays, self._layout, self.alignment = arrays, layout, rule.alignment
        layout.check_facts(recording)
        self._length = layout.length(arrays, rule)
        self.flags, self.next_keys = Flags(arrays, self._length, rule), self._find_next_keys()
        spans = self._checked(self.flags.spans())
        has_final = np.full(len(spans.starts), bool(self.next_keys))
        if self.next_keys and not recording.is_episode:
            spans, has_final = self._cut_at_jumps(spans)

        actions = self._entries(layout.actions, spans, self.alignment == "before")
        rewards = self._entries(layout.rewards, spans, self.alignment in ("before", "dreamerv3"))
        steps, lasts = self._steps(spans, actions, rewards), spans.stops - 1
        terminals = self.flags.terminals
        is_terminal = np.isin(lasts, [] if terminals is None else terminals)
        is_unseen = np.isin(lasts, self.flags["obs_missing"]) & (spans.lengths > 1)
        stops = np.where(is_unseen, lasts, spans.stops)
        places = spans.starts, stops, has_final, steps, actions.starts, rewards.starts, is_terminal
        columns = (place.tolist() for place in places)
        self.episodes = [Episode(recording, *values) for values in zip(*columns, strict=True)]

    def _find_next_keys(self) -> list[str]:
        arrays, layout = self._arrays, self._layout
        shapes = {naming.next_key(key): arrays[key].shape for key in layout.obs.values()}
        are_there = all(key in arrays and arrays[key].shape == shapes[key] for key in shapes)
        are_full = all(arrays[key].shape[0] == self._length for key in layout.sources.values())
        return list(shapes) if self.alignment == "after" and are_there and are_full else []

    def _checked(self, spans: Spans) -> Spans:
        """`spans`, less those that are empty."""
        edges = np.stack(spans, 1)[np.lexsort(spans[::-1])].ravel()
        if (np.diff(edges, prepend=0, append=self._length) < 0).any() or not spans.lengths.any():
            raise ValueError(f"its episodes overlap, or do not lie among its {self._length} steps")
        return Spans(*(edge[spans.lengths > 0] for edge in spans))

    def _cut_at_jumps(self, spans: Spans) -> tuple[Spans, np.ndarray]:
        """Also end an episode wherever `next_*` is not the observation that follows.

        Returns the new spans, and for each whether `next_*` holds its last observation.
        """
        found = [np.zeros(0, np.int64)]
        for key in self._layout.obs.values():
            for first, led_to in blocks(self._arrays[naming.next_key(key)], 0, self._length - 1):
                following = self._arrays[key][first + 1 : first + 1 + len(led_to)]
                differs = led_to.astype(following.dtype, copy=False) != following
                found.append(first + 1 + np.flatnonzero(differs.reshape(len(led_to), -1).any(1)))
        jumps = np.unique(np.concatenate(found))
        spans = writers.between(np.union1d(spans.starts, jumps), self._length)
        # An end without a jump shows the next episode's start. If all do, then so may the last.
        has_final = np.isin(spans.stops, jumps)
        has_final[-1] = len(has_final) == 1 or has_final.any()
        return spans, has_final

    def _entries(self, sources: dict[str, str], spans: Spans, leads: bool) -> Spans:
        """Those of the actions or the rewards that follow each episode's observations.

        `leads` says that if there is one for each observation, it came with that observation.
        """
        keys = {self._arrays[key].shape[0]: key for key in sources.values()}
        if not keys:
            return spans
        (count, key), *others = keys.items()
        length, numbers = self._length, np.arange(len(spans.starts))
        if others or count not in (length, length - 1, length - len(numbers)):
            raise ValueError(f"{key!r} has {count} steps, but there are {length} observations")
        if count == length - len(numbers):  # each episode has one more observation
            return Spans(spans.starts - numbers, spans.stops - numbers - 1)
        if self.alignment is None:
            raise writers.ambiguous(f"{key!r} has {count} entries for {length} observations")
        if leads and count == length:
            return Spans(spans.starts + 1, spans.stops)
        return Spans(spans.starts, np.minimum(spans.stops, count))

    def _steps(self, spans: Spans, actions: Spans, rewards: Spans) -> np.ndarray:
        """How many actions each episode took."""
        steps = spans.lengths - 1
        if self.alignment == "after":
            steps = np.minimum(actions.lengths, rewards.lengths)
        for key in self._layout.rewards.values():
            for number in np.flatnonzero(steps < rewards.lengths):
                last = int(rewards.stops[number]) - 1
                if not np.nan_to_num(self._arrays[key][last : last + 1]).any():
                    continue
                # RLDS calls a last reward padding, but some datasets have their only one there.
                if self.alignment != "rlds" or actions.lengths[number] == steps[number]:
                    raise ValueError(
                        f"entry {last} of {key!r} is not zero, but belongs to no step under "
                        f"alignment={self.alignment!r}"
                    )
                steps[number] += 1
        return steps
