"""Atomic file writes, and working files that do not outlast a killed process for long."""

import errno
import glob
import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

PathLike = str | os.PathLike[str]

_TOKEN = "[0-9a-f]" * 8
_NO_FOLDER_FLUSH = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES)


def user_path(path: PathLike) -> Path:
    """`path` with a leading `~` expanded. A name such as "~$table.csv" stays as it is."""
    return Path(os.path.expanduser(os.fsdecode(path)))


def refuse_pointer(path: Path) -> None:
    """A clone made without Git LFS holds a few lines of text in place of each large file."""
    is_small = path.is_file() and path.stat().st_size < 1024
    if is_small and path.read_bytes().startswith(b"version https://git-lfs"):
        raise ValueError(
            f"{path} is a Git LFS pointer, and not the data. Install Git LFS, and run "
            "`git lfs pull` in the clone."
        )


def lock(file: IO[bytes], wait: bool) -> None:
    """Hold `file` until it is closed, or this process dies. An OSError if another one does."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def lock_if_possible(file: IO[bytes], wait: bool) -> bool:
    """`lock`, or False on a file system without locks, as some clusters have."""
    try:
        lock(file, wait)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return False
    return True


def claim(folder: Path, prefix: str, suffix: str) -> tuple[Path, IO[bytes]]:
    """A new file that `remove_abandoned` spares until it is closed, or its process dies."""
    while True:
        path = folder / f"{prefix}{secrets.token_hex(4)}{suffix}"
        file = open(path, "xb+", buffering=0)  # noqa: SIM115 (the caller closes it)
        with suppress(OSError):  # some network file systems have no locks
            lock(file, wait=True)
        if path.exists():
            return path, file
        file.close()  # another process took it for abandoned before it was locked


def _workspace(claimed: Path) -> Path:
    return claimed.with_suffix(".part")


def _remove(claimed: Path) -> None:
    shutil.rmtree(_workspace(claimed), ignore_errors=True)
    with suppress(OSError):
        claimed.unlink()


def remove_abandoned(paths: Iterable[Path]) -> None:
    """Delete those of these claimed files that killed processes left behind."""
    for path in paths:
        with suppress(OSError):
            if sys.platform == "win32":
                path.unlink()  # fails while its owner has it open
                _remove(path)
                continue
            with open(path, "rb+") as file:
                lock(file, wait=False)
                _remove(path)


def _flush(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, whose file replaces `path` once the block has succeeded.

    Of several writers at once, the last wins. What killed writers of `path` left is removed.
    """
    target = Path(os.path.realpath(user_path(path)))  # write through a symbolic link, not over it
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file to write.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: create the folder {target.parent} first.")
    prefix = f".{target.name[:56]}."  # cut, so that any name leaves room for the rest
    remove_abandoned(target.parent.glob(f"{glob.escape(prefix)}{_TOKEN}.tmp"))
    claimed, file = claim(target.parent, prefix, ".tmp")
    try:
        file.write(b"%d\n" % os.getpid())  # tells whoever finds the file whose it is
        # A folder of its own also catches the temporary files that a library makes beside ours.
        _workspace(claimed).mkdir()
        temporary = _workspace(claimed) / target.name
        yield temporary
        _flush(temporary, os.O_RDWR)
        os.replace(temporary, target)
    finally:
        file.close()
        _remove(claimed)
    flush_folder(target.parent)


def flush_folder(folder: Path) -> None:
    """A rename is durable only once its folder is flushed."""
    try:
        _flush(folder, os.O_RDONLY)
    except OSError as error:
        if error.errno not in _NO_FOLDER_FLUSH:  # Windows and some mounts cannot flush a folder
            raise
