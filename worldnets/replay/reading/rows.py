"""Read episodes as checked, aligned rows, a block at a time."""

from collections.abc import Iterable, Iterator

import numpy as np

from worldnets.replay.columns import FLAGS, Columns, Rows
from worldnets.replay.reading import actions
from worldnets.replay.reading.recording import BLOCK_BYTES, Opener, Reader
from worldnets.replay.reading.scan import Piece, Scan, next_key
from worldnets.replay.reading.survey import Episode, Survey, count_rows

_HELD_BYTES = 4 * BLOCK_BYTES  # a larger episode is read twice: to check it, and to store it


def checked_episodes(
    survey: Survey, episodes: Iterable[Episode], columns: Columns
) -> Iterator[Iterable[Rows]]:
    """The blocks of each episode, given only once the whole of it has passed every check."""
    # Each reader only moves forward, which a compressed file needs.
    with Opener() as first, Opener() as second:
        checker, rereader = (_RowReader(survey, columns, opener) for opener in (first, second))
        for episode in episodes:
            if count_rows([episode]) * columns.row_bytes <= _HELD_BYTES:
                yield list(checker.blocks(episode))
            else:
                for _ in checker.blocks(episode):
                    pass
                yield rereader.blocks(episode)


class _RowReader:
    def __init__(self, survey: Survey, columns: Columns, opener: Opener) -> None:
        self._opener = opener
        self._survey, self._columns, self._layout = survey, columns, survey.layout
        self._scan: Scan | None = None
        self._series = dict(self._layout.actions)  # what leads to a row, as against is seen in it
        if "reward" in self._layout.scalars:
            self._series["reward"] = self._layout.scalars["reward"]
        # The bounds to scale to are those given for the files, or else the replay's.
        own = survey.action_space
        self._bounds = dict(columns.specs)
        if survey.has_action_space:
            self._bounds |= {own.label(key): spec for key, spec in own.leaves.items()}

    def _turn_to(self, scan: Scan) -> None:
        if scan is not self._scan:
            arrays = self._opener.open(scan.recording)
            self._scan, self._reader = scan, Reader(arrays, scan.headers, scan.headers)

    def blocks(self, episode: Episode) -> Iterator[Rows]:
        carry: Rows = {}  # what followed the last observation of the piece before
        for piece in episode:
            with piece.scan.recording.blame():
                self._turn_to(piece.scan)
                for start in range(0, piece.rows, self._reader.block):
                    stop = min(start + self._reader.block, piece.rows)
                    rows = self._block(piece, start, stop, piece is episode[0], carry)
                    if stop == piece.rows and piece is episode[-1]:
                        rows["is_last"][-1], rows["is_terminal"][-1] = True, piece.is_terminal
                    yield rows
                if piece is not episode[-1]:
                    late = [name for name in self._series if _lag(piece.scan, name)]
                    ends = {name: piece.stop - (name in piece.scan.short) for name in late}
                    carry = {k: self._steps(piece, k, max(t - 1, 0), t) for k, t in ends.items()}

    def _block(self, piece: Piece, start: int, stop: int, opens: bool, carry: Rows) -> Rows:
        """The piece's rows from `start` to `stop`. `opens` says that it begins its episode."""
        columns, count = self._columns, stop - start
        rows = {name: np.zeros(count, bool) for name in FLAGS}
        rows["is_first"][0] = opens and not start
        first, last = piece.start + start, piece.start + stop
        for name, key in (self._layout.obs | self._layout.extras).items():
            parts = [self._checked(name, self._reader.rows(key, first, min(last, piece.stop)))]
            if last > piece.stop and name in self._layout.obs:
                final = self._reader.rows(next_key(key), piece.stop - 1, piece.stop)
                parts.append(self._checked(name, final))
            elif last > piece.stop:
                parts.append(columns.blank(name, 1))
            rows[name] = np.concatenate(parts) if len(parts) > 1 else parts[0]
        for name in self._series:
            lag = _lag(piece.scan, name)
            lacks_first = not start and (opens or lag)
            shift = lag + piece.skipped
            rows[name] = self._steps(piece, name, first + lacks_first - shift, last - shift)
            if lacks_first:
                head = carry[name] if len(carry.get(name, ())) else columns.blank(name, 1)
                rows[name] = np.concatenate([head, rows[name]])
        return rows | {name: columns.blank(name, count) for name in columns.specs.keys() - rows}

    def _steps(self, piece: Piece, name: str, start: int, stop: int) -> np.ndarray:
        """Entries of the actions or the rewards, as the replay stores them."""
        values = self._reader.rows(self._series[name], start, stop)
        if name == "reward":
            return self._checked(name, values.reshape(len(values)))
        values = self._checked(name, actions.from_one_hot(values, self._columns.specs[name]))
        is_scaled = self._survey.is_scaled(piece.scan)
        return actions.unscaled(values, self._bounds[name]) if is_scaled else values

    def _checked(self, name: str, values: np.ndarray) -> np.ndarray:
        shape = self._columns.specs[name].shape
        if {shape, values.shape[1:]} == {(), (1,)}:  # single numbers, with or without an axis
            values = values.reshape(len(values), *shape)
        return self._columns.check(name, values, (len(values),))


def _lag(scan: Scan, name: str) -> bool:
    """Whether entry t of this column belongs to row t + 1."""
    on_time = ("before", "dreamerv3") if name == "reward" else ("before",)
    return name in scan.short or scan.alignment not in on_time
