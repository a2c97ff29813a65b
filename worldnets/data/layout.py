"""The part that each array plays, as the first recording shows it and the others must too."""

import re
from collections.abc import Mapping, Sequence
from types import SimpleNamespace

import numpy as np

from worldnets._base import trees
from worldnets.data import naming
from worldnets.data.arrays import Array, Arrays, Lost, check_size, is_series, step_bytes
from worldnets.data.formats import hdf5
from worldnets.data.recording import Recording
from worldnets.data.writers import Rule
from worldnets.spaces import Discrete, Schema
from worldnets.spaces.nesting import space_children
from worldnets.spaces.specs import Spec

_LIKE_AN_ACTION = re.compile(
    r"action|command|control|torque|(?<![a-z])(act|cmd|ctrl)(?![a-z])", re.I
)


class Layout:
    """Keys of arrays, by the column of a replay that they fill.

    Attributes:
        obs, actions, extras: By column, such as "obs/image" or "prev_action".
        rewards: Likewise, with the one column "reward" or none.
        goes_on: The key of `Rule.goes_on`, if the data has it.
        step_bytes: Of each column as it is stored.
        obs_space: Of the observations as they are stored.
    """

    def __init__(
        self,
        first: Recording,
        arrays: Arrays,
        rule: Rule,
        obs_space: object,
        action_space: Schema | None,
        obs_keys: Sequence[str] | None,
        action_keys: Sequence[str] | None,
        overrides: Mapping[str, Spec] | None,
    ) -> None:
        self._first, self._first_keys = first, set(arrays)
        self._is_default = obs_space is None and obs_keys is None
        self.extras = {key: key for key in arrays if key.startswith("extras/")}
        self._chooses_actions = action_keys is None
        if action_keys is None:
            self.actions = _find_actions(arrays, rule, action_space)
        else:
            self.actions = _named_actions(arrays, action_keys, action_space)
        self.goes_on = rule.goes_on if rule.goes_on in arrays else None
        self.rewards = _find_rewards(arrays, rule)
        keys = self._candidates(arrays, rule) if obs_keys is None else list(obs_keys)
        if action_keys is None and action_space is None:
            self._refuse_lost_actions(arrays, rule, obs_keys)
        if self._is_default and first.spaces:
            obs_space = _numeric_part(first.spaces[0], arrays)
        if obs_space is None:
            keys = self._default_keys(arrays, rule) if obs_keys is None else keys
            if not keys or not set(keys) <= arrays.keys():
                raise ValueError(f"expected observations {keys or ''}, found {list(arrays)[:50]}")
            obs_space = naming.nested({key: _leaf(key, arrays[key]) for key in keys}, naming.OBS)
        self.obs_space = Schema(obs_space, "obs", overrides=overrides)
        self.obs = _locate(self.obs_space, naming.OBS, arrays, keys)
        for key in self.sources.values():
            _check_series(key, arrays[key])
        self.step_bytes = {name: step_bytes(arrays[key]) for name, key in self.sources.items()}
        self._action_forms = {key: _form(arrays[key]) for key in self.actions.values()}

    @property
    def sources(self) -> dict[str, str]:
        return self.obs | self.actions | self.rewards | self.extras

    def _candidates(self, arrays: Arrays, rule: Rule) -> list[str]:
        """The arrays that are nothing else, and so may be observations."""
        taken = {*self.actions.values(), *naming.scalar_keys(arrays).values(), *self.extras}
        free = (key for key in arrays if key not in taken and not naming.is_reserved(key))
        return [key for key in free if is_series(arrays[key]) and rule.uses(key)]

    def _refuse_lost_actions(
        self, arrays: Arrays, rule: Rule, obs_keys: Sequence[str] | None
    ) -> None:
        """An array that may hold actions is neither dropped nor taken for an observation."""
        keys = [key for key in self._candidates(arrays, rule) if key not in (obs_keys or ())]
        named = [key for key in keys if naming.is_observation(key)]
        if self.actions:
            taken = [*self.actions.values()]
            others = [
                k
                for k in arrays
                if re.fullmatch(rule.actions, k) and k not in taken and is_series(arrays[k])
            ]
            if others:
                raise ValueError(
                    f"it has {others} beside its actions. Pass action_keys={taken + others} to "
                    f"read them all, or action_keys={taken} to leave them out"
                )
        elif others := [
            key
            for key in keys
            if key not in named and not _is_frames(arrays[key])
            if set(named) - {*naming.OBS[1:]} or obs_keys or _LIKE_AN_ACTION.search(key)
        ]:
            raise ValueError(
                f"no array is called 'action', but it has {others[:20]}. Name the actions, as in "
                f"action_keys={others[:1]}, or pass action_keys=[] if there are none"
            )

    def _default_keys(self, arrays: Arrays, rule: Rule) -> list[str]:
        keys = self._candidates(arrays, rule)
        for key, array in arrays.items():
            if isinstance(array, Lost):
                raise ValueError(
                    f"it declares {key!r}, but has {array.reason}. Restore those, or pass "
                    f"obs_keys={[k for k in keys if naming.is_observation(k)]} to leave it out"
                )
        named = [key for key in arrays if naming.root(key) in naming.OBS]
        if named and not set(named) & set(keys):  # they must not give way to what lies beside
            _check_series(named[0], arrays[named[0]])
        is_hdf5 = self._first.file and self._first.file.suffix.lower() in hdf5.SUFFIXES
        if is_hdf5 and not (named or self.actions or rule.spans):  # it may hold weights, say
            raise ValueError(
                "it does not seem to hold episodes, with arrays such as 'observations' and "
                f"'actions'; found {list(arrays)[:20]}. If it does, pass `obs_keys`"
            )
        tasks = ["task_index"] if len(self._first.tasks) > 1 and "task_index" in arrays else []
        if dotted := [key for key in keys if key.startswith("observation.")]:
            return [key for key in keys if key in dotted or _is_frames(arrays[key])] + tasks
        group = [key for key in keys if key in named and key not in naming.OBS[1:]]
        if not group or rule.beside_obs == "observations":
            return keys + tasks
        others = [key for key in keys if key not in group]
        if rule.beside_obs == "state":
            others = [key for key in others if _is_frames(arrays[key])]
        if others:
            raise ValueError(
                f"it has {others} beside its observations. Pass obs_keys={group + others} to read "
                f"them all, or obs_keys={group} to leave them out"
            )
        return group

    def check_facts(self, recording: Recording) -> None:
        """Refuse a recording of another robot, rate or order of joints than the first."""
        for name, wanted in self._first.facts.items():
            found = recording.facts.get(name)
            is_read = isinstance(name, str) or name[0] in self.sources.values()
            if is_read and found is not None and wanted is not None and found != wanted:
                what = name if isinstance(name, str) else f"{name[1]} for {name[0]!r}"
                raise ValueError(
                    f"it has the {what} {found}, but {self._first.label} has {wanted}. Read them "
                    "apart, or convert one"
                )

    def length(self, arrays: Arrays, rule: Rule) -> int:
        """The observations in a recording, once its arrays have been seen to fit the first's."""
        for key in self.sources.values():
            if key not in arrays:
                raise ValueError(f"{key!r} is missing, though {self._first.label} has it")
            _check_series(key, arrays[key])
        more = [*_find_rewards(arrays, rule).values()]
        more += _find_actions(arrays, rule, None).values() if self._chooses_actions else []
        more += self._default_keys(arrays, rule) if self._is_default else []
        if more := [key for key in more if key not in self._first_keys]:
            raise ValueError(f"it has {more}, which {self._first.label} lacks. Leave one out")
        for key, form in self._action_forms.items():
            if _form(arrays[key]) != form:
                raise ValueError(
                    f"each {key!r} is {_form(arrays[key])}, but in {self._first.label} it is {form}"
                )
        first, *others = (self.obs | self.extras).values()
        if not (length := arrays[first].shape[0]):
            raise ValueError("it has no steps; leave it out")
        for key in others:
            if arrays[key].shape[0] != length:
                raise ValueError(
                    f"{key!r} has {arrays[key].shape[0]} steps, but {first!r} has {length}. If one "
                    "is not a series, name the observations with `obs_keys`"
                )
        return length


