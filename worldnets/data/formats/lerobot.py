"""LeRobot datasets, v2.0 to v3.0. Each table of steps is a recording, with its videos.

Real datasets misstate their totals, splits, shapes and tables, so the data itself decides.
"""

import functools
import io
import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from worldnets._base import trees
from worldnets.data import arrays
from worldnets.data.arrays import MAX_STEPS, Array, Arrays, Lost, Piece, Piecewise, Unread
from worldnets.data.formats import parquet, pictures
from worldnets.data.formats.video import Camera, Clip
from worldnets.data.recording import Recording, blame, confined, natural_order, require
from worldnets.spaces import Discrete

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

_INFO, _KIND = "meta/info.json", "part of a LeRobot dataset"
_TABLES = "data/*/[!.]*.parquet"
_FIELD = re.compile(r"\{(\w+)(?::(\d{0,2}d))?\}")  # all of `str.format` that a template may use
_MAX_TEXT_BYTES = 2**28
_METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001}
_ONLY_TASK = {"task_index": 0, "task": ""}  # of a dataset that lists none

Entry = dict[str, Any]


class _Video(NamedTuple):
    name: str
    seconds: tuple[float, float] | None  # if the file holds several episodes


class _Episode(NamedTuple):
    length: int
    videos: dict[str, _Video]  # by camera


_Episodes = dict[int, _Episode]  # by episode_index


def is_dataset(path: Path) -> bool:
    return (path / _INFO).is_file()


def recordings(folder: Path, tasks: dict[int, str]) -> list[Recording]:
    """`tasks` gains this dataset's, under new numbers if it holds those of another already."""
    require("pyarrow", "lerobot")
    dataset = _Dataset(folder, tasks)

    def recording(name: str) -> Recording:
        open_table = functools.partial(dataset.open, name)
        count = sum(episode.length > 0 for episode in dataset.tables[name].values())
        return Recording(
            str(folder / name),
            folder,
            open_table,
            "LeRobot",
            tasks=tasks,
            facts=dataset.facts,
            episodes=count,
        )

    return list(map(recording, dataset.tables))


def _filled(template: str, **values: object) -> str:
    return _FIELD.sub(lambda field: format(values[field[1]], field[2] or ""), template)


def _whole(value: Any) -> int:
    if float(value) % 1 or not 0 <= float(value) <= MAX_STEPS:
        raise ValueError(f"{value!r} is no whole number from 0 to the limit of {MAX_STEPS:,}")
    return int(float(value))


def _scaled(depths: Array, factor: float) -> Array:
    def frame(step: int) -> np.ndarray:
        return (
            (factor * depths[step : step + 1][0]).astype(np.float32).reshape(*depths.shape[1:3], -1)
        )

    return pictures.Frames(depths.shape[0], frame(0), frame)


