"""The data of `worldnets fit`: recorded episodes or random play, and a model's view of it."""

import os
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from worldnets.replay import EpisodeFolder, SequenceReplay
from worldnets.spaces import Discrete, Image, Schema, Vector
from worldnets.spaces.specs import Spec

_LONGEST_SIDE, _SHRUNK_SIDE = 128, 96  # recorded frames beyond the first shrink to the second
_IN_MEMORY = 2**32  # bytes


class Data(NamedTuple):
    """Two replays that share no episode, and what they hold."""

    train: SequenceReplay
    held_out: SequenceReplay
    has_action: bool
    has_reward: bool
    has_terminal: bool


def is_recorded(source: str) -> bool:
    """Whether it names a file or a folder, and no environment."""
    path = Path(source).expanduser()
    return path.exists() or bool(path.suffix) or source.startswith((".", "~", os.sep))


def read(args: Namespace, scratch: Path) -> Data:
    """A fifth is held out. Large data goes to working files in `scratch`."""
    if not is_recorded(args.source):
        return _played(args)
    options = {"obs_keys": args.keys, "alignment": args.alignment, "stride": args.stride}
    folder = EpisodeFolder(args.source, resize=args.resize, **options)
    sizes = [spec.size for spec in folder.obs_space.leaves.values() if isinstance(spec, Image)]
    if (
        args.resize is None
        and args.size == "tiny"
        and (longest := max(map(max, sizes), default=0)) > _LONGEST_SIDE
    ):
        height, width = (max(round(x * _SHRUNK_SIDE / longest), 1) for x in max(sizes, key=max))
        print(f"Frames are resized to {height}x{width}; --resize chooses another size.")
        folder = EpisodeFolder(args.source, resize=(height, width), **options)
    print(folder)
    if len(folder) < 2:
        raise ValueError(f"{args.source} needs at least two episodes, so that one can be held out.")
    is_large = (
        SequenceReplay.required_bytes(folder.obs_space, folder.action_space, folder.steps)
        > _IN_MEMORY
    )
    train, held_out = folder.split(0.2, directory=scratch if is_large else None, seed=args.seed)
    return Data(train, held_out, folder.has_action, folder.has_reward, folder.has_terminal)


def _played(args: Namespace) -> Data:
    from worldnets.run.environments import collect, make_env

    if given := [name for name in ("keys", "alignment", "resize") if getattr(args, name)] + [
        "stride"
    ] * (args.stride > 1):
        raise ValueError(f"--{given[0]} is for recorded episodes, but {args.source} is no file.")
    with make_env(args.source) as env:
        specs = Schema(env.action_space, images=False).leaves.values()
        hold = (
            1 if any(isinstance(spec, Discrete) for spec in specs) else 5
        )  # flickering forces cancel
        train = collect(env, args.frames, hold=hold, seed=2 * args.seed)
        steps = max(args.frames // 4, args.context + args.horizon)
        held_out = collect(env, steps, hold=hold, seed=2 * args.seed + 1)
    has_reward, has_terminal = (
        any(x.any() for x in train._column(name)) for name in ("reward", "is_terminal")
    )
    return Data(train, held_out, True, has_reward, has_terminal)


def observed_space(replay: SequenceReplay, hidden: list[str]) -> Schema:
    """The replay's space without the `hidden` keys, and with each vector's mean and deviation."""
    space, specs = replay.obs_space, dict[str, Spec]()
    space.require(hidden, "--hide")
    for key, spec in space.leaves.items():
        if key not in hidden:
            specs[key] = (
                _standardized(spec, replay, space.label(key)) if isinstance(spec, Vector) else spec
            )
    return Schema(space.unflatten(specs))


def _standardized(spec: Vector, replay: SequenceReplay, column: str) -> Vector:
    count, origin, sums = 0, None, np.zeros((2, *spec.shape))
    for rows in replay._column(column):
        origin = rows[0].astype(np.float64) if origin is None else origin
        count += len(rows)
        sums += (rows - origin).sum(0), np.square(rows - origin).sum(0)
    mean = sums[0] / count
    std = np.sqrt(np.maximum(sums[1] / count - np.square(mean), 0))
    return spec.standardized(
        origin + mean, np.where(std > 1e-6 * (1 + np.abs(origin + mean)), std, 1)
    )


def longest_window(replay: SequenceReplay, wanted: int) -> int:
    """`wanted` steps, or fewer if every episode is shorter."""
    for length in range(wanted, 1, -1):
        try:
            replay._batch(1, length, None, np.random.default_rng(0), within_episode=True)
        except ValueError:
            continue
        return length
    raise ValueError("The episodes are too short: a prediction needs two steps.")
