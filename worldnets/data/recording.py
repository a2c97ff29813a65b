"""A place that holds named arrays, and the errors that name it."""

import functools
import importlib
import os
import re
import shutil
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from worldnets._base.files import refuse_pointer
from worldnets.data.arrays import Arrays

_MOST_COMPRESSION = 1000

# What libraries raise on bad bytes.
UNREADABLE = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    ArithmeticError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)


@dataclass(frozen=True, eq=False)
class Recording:
    """One or more episodes, as arrays that are valid for as long as `open()` lasts.

    Attributes:
        label: Its name in messages.
        file: The file or dataset that holds it, if there is one.
        writer: A key of `writers.RULES`, if something other than the arrays tells who wrote them.
        spaces: The observation and action space that it declares.
        is_episode: Whether it is a group that holds one episode, whatever its flags say.
        tasks: The text of each value of its `task_index`.
        facts: What must be the same in recordings that are read together, such as the frame rate.
            A fact about one array is named `(key, what)`.
        episodes: How many it holds, if that is known without opening it.
    """

    label: str
    file: Path | None
    open: Callable[[], AbstractContextManager[Arrays]]
    writer: str | None = None
    spaces: tuple[object, object] | None = None
    is_episode: bool = False
    tasks: Mapping[int, str] = field(default_factory=dict)
    facts: Mapping[str | tuple[str, str], object] = field(default_factory=dict)
    episodes: int | None = None


class BadData(ValueError):
    """A complaint that already names its place."""


@contextmanager
def blame(place: object, kind: str = "") -> Iterator[None]:
    """Put `place` in front of any complaint. With a `kind`, say that it is no such thing."""
    try:
        yield
    except BadData:
        raise
    except UNREADABLE as error:
        if isinstance(error, ValueError | TypeError) and not kind:
            raise BadData(f"{place}: {str(error).rstrip('.')}.") from error
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise BadData(f"{place} is not a readable {kind or 'recording'} ({problem}).") from error


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        needs = f"Reading this data needs {module.partition('.')[0]}"
        raise ImportError(f"{needs}: pip install 'worldnets[{extra}]'") from None


def confined(folder: Path, landmark: str) -> Callable[[str], Path]:
    """Finds the files that a dataset names, which must lie in its `folder`.

    In Hugging Face's cache all files are links into one other folder, which `landmark` shows.
    """
    real = os.path.realpath
    homes = real(folder), os.path.dirname(real(folder / landmark))

    @functools.lru_cache(64)  # many episodes name the same video
    def locate(name: str) -> Path:
        if not any(map(Path(real(folder / name)).is_relative_to, homes)):
            raise BadData(f"{folder} names {name!r}, which lies outside it. Move the file into it.")
        require_data(folder / name)
        return folder / name

    return locate


def require_data(path: Path) -> None:
    """`refuse_pointer`, whose complaint no other place is blamed for."""
    try:
        refuse_pointer(path)
    except ValueError as error:
        raise BadData(error) from None


def check_claim(files: Sequence[Path], nbytes: int) -> None:
    """Refuse arrays that are nearly all holes, and would fill more than the disk has."""
    stats = [file.stat() for file in files]
    stored = sum(min(x.st_size, 512 * getattr(x, "st_blocks", x.st_size)) for x in stats)
    if nbytes > max(shutil.disk_usage(files[0]).free, _MOST_COMPRESSION * stored):
        raise ValueError(
            f"it claims {nbytes / 2**30:,.0f} GiB, more than its disk has free, but stores only "
            f"{stored:,} bytes. Cut its arrays to the steps that were written"
        )


def natural_order(name: object) -> str:
    """A key that sorts "2" before "10"."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name))
