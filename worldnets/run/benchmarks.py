"""The papers' benchmarks: their environments, their budgets and their scores."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from worldnets.core.registry import paper_settings
from worldnets.run.environments import Crafter, Repeat, make_env

Scores = Callable[[str, np.ndarray, Sequence[Mapping[str, int]]], dict[str, float]]

# Of random play, and of people (Wang et al. 2016).
ATARI = {
    "Alien": (227.8, 7127.7), "Amidar": (5.8, 1719.5), "Assault": (222.4, 742.0),
    "Asterix": (210.0, 8503.3), "BankHeist": (14.2, 753.1), "BattleZone": (2360.0, 37187.5),
    "Boxing": (0.1, 12.1), "Breakout": (1.7, 30.5), "ChopperCommand": (811.0, 7387.8),
    "CrazyClimber": (10780.5, 35829.4), "DemonAttack": (152.1, 1971.0), "Freeway": (0.0, 29.6),
    "Frostbite": (65.2, 4334.7), "Gopher": (257.6, 2412.5), "Hero": (1027.0, 30826.4),
    "Jamesbond": (29.0, 302.8), "Kangaroo": (52.0, 3035.0), "Krull": (1598.0, 2665.5),
    "KungFuMaster": (258.5, 22736.3), "MsPacman": (307.3, 6951.6), "Pong": (-20.7, 14.6),
    "PrivateEye": (24.9, 69571.3), "Qbert": (163.9, 13455.0), "RoadRunner": (11.5, 7845.0),
    "Seaquest": (68.4, 42054.7), "UpNDown": (533.4, 11693.2),
}  # fmt: skip


def _game(name: str) -> str:
    bare = name.removeprefix("ALE/").removesuffix("-v5").replace("_", "").lower()
    if not (found := [game for game in ATARI if game.lower() == bare]):
        raise ValueError(f"Atari 100k has no game {name!r}. Choose from {', '.join(ATARI)}.")
    return found[0]


def _atari(name: str, repeat: int) -> gym.Env:
    rules = {
        "frameskip": 1,
        "repeat_action_probability": 0.0,
        "max_num_frames_per_episode": 108_000,
    }
    env = make_env(f"ALE/{_game(name)}-v5", **rules)
    return gym.wrappers.AtariPreprocessing(env, 30, repeat, screen_size=64, grayscale_obs=False)


def _control_id(name: str) -> str:
    return f"dm_control/{name.removeprefix('dm_control/').removesuffix('-v0')}-v0"


def _proprio(name: str, repeat: int) -> gym.Env:
    return Repeat(make_env(_control_id(name)), repeat)


def _vision(name: str, repeat: int) -> gym.Env:
    camera = {"height": 64, "width": 64, "camera_id": 2 if "quadruped" in name else 0}
    env = make_env(_control_id(name), render_mode="rgb_array", render_kwargs=camera)
    return gym.wrappers.AddRenderObservation(Repeat(env, repeat))


def _crafter(name: str, repeat: int) -> gym.Env:
    if name != "crafter":
        raise ValueError(f"The benchmark crafter has one environment, 'crafter'; got {name!r}.")
    return Repeat(Crafter(side=64), repeat)


def _human_normalized(name: str, returns: np.ndarray, _: object) -> dict[str, float]:
    random, human = ATARI[_game(name)]
    return {"human_normalized": float(returns.mean() - random) / (human - random)}


def _crafter_score(_: str, __: object, episodes: Sequence[Mapping[str, int]]) -> dict[str, float]:
    """Hafner's (2022) geometric mean of each achievement's rate, in percent, over training."""
    if not episodes:
        return {}
    rates = [100 * np.mean([each[name] > 0 for each in episodes]) for name in episodes[0]]
    return {"crafter_score": math.expm1(np.log1p(rates).mean())}


class Benchmark(NamedTuple):
    """`flags` are DreamerV3's. A model whose paper has others registers them."""

    make: Callable[[str, int], gym.Env]
    flags: dict[str, Any]
    scores: Scores = lambda *_: {}


_CONTROL = {"steps": 1_100_000, "repeat": 1, "evaluate_every": 50_000}
BENCHMARKS = {
    "atari100k": Benchmark(
        _atari,
        {"steps": 110_000, "repeat": 4, "envs": 1, "train_ratio": 256, "evaluate_every": 25_000},
        _human_normalized,
    ),
    "dmc_proprio": Benchmark(_proprio, _CONTROL | {"train_ratio": 1024}),
    "dmc_vision": Benchmark(_vision, _CONTROL | {"train_ratio": 256}),
    "crafter": Benchmark(
        _crafter,
        {"steps": 1_100_000, "repeat": 1, "envs": 1, "train_ratio": 512, "evaluate_every": 100_000},
        _crafter_score,
    ),
}


def flags_of(benchmark: str, model: str) -> dict[str, Any]:
    """The flags of `worldnets train` with which the model's paper runs the benchmark."""
    return BENCHMARKS[benchmark].flags | paper_settings(model, benchmark)
