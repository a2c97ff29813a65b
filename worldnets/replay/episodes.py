"""Replays from recorded episodes: files, datasets, or arrays in memory."""

import math
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from worldnets._files import PathLike, user_path
from worldnets.replay.reading import sources
from worldnets.replay.reading.rows import checked_episodes
from worldnets.replay.reading.scan import Scan
from worldnets.replay.reading.survey import Episode, Survey, count_rows, find_episodes
from worldnets.replay.sequences import SequenceReplay
from worldnets.spaces.specs import Spec


class EpisodeFolder:
    """Episodes with one array per key and time first. Only observations are required.

    Printing it shows what was found and why; `len` counts the episodes. Observations are read only
    when a replay is filled, and then a block at a time.

    Args:
        source: A folder, a file or a list of files, as `.npz` or HDF5; a Minari dataset or its
            folder; or an iterable of episodes, each a dict of arrays.
        obs_space, action_space: Inferred from the arrays if left out. Without actions, the action
            space is `Discrete(1)`.
        obs_keys: The arrays to infer observations from. By default `obs`, or all that are nothing
            else.
        overrides: Specs by key, in place of inferred observation specs.
        alignment: What entry `t` means where there are as many actions as observations. "before":
            the action and reward led to observation `t`. "after": they, and the flags, followed
            it. "dreamerv3": only the action followed it. "rlds": the action and the reward did.
            None works it out, and warns if the data cannot settle it.
        scaled_actions: Whether bounded actions are stored scaled to ±1, as all Dreamers do. None
            means yes for DreamerV3's chunks, and no for the rest, with a warning if they look so.

    Attributes:
        files, obs_space, action_space, alignment: As found.
        has_reward, has_terminal: Whether the files hold these; what they lack is loaded as zeros.

    Example::

        train, test = EpisodeFolder("demos.hdf5").split(0.2)
    """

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
    ) -> None:
        self._survey = survey = Survey(
            sources.recordings(source),
            obs_space,
            action_space,
            alignment,
            obs_keys=obs_keys,
            overrides=overrides,
            scaled_actions=scaled_actions,
        )
        self._by_file: dict[Path | None, list[Scan]] = {}
        for scan in survey.scans:
            self._by_file.setdefault(scan.recording.file, []).append(scan)
        self._episodes = find_episodes(survey.scans)
        self.files = [file for file in self._by_file if file]
        self.obs_space, self.action_space = survey.layout.obs_space, survey.action_space
        self.alignment = survey.alignments[0].name
        self.has_reward = "reward" in survey.layout.scalars
        self.has_terminal = any(scan.keeps_ends for scan in survey.scans)
        for doubt in survey.doubts:
            warnings.warn(doubt, stacklevel=2)

    def __len__(self) -> int:
        return len(self._episodes)

    def __repr__(self) -> str:
        return self._survey.describe()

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
        return self._replay(self._choose(files), directory, seed, progress)

    def split(
        self,
        held_out: float = 0.2,
        *,
        directory: PathLike | None = None,
        seed: int | None = None,
        progress: bool | None = None,
    ) -> tuple[SequenceReplay, SequenceReplay]:
        """Replays to train and test on. `held_out` is a share or a count of the last episodes."""
        total = len(self)
        count = held_out if held_out >= 1 else min(math.ceil(round(held_out * total, 9)), total - 1)
        if not 1 <= count < total or count % 1 or (held_out == 1 and isinstance(held_out, float)):
            raise ValueError(
                f"Cannot hold out {held_out!r} of {total} episodes: each part needs at least one. "
                "Pass a share between 0 and 1, or a smaller count."
            )
        parts = self._episodes[: -int(count)], self._episodes[-int(count) :]
        train, test = (self._replay(part, directory, seed, progress) for part in parts)
        return train, test

    def add_to(
        self,
        replay: SequenceReplay,
        files: Iterable[PathLike] | None = None,
        *,
        progress: bool | None = None,
    ) -> None:
        """Append the episodes of `files` to a replay, spread over its environments.

        Each episode is checked before it is added; an error leaves the earlier ones in place.
        """
        wanted = {k for k in replay._columns.specs if k.startswith(("obs", "prev_action"))}
        held = {*self._survey.layout.obs, *map(self.action_space.label, self.action_space.leaves)}
        if wanted != held:
            raise ValueError(
                f"The replay takes {sorted(wanted)}, but the files give {sorted(held)}. Pass "
                "replay.obs_space and replay.action_space to EpisodeFolder."
            )
        if not self._survey.has_action_space:
            for doubt in self._survey.scale_doubts(replay.action_space):
                warnings.warn(doubt, stacklevel=2)
        self._fill(replay, self._choose(files), progress)

    def _choose(self, files: Iterable[PathLike] | None) -> list[Episode]:
        if files is None:
            return self._episodes
        if isinstance(files, str | os.PathLike):
            files = sources.files(files)
        chosen = list(dict.fromkeys(map(user_path, files)))
        if not chosen:
            raise ValueError("The list of episode files is empty.")
        if unknown := [str(file) for file in chosen if file not in self._by_file]:
            raise ValueError(f"{unknown} are not among this folder's `files`.")
        return find_episodes([scan for file in chosen for scan in self._by_file[file]])

    def _replay(
        self,
        chosen: list[Episode],
        directory: PathLike | None,
        seed: int | None,
        progress: bool | None,
    ) -> SequenceReplay:
        spaces = self.obs_space, self.action_space
        replay = SequenceReplay(*spaces, count_rows(chosen), 1, directory, seed)
        self._fill(replay, chosen, progress)
        return replay

    def _fill(self, replay: SequenceReplay, chosen: list[Episode], progress: bool | None) -> None:
        from tqdm import tqdm

        shown = {"disable": progress is False, "delay": 0 if progress else 2}
        with tqdm(desc="Loading episodes", total=count_rows(chosen), unit="row", **shown) as bar:
            for blocks in checked_episodes(self._survey, chosen, replay._columns):
                replay._append_episode(blocks, bar.update)


def from_episodes(
    episodes: sources.Source,
    obs_space: object = None,
    action_space: object = None,
    *,
    alignment: str | None = None,
    directory: PathLike | None = None,
    seed: int | None = None,
) -> SequenceReplay:
    """A replay just large enough for any iterable of episodes, each a dict of arrays or tensors.

    The arguments are those of `EpisodeFolder` and its `to_replay`. With a `directory`, the
    episodes of a generator wait on disk too, so that they need not fit in memory.

    >>> episode = {"obs": [[0.0], [0.5], [1.0]], "action": [2, 1], "reward": [0.0, 1.0]}
    >>> from_episodes([episode]).sample(1, 3)["prev_action"]
    tensor([[0, 2, 1]])
    """
    with sources.spooled(episodes, directory) as source:
        folder = EpisodeFolder(source, obs_space, action_space, alignment=alignment)
        return folder.to_replay(directory=directory, seed=seed)
