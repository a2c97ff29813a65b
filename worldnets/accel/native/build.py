"""Compile the C++ files beside this one, once for each source, compiler and CPU."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

from worldnets._base.files import atomic_path, user_path

_FLAGS = [
    *("-std=c++17", "-O2", "-ftree-vectorize", "-fPIC", "-fopenmp"),
    # Enough to vectorise; -ffast-math would also lose NaN and change the process's rounding mode.
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"),
]
_X86_FLAGS = ["-march=native", "-mprefer-vector-width=512"]
_HERE = Path(__file__).parent


@functools.cache
def library() -> ctypes.CDLL | None:
    """The kernels, from the cache or compiled now. If that fails: one warning, and None."""
    compiler = os.environ.get("CXX") or "c++"
    tuning = _X86_FLAGS if platform.machine().lower() in ("x86_64", "amd64") else []
    try:
        words = shlex.split(compiler.replace("\\", "\\\\"))  # Windows' paths hold backslashes
        return _load([*words, *_FLAGS, *tuning])
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        reason = (getattr(error, "stderr", None) or str(error)).strip()[:300]
    warnings.warn(
        f"wn.accelerate needs a C++ compiler with OpenMP, and {compiler!r} failed: {reason}. "
        "The default fast path is used instead. Install g++, or name a compiler in CXX.",
        RuntimeWarning,
        stacklevel=3,
    )
    return None


def _load(command: list[str]) -> ctypes.CDLL:
    sources, cache = sorted(_HERE.glob("*.cpp")), _cache_folder()
    # The predefined macros name the compiler's version and every instruction set of this CPU.
    macros = sorted(_run([*command, "-x", "c++", "-E", "-dM", os.devnull]).splitlines())
    texts = [path.read_bytes() for path in (*sources, *sorted(_HERE.glob("*.h")))]
    key = _digest(repr((command, macros, platform.libc_ver(), texts)).encode())
    for path in cache.glob(f"{key}-*.so"):
        with suppress(OSError):
            if path.stem == f"{key}-{_digest(path.read_bytes())}":  # a cut file would crash
                return ctypes.CDLL(str(path))
    # Windows and NFS cannot delete a library that is loaded.
    with tempfile.TemporaryDirectory(prefix="worldnets-", ignore_cleanup_errors=True) as folder:
        built = Path(folder, "kernels.so")
        _run([*command, "-shared", *map(str, sources), "-o", str(built)])
        content = built.read_bytes()
        with suppress(OSError):  # without a writable cache, each process builds its own
            cache.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_path(cache / f"{key}-{_digest(content)}.so") as temporary:
                temporary.write_bytes(content)
        return ctypes.CDLL(str(built))


def _cache_folder() -> Path:
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "worldnets"


def _run(command: list[str]) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
