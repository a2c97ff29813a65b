"""Everything about a source of episodes that is known before a step of it is stored."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple, TypeVar, cast, get_args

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
Tallies = dict[str, actions.Tally]  # by column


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
        action_keys: Sequence[str] | None = None,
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
        if isinstance(action_keys, str):
            raise ValueError(f"`action_keys` takes a list of keys; write [{action_keys!r}].")
        self._kind: actions.Kind | None = None
        if isinstance(action_space, str):
            if action_space not in get_args(actions.Kind):
                raise ValueError(
                    f"`action_space` is a space, 'continuous' or 'discrete'; got {action_space!r}."
                )
            self._kind, action_space = cast(actions.Kind, action_space), None
        if scaled_actions not in (None, True, False):
            raise ValueError(f"`scaled_actions` is True, False or None; got {scaled_actions!r}.")
        self.stride, size = positive(stride, "stride"), resizing.as_size(resize)
        self._numbers = None if episodes is None else _episode_numbers(episodes)
        self._alignment, self._scaled = alignment, scaled_actions
        self._recordings = sources.recordings(source)
        if not (recordings := chunks.joined(self._recordings)):
            raise ValueError("The list of episodes or files is empty.")
        numbered = self._wanted(recordings)
        first = numbered[0][1]
        if action_space is None and first.spaces:
            action_space = first.spaces[1]
        self._has_action_space = action_space is not None
        declared = None if action_space is None else _action_schema(action_space)

        with _Opener() as opener:
            with blame(first.label):
                arrays = opener.open(first)
                _, self._rule = self._recognise(first, arrays)
                layout = Layout(
                    first, arrays, self._rule, obs_space, declared, obs_keys, action_keys, overrides
                )
            self._layout, self._summary = layout, Summary(self._recordings, arrays, layout)
            self._episodes: list[Episode] = []
            self._tallies: Tallies = {}
            for episode in self._survey(numbered, opener):
                self._episodes.append(episode)
                self._tally(episode, opener, self._tallies)

        self._reader = StepReader(layout, self.stride, size is not None, self._rule.is_scaled)
        self.files = list(dict.fromkeys(each.file for each in self._recordings if each.file))
        self.tasks = dict(first.tasks)
        self.alignment, self.writer = self._summary.alignment, self._summary.writer
        self.has_action, self.has_reward = bool(layout.actions), bool(layout.rewards)
        self.has_terminal = self._summary.has_terminal
        self.obs_space = layout.obs_space
        if size:
            self.obs_space = _mapped(self.obs_space, resizing.resized_spec, size)
        self.action_space = (
            self._blocked(declared) if declared else self._infer_actions(self._tallies)
        )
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

    def _wanted(self, recordings: Sequence[Recording]) -> list[tuple[int, Recording]]:
        """Those that may hold a chosen episode, each with the episodes skipped before it.

        The others may never have been downloaded.
        """
        found, count, skipped = list[tuple[int, Recording]](), 0, 0
        for place, recording in enumerate(recordings):
            if self._numbers is None or recording.episodes is None:
                return [*found, (skipped, recording), *((0, x) for x in recordings[place + 1 :])]
            if self._numbers.isdisjoint(range(count, count + recording.episodes)):
                skipped += recording.episodes
            else:
                found, skipped = [*found, (skipped, recording)], 0
            count += recording.episodes
        if (highest := max(self._numbers or ())) >= count:
            raise _too_few(highest, count)
        return found

    def _survey(
        self, numbered: Sequence[tuple[int, Recording]], opener: _Opener
    ) -> Iterator[Episode]:
        """The chosen episodes. No later recording is opened."""
        wanted, count = self._numbers, 0
        timelines = self._timelines((recording for _, recording in numbered), opener)
        for (skipped, _), timeline in zip(numbered, timelines, strict=True):
            for number, episode in enumerate(timeline.episodes, count + skipped):
                if wanted is None or number in wanted:
                    yield episode
            count += skipped + len(timeline.episodes)
            if wanted and count > max(wanted):
                return
        if wanted:
            raise _too_few(max(wanted), count)

    def _tally(self, episode: Episode, opener: _Opener, tallies: Tallies) -> None:
        with blame(episode.recording.label):
            arrays, start = opener.open(episode.recording), episode.first_action
            for name, key in self._layout.actions.items():
                if name not in tallies:
                    tallies[name] = actions.Tally(arrays[key], self._rule.has_choice_column)
                for _, values in blocks(arrays[key], start, start + episode.steps):
                    tallies[name].add(values)

    def _tallies_of(self, episodes: Sequence[Episode]) -> Tallies:
        tallies: Tallies = {}
        with _Opener() as opener:
            for episode in episodes:
                self._tally(episode, opener, tallies)
        return tallies

    def _infer_actions(self, tallies: Tallies) -> Schema:
        specs = {name: x.spec(self._rule.is_scaled, self._kind) for name, x in tallies.items()}
        with blame(self._summary.place):
            space = naming.nested(specs, ["prev_action"]) if specs else Discrete(1)
            return self._blocked(_action_schema(space))

    def _blocked(self, space: Schema) -> Schema:
        is_stacked = self.has_action and self.stride > 1
        return _mapped(space, actions.stacked, self.stride) if is_stacked else space

    def _refuse_doubts(self, tallies: Tallies) -> None:
        if not (self._has_action_space or self._kind or self._rule.is_scaled):
            with blame(self._summary.place):
                for name, tally in tallies.items():
                    tally.refuse_doubts(repr(self._layout.actions[name]))

    def _action_spaces(
        self, train: Sequence[Episode], test: Sequence[Episode]
    ) -> tuple[Schema, Schema]:
        """For the two sides of a split. Only `train` shapes the first."""
        if self._has_action_space:
            return self.action_space, self.action_space
        self._refuse_doubts(tallies := self._tallies_of(train))
        space = self._infer_actions(tallies)
        specs = _columns(space)
        misfits = [k for k, x in self._tallies_of(test).items() if not x.is_within(specs[k])]
        for name in misfits:
            if isinstance(specs[name], Discrete):
                raise ValueError(
                    f"{self._summary.place}: the held-out episodes have a choice of "
                    f"{self._layout.actions[name]!r} beyond those of the others. Pass the "
                    "environment's `action_space`, or hold out other episodes."
                )
        return space, self.action_space if misfits else space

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


def _too_few(number: int, count: int) -> ValueError:
    return ValueError(f"`episodes` has {number}, but there are only {count}, from 0.")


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
