"""The data of `worldnets fit`: recorded episodes or random play, and a model's view of it."""

import hashlib
import math
import os
from argparse import Namespace
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from worldnets._base.hub import is_on_hub, local_path
from worldnets.data.sample import Sample
from worldnets.replay import EpisodeFolder, SequenceReplay
from worldnets.replay.memory import available_memory
from worldnets.run import cache
from worldnets.spaces import Discrete, Image, Schema, Vector
from worldnets.spaces.specs import Spec

_LONGEST_SIDE, _SHRUNK_SIDE = 128, 96  # recorded frames beyond the first shrink to the second
_PIXEL_SIDE = 64
_IN_MEMORY = 2**32  # bytes
READING = "keys", "action_keys", "action_space", "scaled_actions", "alignment"


class Data(NamedTuple):
    """Two replays that share no episode, and what they hold."""

    train: SequenceReplay
    held_out: SequenceReplay
    has_action: bool
    has_reward: bool
    has_terminal: bool
    cache: Path | None = None


def is_recorded(source: str) -> bool:
    """Whether it names a file or a folder, and no environment."""
    path = Path(source).expanduser()
    return (
        is_on_hub(source)
        or path.exists()
        or bool(path.suffix)
        or source.startswith((".", "~", os.sep))
    )


def reading_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `EpisodeFolder` that these flags set."""
    return {"obs_keys" if name == "keys" else name: flags.get(name) for name in READING}


def short_name(source: str) -> str:
    """For a title, and for a page that is shared: without the path of this machine."""
    return Path(source).name if is_recorded(source) and not is_on_hub(source) else source


def resolved(source: str) -> str:
    """A source as a run remembers it."""
    is_local = is_recorded(source) and not is_on_hub(source)
    return str(Path(source).expanduser().resolve(strict=True)) if is_local else source


def read(args: Namespace, scratch: Path, is_open: bool = False, held_out: float = 0.2) -> Data:
    """Frames are decoded into the cache. Without it, large data goes to files in `scratch`.

    Args:
        is_open: Whether the model is yet to be chosen. It may then be one that predicts every
            pixel, and so needs smaller frames.
        held_out: The share of the episodes. With 1, both replays are the same, and hold all.
    """
    if not is_recorded(args.source):
        return _played(args)
    source = local_path(args.source, "dataset")
    options = reading_options(vars(args)) | {"stride": args.stride, "resize": args.resize}
    limits = (_PIXEL_SIDE, _PIXEL_SIDE) if is_open else (_LONGEST_SIDE, _SHRUNK_SIDE)
    limits = limits if args.size == "tiny" else (2**31, 0)
    build, entry = partial(_decoded, source, options, limits, held_out), None
    if args.cache:
        (replays, facts), entry = cache.cached(
            source, options | {"limits": limits, "share": held_out}, build
        )
    else:
        replays, facts = build(scratch, only_if_large=True)
    print(facts["summary"])
    args.resize, replays[0]._rng = facts["resize"], np.random.default_rng(args.seed)
    return Data(replays[0], replays[-1], cache=entry, **facts["has"])


def _decoded(
    source: Path,
    options: dict[str, Any],
    limits: tuple[int, int],
    held_out: float,
    directory: Path,
    only_if_large: bool = False,
) -> cache.Split:
    """Frames whose longest side is beyond the first of `limits` shrink to the second."""
    folder, resize, note = EpisodeFolder(source, **options), options["resize"], ""
    sizes = [spec.size for spec in folder.obs_space.leaves.values() if isinstance(spec, Image)]
    if resize is None and (longest := max(map(max, sizes), default=0)) > limits[0]:
        resize = [max(round(x * limits[1] / longest), 1) for x in max(sizes, key=max)]
        note = f"Frames are resized to {resize[0]}x{resize[1]}; --resize chooses another size.\n"
        options = options | {"resize": resize}
        folder = EpisodeFolder(source, **options)
    if held_out < 1 and len(folder) < 2:
        raise ValueError(f"{source} needs at least two episodes, so that one can be held out.")
    needed = SequenceReplay.required_bytes(folder.obs_space, folder.action_space, folder.steps)
    place = None if only_if_large and not is_large(needed) else directory
    replays = (
        folder.split(held_out, directory=place)
        if held_out < 1
        else [folder.to_replay(directory=place)]
    )
    has = {name: getattr(folder, name) for name in ("has_action", "has_reward", "has_terminal")}
    return list(replays), {"summary": f"{note}{folder}", "resize": resize, "has": has}


def is_large(nbytes: int) -> bool:
    """Whether a replay of that size belongs on disk."""
    return nbytes > min(_IN_MEMORY, (available_memory() or math.inf) / 2)


def _played(args: Namespace) -> Data:
    import gymnasium

    from worldnets.run.environments import collect, make_env

    given = [name for name in (*READING, "resize") if getattr(args, name) is not None]
    if given := [name.replace("_", "-") for name in given] + ["stride"] * (args.stride > 1):
        raise ValueError(f"--{given[0]} is for recorded episodes, but {args.source} is no file.")
    try:
        env = make_env(args.source)
    except gymnasium.error.UnregisteredEnv as error:
        hint = f" For a dataset on the Hugging Face hub, write hf://{args.source}."
        raise ValueError(f"{error}{hint * ('/' in args.source)}") from None
    with env:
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


def window(data: Data, context: int, horizon: int) -> tuple[int, int]:
    """The context and the horizon, or shorter ones that most episodes have room for."""
    length = min(_usual_length(x, context + horizon) for x in data[:2])
    context = context if length == context + horizon else min(context, length // 2)
    return context, length - context


def _usual_length(replay: SequenceReplay, wanted: int) -> int:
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
