"""Modules that describe themselves in JSON, so that a file can build them again."""

import dataclasses
import inspect
import json
from typing import Any, ClassVar

from typing_extensions import Self

from worldnets.layers.base import Composite
from worldnets.settings import Settings
from worldnets.spaces import Schema

Description = dict[str, Any]

KINDS: dict[str, type["Saveable"]] = {}
SPACES = {"obs_space": "obs", "action_space": "action"}
OPAQUE = "<your own>"


class Saveable(Composite):
    """What `wn.save` takes. A subclass is built again from the keywords that it was given.

    Attributes:
        kind: The name under which a file finds the class. A subclass of a class that has one
            keeps it, and is loaded with `into=`.
        arguments: Those keywords, but for the spaces.
    """

    kind: ClassVar[str] = ""
    _config_class: ClassVar[type[Settings] | None] = None  # of `config`, in place of `arguments`
    _saved_parts: ClassVar[
        tuple[str, ...]
    ] = ()  # attributes and keywords that are saveable themselves
    _editable: ClassVar[tuple[str, ...]] = ()  # keywords that are attributes, and may be annealed
    arguments: dict[str, Any]

    def __init_subclass__(cls, abstract: bool = False) -> None:
        if not (abstract or cls.kind):
            is_ours = cls.__module__.startswith("worldnets.")
            cls.kind = cls.__name__ if is_ours else f"{cls.__module__}.{cls.__qualname__}"
            KINDS[cls.kind] = cls

    def __new__(cls, *args: object, **keywords: object) -> Self:
        self = super().__new__(cls)
        names = list(inspect.signature(cls.__init__).parameters)[1:]
        given = dict(zip(names, args, strict=False)) | keywords
        kept = {name: x for name, x in given.items() if name not in (*SPACES, *cls._saved_parts)}
        vars(self)["arguments"] = {name: _as_json(x) for name, x in kept.items()}
        return self

    def describe(self) -> Description:
        """What `rebuild` needs. Overrides are part of the resolved spaces."""
        spaces = {name: getattr(self, name).to_json() for name in SPACES if hasattr(self, name)}
        parts = {name: describe(getattr(self, name)) for name in self._saved_parts}
        return {"kind": self.kind, "config": self._settings(), **spaces, **parts}

    def _settings(self) -> dict[str, Any]:
        if self._config_class is not None:
            return dataclasses.asdict(vars(self)["config"])
        now = self.arguments | {name: getattr(self, name) for name in self._editable}
        return {name: _as_json(x) for name, x in now.items()}

    @classmethod
    def upgraded(cls, description: Description) -> Description:
        """A description that any release wrote, as this one would write it."""
        return description

    def adopt(self, description: Description) -> None:
        """After `load(path, into=self)`: take the file's settings that go with its weights."""
        for name in self._saved_parts:
            if isinstance(part := getattr(self, name), Saveable):
                part.adopt(description[name])

    @classmethod
    def rebuild(cls, description: Description, **more: object) -> Self:
        """The described module, with new weights."""
        config = description["config"]
        if opaque := [name for name, value in config.items() if value == OPAQUE]:
            raise ValueError(f"`{opaque[0]}` is an object of your own")
        taken = inspect.signature(cls.__init__).parameters
        keywords = {"config": cls._config_class(**config)} if cls._config_class else dict(config)
        keywords |= {name: x for name, x in spaces_of(description).items() if name in taken}
        keywords |= {name: rebuild(description[name]) for name in cls._saved_parts}
        return cls(**keywords, **more)


def describe(module: object) -> Description:
    """Of a module that may be anyone's."""
    return module.describe() if isinstance(module, Saveable) else {"kind": OPAQUE, "config": {}}


def rebuild(description: Description) -> Saveable:
    """The described module. Only classes that are defined already can be found."""
    if description["kind"] not in KINDS:
        raise ValueError(
            f"The kind {description['kind']!r} is unknown; if it is yours, define or import its "
            "class first, or pass into=model"
        )
    return KINDS[description["kind"]].rebuild(description)


def upgraded(description: Description) -> Description:
    """`Saveable.upgraded`, of the module and of its parts."""
    kind = KINDS.get(description["kind"], Saveable)
    return kind.upgraded(description) | {
        name: upgraded(description[name]) for name in kind._saved_parts
    }


def spaces_of(description: Description) -> dict[str, Any]:
    """The described spaces by keyword, as specs."""
    found = {k: Schema.from_json(description[k], SPACES[k]) for k in SPACES if k in description}
    return {name: space.unflatten(space.leaves) for name, space in found.items()}


def _as_json(value: object) -> object:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return OPAQUE
    return value
