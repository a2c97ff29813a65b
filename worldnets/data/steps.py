"""Read episodes as a replay holds them: each observation with what led to it."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from worldnets.data import actions, naming, resizing
from worldnets.data.arrays import Arrays, Rows, block_steps
from worldnets.data.episodes import Episode
from worldnets.data.layout import Layout
from worldnets.spaces import Discrete, Image
from worldnets.spaces.specs import Spec


def blank(spec: Spec, count: int) -> np.ndarray:
    """`count` placeholders: zeros, or each first discrete choice."""
    values = np.zeros((count, *spec.shape), spec.dtype)
    if isinstance(spec, Discrete):
        values[:] = np.reshape(spec.start, spec.shape if len(spec.start) > 1 else ())
    return values


class StepReader:
    """Keeps every `stride`-th observation, with the actions between stacked and the rewards summed.

    Steps that are left over lack the observation that they would lead to. If the data has rewards
    or they reach a true end, they make one more time step, with a placeholder.
    """

    def __init__(self, layout: Layout, stride: int, resizes: bool, is_scaled: bool) -> None:
        self._layout, self._stride = layout, stride
        self._resizes, self._is_scaled = resizes, is_scaled

    def observations(self, episode: Episode) -> int:
        return (episode.observations - 1) // self._stride + 1

    def has_placeholder(self, episode: Episode) -> bool:
        is_left_over = episode.steps > (self.observations(episode) - 1) * self._stride
        return is_left_over and (episode.is_terminal or bool(self._layout.rewards))

    def length(self, episode: Episode) -> int:
        return self.observations(episode) + int(self.has_placeholder(episode))

    def blocks(self, episode: Episode, arrays: Arrays, specs: Mapping[str, Spec]) -> Iterator[Rows]:
        """The flags, and those columns of `specs` that the data has, a few megabytes at a time."""
        layout, seen = self._layout, self.observations(episode)
        sources = {name: key for name, key in layout.sources.items() if name in specs}
        sizes = (max(layout.step_bytes[name], math.prod(specs[name].shape)) for name in sources)
        size = block_steps(sum(sizes))
        for start in range(0, seen, size):
            is_end = start + size >= seen
            times = range(start, self.length(episode) if is_end else start + size)
            names = "is_first", "is_last", "is_terminal", "obs_missing"
            rows = {name: np.zeros(len(times), bool) for name in names}
            rows["is_first"][0] = not start
            if is_end:
                rows["is_last"][-1], rows["is_terminal"][-1] = True, episode.is_terminal
                rows["obs_missing"][-1] = self.has_placeholder(episode)
            if layout.goes_on:
                ends = arrays[layout.goes_on][self._leading_to(episode, times, episode.start)] == 0
                rows["is_terminal"][not start :] = self._sums(ends) > 0
            for name, key in sources.items():
                if name not in specs:  # a caller may drop columns on the way
                    continue
                if name in layout.actions:
                    rows[name] = self._actions(episode, arrays, key, times, specs[name])
                elif name in layout.rewards:
                    rows[name] = self._rewards(episode, arrays, key, times)
                else:
                    rows[name] = self._observed(episode, arrays, key, times, specs[name])
            yield rows

    def _observed(
        self, episode: Episode, arrays: Arrays, key: str, times: range, spec: Spec
    ) -> np.ndarray:
        first, stop = (episode.start + t * self._stride for t in (times.start, times.stop))
        parts = [arrays[key][min(first, episode.stop) : min(stop, episode.stop) : self._stride]]
        if episode.has_next and episode.stop in range(first, stop, self._stride):
            if key in self._layout.extras:
                parts.append(blank(spec, 1))
            else:
                parts.append(arrays[naming.next_key(key)][episode.stop - 1 : episode.stop])
        if sum(map(len, parts)) < len(times):
            parts.append(parts[-1][-1:])
        values = np.concatenate(parts) if len(parts) > 1 else parts[0]
        values = _as_whole(key, values, spec)
        if isinstance(spec, Image) and self._resizes:
            values = resizing.resized(values, spec)
        return _with_shape(values, spec)

    def _leading_to(self, episode: Episode, times: range, first: int) -> slice:
        """The actions or the rewards that lead to these time steps, if `first` is the first's."""
        start, stop = (max(t - 1, 0) * self._stride for t in (times.start, times.stop))
        return slice(first + start, first + min(stop, episode.steps))

    def _actions(
        self, episode: Episode, arrays: Arrays, key: str, times: range, spec: Spec
    ) -> np.ndarray:
        values = arrays[key][self._leading_to(episode, times, episode.first_action)]
        if self._stride > 1:  # the last action fills up the stack of a placeholder
            filling = values[-1:].repeat(-len(values) % self._stride, 0)
            values = np.concatenate([values, filling]).reshape(-1, self._stride, *values.shape[1:])
        values = _with_shape(_as_whole(key, actions.from_one_hot(values, spec), spec), spec)
        if values.shape[1:] != spec.shape:
            raise ValueError(f"{key!r} must have shape {spec.shape}, got {values.shape[1:]}")
        values = actions.unscaled(values, spec) if self._is_scaled else values
        return values if times.start else np.concatenate([blank(spec, 1), values])

    def _rewards(self, episode: Episode, arrays: Arrays, key: str, times: range) -> np.ndarray:
        opening = np.zeros(0 if times.start else 1)
        if not times.start and episode.first_reward > episode.start:
            opening = arrays[key][episode.first_reward - 1 : episode.first_reward].ravel()
            opening = np.where(np.isnan(opening), 0, opening)  # by which writers say "none"
        values = arrays[key][self._leading_to(episode, times, episode.first_reward)]
        return np.concatenate([opening, self._sums(values)])

    def _sums(self, values: np.ndarray) -> np.ndarray:
        starts = np.arange(0, len(values), self._stride)
        return np.add.reduceat(values.ravel(), starts, dtype=np.float64)


def _as_whole(key: str, values: np.ndarray, spec: Spec) -> np.ndarray:
    """Pixels and choices are sometimes stored as floats."""
    is_whole = isinstance(spec, Discrete) or (isinstance(spec, Image) and spec.dtype == "uint8")
    if not is_whole or values.dtype.kind != "f":
        return values
    with np.errstate(invalid="ignore"):
        whole = values.astype(spec.dtype)
    if not np.array_equal(whole, values):
        raise ValueError(
            f"{key!r} must hold whole numbers that fit {spec.dtype}, got "
            f"{values[whole != values][0]}. To keep its floats, give it a spec of float32 in the "
            "space, or in `overrides`"
        )
    return whole


def _with_shape(values: np.ndarray, spec: Spec) -> np.ndarray:
    """Single numbers are stored with or without an axis of their own."""
    is_alike = values.shape[1:] == (*spec.shape, 1) or (*values.shape[1:], 1) == spec.shape
    return values.reshape(len(values), *spec.shape) if is_alike else values
