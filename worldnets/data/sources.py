"""Find the recordings of a folder, a file, a dataset or an iterable, in order."""

import os
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from worldnets._base.files import PathLike, user_path
from worldnets._base.hub import local_path
from worldnets.data.formats import hdf5, lerobot, memory, minari, npz, zarr
from worldnets.data.recording import Recording, natural_order, require_data

Source = PathLike | Iterable[object]

_SUFFIXES = (".npz", ".zarr.zip", *hdf5.SUFFIXES)
_FORMATS = (
    "worldnets reads .npz and HDF5 files, zarr (a folder or a .zip), and the folder of a LeRobot "
    "dataset (which holds meta/info.json) or of a Minari dataset"
)


def files(path: PathLike) -> list[Path]:
    """The one file or dataset, or all that a folder and its subfolders hold, in natural order."""
    path = local_path(path, "dataset")
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist; {_FORMATS}.")
    if dataset := _dataset(path):
        return [dataset]
    found = [path] if path.is_file() else list(_walk(path, set()))
    if not found:
        raise FileNotFoundError(f"{path} holds no episodes; {_FORMATS}.")
    return found


def _dataset(path: Path) -> Path | None:
    return path if lerobot.is_dataset(path) or zarr.is_store(path) else minari.data_folder(path)


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())  # a link may lead back
    for path in sorted(folder.iterdir(), key=natural_order):
        if path.name.startswith("."):
            continue
        if path.name.lower().endswith(_SUFFIXES) and not path.is_dir():
            yield path
        elif path.is_dir() and path.resolve() not in seen:
            yield from [dataset] if (dataset := _dataset(path)) else _walk(path, seen)


def _of_file(path: Path, tasks: dict[int, str]) -> list[Recording]:
    require_data(path)
    if lerobot.is_dataset(path):
        return lerobot.recordings(path, tasks)
    if folder := minari.data_folder(path):
        return minari.recordings(minari.load(folder))
    if zarr.is_store(path) or path.suffix.lower() == ".zip":
        return [zarr.recording(path)]
    if path.suffix.lower() in hdf5.SUFFIXES:
        return hdf5.recordings(path)
    if path.suffix.lower() == ".npz" or zipfile.is_zipfile(path):
        return [npz.recording(path)]
    raise ValueError(f"{path} is of no known format; {_FORMATS}.")


def _identity(path: Path) -> object:
    """The same for every path that leads to a file, through links of either kind."""
    stat = path.stat()
    return (stat.st_dev, stat.st_ino) if stat.st_ino else path.resolve()


def recordings(source: Source) -> list[Recording]:
    """Files that are listed keep their order, and count once."""
    if hasattr(source, "iterate_episodes"):
        return minari.recordings(source)
    if isinstance(source, str | os.PathLike | Mapping):
        source = [source]
    found: list[Recording] = []
    tasks: dict[int, str] = {}  # of all datasets together
    seen: set[object] = set()
    for number, item in enumerate(source):
        if isinstance(item, Recording):
            found.append(item)
        elif isinstance(item, str | os.PathLike):
            for file in files(item):
                if (identity := _identity(file)) not in seen:
                    seen.add(identity)
                    found += _of_file(file, tasks)
        else:  # a generator may fill the same arrays again for its next episode
            copy = not isinstance(source, Sequence)
            found.append(memory.recording(item, f"Episode {number}", copy))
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
                label = f"Episode {number}"
                item = npz.stand_in(Path(folder, f"{number}.npz"), memory.flat(item, label), label)
            items.append(item)
        yield items
