"""The space of recorded actions, and the codes in which other programs store them."""

import numpy as np

from worldnets.spaces import Discrete, Vector
from worldnets.spaces.specs import Spec

_UNBOUNDED = 1e30  # environments often spell an open bound as the largest float
_UNIT = 1 + 1e-6


def infer_spec(values: np.ndarray) -> Vector | Discrete:
    """Floats are continuous; integers are choices, up to the largest that occurs."""
    shape = values.shape[1:]
    if values.dtype.kind == "f":
        return Vector(shape, values.dtype.name)
    if values.dtype.kind == "b":
        return Discrete(2, shape=shape, dtype=bool)
    values = values.astype(np.int64)
    start = values.min(0, initial=0)
    return Discrete(values.max(0, initial=0) - start + 1, start, shape=shape)


def from_one_hot(action: np.ndarray, spec: Spec) -> np.ndarray:
    """Undo the coding in which earlier Dreamers store a discrete action."""
    if not isinstance(spec, Discrete) or spec.shape or action.shape[1:] != spec.n:
        return action
    if not (np.isin(action, (0, 1)).all() and (action.sum(1) <= 1).all()):
        raise ValueError(f"the actions have shape {action.shape}, but are not one-hot codes")
    return action.argmax(1) + spec.start[0]


def own_bounds(spec: Spec | None) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Each element's two bounds and whether both are finite; None unless that is other than ±1."""
    if not isinstance(spec, Vector) or not spec.dtype.startswith("float"):
        return None
    low, high = (np.resize(bound, spec.shape) for bound in (spec.low, spec.high))
    is_bounded = (low > -_UNBOUNDED) & (high < _UNBOUNDED)
    low, high = np.where(is_bounded, low, -1), np.where(is_bounded, high, 1)
    return (low, high, is_bounded) if (low != -1).any() or (high != 1).any() else None


def unscaled(action: np.ndarray, spec: Spec) -> np.ndarray:
    """From ±1 to the bounds. A draw beyond ±1 is stored so, but was clipped when it was used."""
    if (bounds := own_bounds(spec)) is None:
        return action
    low, high, is_bounded = bounds
    raw = low + (action.clip(-1, 1).astype(np.float64) + 1) / 2 * (high - low)
    return np.where(is_bounded, raw, action).astype(action.dtype)


def range_doubt(key: str, extremes: np.ndarray) -> str:
    """What to tell the user of float actions that were inferred as unbounded, if anything."""
    if extremes.dtype.kind != "f" or np.abs(extremes).max(initial=0) <= _UNIT:
        return ""
    low, high = extremes.min(), extremes.max()
    return (
        f"{key!r} runs from {low:g} to {high:g}, but has no known bounds, and a DreamerV3 model "
        "clips such actions to ±1. Pass the environment's `action_space`, such as action_space="
        f"wn.spaces.Vector({extremes.shape[1:]}, low={low:g}, high={high:g})."
    )


def scale_doubt(key: str, extremes: np.ndarray, spec: Spec | None, by_dreamer: bool) -> str:
    """What to tell the user of actions that may be stored scaled to ±1, if anything."""
    bounds = own_bounds(spec)
    if bounds is None or not extremes.size or extremes[0].size != bounds[0].size:
        return ""
    low, high, is_bounded = (np.ravel(part) for part in bounds)
    values = extremes.reshape(len(extremes), -1)
    fits_unit = (np.abs(values[:, is_bounded]) <= _UNIT).all()
    is_outside = ((values < low - 1e-6) | (values > high + 1e-6))[:, is_bounded].any()
    is_wider = np.abs([low, high]).max() > 1
    if not by_dreamer and not (fits_unit and (is_outside or is_wider)):
        return ""
    return (
        f"{key!r} is read in the units of the action space, but may be scaled to ±1, as all "
        "Dreamers store actions. Pass scaled_actions=True if it is, or False if it is not."
    )
