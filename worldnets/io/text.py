"""Reading a text file of limited size and unknown encoding."""

import codecs
import os

from worldnets._files import PathLike, user_path


def read_text(path: PathLike, max_bytes: int) -> str:
    """Decode UTF-8, UTF-16, UTF-32 with its byte-order mark, or else Windows-1252."""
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
    head, encoding = data[:4096], "utf-8"
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif head.count(0) > len(head) / 4:  # UTF-16 without a mark: digits have one zero byte each
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8":
            raise ValueError(f"{path} is not whole {encoding} text: {error}.") from None
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", "replace")
    if "\0" in text:
        raise ValueError(f"{path} is not a text file. If it is a workbook, export it as CSV.")
    return text.lstrip("\ufeff").rstrip("\x1a")
