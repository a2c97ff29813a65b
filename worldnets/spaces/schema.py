"""A whole space: named leaves, and the nesting that holds them."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from worldnets._base import trees
from worldnets.spaces import nesting
from worldnets.spaces.codes import refuse_codes
from worldnets.spaces.infer import infer_spec
from worldnets.spaces.specs import Discrete, Image, Spec, Vector
from worldnets.spaces.values import Device, as_tensor, check_value, common_lead, torch_dtype

MAX_ENTRIES = 100_000
_SPECS = {spec.__name__: spec for spec in (Image, Vector, Discrete)}


def _without_absent(whole: trees.Branch, built: trees.Branch) -> trees.Branch:
    """Drop the entries of a dict that are None, or are dicts that have lost all their keys."""
    if isinstance(whole, tuple) or isinstance(built, tuple):
        return built
    return {
        name: value
        for name, value in built.items()
        if value is not None and not (isinstance(whole[name], dict) and whole[name] and not value)
    }


def _spec_to_json(spec: Spec) -> dict[str, object]:
    fields = dataclasses.asdict(spec)
    if isinstance(spec, Vector):
        if (spec.mean, spec.std) == ((0.0,), (1.0,)):
            del fields["mean"], fields["std"]
        for bound in ("low", "high"):
            fields[bound] = [x if x - x == 0 else str(x) for x in fields[bound]]
    lists = {k: list(v) if isinstance(v, tuple) else v for k, v in fields.items()}
    return {"kind": type(spec).__name__, **lists}


def _spec_from_json(_: trees.Path, node: object) -> Spec:
    fields = dict(node) if isinstance(node, Mapping) else {}
    return _SPECS[fields.pop("kind")](**fields)


class Checked(NamedTuple):
    """What `Schema.tensors` gives. Passed to it again, it is not checked again."""

    leaves: dict[str, Tensor]
    lead: tuple[int, ...]


class Schema:
    """A space, resolved into sorted, named leaves.

    Nested keys are joined by "/", tuple items are numbered, and a bare space has the key "".
    A Schema is itself accepted wherever a space is.

    Args:
        space: A Gymnasium space, a spec, a Schema, or nested dicts and tuples of them.
        name: What errors call the whole, such as "obs".
        overrides: Specs by key, used in place of the inferred ones.
        images: Whether a Box may be taken for an image. Actions pass False.

    >>> schema = Schema({"arm": {"joints": Vector((7,))}, "tool": Discrete(4)})
    >>> list(schema.leaves)
    ['arm/joints', 'tool']
    >>> schema.unflatten({"arm/joints": 1, "tool": 2})
    {'arm': {'joints': 1}, 'tool': 2}
    """

    def __init__(
        self,
        space: object,
        name: str = "obs",
        *,
        overrides: Mapping[str, Spec] | None = None,
        images: bool = True,
    ) -> None:
        self.name = name
        leaves: dict[str, Spec] = {}
        overrides, entries = overrides or {}, itertools.count()

        def children(path: trees.Path, node: object) -> trees.Branch | None:
            if next(entries) > MAX_ENTRIES:
                raise ValueError(
                    f"The {name} space has more than {MAX_ENTRIES:,} entries, which is the limit. "
                    "Join them into arrays."
                )
            branch = nesting.space_children(path, _unwrapped(node))
            return self._sorted(branch, path) if isinstance(branch, Mapping) else branch

        def resolve(path: trees.Path, leaf: object) -> str:
            key = trees.key(path)
            if key in leaves:
                raise ValueError(f"Two entries are both called {self.label(key)}; rename one.")
            leaves[key] = self._leaf(_unwrapped(leaf), key, overrides.get(key), images)
            return key

        self._tree = trees.map_leaves(resolve, space, children)  # each leaf is its own key
        self.leaves = dict(sorted(leaves.items()))
        if not leaves:
            raise ValueError(f"The {name} space is empty; it needs at least one key.")
        self.require(overrides, "overrides")
        self._find_routes()

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._find_routes()  # a release's pickle has none

    def _find_routes(self) -> None:
        """Note the branches on the way to each leaf, which spares `flatten` a walk."""
        branches: dict[trees.Path, trees.Branch] = {}

        def note(path: trees.Path, node: object) -> trees.Branch | None:
            branch = trees.containers(path, node)
            return None if branch is None else branches.setdefault(path, branch)

        paths = {key: path for path, key in trees.leaves(self._tree, note)}
        self._routes = {
            key: [(paths[key][:i], branches[paths[key][:i]], k) for i, k in enumerate(paths[key])]
            for key in self.leaves
        }

    def _sorted(self, branch: Mapping[trees.Name, object], path: trees.Path) -> trees.Branch:
        for name in branch:
            if not isinstance(name, str | int) or name == "":
                raise ValueError(
                    f"Keys of {self.label(trees.key(path))} must be non-empty strings or "
                    f"integers; rename {name!r}."
                )
        return {name: branch[name] for name in sorted(branch, key=str)}

    def _leaf(self, space: object, key: str, override: object, images: bool) -> Spec:
        if override is None:
            if isinstance(space, Spec):
                return space
            return infer_spec(space, key, self.label(key), images)
        shape = getattr(space, "shape", None)
        if not isinstance(override, Spec) or (shape is not None and override.shape != tuple(shape)):
            raise ValueError(
                f"The override of {self.label(key)} must be an Image, Vector or Discrete from "
                f"wn.spaces with shape {shape}; got {override!r}."
            )
        return override

    def only(self, keys: Collection[str]) -> "Schema":
        """The space of some keys, without their nesting; or itself, if they are all of them."""
        kept = {key: spec for key, spec in self.leaves.items() if key in keys}
        return self if len(kept) == len(self.leaves) else Schema(kept, self.name)

    def label(self, key: str) -> str:
        """The leaf's name in errors and losses: "obs/arm/joints", or "obs" for a bare space."""
        return f"{self.name}/{key}" if key else self.name

    def require(self, keys: Collection[str], argument: str) -> None:
        """Raise unless all `keys`, which came in `argument`, are leaves."""
        if isinstance(keys, str):
            raise ValueError(f"`{argument}` takes a list of keys; write [{keys!r}].")
        unknown = [key for key in keys if key not in self.leaves]
        if unknown:
            raise ValueError(
                f"`{argument}` names {unknown}, but the {self.name} keys are {list(self.leaves)}. "
                "Join nested keys with '/'."
            )

    def flatten(self, value: Any, *, partial: bool = False) -> dict[str, Any]:
        """The leaves of `value` by key. Extra entries are ignored.

        Missing ones (absent, or None) are an error unless `partial`.
        """
        found = {}
        for key, route in self._routes.items():
            node = value
            for path, branch, name in route:
                if node is None:
                    break
                if isinstance(branch, dict):
                    if not hasattr(node, "keys"):
                        raise self._misfit(path, f"a dict with the keys {list(branch)}", node)
                    node = node[name] if name in node else None  # noqa: SIM401 (not only dicts)
                elif isinstance(node, tuple | list) and len(node) == len(branch):
                    node = node[int(name)]
                else:
                    raise self._misfit(path, f"a tuple of {len(branch)} items", node)
            if node is not None:
                found[key] = node
        if len(found) < len(self.leaves) and not partial:
            missing = [self.label(key) for key in self.leaves if key not in found]
            raise ValueError(f"Missing {missing}; pass every key of the {self.name} space.")
        return found

    def keys_of(self, value: object) -> list[str]:
        """The keys that `value` has, whether or not they are the space's."""
        branches = {path for route in self._routes.values() for path, _, _ in route}

        def children(path: trees.Path, node: object) -> trees.Branch | None:
            return trees.containers(path, node) if path in branches else None

        return [trees.key(path) for path, x in trees.leaves(value, children) if x is not None]

    def _misfit(self, path: trees.Path, wanted: str, node: object) -> ValueError:
        size = f" of {len(node)}" if isinstance(node, tuple | list) else ""
        return ValueError(
            f"{self.label(trees.key(path))} must be {wanted}, like its space; got "
            f"{type(node).__name__}{size}."
        )

    def unflatten(self, leaves: Mapping[str, object]) -> Any:
        """Nest values by key as the space is nested.

        An absent key is left out of a dict, and is None in a tuple.
        """
        if isinstance(self._tree, str):  # a bare space
            return leaves.get(self._tree)
        return trees.map_leaves(
            lambda _, key: leaves.get(str(key)), self._tree, finish=_without_absent
        )

    def tensors(self, value: object, device: Device = None, *, partial: bool = False) -> Checked:
        """Flatten, convert and check `value`; return its leaves and their leading dimensions."""
        if isinstance(value, Checked):
            return Checked({key: value.leaves[key] for key in self.leaves}, value.lead)
        leaves, leads = {}, {}
        for key, leaf in self.flatten(value, partial=partial).items():
            label, spec = self.label(key), self.leaves[key]
            given = as_tensor(leaf, None, label)
            leads[label] = check_value(spec, given, label)
            if isinstance(spec, Image):
                refuse_codes(key, label, spec, given)
            leaves[key] = as_tensor(given, device)
        if not leaves:
            raise ValueError(f"Expected at least one of the {self.name} keys {list(self.leaves)}.")
        return Checked(leaves, common_lead(leads))

    def example(self, *lead: int, device: Device = None) -> Any:
        """A valid value with these leading dimensions: zeros, or each first discrete choice."""
        leaves = {}
        for key, spec in self.leaves.items():
            value = torch.zeros((*lead, *spec.shape), dtype=torch_dtype(spec), device=device)
            if isinstance(spec, Discrete) and any(spec.start):
                start = torch.tensor(spec.start, device=device)
                value.copy_(start.reshape(spec.shape if len(start) > 1 else ()))
            leaves[key] = value
        return self.unflatten(leaves)

    def to_json(self) -> Any:
        """Plain lists and dicts that `from_json` reads back. Infinite bounds become strings."""
        return trees.map_leaves(
            lambda _, key: _spec_to_json(self.leaves[str(key)]),
            self._tree,
            finish=nesting.json_branch,
        )

    @classmethod
    def from_json(cls, data: object, name: str = "obs") -> "Schema":
        """The inverse of `to_json`. Anything else is a ValueError."""
        try:
            return cls(trees.map_leaves(_spec_from_json, data, nesting.json_children), name)
        except (KeyError, TypeError, OverflowError) as error:
            raise ValueError(f"Not a description of the {name} space: {error!r}.") from None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Schema):
            return NotImplemented
        return self._tree == other._tree and self.leaves == other.leaves

    def __hash__(self) -> int:
        return hash(tuple(self.leaves.items()))

    def __repr__(self) -> str:
        return f"Schema({self.unflatten(self.leaves)!r})"


def _unwrapped(space: object) -> object:
    return space.unflatten(space.leaves) if isinstance(space, Schema) else space


def listed_leaves(space: object) -> list[tuple[str, object]]:
    """Keys and leaves in the order in which `space` lists them, where `Schema.leaves` sorts."""
    found = trees.leaves(space, lambda path, node: nesting.space_children(path, _unwrapped(node)))
    return [(trees.key(path), _unwrapped(leaf)) for path, leaf in found]
