"""The part that each array plays, as the first recording shows it and the others must too."""

from collections.abc import Mapping, Sequence

from worldnets.replay.reading import naming
from worldnets.replay.reading.recording import Headers, Recording, row_bytes
from worldnets.spaces import Discrete, Schema
from worldnets.spaces.specs import Spec

MAX_STEPS, MAX_STEP_BYTES = 10**9, 2**30
SPLITS = "indices"  # where the `imitation` library's joined actions are to be cut


class Layout:
    """Arrays by the column that they fill.

    Attributes:
        obs, actions, extras: By column, such as "obs/image" or "prev_action".
        scalars: The reward and the flags, by their field in `naming.SCALARS`.
        is_split: Whether `SPLITS` marks the episodes, each of which has one more observation.
        left_out: Arrays that could be observations, had there not been one called "obs".
    """

    def __init__(
        self,
        first: Recording,
        found: Headers,
        obs_space: object,
        action_space: Schema | None,
        obs_keys: Sequence[str] | None,
        overrides: Mapping[str, Spec] | None,
        extras: Sequence[str],
    ) -> None:
        self.first, self.found = first, found
        self.left_out: list[str] = []
        self.extras = {name: name for name in extras if name in found}
        self.actions = self._find_actions(action_space)
        self.scalars = naming.scalar_keys(found)
        taken = [*self.actions.values(), *self.scalars.values(), *self.extras]
        keys = naming.candidates(found, taken)
        if obs_space is None and obs_keys is None and first.spaces:
            obs_space = naming.numeric_part(first.spaces[0], found)
        if obs_space is None:
            keys = self._choose_observations(keys) if obs_keys is None else list(obs_keys)
            if not keys or any(key not in found for key in keys):
                raise ValueError(f"expected observations {keys or ''}, found {list(found)}")
            obs_space = naming.nested({key: naming.box(*found[key]) for key in keys}, naming.OBS)
        self.obs_space = Schema(obs_space, "obs", overrides=overrides)
        self.obs = naming.locate(self.obs_space, naming.OBS, found, keys)
        self.is_split = self._is_split()
        if self.is_split:  # its `terminal` is per episode, and is true for a time limit too
            self.scalars = {k: key for k, key in self.scalars.items() if k == "reward"}
            self.left_out = [key for key in self.left_out if key != SPLITS]

    def _find_actions(self, schema: Schema | None) -> dict[str, str]:
        keys = naming.action_keys(self.found)
        if schema is None:
            return {"prev_action" + key.removeprefix(naming.root(key)): key for key in keys}
        if not keys and schema == Schema(Discrete(1)):
            return {}
        prefixes = [*naming.ACTION, *map(naming.root, keys[:1])]
        return naming.locate(schema, prefixes, self.found, keys)

    def _choose_observations(self, keys: list[str]) -> list[str]:
        naming.refuse_objects(self.found)
        is_named = self.actions or any(naming.root(key) in naming.OBS for key in keys)
        if self.first.is_container and not self.first.is_episode and not is_named:
            raise ValueError(
                "it does not seem to hold episodes: expected groups data/demo_N, or arrays such as "
                f"'observations' and 'actions'; found {list(self.found)[:20]}. If it does hold "
                "some, name the observations with `obs_keys`"
            )
        if "obs" not in keys:
            return keys
        self.left_out = [key for key in keys if key != "obs"]
        return ["obs"]

    def _is_split(self) -> bool:
        if SPLITS not in self.found or not self.actions or SPLITS in self.obs.values():
            return False
        keys = next(iter(self.obs.values())), next(iter(self.actions.values())), SPLITS
        observations, actions, splits = (sum(self.found[key][0][:1]) for key in keys)
        return observations == actions + splits + 1

    @property
    def sources(self) -> dict[str, str]:
        """The array of every column and field."""
        splits = {"is_first": SPLITS} if self.is_split else {}
        return {**self.obs, **self.actions, **self.extras, **self.scalars, **splits}

    def length(self, found: Headers) -> int:
        """The observations in a recording, once every array has been seen to agree with them."""
        self._check_names(found)
        observed = [*self.obs.values(), *self.extras]
        length = sum(found[observed[0]][0][:1])
        allowed = {length, length - 1}
        if self.is_split:
            allowed = {length - sum(found[SPLITS][0][:1]) - 1}
        for field, key in self.sources.items():
            shape, dtype = found[key]
            is_flag = field in self.scalars and field not in ("reward", "is_first")
            if is_flag and not shape and dtype.kind in "biuf":
                continue  # a single flag is that of the last step
            self._check_form(field, key, found)
            if self.is_split and key == SPLITS:
                continue
            if shape[0] not in ({length} if key in observed else allowed):
                raise ValueError(
                    f"{key!r} has {shape[0]} steps, but {observed[0]!r} has {length}. If one is "
                    "not a series, name the observations with `obs_keys`"
                )
        if not length:
            raise ValueError("it has no steps; leave it out")
        if length > MAX_STEPS or sum(row_bytes(found[key]) for key in observed) > MAX_STEP_BYTES:
            raise ValueError(
                f"it is over the limit of {MAX_STEPS:,} steps, or of {MAX_STEP_BYTES:,} bytes each"
            )
        return length

    def _check_names(self, found: Headers) -> None:
        for key in self.sources.values():
            if key not in found:
                raise ValueError(f"{key!r} is missing, though {self.first.label} has it")
        more = [
            key for field, key in naming.scalar_keys(found).items() if field not in self.scalars
        ]
        more += [] if self.actions else naming.action_keys(found)
        if more := [key for key in more if key not in self.found]:
            raise ValueError(f"it has {more}, which {self.first.label} lacks. Leave one out")

    def _check_form(self, field: str, key: str, found: Headers) -> None:
        (shape, dtype), (first_shape, first_dtype) = found[key], self.found[key]
        if not naming.is_series(found[key]):
            raise ValueError(f"{key!r} must be numbers over time, got {dtype} {shape}")
        if field in self.scalars and any(side != 1 for side in shape[1:]):
            raise ValueError(f"{key!r} must hold one number per step, got {shape}")
        if field in self.actions:
            if row_bytes(found[key]) > MAX_STEP_BYTES:
                raise ValueError(f"each {key!r} is over the limit of {MAX_STEP_BYTES:,} bytes")
            if shape[1:] != first_shape[1:] or (dtype.kind == "f") != (first_dtype.kind == "f"):
                raise ValueError(
                    f"each {key!r} is {dtype} {shape[1:]}, but in {self.first.label} it is "
                    f"{first_dtype} {first_shape[1:]}"
                )
