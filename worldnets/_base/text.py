"""A user's text, on its way to a terminal or into a file's name."""

import re
from collections.abc import Iterable


def printable(text: str) -> str:
    r"""`text`, with each control character spelt out.

    >>> print(printable("caméra\x1b[2J"))
    caméra\x1b[2J
    """
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def file_stems(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """A harmless stem for each name. None repeats, even where letter case does not count.

    >>> file_stems(["../a b", "_A.b", "errors"], taken=["errors"])
    ['_a_b', '_A_b-2', 'errors-2']
    """
    used, stems = set(taken), []
    for name in names:
        base = stem = re.sub(r"[^\w-]+", "_", name).encode()[-200:].decode(errors="ignore")
        count = 1
        while stem.casefold() in used:
            count += 1
            stem = f"{base}-{count}"
        used.add(stem.casefold())
        stems.append(stem)
    return stems
