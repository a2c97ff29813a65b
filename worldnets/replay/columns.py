"""The fields of a row, and the checks that a value passes before it is stored."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from worldnets.data import actions
from worldnets.data.arrays import Rows, as_array
from worldnets.data.steps import blank
from worldnets.spaces import Discrete, Schema, Vector
from worldnets.spaces.specs import Spec
from worldnets.spaces.values import as_tensor, check_value, torch_dtype

FLAGS = ("is_first", "is_last", "is_terminal")
FLAG = Discrete(2, dtype=bool)


class Columns:
    """One named column per leaf: "obs/image", "prev_action", "reward", "extras/deter", ..."""

    def __init__(
        self, obs_space: object, action_space: object, extras: Mapping[str, object] | None = None
    ) -> None:
        self.obs = Schema(obs_space, "obs")
        self.action = Schema(action_space, "prev_action", images=False)
        self.extras = Schema(extras, "extras", images=False) if extras else None
        if self.extras and not (
            isinstance(extras, Mapping) and set(extras) == set(self.extras.leaves)
        ):
            raise ValueError(
                "`extras` must be a flat dict of names and specs, such as "
                f"{{'deter': wn.spaces.Vector((512,))}}; got {extras!r}."
            )
        self.specs: dict[str, Spec] = {
            schema.label(key): spec
            for schema in (self.obs, self.action, self.extras)
            if schema
            for key, spec in schema.leaves.items()
        }
        self.specs["reward"] = Vector(())
        self.specs.update(dict.fromkeys(FLAGS, FLAG))
        self._choices = {
            name: _choices(spec) for name, spec in self.specs.items() if isinstance(spec, Discrete)
        }

    @functools.cached_property
    def _action_bounds(self) -> dict[str, actions.Bounds | None]:
        return {self.action.label(k): actions.bounds(s) for k, s in self.action.leaves.items()}

    @property
    def row_bytes(self) -> int:
        return sum(math.prod(s.shape) * np.dtype(s.dtype).itemsize for s in self.specs.values())

    @property
    def extra_names(self) -> list[str]:
        return [self.extras.label(key) for key in self.extras.leaves] if self.extras else []

    @staticmethod
    def leaves(schema: Schema, value: object) -> dict[str, object]:
        return {schema.label(key): leaf for key, leaf in schema.flatten(value).items()}

    def flatten_extras(self, extras: object) -> dict[str, object]:
        declared = list(self.extras.leaves) if self.extras else []
        if not isinstance(extras, Mapping):
            raise ValueError(f"`extras` must be a dict by name; got {type(extras).__name__}.")
        if unknown := [name for name in extras if name not in declared]:
            raise ValueError(
                f"`extras` has {unknown}, but the replay was built with {declared}. Declare each "
                "field: SequenceReplay(..., extras={name: wn.spaces.Vector(shape)})."
            )
        return {f"extras/{name}": value for name, value in extras.items()}

    def nest(self, values: Mapping[str, object]) -> dict[str, Any]:
        """Values by column, nested as the spaces are. Other entries pass through."""
        row, rest = {}, dict(values)
        for schema in (self.obs, self.action, self.extras):
            if schema:
                leaves = {key: rest.pop(schema.label(key), None) for key in schema.leaves}
                row[schema.name] = schema.unflatten(leaves)
        return row | rest

    def check_rows(self, values: Mapping[str, object], count: int) -> Rows:
        """`count` whole rows in the stored dtypes. Extras that were left out are blank."""
        rows = {"is_first": self.check("is_first", values["is_first"], (count,))}
        for name in self.specs:
            if name not in values:
                rows[name] = blank(self.specs[name], count)
            elif name not in rows:
                # No action leads to a first row, so any placeholder will do there.
                unused = rows["is_first"] if name.startswith("prev_action") else None
                rows[name] = self.check(name, values[name], (count,), unused)
        if "obs_missing" in values:
            rows["obs_missing"] = _check_missing(values["obs_missing"], rows)
        return rows

    def check(
        self, name: str, value: object, lead: tuple[int, ...], unused: np.ndarray | None = None
    ) -> np.ndarray:
        """`value` in the column's dtype. Rows marked `unused` need only have the right shape."""
        spec = self.specs[name]
        bounds = self._action_bounds.get(name)
        if bounds is None and (quick := _finite_floats(value, spec, lead)) is not None:
            return quick
        array = as_array(value, name)
        converts = array.dtype != spec.dtype
        if array.shape != lead + spec.shape or converts:
            if name not in FLAGS:  # which may also come as numbers
                check_value(spec, as_tensor(array), name)
            if array.shape != lead + spec.shape:
                raise ValueError(
                    f"{name} must have shape {lead + spec.shape}, got {array.shape}. The leading "
                    f"{lead} counts the rows, and is needed even for a single one."
                )

        def refuse(bad: np.ndarray, wanted: str) -> None:
            if np.count_nonzero(bad):
                found = array[bad] if unused is None else array[~unused][bad[~unused]]
                if found.size:
                    raise ValueError(f"{name} must {wanted}, got {found[0]}.")

        if gaps := array.dtype.kind == "f" and not np.isfinite(array).all():
            wanted = "be finite" if name == "reward" else "hold numbers that are finite"
            refuse(~np.isfinite(array), f"{wanted} (clip them, and fill gaps with np.nan_to_num)")
        if isinstance(spec, Discrete) and (converts or spec.dtype != "bool"):
            low, high = self._choices[name]
            if np.count_nonzero(outside := (array < low) | (array > high)):
                refuse(outside, f"be from {low} to {high}")
        if bounds and bounds.are_far_from(array):
            used = array if unused is None else array[~unused]
            if bounds.are_far_from(used):
                raise bounds.refusal(name, used)
        if not converts and not gaps:
            return array
        with np.errstate(all="ignore"):
            stored = array.astype(spec.dtype)
        lost = ~np.isfinite(stored) if stored.dtype.kind == "f" else stored != array
        refuse(lost, f"fit its dtype, {spec.dtype}")
        if unused is not None:
            stored[lost] = 0  # not even a placeholder is stored as NaN
        return stored


def _check_missing(value: object, rows: Rows) -> np.ndarray:
    missing, allowed = as_array(value, "obs_missing"), rows["is_last"] & ~rows["is_first"]
    if missing.shape != allowed.shape or not ((missing == 0) | ((missing == 1) & allowed)).all():
        raise ValueError(
            f"obs_missing must be flags of shape {allowed.shape}, set only where is_last is and "
            f"is_first is not; got {missing}. End the episode where an observation is missing."
        )
    return missing != 0


def _finite_floats(value: object, spec: Spec, lead: tuple[int, ...]) -> np.ndarray | None:
    """A float tensor in a float column's dtype, or None if it needs the full check.

    Latent states are large, so they are cast and checked on their own device, in one pass each.
    """
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel()):
        return None
    if value.shape != lead + spec.shape or spec.dtype not in ("float16", "float32", "float64"):
        return None
    stored = value.detach().to(torch_dtype(spec))
    return stored.numpy(force=True) if torch.stack(stored.aminmax()).isfinite().all() else None


def _choices(spec: Discrete) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest valid value of each element."""
    start, n = (np.reshape(x, spec.shape if len(x) > 1 else ()) for x in (spec.start, spec.n))
    return start, start + n - 1
