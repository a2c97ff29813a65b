"""What a cell of a CSV file holds: a number in any of its usual spellings, or a heading."""

import math
import re
from decimal import Decimal, InvalidOperation

import torch

_GROUP_MARKS = " '\u2019\u00a0\u2009\u202f"
NUMBER = {  # by decimal mark; group 1 is the thousands mark
    mark: re.compile(
        rf"[+-]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}([{other}{_GROUP_MARKS}])[0-9]{{3}}(?:\1[0-9]{{3}})*)"
        rf"(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}
WORD = re.compile(r"[+-]?(?:nan|inf(?:inity)?)|true|false", re.I | re.A)
_MISSING = re.compile(r"n/?a|<na>|null|none|missing|error|#[a-z/0]+[!?]?", re.I)
_LABEL = re.compile(r"^[^\W\d]|[^\W\d]{3}")
_ACCOUNTING = re.compile(r"\([0-9.,]+\)|[0-9.,]+-")
# A typeset minus, the marks at the start and end of a file, and East Asian full-width digits.
_LOOKALIKES = {0x2212: "-", 0xFEFF: "", 0x1A: ""} | {
    ord(char) + 0xFEE0: char for char in "+-.0123456789"
}


def plain_digits(text: str) -> str:
    return text.translate(_LOOKALIKES)


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in (*NUMBER.values(), WORD))


def is_heading(cells: list[str]) -> bool:
    """Whether the row is surely text, and not a damaged first row of data."""
    filled = [cell for cell in cells if cell]
    if not filled or _MISSING.fullmatch(filled[0]):
        return False
    return filled[0].startswith("#") or (
        not any(map(is_number, filled)) and any(map(_LABEL.search, filled))
    )


def limits(dtype: torch.dtype) -> tuple[float, float]:
    """The lowest and the highest finite value."""
    if dtype == torch.bool:
        return 0, 1
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min, info.max


def parse(cell: str, mark: str, dtype: torch.dtype, low: float, high: float) -> float:
    """The cell's value. A ValueError's message continues the words "column 3"."""
    if not cell:
        raise ValueError("is empty. Fill it in, with nan for a missing value, or remove it.")
    shown = repr(cell if len(cell) <= 40 else cell[:40] + "...")
    if match := NUMBER[mark].fullmatch(cell):
        text = (cell.replace(match[1], "") if match[1] else cell).replace(",", ".")
    elif WORD.fullmatch(cell):
        text = {"true": "1", "false": "0"}.get(cell.lower(), cell)
    elif _ACCOUNTING.fullmatch(cell):
        raise ValueError(
            f"holds {shown}, whose sign is ambiguous. Write a minus in front, or none."
        )
    else:
        raise ValueError(f"holds {shown}, which is not a number with the decimal mark {mark!r}.")
    if dtype.is_floating_point:
        value = float(text)
        rounded = value if abs(value) <= high else float(torch.tensor(value, dtype=dtype))
        if math.isfinite(rounded) or not match:
            return value
    else:
        try:
            exact = Decimal(text)
            if exact.is_finite() and low <= exact <= high and exact == int(exact):
                return int(exact)
        except InvalidOperation:
            pass  # an exponent too large even for Decimal
    raise ValueError(f"holds {shown}, which does not fit {dtype}. Pass a `dtype` that holds it.")
