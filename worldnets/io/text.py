"""Reading a text file of limited size."""

import codecs
import os

from worldnets._files import PathLike, user_path

_ENCODINGS = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def _read_bytes(path: PathLike, max_bytes: int) -> bytearray:
    data = bytearray()
    with open(user_path(path), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        while size <= max_bytes and (chunk := file.read(2**20)):
            data += chunk
            size = max(size, len(data))  # a pipe has no size beforehand
    if size > max_bytes:
        raise ValueError(
            f"{path} has at least {size:,} bytes, over the limit of {max_bytes:,}. Raise "
            "`max_bytes` to load it."
        )
    return data


def read_text(path: PathLike, max_bytes: int, encoding: str | None = None) -> str:
    """The text in `encoding`, which is by default found among UTF-8, 16, 32 and Windows-1252."""
    import chardet

    data = _read_bytes(path, max_bytes).removeprefix(codecs.BOM_UTF8)
    sample = data.rstrip(b"\x1a") * (1 + 10 // (len(data) or 1))  # chardet needs ten bytes
    name = encoding or chardet.detect(
        sample, include_encodings=_ENCODINGS, max_bytes=len(sample) or 1
    ).get("encoding")
    if name is None:
        raise ValueError(
            f"{path} is not a text file in a known encoding. If it is a workbook, export it as "
            "CSV; if it is text, pass `encoding=`."
        )
    try:
        # Headings in another code page may use the five bytes that Windows-1252 leaves out.
        text = data.decode(name, "replace" if name == "Windows-1252" else "strict")
    except LookupError:
        raise ValueError(f"`encoding` must name one, such as 'cp1251'; got {name!r}.") from None
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not whole {name.lower()} text: {error}. If it is in another encoding, pass "
            "that as `encoding=`."
        ) from None
    return text.lstrip("\ufeff").rstrip("\x1a")