def _check_series(key: str, array: Array) -> None:
    if not is_series(array):
        found = getattr(array, "reason", f"{array.dtype} {array.shape}")
        raise ValueError(
            f"{key!r} must be numbers over time, got {found}. Store one array for each key, as "
            "'obs/<key>', or choose others with `obs_keys`"
        )
    check_size(key, array.shape, array.dtype.itemsize)


def _is_frames(array: Array) -> bool:
    return len(array.shape) > 3


def _form(array: Array) -> str:
    return f"{'floats' if array.dtype.kind == 'f' else 'integers'} of shape {array.shape[1:]}"


def _find_rewards(arrays: Arrays, rule: Rule) -> dict[str, str]:
    key = naming.scalar_keys(arrays).get("reward")
    if key is None or not rule.uses(key):
        return {}
    if any(side != 1 for side in arrays[key].shape[1:]):
        raise ValueError(f"{key!r} must hold one number per step, got {arrays[key].shape}")
    return {"reward": key}


def _find_actions(arrays: Arrays, rule: Rule, space: Schema | None) -> dict[str, str]:
    keys = naming.action_keys(arrays)
    own = [key for key in arrays if re.fullmatch(rule.actions, key) and is_series(arrays[key])]
    if space is None and set(own) > set(keys):
        return _named_actions(arrays, own, None)
    if space is None:
        return {"prev_action" + key.removeprefix(naming.root(key)): key for key in keys}
    if not keys and space == Schema(Discrete(1)):
        return {}
    return _locate(space, [*naming.ACTION, *map(naming.root, keys[:1])], arrays, keys or own)


