"""Replays from recorded episodes: files, datasets, or arrays in memory."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from worldnets._base.files import PathLike, user_path
from worldnets._base.meter import meter
from worldnets.data import sources
from worldnets.data.dataset import Dataset
from worldnets.data.episodes import Episode
from worldnets.data.recording import Recording
from worldnets.replay.sequences import SequenceReplay
from worldnets.spaces import Schema


class EpisodeFolder(Dataset):
    """Recorded episodes, read by the rule of the program that wrote them.

    Printing it shows what was found and why; `len` counts the episodes. Observations are read when
    a replay is filled, a block at a time.

    Args:
        source: A file, a dataset, a folder of them, or an iterable of paths or of episodes, each a
            dict of arrays with time first.
        obs_space, action_space: Of one step as it is stored; inferred if left out. Float actions
            are then bounded by their range, and without actions the space is `Discrete(1)`.
            "continuous" or "discrete" in place of an action space says which kind to infer.
        obs_keys, action_keys: The arrays that are observations or actions, in place of the
            format's own choice.
        overrides: Specs by key, in place of inferred observation specs.
        alignment: What entry `t` means where there are as many actions as observations. "before":
            the action and reward led to observation `t`. "after": they, and the flags, followed
            it. "dreamerv3": only the action followed it. "rlds": the action and the reward did.
            It is required if neither the writer nor the lengths tell.
        scaled_actions: Whether bounded actions are stored scaled to ±1. By default, only a
            Dreamer's are.
        episodes: The numbers of the episodes to read, counted from 0 in the order of the source.
        stride: Keeps every `stride`-th observation. The actions between two are stacked,
            `(stride, ...)`, and their rewards summed.
        resize: The height and width, or one number for both, to which images are resized.

    Attributes:
        obs_space, action_space: Of the replays, after `resize` and `stride`.
        files, writer, alignment, stride: As found or given.
        has_action, has_reward, has_terminal: Whether the data holds these. What it lacks is zeros.
        tasks: The text of each `task_index`, for LeRobot.

    Example::

        train, test = EpisodeFolder("demos.hdf5", resize=64).split(0.2)
    """

    def to_replay(
        self,
        files: Iterable[PathLike] | None = None,
        *,
        directory: PathLike | None = None,
        seed: int | None = None,
        progress: bool | None = None,
    ) -> SequenceReplay:
        """A replay just large enough for `files`, which are by default all of them.

        With a `directory` it is on disk, and may be larger than memory. `progress` switches the
        bar on or off; by default it appears after two seconds.
        """
        self._refuse_doubts(self._tallies)
        return self._replay(self._choose(files), self.action_space, directory, seed, progress)

    def split(
        self,
        held_out: float = 0.2,
        *,
        directory: PathLike | None = None,
        seed: int | None = None,
        progress: bool | None = None,
    ) -> tuple[SequenceReplay, SequenceReplay]:
        """Replays to train and test on: the last `held_out` episodes, a fraction or a count.

        An inferred action space comes from the training episodes alone, so build the model from the
        first replay's.
        """
        total = len(self)
        count = held_out if held_out >= 1 else min(math.ceil(round(held_out * total, 9)), total - 1)
        if not 1 <= count < total or count % 1 or (held_out == 1 and isinstance(held_out, float)):
            raise ValueError(
                f"Cannot hold out {held_out!r} of {total} episodes: each part needs at least one. "
                "Pass a fraction between 0 and 1, or a smaller count."
            )
        parts = self._episodes[: -int(count)], self._episodes[-int(count) :]
        sides = zip(parts, self._action_spaces(*parts), strict=True)
        train, test = (self._replay(*side, directory, seed, progress) for side in sides)
        return train, test

    def add_to(
        self,
        replay: SequenceReplay,
        files: Iterable[PathLike] | None = None,
        *,
        progress: bool | None = None,
    ) -> None:
        """Append the episodes of `files` to a replay, spread over its environments.

        They are read twice, so that all have been checked before the replay changes.
        """
        specs, chosen = replay._columns.specs, self._choose(files)
        wanted = {name for name in specs if name.startswith(("obs", "prev_action"))}
        if wanted != (held := self._specs.keys() - {"reward"}):
            raise ValueError(
                f"The replay takes {sorted(wanted)}, but the files give {sorted(held)}. Pass "
                "replay.obs_space and replay.action_space to EpisodeFolder."
            )
        if replay.action_space == self.action_space:
            self._refuse_doubts(self._tallies)
        self._check_actions(specs)
        self._fill(replay, chosen, progress, is_trial=True)
        self._fill(replay, chosen, progress)

    def _choose(self, files: Iterable[PathLike] | None) -> list[Episode]:
        if files is None:
            return self._episodes
        if self._numbers is not None:
            raise ValueError("Choose by `episodes` or by `files`, not by both.")
        if isinstance(files, str | os.PathLike):
            files = sources.files(files)
        chosen: dict[Path | None, list[Recording]] = {user_path(file): [] for file in files}
        if not chosen:
            raise ValueError("The list of episode files is empty.")
        for recording in self._recordings:
            chosen.get(recording.file, []).append(recording)
        if unknown := [str(file) for file, recordings in chosen.items() if not recordings]:
            raise ValueError(f"{unknown} are not among this folder's `files`.")
        return self._of_recordings([each for recordings in chosen.values() for each in recordings])

    def _replay(
        self,
        chosen: list[Episode],
        action_space: Schema,
        directory: PathLike | None,
        seed: int | None,
        progress: bool | None,
    ) -> SequenceReplay:
        capacity = sum(map(self._reader.length, chosen))
        replay = SequenceReplay(self.obs_space, action_space, capacity, 1, directory, seed)
        replay.stride = self.stride if self.has_action else 1
        self._fill(replay, chosen, progress)
        return replay

    def _fill(
        self,
        replay: SequenceReplay,
        chosen: list[Episode],
        progress: bool | None,
        is_trial: bool = False,
    ) -> None:
        columns, total = replay._columns, sum(map(self._reader.length, chosen))
        title = "Checking episodes" if is_trial else "Loading episodes"
        with meter(title, total, "step", shown=progress) as bar, replay._ring.lock:
            for rows in self._read(chosen, columns.specs, columns.check_rows):
                if not is_trial:
                    replay._append_block(rows)
                    replay._ring.release()
                bar.update(len(rows["reward"]))


def from_episodes(
    episodes: sources.Source,
    obs_space: object = None,
    action_space: object = None,
    *,
    alignment: str | None = None,
    directory: PathLike | None = None,
    seed: int | None = None,
    **options: Any,
) -> SequenceReplay:
    """A replay just large enough for any iterable of episodes, each a dict of arrays or tensors.

    The other arguments are those of `EpisodeFolder` and its `to_replay`. With a `directory`, the
    episodes of a generator wait on disk too, so that they need not fit in memory.

    >>> episode = {"obs": [[0.0], [0.5], [1.0]], "action": [2, 1], "reward": [0.0, 1.0]}
    >>> from_episodes([episode]).sample(1, 3)["prev_action"]
    tensor([[0, 2, 1]])
    """
    with sources.spooled(episodes, directory) as source:
        folder = EpisodeFolder(source, obs_space, action_space, alignment=alignment, **options)
        return folder.to_replay(directory=directory, seed=seed)
