"""One block of memory or of disk, refused up front if it cannot fit."""

import errno
import mmap
import os
import shutil
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO

from worldnets._base.files import PathLike, claim, remove_abandoned, user_path


def available_memory() -> int | None:
    """Bytes that this process can still fill, or None where the system does not say."""
    limits = []
    with suppress(OSError, KeyError, ValueError):
        fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        limits.append(1024 * (int(fields["MemAvailable:"]) + int(fields["SwapFree:"])))
    if not limits:
        with suppress(AttributeError, OSError, ValueError):
            limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    # A container or a cluster job is killed at its own limit, whatever the machine has free.
    with suppress(OSError, ValueError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if controller in ("", "memory"):
                name = "memory.limit_in_bytes" if controller else "memory.max"
                for folder in (Path(group), *Path(group).parents):
                    with suppress(OSError, ValueError):
                        file = Path(f"/sys/fs/cgroup/{controller}/{folder}/{name}")
                        limits.append(int(file.read_text()))
    with suppress(OSError, ImportError, StopIteration):  # as `ulimit -d` sets it
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_DATA)[0]) >= 0:
            status = Path("/proc/self/status").read_text().splitlines()
            limits.append(limit - 1024 * next(int(x.split()[1]) for x in status if "VmData" in x))
    return min(limits, default=None)


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.1f} MiB"


def _release(file: IO[bytes], path: Path, owner: int) -> None:
    file.close()
    if os.getpid() == owner:
        with suppress(OSError):
            path.unlink()


class Existing(str):
    """In place of a directory: the file of a ring that is filled already, and is only read."""


def allocate(nbytes: int, directory: PathLike | None) -> tuple[mmap.mmap, Path | None]:
    """Zeroed bytes, and the file that holds them if there is a `directory`."""
    if isinstance(directory, Existing):
        with open(directory, "rb+") as existing:
            return mmap.mmap(existing.fileno(), nbytes), Path(directory)
    if directory is None:
        free = available_memory()
        if free is not None and nbytes > free:
            raise MemoryError(
                f"This replay needs {_size(nbytes)}, but {_size(free)} of memory is available. "
                "Lower `capacity`, or pass `directory=` to keep it on disk."
            )
        private = mmap.ACCESS_COPY if os.name == "posix" else mmap.ACCESS_DEFAULT
        block = mmap.mmap(-1, nbytes, access=private)
        if hasattr(mmap, "MADV_HUGEPAGE"):  # with which random reads miss the TLB less
            with suppress(OSError):
                block.madvise(mmap.MADV_HUGEPAGE)
        return block, None
    folder = user_path(directory).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    remove_abandoned(folder.glob("worldnets-*.ring"))
    free = shutil.disk_usage(folder).free
    if nbytes > free:
        raise OSError(
            errno.ENOSPC,
            f"This replay needs {_size(nbytes)}, but {folder} has {_size(free)} free. "
            "Lower `capacity`, or choose another `directory`.",
        )
    path, file = claim(folder, "worldnets-", ".ring")  # held for as long as the block lives
    try:
        file.truncate(nbytes)
        if hasattr(os, "posix_fallocate"):  # a hole that cannot be filled later is a SIGBUS
            try:
                os.posix_fallocate(file.fileno(), 0, nbytes)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                    raise
        block = mmap.mmap(file.fileno(), nbytes)
    except BaseException:
        _release(file, path, os.getpid())
        raise
    weakref.finalize(block, _release, file, path, os.getpid())
    return block, path
