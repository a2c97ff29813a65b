"""Read an official run's files, without running anything that is in them."""

import pickle
import re
from pathlib import Path
from typing import Literal

import numpy as np

from worldnets.models.dreamer.official import limits

_Shape = tuple[int, ...]


def read_config(path: Path) -> dict[str, object]:
    """The `agent` section of a run's config.yaml."""
    try:
        import yaml
    except ImportError:
        raise ImportError(
            "Reading a DreamerV3 run needs PyYAML: pip install 'worldnets[dreamerv3]'."
        ) from None
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no {path}. Pass the run's --logdir, which holds config.yaml and ckpt/."
        )
    limits.check_bytes(path, limits.MAX_TEXT_BYTES)
    text = path.read_bytes()
    try:
        limits.check_yaml(text)
        config = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or not YAML: {error}") from None
    if not isinstance(config, dict) or not isinstance(config.get("agent"), dict):
        raise ValueError(
            f"{path} has no `agent` section: it is damaged, or from a version of DreamerV3 "
            "older than the Nature one, which cannot be read."
        )
    return config["agent"]


def latest_checkpoint(logdir: Path) -> Path:
    """The agent.pkl that ckpt/latest points to."""
    pointer = logdir / "ckpt" / "latest"
    if not pointer.is_file():
        raise FileNotFoundError(
            f"There is no {pointer}, the file that names the checkpoint's folder. Copy the whole "
            "of ckpt/, or wait until the run has saved once."
        )
    limits.check_bytes(pointer, limits.MAX_TEXT_BYTES)
    name = pointer.read_text("utf-8-sig", errors="replace").strip()
    if not re.fullmatch(r"\w[\w.\-]{0,200}", name):
        raise ValueError(f"{pointer} must hold the name of a folder beside it, got {name[:60]!r}.")
    path = pointer.parent / name / "agent.pkl"
    if not path.is_file():
        raise FileNotFoundError(f"{pointer} points to {path}, which does not exist.")
    return path


class _Dtype:
    """Stands in for a pickled `numpy.dtype`, and admits only plain numbers."""

    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[biuf]\d+", code):
            raise ValueError(f"it holds an array of type {code!r}, not of plain numbers")
        self.value = np.dtype(code)

    def __setstate__(self, state: tuple[int, Literal["<", ">", "|"]]) -> None:
        self.value = self.value.newbyteorder(state[1])


class _Array:
    """Stands in for a pickled array, so that NumPy's own unpickling never sees the file."""

    value: np.ndarray | None = None

    def fill(self, data: bytes, dtype: _Dtype, shape: _Shape, order: Literal["C", "F"]) -> "_Array":
        self.value = np.frombuffer(data, dtype.value).reshape(shape, order=order)
        return self

    def __setstate__(self, state: tuple[int, _Shape, _Dtype, bool, bytes]) -> None:
        _, shape, dtype, fortran, data = state
        self.fill(data, dtype, shape, "F" if fortran else "C")


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        allowed = {
            "numpy.ndarray": None,
            "numpy.dtype": lambda *args: _Dtype(*args),
            "numpy.core.multiarray._reconstruct": lambda *_: _Array(),
            "numpy.core.multiarray.scalar": lambda dtype, data: _Array().fill(data, dtype, (), "C"),
            "numpy.core.numeric._frombuffer": lambda *args: _Array().fill(*args),
        }
        path = f"{module}.{name}".replace("numpy._core.", "numpy.core.")  # NumPy 2's spelling
        if path not in allowed:
            raise ValueError(f"it refers to {module}.{name}, and only NumPy arrays are read")
        return allowed[path]


def read_params(path: Path) -> dict[str, np.ndarray]:
    """The named arrays of an agent.pkl."""
    limits.check_bytes(path, limits.MAX_PICKLE_BYTES)
    with open(path, "rb") as file:
        try:
            limits.check_pickle(file)
            file.seek(0)
            saved = _ArrayUnpickler(file).load()
        except Exception as error:  # a damaged pickle can raise nearly anything
            reason = str(error) or type(error).__name__
            raise ValueError(f"{path} is damaged, or not a checkpoint: {reason}.") from None
    params = saved.get("params") if isinstance(saved, dict) else None
    if not isinstance(params, dict) or not params:
        raise ValueError(f"{path} is not a DreamerV3 checkpoint: it has no `params` dict.")
    arrays = {}
    for name, array in params.items():
        value = array.value if isinstance(array, _Array) else None
        if not isinstance(name, str) or not isinstance(value, np.ndarray):
            raise ValueError(f"{path} is damaged: the entry {name!r} is not a named array.")
        arrays[name] = value
    return arrays
