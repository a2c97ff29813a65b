"""Everything about some recordings that is settled before a row of them is stored."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from worldnets.replay.reading import actions, naming, npz
from worldnets.replay.reading.alignment import ALIGNMENTS, Alignment, guess
from worldnets.replay.reading.layout import Layout
from worldnets.replay.reading.recording import Opener, Recording
from worldnets.replay.reading.scan import Piece, Scan, next_key
from worldnets.spaces import Discrete, Schema
from worldnets.spaces.specs import Spec

Episode = list[Piece]


class Survey:
    """Takes the arguments of `EpisodeFolder`, and the columns of a replay's `extras`.

    Attributes:
        alignments: Of the recordings with an action for each observation, then of any others.
        doubts: Guesses that the user must be told of.
    """

    def __init__(
        self,
        recordings: Sequence[Recording],
        obs_space: object,
        action_space: object,
        alignment: str | None,
        *,
        obs_keys: Sequence[str] | None = None,
        overrides: Mapping[str, Spec] | None = None,
        scaled_actions: bool | None = None,
        extras: Sequence[str] = (),
    ) -> None:
        if alignment not in (None, *ALIGNMENTS):
            raise ValueError(f"`alignment` must be one of {ALIGNMENTS}; got {alignment!r}.")
        if obs_keys is not None and (obs_space is not None or isinstance(obs_keys, str)):
            raise ValueError("`obs_keys` takes a list of keys, and only without an `obs_space`.")
        if scaled_actions not in (None, True, False):
            raise ValueError(f"`scaled_actions` is True, False or None; got {scaled_actions!r}.")
        first, self._scaled = recordings[0], scaled_actions
        if action_space is None and first.spaces:
            action_space = first.spaces[1]
        given = None if action_space is None else Schema(action_space, "prev_action", images=False)
        self.scans: list[Scan] = []
        with Opener() as opener:
            for recording in recordings:
                with recording.blame():
                    arrays = opener.open(recording)
                    found = arrays.headers()
                    if not self.scans:
                        options = obs_space, given, obs_keys, overrides, extras
                        self.layout = Layout(recording, found, *options)
                    self.scans.append(Scan(recording, arrays, found, self.layout))

        one_file = all(recording.file == first.file for recording in recordings)
        self.place = "The given episodes"
        if first.file:
            self.place = str(first.file if one_file else first.file.parent)
        self.doubts = self._align(alignment)
        if self.layout.left_out and not first.is_demo:
            self.doubts.append(
                f"{self.place}: only 'obs' is read as observations, and {self.layout.left_out} are "
                "left out. Pass `obs_keys` to choose."
            )
        self.has_action_space = given is not None
        self.action_space = given or self._infer_actions()
        self.doubts += self.scale_doubts(given) if given else self._range_doubts()

    def _align(self, stated: str | None) -> list[str]:
        self.alignments: list[Alignment] = []
        for is_short in (False, True):
            if group := [scan for scan in self.scans if (scan.idle is None) == is_short]:
                found = Alignment(stated, "it was stated") if stated else guess(group)
                self.alignments.append(found)
                for scan in group:
                    scan.settle(found.name)
        doubts = [found.doubt(self.place) for found in self.alignments if not found.is_settled]
        return doubts + [scan.doubt for scan in self.scans if scan.doubt][:1]

    def _extremes(self, column: str, scans: Iterable[Scan]) -> np.ndarray:
        none = self.scans[0].extremes[column][:0]
        return np.concatenate([none, *(scan.extremes[column] for scan in scans)])

    def _infer_actions(self) -> Schema:
        layout, specs = self.layout, {}
        for column in layout.actions:
            values = self._extremes(column, self.scans)
            # Stable Baselines writes single choices as a column.
            if layout.scalars.get("is_first") == "episode_starts" and values.dtype.kind != "f":
                values = values[:, 0] if values.shape[1:] == (1,) else values
            specs[column] = actions.infer_spec(values)
        with layout.first.blame():
            space = naming.nested(specs, ["prev_action"]) if specs else Discrete(1)
            return Schema(space, "prev_action", images=False)

    def is_scaled(self, scan: Scan) -> bool:
        """Whether its bounded actions are stored scaled to ±1."""
        return bool(npz.chunk_ids(scan.recording.file) if self._scaled is None else self._scaled)

    def _range_doubts(self) -> list[str]:
        raw = [scan for scan in self.scans if not self.is_scaled(scan)]
        keys = self.layout.actions.items()
        doubts = [actions.range_doubt(key, self._extremes(column, raw)) for column, key in keys]
        return [f"{self.place}: {doubt}" for doubt in doubts if doubt]

    def scale_doubts(self, space: Schema) -> list[str]:
        """About reading the actions of files as being in the units of `space`."""
        first = self.scans[0]
        if self._scaled is not None or first.recording.spaces or not first.recording.file:
            return []
        raw = [scan for scan in self.scans if not self.is_scaled(scan)]
        by_dreamer = first.has_step_ids or npz.is_dreamer_episode(first.recording.file)
        specs = {space.label(key): spec for key, spec in space.leaves.items()}
        doubts = [
            actions.scale_doubt(key, self._extremes(column, raw), specs.get(column), by_dreamer)
            for column, key in self.layout.actions.items()
        ]
        return [f"{self.place}: {doubt}" for doubt in doubts if doubt]

    def ignored(self) -> list[str]:
        """The arrays of the first recording that are not read."""
        used = set(self.layout.sources.values())
        if self.scans[0].has_final:
            used |= set(map(next_key, self.layout.obs.values()))
        return [key for key in self.layout.found if key not in used]

    def describe(self) -> str:
        """What was found, in a few lines."""
        layout, found = self.layout, find_episodes(self.scans)
        rows = count_rows(found)
        table = [
            (column, f"{key}: {layout.found[key][1].name} {layout.found[key][0][1:]}")
            for column, key in layout.sources.items()
        ]
        if self.scans[0].has_final:
            table.append(("last obs", ", ".join(map(next_key, layout.obs.values()))))
        elif self.scans[0].alignment == "after" and not self.scans[0].short:
            table.append(("last obs", "absent, so each episode's last step is left out"))
        if ignored := self.ignored():
            more = f" and {len(ignored) - 20} more" * (len(ignored) > 20)
            table.append(("ignored", ", ".join(ignored[:20]) + more))
        for name, reason, is_settled in self.alignments:
            table.append(("alignment", f"{name!r}{'' if is_settled else ', a guess'}, as {reason}"))
        width = max(len(name) for name, _ in table)
        head = f"{self.place}: {len(found):,} episodes, {rows - len(found):,} steps, {rows:,} rows"
        return "\n".join([head, *(f"  {name:<{width}}  {text}" for name, text in table)])


def _chains(scans: Sequence[Scan]) -> list[list[Scan]]:
    """Runs of recordings that continue one another. Any but a DreamerV3 chunk stands alone."""
    ids = {scan: pair for scan in scans if (pair := npz.chunk_ids(scan.recording.file))}
    by_id = {own: scan for scan, (own, _) in ids.items()}
    after = {scan: by_id.get(successor) for scan, (_, successor) in ids.items()}
    continued, left, runs = set(after.values()), set(scans), []
    for head in sorted(scans, key=continued.__contains__):
        run, scan = [], head if head in left else None
        while scan is not None and scan in left:
            left.remove(scan)
            run.append(scan)
            scan = after.get(scan)
        if run:
            runs.append(run)
    return runs


def find_episodes(scans: Sequence[Scan]) -> list[Episode]:
    """The episodes of these recordings, joined where a chunk goes on in another of them."""
    found: list[Episode] = []
    for chain in _chains(scans):
        found += [[piece] for piece in chain[0].pieces]
        for before, scan in itertools.pairwise(chain):
            joins = not before.closes and not scan.opens
            found[-1] += scan.pieces[:joins]
            found += [[piece] for piece in scan.pieces[joins:]]
    return found


def count_rows(episodes: Iterable[Episode]) -> int:
    return sum(piece.rows for episode in episodes for piece in episode)
