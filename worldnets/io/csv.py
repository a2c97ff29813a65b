"""Tensors as CSV files: written exactly, and read as people and spreadsheets save them."""

import csv
import io
import re
from array import array
from collections.abc import Iterator

import torch
from torch import Tensor

from worldnets._base.files import PathLike, atomic_path, refuse_pointer, user_path
from worldnets.io.csv_cells import NUMBER, WORD, is_heading, is_number, limits, parse, plain_digits
from worldnets.spaces.values import as_tensor

__all__ = ["load_csv", "save_csv"]

MAX_BYTES = 256 * 2**20

_ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"

Rows = Iterator[tuple[int, list[str]]]

_NOT_PLAIN = re.compile(r"[^0-9eE+\-.]")
_HOLDS_A_NUMBER = re.compile(r"[^#\d\s]+ [+-]?[\d.,]+$|[\d.,+-]+ ?[^\d\s.,+-]+$")
_ONE_DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+(?:[eE][+-]?[0-9]+)?")
_LIKE_A_FRACTION = re.compile(r"^-0,|,0[0-9]|,[0-9]{15}|[eE]")


def save_csv(tensor: object, path: PathLike) -> None:
    """Write a 2-D tensor, or a 1-D one as a single row, atomically and with every digit."""
    tensor = as_tensor(tensor, "cpu", "`tensor`").detach().to_dense()
    if tensor.dim() not in (1, 2) or not tensor.numel() or tensor.is_complex():
        raise ValueError(
            f"A CSV file holds a real 1-D or 2-D tensor that is not empty; got {tensor.dtype} "
            f"{tuple(tensor.shape)} for {path}. Reshape it, or save it with safetensors."
        )
    rows = torch.atleast_2d(tensor.byte() if tensor.dtype == torch.bool else tensor)
    with atomic_path(path) as temporary, open(temporary, "w", encoding="ascii", newline="") as file:
        for block in rows.split(256):
            csv.writer(file, lineterminator="\n").writerows(block.tolist())


def load_csv(
    path: PathLike,
    dtype: torch.dtype = torch.float32,
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    skip_rows: int | None = None,
    max_bytes: int = MAX_BYTES,
    encoding: str | None = None,
) -> Tensor:
    """Read a table of numbers as a 2-D tensor. Blank rows are skipped.

    The options are found from the file. Cells may lie between commas, semicolons, tabs, bars or
    spaces, with decimal points or commas and thousands marks. Last columns that have neither a name
    nor a value are skipped. A ragged row, an empty cell or a value that `dtype` cannot hold is a
    ValueError that names the line, and so are these ambiguous forms:

    | In the file | Settle it with |
    |---|---|
    | `2,500` between tabs or in quotes, or `2.500` between semicolons, alone | `decimal` |
    | Every row like `1,5`, and one like `0,05` or `-0,5` | `decimal` or `delimiter` |
    | A first row `0,1,2` above decimals; a heading with a number; a row of dashes | `skip_rows` |
    | `(1.5)` or `1.5-` | A minus sign in front |

    Without such a sign, rows like `1,5` are two columns. A cell holds at most 131,072 characters.
    Time and memory grow linearly with the file.

    Args:
        path: A text file.
        dtype: Give the saved tensor's own for an exact round trip.
        delimiter: One character; " " stands for any run of spaces.
        decimal: "." or ",".
        skip_rows: The number of lines above the data. By default, rows of text there are skipped.
        max_bytes: A larger file is refused before it is read. The default is 256 MiB.
        encoding: Needed only for text other than UTF-8, UTF-16, UTF-32 and Windows-1252.
    """
    if not isinstance(dtype, torch.dtype) or dtype.is_complex:
        raise TypeError(f"`dtype` must be a real torch dtype such as torch.float64, got {dtype!r}.")
    if decimal not in (None, ".", ","):
        raise ValueError(f"`decimal` must be '.' or ',', got {decimal!r}.")
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ValueError(f"`delimiter` must be one character, such as ';'; got {delimiter!r}.")
    if skip_rows is not None and skip_rows < 0:
        raise ValueError(f"`skip_rows` counts lines, so it cannot be {skip_rows}.")
    text = plain_digits(_read_text(path, max_bytes, encoding))
    table = _Table(path, text, skip_rows, delimiter, decimal)
    if dtype.is_floating_point and delimiter is None and decimal is None:
        table.refuse_split_fractions()
    if skip_rows is None:
        table.refuse_numbered_header()
    return table.read(dtype)


