"""Modules that describe themselves in JSON, so that a file can build them again."""

import dataclasses
import inspect
import json
from typing import Any, ClassVar

import numpy as np
from torch import nn
from typing_extensions import Self

from worldnets._base.containers import plain
from worldnets._base.settings import Settings
from worldnets.layers.base import Composite
from worldnets.spaces import Schema

Description = dict[str, Any]

KINDS: dict[str, type["Saveable"]] = {}
SPACES = {"obs_space": "obs", "action_space": "action"}
OPAQUE = "<your own>"


class Saveable(Composite):
    """What `wn.save` takes. A subclass is built again from the keywords that it was given.

    Attributes:
        kind: The name under which a file finds the class. A subclass of one of ours that has one
            keeps it, and is loaded with `into=`.
        arguments: Those keywords, but for the spaces.
    """

    kind: ClassVar[str] = ""
    _config_class: ClassVar[type[Settings] | None] = None  # of `config`, in place of `arguments`
    _saved_parts: ClassVar[
        tuple[str, ...]
    ] = ()  # attributes and keywords that are saveable themselves
    _editable: ClassVar[tuple[str, ...]] = ()  # keywords that are attributes, and may be annealed
    _training_settings: ClassVar[tuple[str, ...]] = ()  # which `load(into=)` lets differ
    arguments: dict[str, Any]

    def __init_subclass__(cls, abstract: bool = False) -> None:
        is_ours = cls.__module__.startswith("worldnets.")
        if not abstract and (not cls.kind or "." in cls.kind):
            cls.kind = cls.__name__ if is_ours else f"{cls.__module__}.{cls.__qualname__}"
            KINDS[cls.kind] = cls

    def __new__(cls, *args: object, **keywords: object) -> Self:
        self = super().__new__(cls)
        taken = list(inspect.signature(cls.__init__).parameters.values())[1:]
        # With the defaults, since those of a user's class may change after a file is written.
        given = {x.name: x.default for x in taken if _as_json(x.default) != OPAQUE}
        given |= dict(zip((x.name for x in taken), args, strict=False)) | keywords
        kept = {name: x for name, x in given.items() if name not in (*SPACES, *cls._saved_parts)}
        vars(self)["arguments"] = {name: _as_json(x) for name, x in kept.items()}
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module | nn.Parameter) and hasattr(type(self), name):
            raise AttributeError(
                f"`{name}` is a member of {type(self).__name__} already, which would hide this "
                f"{type(value).__name__}. Assign it to another name."
            )
        super().__setattr__(name, value)

    def describe(self) -> Description:
        """What `rebuild` needs. Overrides are part of the resolved spaces."""
        spaces = {name: getattr(self, name).to_json() for name in SPACES if hasattr(self, name)}
        parts = {name: describe(getattr(self, name)) for name in self._saved_parts}
        config = self._settings()
        tuples = [name for name, x in config.items() if isinstance(x, tuple)]
        found = {"kind": type(self).kind, "config": config, **spaces, **parts}
        return found | ({"tuples": tuples} if tuples else {})  # JSON has only lists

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
        """After loading: take the file's settings that go with its weights."""
        for name in self._saved_parts:
            if isinstance(part := getattr(self, name), Saveable):
                part.adopt(description[name])

    @classmethod
    def rebuild(cls, description: Description, **more: object) -> Self:
        """The described module, with new weights."""
        config = description["config"]
        config = config | {name: tuple(config[name]) for name in description.get("tuples", ())}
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
    value = value.item() if isinstance(value, np.generic) else plain(value)
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return OPAQUE
    return value