def _named_actions(arrays: Arrays, keys: Sequence[str], space: Schema | None) -> dict[str, str]:
    if unknown := [key for key in keys if key not in arrays]:
        raise ValueError(f"`action_keys` names {unknown}, but it has {list(arrays)[:50]}")
    if space is not None and keys:
        return _locate(space, [], {key: arrays[key] for key in keys}, keys)
    return {"prev_action": keys[0]} if len(keys) == 1 else {f"prev_action/{k}": k for k in keys}


def _locate(
    space: Schema, prefixes: Sequence[str], arrays: Arrays, candidates: Sequence[str]
) -> dict[str, str]:
    """The array of each leaf, by column. A bare space takes the only candidate that fits it."""
    sources = {}
    for key, spec in space.leaves.items():
        names = [f"{prefix}/{key}" for prefix in prefixes] + [key] if key else list(prefixes)
        source = next((name for name in names if name in arrays), None)
        if source is None and not key:
            fits = [name for name in candidates if arrays[name].shape[1:] == spec.shape]
            source = fits[0] if len(fits) == 1 else None
        if source is None:
            raise ValueError(
                f"no array holds {space.label(key)}: expected one of {names}, found {list(arrays)}"
            )
        sources[space.label(key)] = source
    return sources


def _leaf(key: str, array: Array) -> object:
    """The array's own spec, or what `Schema` needs to treat it as it would a Gymnasium Box."""
    _check_series(key, array)
    low, high = (0, 255) if array.dtype == np.uint8 else (-np.inf, np.inf)
    box = SimpleNamespace(shape=array.shape[1:], dtype=array.dtype.name, low=low, high=high)
    return getattr(array, "spec", None) or box


def _numeric_part(space: object, arrays: Arrays) -> object:
    """A declared observation space, less the entries of its dicts that are text."""

    def keep(path: trees.Path, leaf: object) -> object:
        array = arrays.get(trees.key(("observations", *path)))
        return leaf if not path or (array is not None and is_series(array)) else None

    def prune(_: trees.Branch, built: trees.Branch) -> trees.Branch:
        if isinstance(built, tuple):
            return built
        return {name: part for name, part in built.items() if part is not None}

    return trees.map_leaves(keep, space, space_children, prune)
