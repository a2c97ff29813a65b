"""Choose where windows begin, among the steps from `start` to `stop` of each lane."""

import numpy as np

from worldnets.replay.ring import Ring, TooFewRows, pick

Windows = tuple[np.ndarray, np.ndarray]  # the lane and the first step of each


def choices(ring: Ring, start: np.ndarray, stop: np.ndarray, length: int) -> np.ndarray:
    """How many windows each lane has. It is an error if none has any."""
    counts = np.maximum(stop - start - (length - 1), 0)
    if not counts.any():
        fix = "Add more rows first; `can_sample` says when there are enough."
        if length > ring.size:
            fix = f"Each holds at most capacity / num_envs = {ring.size}: raise `capacity`."
        raise TooFewRows(
            f"Cannot sample {length} consecutive rows: no environment has more than "
            f"{(stop - start).max()}. {fix}"
        )
    return counts


def anywhere(
    ring: Ring,
    start: np.ndarray,
    stop: np.ndarray,
    count: int,
    length: int,
    rng: np.random.Generator,
) -> Windows:
    """Uniformly among all windows."""
    lanes, offsets = pick(choices(ring, start, stop, length), count, rng)
    return lanes, start[lanes] + offsets


def within_episodes(
    ring: Ring,
    start: np.ndarray,
    stop: np.ndarray,
    count: int,
    length: int,
    rng: np.random.Generator,
) -> Windows:
    """Uniformly among the windows that stay inside one episode, and hold no placeholder."""
    if (stop - start).max() >= length:  # trying is cheaper than listing every episode
        lanes, firsts = anywhere(ring, start, stop, 16 * count, length, rng)
        slots = ring.slots(lanes[:, None], firsts[:, None] + np.arange(length))
        is_broken = _breaks(ring, slots).any(-1) | ring.data["obs_missing"][slots[:, -1]]
        unbroken = np.flatnonzero(~is_broken)[:count]
        if len(unbroken) == count:
            return lanes[unbroken], firsts[unbroken]
    lanes, firsts, sizes = episodes(ring, start, stop)
    if sizes.max() < length:
        raise TooFewRows(
            f"Cannot sample {length} rows within one episode: the longest has {sizes.max()}. "
            "Ask for shorter windows, or add longer episodes."
        )
    chosen, offsets = pick(np.maximum(sizes - (length - 1), 0), count, rng)
    return lanes[chosen], firsts[chosen] + offsets


def episodes(ring: Ring, start: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, ...]:
    """The lane, the first step and the real observations held of every episode."""
    found = []
    for lane in range(ring.lanes):
        steps = np.arange(start[lane], stop[lane])
        firsts = np.append(start[lane], steps[1:][_breaks(ring, ring.slots(lane, steps))])
        stops = np.append(firsts[1:], stop[lane])
        stops[ring.data["obs_missing"][ring.slots(lane, stops - 1)]] -= 1
        found.append((np.full_like(firsts, lane), firsts, stops - firsts))
    return tuple(map(np.concatenate, zip(*found, strict=True)))


def _breaks(ring: Ring, slots: np.ndarray) -> np.ndarray:
    """`(..., T)` consecutive slots to `(..., T - 1)`: whether an episode ends between two."""
    return ring.data["is_last"][slots[..., :-1]] | ring.data["is_first"][slots[..., 1:]]
