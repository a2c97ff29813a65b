"""The one walk over nested dicts and tuples.

It is a plain function of the module, so that `torch.compile` can trace it. A recursive closure
would also be a reference cycle, which keeps whole batches alive until the collector runs.
"""

from collections.abc import Callable, Mapping

MAX_DEPTH = 64

Name = str | int
Path = tuple[Name, ...]
Branch = Mapping[Name, object] | tuple[object, ...]
Children = Callable[[Path, object], Branch | None]


def key(path: Path) -> str:
    """The names on a path, joined: "arm/joints". The root has the key ""."""
    return "/".join([str(name) for name in path])


def containers(path: Path, node: object) -> Branch | None:
    """The usual `children`: mappings, tuples and lists are branches, and all else is a leaf."""
    if isinstance(node, tuple | list):
        return tuple(node)
    return node if isinstance(node, Mapping) else None


def map_leaves(
    visit: Callable[[Path, object], object],
    tree: object,
    children: Children = containers,
    finish: Callable[[Branch, Branch], object] | None = None,
    path: Path = (),
) -> object:
    """Plain dicts and tuples, nested as `tree` is, of `visit(path, leaf)`.

    Args:
        children: Gives what a node holds, or None for a leaf.
        finish: Is given each branch and its mapped copy, and returns what takes its place.

    >>> map_leaves(lambda path, x: f"{key(path)}={x}", {"a": [1, 2]})
    {'a': ('a/0=1', 'a/1=2')}
    """
    branch = children(path, tree)
    if branch is None:
        return visit(path, tree)
    if len(path) >= MAX_DEPTH:
        raise ValueError(
            f"{key(path[:4])}/... is nested more than {MAX_DEPTH} levels deep, which is the limit. "
            "Flatten it, and check that it does not hold itself."
        )
    named = enumerate(branch) if isinstance(branch, tuple) else branch.items()
    mapped = {k: map_leaves(visit, child, children, finish, (*path, k)) for k, child in named}
    built = tuple(mapped.values()) if isinstance(branch, tuple) else mapped
    return built if finish is None else finish(branch, built)


def leaves(tree: object, children: Children = containers) -> list[tuple[Path, object]]:
    """Every leaf with its path, in the order of nesting.

    >>> leaves({"b": 1, "a": (2,)})
    [(('b',), 1), (('a', 0), 2)]
    """
    found: list[tuple[Path, object]] = []
    map_leaves(lambda path, leaf: found.append((path, leaf)), tree, children)
    return found
