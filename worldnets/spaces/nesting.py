"""What counts as a branch in a space, and in its JSON form."""

from collections.abc import Mapping, Sequence

from worldnets._base import trees


def space_children(path: trees.Path, space: object) -> trees.Branch | None:
    """The parts of a Gymnasium Dict or Tuple, or of a plain one."""
    if type(space).__name__ == "OneOf":  # has `spaces` too, but holds one at a time
        return None
    parts = getattr(space, "spaces", space)
    if isinstance(parts, Sequence) and not isinstance(parts, str | bytes):
        return tuple(parts)
    return parts if isinstance(parts, Mapping) else None


def json_children(path: trees.Path, node: object) -> trees.Branch | None:
    """The parts of a Dict or Tuple in what `Schema.to_json` gives."""
    if not isinstance(node, Mapping):
        raise TypeError(f"expected an object with a `kind`, got {type(node).__name__}")
    if node["kind"] == "Dict":
        return dict(node["items"])
    return tuple(node["items"]) if node["kind"] == "Tuple" else None


def json_branch(_: trees.Branch, built: trees.Branch) -> dict[str, object]:
    """The inverse of `json_children`."""
    if isinstance(built, tuple):
        return {"kind": "Tuple", "items": list(built)}
    return {"kind": "Dict", "items": [list(item) for item in built.items()]}
