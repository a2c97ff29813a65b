"""The data of `worldnets fit`: recorded episodes or random play, and a model's view of it."""

import hashlib
import math
import os
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from worldnets.data.sample import Sample
from worldnets.replay import EpisodeFolder, SequenceReplay
from worldnets.replay.memory import available_memory
from worldnets.spaces import Discrete, Image, Schema, Vector
from worldnets.spaces.specs import Spec

_LONGEST_SIDE, _SHRUNK_SIDE = 128, 96  # recorded frames beyond the first shrink to the second
_IN_MEMORY = 2**32  # bytes
READING = "keys", "action_keys", "action_space", "scaled_actions", "alignment"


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


def reading_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `EpisodeFolder` that these flags set."""
    return {"obs_keys" if name == "keys" else name: flags.get(name) for name in READING}


def read(args: Namespace, scratch: Path) -> Data:
    """A fifth is held out. Large data goes to working files in `scratch`."""
    if not is_recorded(args.source):
        return _played(args)
    options = reading_options(vars(args)) | {"stride": args.stride}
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
    needed = SequenceReplay.required_bytes(folder.obs_space, folder.action_space, folder.steps)
    is_large = needed > min(_IN_MEMORY, (available_memory() or math.inf) / 2)
    train, held_out = folder.split(0.2, directory=scratch if is_large else None, seed=args.seed)
    return Data(train, held_out, folder.has_action, folder.has_reward, folder.has_terminal)


def _played(args: Namespace) -> Data:
    from worldnets.run.environments import collect, make_env

    given = [name for name in (*READING, "resize") if getattr(args, name) is not None]
    if given := [name.replace("_", "-") for name in given] + ["stride"] * (args.stride > 1):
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
    sample = Sample()
    for rows in replay._column(column):
        sample.add(rows)
    mean, std = sample.moments()
    return spec.standardized(mean, np.where(std > 1e-6 * (1 + np.abs(mean)), std, 1))


def usual_window(replay: SequenceReplay, wanted: int) -> int:
    """`wanted` steps, or fewer, so that half of the data lies in episodes that are as long."""
    sizes = np.sort(replay._episodes()[2])
    usual = int(sizes[sizes.cumsum().searchsorted(sizes.sum() / 2)])
    if sizes[-1] < 2:
        raise ValueError("The episodes are too short: a prediction needs two steps.")
    return max(min(wanted, usual), 2)


def digest(data: Data) -> str:
    """Tells one split from another. Frames are left out, since machines decode them differently."""
    found = hashlib.sha256()
    for replay in data.train, data.held_out:
        specs = replay._columns.specs
        for name in (name for name, spec in specs.items() if not isinstance(spec, Image)):
            for rows in replay._column(name):
                found.update(rows.tobytes())
        found.update(b"held out")
    return found.hexdigest()