class _Dataset:
    def __init__(self, folder: Path, tasks: dict[int, str]) -> None:
        self._folder, self._path, self._tasks = folder, confined(folder, _INFO), tasks
        self._columns: dict[str, parquet.Column] = {}
        self._examples: dict[str, np.ndarray] = {}  # a frame of each camera
        with blame(folder / _INFO, _KIND):
            self._read_info(json.loads(self._text(_INFO)))
        self.tables: dict[str, _Episodes] = defaultdict(dict)
        self._stored = sorted(file.relative_to(folder).as_posix() for file in folder.glob(_TABLES))
        self._homes = self._find_homes() if self._is_v3 else {}
        index = "meta/episodes" if self._is_v3 else "meta/episodes.jsonl"
        with blame(folder / index, _KIND):
            for entry in sorted(self._entries(index), key=lambda e: _whole(e["episode_index"])):
                self._add_episode(entry)
            self._check_listing()
            self._check_clips()
        self._task_numbers = self._read_tasks()

    def _text(self, name: str) -> bytes:
        arrays.check_count(self._path(name).stat().st_size, _MAX_TEXT_BYTES, "bytes")
        return self._path(name).read_bytes()

    def _entries(self, name: str) -> Iterator[Entry]:
        """The lines of a JSONL file, or the rows of a table or of a folder of tables."""
        if name.endswith(".jsonl"):
            text = self._text(name)
            lines = io.StringIO(text.decode(json.detect_encoding(text)), newline=None)
            yield from map(json.loads, filter(str.strip, lines))
            return
        path = self._path(name)
        for file in sorted(path.glob("*/[!.]*.parquet"), key=natural_order) or [path]:
            with parquet.open_table(self._path(str(file.relative_to(self._folder)))) as table:
                arrays.check_count(table.metadata.num_rows, arrays.MAX_EPISODES, "entries")
                keys = [key for key in table.schema_arrow.names if not key.startswith("stats/")]
                yield from table.read(keys, use_threads=False).to_pylist()

    def _read_info(self, info: Entry) -> None:
        version = str(info["codebase_version"])
        if not version.startswith(("v2.", "v3.")) or info.get("storage_format") == "lance":
            raise ValueError(f"it is {version}, and worldnets reads v2.0 to v3.0 with Parquet")
        self._is_v3, self._fps = version.startswith("v3."), float(info["fps"])
        self._total = _whole(info.get("total_episodes") or 0)
        self._chunk_size = _whole(info.get("chunks_size") or 1000)
        self._data_path = str(info["data_path"])
        self._video_path = str(info.get("video_path") or "")
        self._cameras: dict[str, Entry] = {}
        self._pictures: set[str] = set()  # which must be columns
        self._metres: dict[str, float] = {}  # in one unit of each depth column
        self.facts: dict[str | tuple[str, str], object] = {
            "frame rate": self._fps,
            "robot": info.get("robot_type"),
        }
        for key, feature in dict(info["features"]).items():
            shape = tuple(map(_whole, dict(feature).get("shape") or ()))
            arrays.check_size(key, (1, *shape), 1)
            details = dict(feature.get("info") or feature.get("video_info") or {})
            if feature["dtype"] == "video":
                self._cameras[key] = details
                continue
            if len(shape) == 3:
                self._pictures.add(key)
            elif names := feature.get("names"):
                self.facts[key, "names"] = [name for _, name in trees.leaves(names)]
            if unit := details.get("depth_unit") or feature.get("depth_unit"):
                if unit not in _METRES:
                    raise ValueError(
                        f"the depth_unit of {key!r} is {unit!r}, not one of {[*_METRES]}"
                    )
                self._metres[key] = _METRES[unit]

    def _add_episode(self, entry: Entry) -> None:
        number, episode = _whole(entry["episode_index"]), _Episode(_whole(entry["length"]), {})

        def file(template: str, prefix: str, **values: object) -> str:
            if self._is_v3:
                values |= {k: _whole(entry[f"{prefix}/{k}"]) for k in ("chunk_index", "file_index")}
            chunk = number // self._chunk_size
            return _filled(template, episode_index=number, episode_chunk=chunk, **values)

        for key in self._cameras if self._video_path else ():
            prefix = f"videos/{key}"
            begin, end = (entry.get(f"{prefix}/{edge}_timestamp") for edge in ("from", "to"))
            seconds = None if begin is None or end is None else (begin, end)
            if seconds or not self._is_v3:
                episode.videos[key] = _Video(file(self._video_path, prefix, video_key=key), seconds)
        table = file(self._data_path, "data")
        if homes := self._homes.get(number):
            self._path(table)  # which must not lead outside, even if it is not followed
            table = table if table in homes else homes[0]
        self.tables[table][number] = episode

    def _find_homes(self) -> dict[int, list[str]]:
        """The tables that hold each episode. LeRobot's converter and merger named wrong ones."""
        homes = defaultdict(list)
        for name in self._stored:
            with blame(self._folder / name), parquet.open_table(self._path(name)) as table:
                arrays.check_count(table.metadata.num_rows, MAX_STEPS, "steps")
                column = parquet.Column(table, "episode_index", self._path).of(table)
                for number in {
                    n for _, ns in arrays.blocks(column) for n in np.unique(ns).tolist()
                }:
                    homes[number].append(name)
        return homes

    def _check_listing(self) -> None:
        """A list of episodes that was cut at the end of a line is still valid JSON."""
        listed = sum(map(len, self.tables.values()))
        if listed < self._total and (unlisted := set(self._stored) - self.tables.keys()):
            raise ValueError(f"it lists only {listed} episodes, and not {min(unlisted)}")

    def _check_clips(self) -> None:
        """After a bad merge, two episodes name the same frames."""
        clips = sorted(
            ((key, self._path(video.name)), video.seconds or (0, math.inf), number)
            for episodes in self.tables.values()
            for number, episode in episodes.items()
            for key, video in episode.videos.items()
        )
        for (file, (_, end), one), (next_file, (begin, _), other) in itertools.pairwise(clips):
            if file == next_file and (end - begin) * self._fps > 0.5:
                raise ValueError(
                    f"episodes {one} and {other} both name second {begin:g} of {file[1]}. Merge "
                    "or convert the dataset again"
                )

    def _read_tasks(self) -> dict[int, int]:
        """The number in `tasks` of each of this dataset's."""
        name, texts = "meta/tasks.parquet" if self._is_v3 else "meta/tasks.jsonl", {}
        with blame(self._folder / name, _KIND):
            for entry in self._entries(name) if self._path(name).exists() else [_ONLY_TASK]:
                text = entry["task" if "task" in entry or not self._is_v3 else "__index_level_0__"]
                texts[_whole(entry["task_index"])] = "" if text is None else str(text)
        if not self._tasks:
            self._tasks.update(texts)
            return {number: number for number in texts}
        numbers = {text: number for number, text in self._tasks.items()}
        free = itertools.count(max(self._tasks) + 1)
        for text in texts.values():
            if text not in numbers:
                numbers[text] = next(free)
                self._tasks[numbers[text]] = text
        return {number: numbers[text] for number, text in texts.items()}

    @functools.cached_property
    def _recorded_cameras(self) -> set[str]:
        """Those that have a file. A download may hold only some episodes."""
        videos = [x.videos for table in self.tables.values() for x in table.values()]
        return {
            key
            for key in self._cameras
            if any(self._path(each[key].name).exists() for each in videos if key in each)
        }

    @contextmanager
    def open(self, name: str) -> Iterator[Arrays]:
        with ExitStack() as stack:
            table = stack.enter_context(parquet.open_table(self._path(name)))
            with blame(self._folder / name):
                found = self._read_table(table, self.tables[name])
                timestamps = found.get("timestamp", Unread("no timestamp"))
                found |= dict.fromkeys(self._cameras, Lost(f"no files at {self._video_path!r}"))
                for key in sorted(self._recorded_cameras):
                    found[key] = self._video(key, timestamps, self.tables[name], stack)
            yield found

    def _read_table(self, table: "ParquetFile", episodes: _Episodes) -> dict[str, Array]:
        ends = np.cumsum([episode.length for episode in episodes.values()])
        if (length := table.metadata.num_rows) != ends[-1] or not length:
            raise ValueError(f"it has {length} steps, but meta/episodes gives it {ends[-1]}")
        arrays.check_count(length, MAX_STEPS, "steps")
        if lacking := sorted(self._pictures - set(table.schema_arrow.names)):
            raise ValueError(f"it lacks {lacking}, whose dtype in {_INFO} is not 'video'")
        found: dict[str, Array] = {}
        for key in table.schema_arrow.names:
            if key not in self._columns:
                self._columns[key] = parquet.Column(table, key, self._path)
            found[key] = self._columns[key].of(table)
            if key in self._metres:
                found[key] = _scaled(found[key], self._metres[key])
        for first, numbers in arrays.blocks(found["episode_index"]) if len(ends) > 1 else ():
            places = ends.searchsorted(first + np.arange(len(numbers)), "right")
            if not np.array_equal(np.take(list(episodes), places), numbers.ravel()):
                raise ValueError("its episode_index does not agree with meta/episodes")
        if "task_index" in found:
            found["task_index"] = self._task_index(found["task_index"])
        return found | {"episode_ends": ends}

    def _task_index(self, column: Array) -> Array:
        def load(step: int) -> Piece:
            stored = column[step : step + 4096].ravel().tolist()
            if unknown := set(stored) - self._task_numbers.keys():
                raise ValueError(f"its task_index {min(unknown)} is not in meta/tasks")
            return Piece(step, np.array([self._task_numbers[number] for number in stored]))

        spec = Discrete(max(self._tasks, default=0) + 1)
        numbers = Piecewise(column.shape[:1], np.dtype("int64"), load, spec)
        if len(self._tasks) < 2:  # it is then not read by default, so a lost task would not show
            for _ in arrays.blocks(numbers):
                pass
        return numbers

    def _video(self, key: str, timestamps: Array, episodes: _Episodes, stack: ExitStack) -> Array:
        clips, start = [], 0
        for length, videos in episodes.values():
            name, seconds = videos[key]
            clips.append(Clip(start, start + length, self._path(name), seconds))
            start += length

        camera = stack.enter_context(Camera(clips, self._fps, self._cameras[key], timestamps))
        if key not in self._examples:
            present = (clip.start for clip in clips if clip.path.exists())
            self._examples[key] = camera.frame(next(present, 0))
        return pictures.Frames(start, self._examples[key], camera.frame)
