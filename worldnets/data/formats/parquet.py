"""The columns of a Parquet table as arrays, read a batch at a time."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from worldnets.data import arrays
from worldnets.data.arrays import Array, Piecewise, Unread
from worldnets.data.formats import pictures
from worldnets.data.recording import blame, require

if TYPE_CHECKING:
    import pyarrow
    from pyarrow.parquet import ParquetFile

_BATCH = 4096


def open_table(path: Path) -> "ParquetFile":
    parquet = require("pyarrow.parquet", "lerobot")
    with blame(path, "Parquet table"):
        # Without a buffer, the whole of a row group's column would be read at once.
        options = {"buffer_size": 2**16, "pre_buffer": False, "page_checksum_verification": True}
        return parquet.ParquetFile(path, **options)


def _batches(table: "ParquetFile", key: str, size: int) -> Iterator["pyarrow.Array"]:
    batches = table.iter_batches(size, columns=[key], use_threads=False)
    return (batch.column(key) for batch in batches)


def _numbers(values: "pyarrow.Array", key: str) -> np.ndarray:
    """Nested lists as `(N, ...)`."""
    shape = [len(values)]
    while not values.null_count:
        values = getattr(values, "storage", values)  # of the arrays of Hugging Face's datasets
        if not hasattr(values, "value_lengths"):
            return values.to_numpy(zero_copy_only=False).reshape(shape)
        lengths = values.value_lengths().to_numpy()
        if len(np.unique(lengths)) > 1:
            break
        shape.append(int(lengths.max(initial=0)))
        values = values.flatten()
    raise ValueError(f"{key!r} has gaps, or lists of several lengths; leave it out of `obs_keys`")


def _files(values: "pyarrow.Array") -> np.ndarray:
    """The contents of each picture, or else its path."""
    return np.array([cell["bytes"] or cell["path"] for cell in values.to_pylist()], object)


class Column:
    """What a column holds, as its first cell shows. `locate` finds a picture that is a path."""

    def __init__(self, table: "ParquetFile", key: str, locate: Callable[[str], Path]) -> None:
        self._key, self._locate = key, locate
        if key not in table.schema_arrow.names or not table.metadata.num_rows:
            raise ValueError(f"it has no values of {key!r}")
        cell = next(_batches(table, key, 1))
        fields = {cell.type.field(number).name for number in range(cell.type.num_fields)}
        self._is_picture = fields == {"bytes", "path"}
        self._first = np.zeros(0)
        if self._is_picture:
            self._first = self._decode(*_files(cell))
        else:
            with suppress(ValueError):  # a column with no first value is left out
                self._first = _numbers(cell, key)

    def _decode(self, file: bytes | str) -> np.ndarray:
        return pictures.decode(self._locate(file).read_bytes() if isinstance(file, str) else file)

    def of(self, table: "ParquetFile") -> Array:
        """This column of any table of the same dataset."""
        key, first, length = self._key, self._first, table.metadata.num_rows
        if first.dtype.kind not in "biuf" or not first.size:
            return Unread("text" if first.size else "empty")

        def batches() -> Iterator[np.ndarray]:
            for values in _batches(table, key, min(_BATCH, arrays.block_steps(first.nbytes))):
                yield _files(values) if self._is_picture else _numbers(values, key)

        if not self._is_picture:
            return Piecewise((length, *first.shape[1:]), first.dtype, arrays.in_order(batches))
        files = Piecewise((length,), np.dtype(object), arrays.in_order(batches))
        return pictures.Frames(length, first, lambda step: self._decode(*files[step : step + 1]))
