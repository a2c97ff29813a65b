"""The containers of config libraries, such as OmegaConf's, as Python's own."""

from collections.abc import Mapping, Sequence
from typing import Any


def plain(value: object) -> Any:
    """`value` with every mapping in it as a dict, and every sequence but a tuple as a list.

    >>> from collections import UserDict, UserList
    >>> plain(UserDict(sizes=UserList([8, (4, range(2))]), name="cnn"))
    {'sizes': [8, (4, [0, 1])], 'name': 'cnn'}
    """
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    if type(value) is tuple:
        return tuple(map(plain, value))
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | tuple):
        return [plain(item) for item in value]
    return value
