"""Find the recordings of a folder, a file, a dataset or an iterable, in order."""

import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from worldnets._files import PathLike, user_path
from worldnets.replay.reading import hdf5, minari, npz
from worldnets.replay.reading.recording import InMemory, Recording, natural_order

Source = PathLike | Iterable[object]


def _is_episode_file(file: Path) -> bool:
    return file.suffix.lower() in (".npz", *hdf5.SUFFIXES) and file.name[0] != "."


def files(path: PathLike) -> list[Path]:
    """The episode files of a folder in natural order, or the one file or Minari dataset."""
    path = user_path(path)
    if folder := minari.data_folder(path):
        return [folder]
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise FileNotFoundError(f"{path} does not exist; expected episodes as .npz or HDF5 files.")
    here = sorted(filter(_is_episode_file, path.iterdir()), key=lambda f: natural_order(f.name))
    chosen = [file for file in here if file.suffix.lower() == ".npz"] or here
    below = next(_below(path), None)
    if not chosen:
        hint = f" Did you mean {below.parent}?" if below else ""
        raise FileNotFoundError(f"{path} holds no HDF5 and no .npz files.{hint}")
    if other := below or next(iter(set(here) - set(chosen)), None):
        warnings.warn(
            f"Only the {len(chosen)} {chosen[0].suffix} files directly in {path} are read, and not "
            f"those in subfolders or of another format, such as {other}. Pass a list of files, "
            "such as sorted(folder.rglob('*.npz')), to choose.",
            stacklevel=4,
        )
    return chosen


def _below(path: Path) -> Iterator[Path]:
    """The episode files in subfolders that are not hidden."""
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(name for name in folders if name[0] != ".")
        if Path(folder) != path:
            yield from filter(_is_episode_file, (Path(folder, name) for name in names))


def _of_file(file: Path) -> list[Recording]:
    if folder := minari.data_folder(file):
        return minari.recordings(minari.load(folder))
    return hdf5.recordings(file) if file.suffix.lower() in hdf5.SUFFIXES else [npz.NpzFile(file)]


def recordings(source: Source) -> list[Recording]:
    """Files that are listed keep their order, and count once."""
    if hasattr(source, "iterate_episodes"):
        source = minari.recordings(source)
    elif isinstance(source, str | os.PathLike):
        source = files(source)
    elif isinstance(source, Mapping):
        source = [source]
    found: list[Recording] = []
    seen: set[Path] = set()
    for number, item in enumerate(source):
        if isinstance(item, Recording):
            found.append(item)
        elif not isinstance(item, str | os.PathLike):
            # A generator may fill the same arrays again for its next episode.
            found.append(InMemory(item, f"Episode {number}", not isinstance(source, Sequence)))
        elif (file := user_path(item)) not in seen:
            seen.add(file)
            found += _of_file(file)
    if not found:
        raise ValueError("The list of episodes or files is empty.")
    return found


@contextmanager
def spooled(source: Source, directory: PathLike | None) -> Iterator[Source]:
    """`source`, but with the episodes of a generator kept under `directory`, if there is one.

    They are needed twice: to find the size and the spaces of a replay, and then to fill it.
    """
    is_kept = isinstance(source, Sequence | Mapping) or hasattr(source, "iterate_episodes")
    if directory is None or is_kept or isinstance(source, os.PathLike):
        yield source
        return
    user_path(directory).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="episodes-", dir=user_path(directory)) as folder:
        items = []
        for number, item in enumerate(source):
            if not isinstance(item, str | os.PathLike):
                path, label = Path(folder, f"{number}.npz"), f"Episode {number}"
                npz.write(path, InMemory(item, label).arrays)
                item = npz.NpzFile(path, label)
            items.append(item)
        yield items
