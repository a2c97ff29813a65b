"""Everything about a source of episodes that is known before a step of it is stored."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple, TypeVar

import numpy as np

from worldnets.data import actions, naming, resizing, sources, writers
from worldnets.data.arrays import MAX_EPISODES, Arrays, Rows, blocks, positive
from worldnets.data.episodes import Episode, Timeline
from worldnets.data.formats import chunks, pictures
from worldnets.data.layout import Layout
from worldnets.data.recording import Recording, blame
from worldnets.data.steps import StepReader
from worldnets.data.summary import Summary
from worldnets.spaces import Discrete, Schema, Vector
from worldnets.spaces.specs import Spec

_RANGE_BYTES = 2**25  # read of each key
_T = TypeVar("_T")


class Range(NamedTuple):
    """The lowest and highest value of a key: in all steps, or else in the first of them."""

    low: float
    high: float
    is_exact: bool

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}{'' if self.is_exact else ' in the first steps'}"


class _Opener(ExitStack):
    """Keeps the recording that was last asked for open."""

    _recording: Recording | None = None

    def open(self, recording: Recording) -> Arrays:
        if recording is not self._recording:
            # The last is closed second, so that HDF5 keeps its index of a file that both are in.
            with self.pop_all():
                self._arrays = pictures.decoded(self.enter_context(recording.open()))
            self._recording = recording
        return self._arrays


class Dataset:
    """The half of `EpisodeFolder` that knows no replay, and whose arguments that documents."""

    def __init__(
        self,
        source: sources.Source,
        obs_space: object = None,
        action_space: object = None,
        *,
        obs_keys: Sequence[str] | None = None,
        overrides: Mapping[str, Spec] | None = None,
        alignment: str | None = None,
        scaled_actions: bool | None = None,
        episodes: Iterable[int] | None = None,
        stride: int = 1,
        resize: int | tuple[int, int] | None = None,
    ) -> None:
        if alignment not in (None, *writers.ALIGNMENTS):
            raise ValueError(
                f"`alignment` must be one of {[*writers.ALIGNMENTS]}; got {alignment!r}."
            )
        if obs_keys is not None and (obs_space is not None or isinstance(obs_keys, str)):
            raise ValueError("`obs_keys` takes a list of keys, and only without an `obs_space`.")
        if scaled_actions not in (None, True, False):
            raise ValueError(f"`scaled_actions` is True, False or None; got {scaled_actions!r}.")
        self.stride, size = positive(stride, "stride"), resizing.as_size(resize)
        self._numbers = None if episodes is None else _episode_numbers(episodes)
        self._alignment, self._scaled = alignment, scaled_actions
        self._recordings = sources.recordings(source)
        if not (recordings := chunks.joined(self._recordings)):
            raise ValueError("The list of episodes or files is empty.")
        first = recordings[0]
        if action_space is None and first.spaces:
            action_space = first.spaces[1]
        self._has_action_space = action_space is not None
        declared = None if action_space is None else _action_schema(action_space)

        with _Opener() as opener:
            with blame(first.label):
                arrays = opener.open(first)
                _, self._rule = self._recognise(first, arrays)
                layout = Layout(first, arrays, self._rule, obs_space, declared, obs_keys, overrides)
                self._tallies = {
                    name: actions.Tally(arrays[key], self._rule.has_choice_column)
                    for name, key in layout.actions.items()
                }
            self._layout, self._summary = layout, Summary(self._recordings, arrays, layout)
            self._episodes = self._survey(recordings, opener)

        self._reader = StepReader(layout, self.stride, size is not None, self._rule.is_scaled)
        self.files = list(dict.fromkeys(each.file for each in self._recordings if each.file))
        self.tasks = dict(first.tasks)
        self.alignment, self.writer = self._summary.alignment, self._summary.writer
        self.has_action, self.has_reward = bool(layout.actions), bool(layout.rewards)
        self.has_terminal = self._summary.has_terminal
        self.obs_space = layout.obs_space
        if size:
            self.obs_space = _mapped(self.obs_space, resizing.resized_spec, size)
        self.action_space = declared or self._infer_actions()
        if self.has_action and self.stride > 1:
            self.action_space = _mapped(self.action_space, actions.stacked, self.stride)
        if declared:
            self._check_actions(_columns(self.action_space))

    def __len__(self) -> int:
        return len(self._episodes)

    def __repr__(self) -> str:
        lengths = list(map(self._reader.length, self._episodes))
        placeholders = sum(map(self._reader.has_placeholder, self._episodes))
        return self._summary.text(self._specs, lengths, placeholders, self.stride)

    @property
    def steps(self) -> int:
        """The time steps of a replay of all episodes."""
        return sum(map(self._reader.length, self._episodes))

    def ranges(self) -> dict[str, Range]:
        """The range of each column, such as "obs/image" or "reward", in at most 32 MiB of it."""
        unfinished = {k: spec for k, spec in self._specs.items() if k in self._layout.sources}
        extremes: dict[str, list[float]] = {name: [] for name in unfinished}
        read = dict.fromkeys(unfinished, 0)
        for _, rows in self._blocks(self._episodes, unfinished):
            for name in list(unfinished):
                values = rows[name] if name in self._layout.obs else rows[name][~rows["is_first"]]
                extremes[name] += [values.min(), values.max()] if values.size else []
                if read[name] > _RANGE_BYTES:
                    del unfinished[name]
                read[name] += len(values) * self.stride * self._layout.step_bytes[name]
            if not unfinished:
                break
        return {
            name: Range(float(np.min(found)), float(np.max(found)), name in unfinished)
            for name, found in extremes.items()
            if found
        }

    @property
    def _specs(self) -> dict[str, Spec]:
        return _columns(self.obs_space) | _columns(self.action_space) | {"reward": Vector(())}

    def _recognise(self, recording: Recording, arrays: Arrays) -> tuple[str, writers.Rule]:
        """The writer, and its rule as the user has amended it."""
        writer, rule = writers.recognise(recording, arrays)
        is_scaled = rule.is_scaled if self._scaled is None else bool(self._scaled)
        alignment = self._alignment or rule.alignment
        return writer, dataclasses.replace(rule, alignment=alignment, is_scaled=is_scaled)

    def _timelines(self, recordings: Iterable[Recording], opener: _Opener) -> Iterator[Timeline]:
        for recording in recordings:
            with blame(recording.label):
                arrays = opener.open(recording)
                writer, rule = self._recognise(recording, arrays)
                if rule.is_scaled != self._rule.is_scaled:
                    raise ValueError("only some files are a Dreamer's. Pass `scaled_actions`")
                timeline = Timeline(recording, arrays, self._layout, rule)
            self._summary.note(writer, timeline, self._alignment is not None)
            yield timeline

    def _survey(self, recordings: Iterable[Recording], opener: _Opener) -> list[Episode]:
        """The chosen episodes, whose actions are tallied. No later recording is opened."""
        wanted, count = self._numbers, 0
        found: list[Episode] = []
        for timeline in self._timelines(recordings, opener):
            for number, episode in enumerate(timeline.episodes, count):
                if wanted is None or number in wanted:
                    found.append(episode)
                    self._tally(episode, opener.open(episode.recording))
            count += len(timeline.episodes)
            if wanted and len(found) == len(wanted):
                return found
        if wanted:
            raise ValueError(f"`episodes` has {max(wanted)}, but there are only {count}, from 0.")
        return found

    def _tally(self, episode: Episode, arrays: Arrays) -> None:
        with blame(episode.recording.label):
            for name, key in self._layout.actions.items():
                start = episode.first_action
                for _, values in blocks(arrays[key], start, start + episode.steps):
                    self._tallies[name].add(values)

    def _infer_actions(self) -> Schema:
        specs = {name: tally.spec(self._rule.is_scaled) for name, tally in self._tallies.items()}
        with blame(self._summary.place):
            return _action_schema(naming.nested(specs, ["prev_action"]) if specs else Discrete(1))

    def _check_actions(self, specs: Mapping[str, Spec]) -> None:
        """Refuse actions that may not be in the units of these columns."""
        with blame(self._summary.place):
            for name, tally in () if self._rule.is_scaled else self._tallies.items():
                is_open = self._scaled is None and self._summary.is_like_dreamer
                if is_open and tally.may_be_scaled(specs[name]):
                    raise ValueError(
                        "it is laid out as Dreamer's episodes are, whose actions are scaled to ±1. "
                        "Pass scaled_actions=True if these are too, or False if they are not"
                    )
                tally.check(repr(self._layout.actions[name]), specs[name])

    def _unknown_names(self) -> list[str]:
        """Outermost names in the first recording of which nothing is read, or known to be a log."""
        unused = {naming.root(key) for key in self._summary.unused if not naming.is_reserved(key)}
        return sorted(unused - set(map(naming.root, self._layout.sources.values())))

    def _of_recordings(self, recordings: Sequence[Recording]) -> list[Episode]:
        with _Opener() as opener:
            timelines = self._timelines(chunks.joined(recordings), opener)
            return [episode for timeline in timelines for episode in timeline.episodes]

    def _blocks(
        self, episodes: Iterable[Episode], specs: Mapping[str, Spec]
    ) -> Iterator[tuple[Episode, Rows]]:
        with _Opener() as opener:
            for episode in episodes:
                with blame(episode.recording.label):
                    for rows in self._reader.blocks(episode, opener.open(episode.recording), specs):
                        yield episode, rows

    def _read(
        self,
        episodes: Iterable[Episode],
        specs: Mapping[str, Spec],
        check: Callable[[Rows, int], Rows],
    ) -> Iterator[Rows]:
        """Blocks of the columns `specs`, each within one episode, as `check` returns them."""
        if self._has_action_space:  # scaled actions go back to the bounds given for the files
            specs = {**specs, **_columns(self.action_space)}
        for episode, rows in self._blocks(episodes, specs):
            with blame(episode.recording.label):
                yield check(rows, len(rows["is_first"]))


def _episode_numbers(episodes: Iterable[int]) -> set[int]:
    given = [*itertools.islice(episodes, MAX_EPISODES)] if isinstance(episodes, Iterable) else []
    numbers = {int(n) for n in given if np.asarray(n).dtype.kind in "iu" and n >= 0}
    if not given or len(numbers) < len(given):
        raise ValueError(
            f"`episodes` must be distinct numbers from 0, as range(9); got {episodes}."
        )
    return numbers


def _action_schema(space: object) -> Schema:
    return Schema(space, "prev_action", images=False)


def _columns(space: Schema) -> dict[str, Spec]:
    return {space.label(key): spec for key, spec in space.leaves.items()}


def _mapped(space: Schema, change: Callable[[Spec, _T], Spec], argument: _T) -> Schema:
    leaves = {key: change(spec, argument) for key, spec in space.leaves.items()}
    return Schema(space.unflatten(leaves), space.name)