def _read_text(path: PathLike, max_bytes: int, encoding: str | None) -> str:
    import chardet

    refuse_pointer(file := user_path(path))
    with open(file, "rb") as stream:
        if file.stat().st_size > max_bytes or len(data := stream.read(max_bytes + 1)) > max_bytes:
            raise ValueError(f"{path} is over the limit of {max_bytes:,} bytes. Raise `max_bytes`.")
    name = (
        encoding
        or chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=max_bytes)["encoding"]
    )
    try:
        return data.decode(
            str(name), "replace"
        )  # which matters only in a cell, and is refused there
    except LookupError:
        raise ValueError(
            f"{path} is not text in the encoding {name!r}. If it is a workbook, export it as CSV; "
            "if it is text, pass its `encoding`."
        ) from None


class _Table:
    """The text of a file, with its delimiter and decimal mark settled."""

    def __init__(
        self, path: PathLike, text: str, skip: int | None, delimiter: str | None, mark: str | None
    ) -> None:
        self.path, self.text, self.skip = path, text, skip
        self.delimiter = delimiter or self._find_delimiter(mark)
        self.mark = mark or self._find_mark()

    def _error(self, line: int, cause: str) -> ValueError:
        return ValueError(f"{self.path}, line {line}: {cause}")

    def _lines(self) -> Iterator[str]:
        """The lines, with the skipped ones and Markdown's code fences blank."""
        for index, line in enumerate(io.StringIO(self.text, newline=None)):
            yield "\n" if index < (self.skip or 0) or line.startswith("```") else line

    def _find_delimiter(self, mark: str | None) -> str:
        sample = ""
        for line in self._lines():
            if re.search("[0-9]", line) or WORD.search(line):
                sample = line
                if not re.search(r"[^\W\deE]|#", WORD.sub("", line)):
                    break
        sample = re.sub(r'"[^"]*"', "0", sample).strip(" \n")
        for pattern, delimiter in (
            (";", ";"),
            (r"\|", "|"),
            (r",\s", ","),
            (r"\t", "\t"),
            (r"[^\s,] +[^\s,]", " "),
        ):
            if re.search(pattern, sample):
                return delimiter
        return ";" if mark == "," else ","

    def _rows(self) -> Rows:
        """The line number and the cells of each row of data, all equally many."""
        lines, raw = self._lines(), ""
        feed = (raw := line.strip() if self.delimiter == " " else line for line in lines)
        reader = csv.reader(feed, delimiter=self.delimiter, skipinitialspace=True)
        above, end, first = self.skip is None, 0, 0
        heading: tuple[int, list[str]] = 0, []
        try:
            for row in reader:
                start, end, cells = end + 1, reader.line_num, [cell.strip() for cell in row]
                if not any(cells) and raw.strip() != '""':  # which is a lone empty cell
                    continue
                if above and end > start and self._swallows(cells):
                    raise self._error(start, "a quotation mark is not closed; remove it.")
                if above and is_heading(cells):
                    heading = end, cells
                    continue
                if not first:
                    above, first, width = False, start, self._width(cells, *heading)
                    count = len(cells)
                if len(cells) != count:
                    raise self._error(
                        start,
                        f"this row has {len(cells)} cells, but line {first} has {count}. Rows must "
                        f"be equally long; the delimiter was taken to be {self.delimiter!r}. If "
                        f"line {first} is a heading, pass skip_rows={first}.",
                    )
                if width < count and any(cells[width:]):
                    raise self._error(
                        first,
                        f"column {width + 1} is empty, but line {start} goes on. Fill it in, with "
                        "nan for a missing value.",
                    )
                yield start, cells[:width]
        except csv.Error as error:
            raise self._error(end + 1, f"{error}. Is a quotation mark left open?") from None

    def _width(self, cells: list[str], line: int, heading: list[str]) -> int:
        """The columns of the first row of data, less the unnamed empty ones at its end."""
        named = heading if len(heading) == len(cells) else cells
        filled = [i for i, pair in enumerate(zip(cells, named, strict=True), 1) if any(pair)]
        width, text = max(filled, default=1), " ".join(heading).strip()
        if width == 1 and _HOLDS_A_NUMBER.match(text):
            raise self._error(
                line,
                f"{text[:40]!r} may be a heading or a mistyped value. Correct it, or pass "
                f"skip_rows={line}.",
            )
        return width

    def _swallows(self, cells: list[str]) -> bool:
        """Whether a heading that spans lines holds a row of numbers."""
        inner = (line for cell in cells for line in cell.split("\n")[1:] if line.strip())
        return any(all(is_number(x.strip()) for x in line.split(self.delimiter)) for line in inner)

    def _find_mark(self) -> str:
        usual, other = ",." if self.delimiter == ";" else ".,"
        doubtful = None
        for line, cells in self._rows():
            for cell in cells:
                if "." not in cell and "," not in cell:
                    continue
                fits = [mark for mark, pattern in NUMBER.items() if pattern.fullmatch(cell)]
                if len(fits) == 1:
                    return fits[0]
                if fits and other in cell:
                    doubtful = doubtful or (line, cell)
        if doubtful:
            raise self._error(
                doubtful[0],
                f"{doubtful[1]!r} is ambiguous, as {other!r} may mark decimals or thousands. Pass "
                "decimal='.' or decimal=','.",
            )
        return usual

    def refuse_split_fractions(self) -> None:
        """One column with decimal commas looks like two columns of integers."""
        doubtful = None
        for line, cells in self._rows() if self.delimiter == "," else ():
            row = ",".join(cells)
            if len(cells) != 2 or not _ONE_DECIMAL_COMMA.fullmatch(row):
                return
            if not doubtful and _LIKE_A_FRACTION.search(row):
                doubtful = line, row
        if doubtful:
            raise self._error(
                doubtful[0],
                f"{doubtful[1][:40]!r} is ambiguous. Pass decimal=',' if it is one number with a "
                "decimal comma, or delimiter=',' if it is two.",
            )

    def refuse_numbered_header(self) -> None:
        """pandas names columns 0, 1, 2, which would pass for a row of data."""
        rows = self._rows()
        line, cells = next(rows, (0, []))
        numbered = len(cells) > 1 and all(cell == str(i) for i, cell in enumerate(cells))
        if numbered and any(all(self.mark in cell for cell in row) for _, row in rows):
            raise self._error(
                line,
                f"0, 1, ... above rows of decimals is ambiguous. Pass skip_rows={line} if it is a "
                f"header, or skip_rows={line - 1} if it is data.",
            )

    def read(self, dtype: torch.dtype) -> Tensor:
        """All rows, `(rows, columns)`."""
        floating = dtype.is_floating_point
        low, high = limits(dtype)
        code, stored = ("q", torch.int64) if low else ("Q", torch.uint64)
        values: array[float] = array("d" if floating else code)
        first, width = 0, 0
        for line, cells in self._rows():
            first, width = first or line, len(cells)
            if self.mark == "." and not _NOT_PLAIN.search("".join(cells)):
                try:
                    row = list(map(float if floating else int, cells))
                    if low <= min(row) and max(row) <= high:
                        values.extend(row)
                        continue
                except ValueError:
                    pass  # the careful reading below names the cell
            for column, cell in enumerate(cells, 1):
                try:
                    values.append(parse(cell, self.mark, dtype, low, high))
                except ValueError as error:
                    hint = f" If it is a heading, pass skip_rows={line}." if line == first else ""
                    raise self._error(line, f"column {column} {error}{hint}") from None
        if not values:
            skipped = self.skip is None and self.text.strip()
            hint = " Its text was taken for a heading; pass skip_rows=0 to see the first bad cell."
            raise ValueError(f"{self.path} holds no rows of numbers.{hint if skipped else ''}")
        flat = torch.frombuffer(values, dtype=torch.float64 if floating else stored)
        return flat.to(dtype, copy=True).view(-1, width)
