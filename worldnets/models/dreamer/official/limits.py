"""Refuse a run's file whose structure would cost far more time or memory than its size suggests.

Both formats can refer to a value many times over, so sizes count each reference in full.
"""

import pickletools
from pathlib import Path
from typing import IO, NamedTuple

MAX_TEXT_BYTES = 2**20
MAX_PICKLE_BYTES = 64 * 2**30
MAX_VALUES = 1_000_000
MAX_DEPTH = 64


def _check(values: int = 0, depth: int = 0) -> None:
    if values > MAX_VALUES or depth > MAX_DEPTH:
        raise ValueError(f"it is over the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels")


class _Extent(NamedTuple):
    values: int = 1
    depth: int = 0

    def holding(self, items: list["_Extent"]) -> "_Extent":
        values = self.values + sum(item.values for item in items)
        depth = max([self.depth, *(item.depth + 1 for item in items)])
        _check(values, depth)
        return _Extent(values, depth)


def check_bytes(path: Path, limit: int) -> None:
    if (size := path.stat().st_size) > limit:
        raise ValueError(f"{path} has {size:,} bytes, over the limit of {limit:,}. Is it a run's?")


def check_yaml(text: bytes) -> None:
    import yaml

    anchors: dict[str | None, _Extent] = {}
    stack: list[tuple[str | None, _Extent]] = [(None, _Extent())]
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            _check(depth=len(stack))
            stack.append((event.anchor, _Extent()))
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, item = stack.pop()
            anchors[anchor] = item
        elif isinstance(event, yaml.AliasEvent):
            item = anchors.get(event.anchor, _Extent())
        else:
            item = _Extent()
        stack[-1] = stack[-1][0], stack[-1][1].holding([item])


def check_pickle(file: IO[bytes]) -> None:
    """Follow the pickle's stack with the extent of each value, in place of the value."""
    stacks: list[list[_Extent]] = [[]]  # one more for each open mark
    memo: dict[object, _Extent] = {}
    for count, (code, argument, _) in enumerate(pickletools.genops(file)):
        # The unpickler makes room for every place in its memo, up to the highest.
        place = argument if code.name.endswith("PUT") and isinstance(argument, int) else 0
        _check(values=max(count, place))
        if code.name == "MARK":
            stacks.append([])
        elif code.name == "MEMOIZE" or code.name.endswith("PUT"):
            memo[len(memo) if code.name == "MEMOIZE" else place] = stacks[-1][-1]
        elif code.name.endswith("GET"):
            stacks[-1].append(memo[argument])
        else:
            before = code.stack_before
            marked = pickletools.markobject in before
            items = stacks.pop() if marked else []
            below = before.index(pickletools.markobject) if marked else len(before)
            items += [stacks[-1].pop() for _ in range(below)]
            grows = code.name.startswith(("APPEND", "SETITEM", "ADDITEMS", "BUILD", "DUP"))
            built = (items.pop() if grows else _Extent()).holding(items)
            stacks[-1] += [built] * len(code.stack_after)
