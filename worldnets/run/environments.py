"""Gymnasium environments by name, with the few that the command brings along."""

import importlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from worldnets._base.meter import meter
from worldnets.evaluation.goals import random_actions
from worldnets.replay import Recorder, SequenceReplay
from worldnets.run.two_rooms import TwoRooms

_FRAMES = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
_LONGEST_EPISODE = 27_000


class PendulumPixels(gym.ObservationWrapper):
    """Gymnasium's pendulum as 64x64 frames. The torque arrow would give the action away."""

    def __init__(self) -> None:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        super().__init__(gym.make("Pendulum-v1", render_mode="rgb_array", max_episode_steps=40))
        vars(self.unwrapped)["screen_dim"] = (
            256  # it draws on whole pixels, so draw large and shrink
        )
        self.observation_space = _FRAMES

    def observation(self, observation: np.ndarray) -> np.ndarray:
        vars(self.unwrapped)["last_u"] = None
        return np.asarray(Image.fromarray(np.asarray(self.render())[64:192, 64:192]).reduce(2))


class Crafter(gym.Env):
    """The `crafter` package (Hafner 2022) behind Gymnasium's interface.

    Args:
        side: Of the map. A random player never gets far, and half the usual 64 is quicker to make.
    """

    observation_space = _FRAMES

    def __init__(self, side: int = 32) -> None:
        self.side, self.action_space = side, gym.spaces.Discrete(17)
        self.achievements: list[dict[str, int]] = []  # of each episode that has ended

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        crafter = _extra("crafter", "examples", "crafter")
        self.game = crafter.Env(
            area=(self.side, self.side), seed=int(self.np_random.integers(2**31))
        )
        return self.game.reset(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        image, reward, done, info = self.game.step(action)
        self.achievements += [info["achievements"]] * bool(done)
        dead = info["discount"] == 0
        return image, reward, dead, done and not dead, {}


class Repeat(gym.Wrapper):
    """Holds each action for `count` steps, and sums their rewards."""

    def __init__(self, env: gym.Env, count: int) -> None:
        super().__init__(env)
        self.count = count

    def step(self, action: object) -> tuple[object, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self.count):
            obs, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, info


OWN = {"pendulum-pixels": PendulumPixels, "two-rooms": TwoRooms, "crafter": Crafter}


def _extra(module: str, extra: str, name: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ImportError(f"{name} needs an extra: pip install 'worldnets[{extra}]'.") from None


def make_env(name: str, **options: Any) -> gym.Env:
    """One of `OWN`, or a Gymnasium id, also of Atari, dm_control or MinAtar."""
    if name in OWN:
        return OWN[name]()
    if name.startswith("ALE/") or "NoFrameskip" in name:
        gym.register_envs(_extra("ale_py", "atari", name))
    if name.startswith("dm_control/"):
        if "render_mode" not in options:
            os.environ.setdefault("MUJOCO_GL", "disable")
        _extra("dm_control", "control", name)
        gym.register_envs(_extra("shimmy", "control", name))
    if name.startswith("MinAtar/") and "MinAtar/Breakout-v1" not in gym.registry:
        _extra("minatar.gym", "minatar", name).register_envs()
    return gym.make(name, **options)


def observed_env(name: str, repeat: int, pixels: bool = False) -> gym.Env:
    """An environment that ends, and holds each action. With `pixels` it shows 64x64 renderings."""

    def shrink(frame: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(frame).resize((64, 64), Image.Resampling.BOX))

    env = make_env(name, **({"render_mode": "rgb_array"} if pixels else {}))
    if getattr(env.spec, "max_episode_steps", None) is None:  # an evaluation has to end
        env = gym.wrappers.TimeLimit(env, _LONGEST_EPISODE)
    env = Repeat(env, repeat)
    if pixels and name not in OWN:
        return gym.wrappers.TransformObservation(
            gym.wrappers.AddRenderObservation(env), shrink, _FRAMES
        )
    return env


def make_vector_env(
    make: Callable[[], gym.Env], count: int, frame_stack: int = 1
) -> gym.vector.SyncVectorEnv:
    """`count` environments for an agent. Those that show 64x64 frames show stacks of them."""

    def stacked() -> gym.Env:
        env = make()
        is_stacked = frame_stack > 1 and env.observation_space == _FRAMES
        return gym.wrappers.FrameStackObservation(env, frame_stack) if is_stacked else env

    return gym.vector.SyncVectorEnv([stacked] * count, autoreset_mode="SameStep")


def episode_length(name: str, repeat: int) -> int | None:
    """The most decisions of an episode, where that is known."""
    if name.startswith("dm_control/"):  # making one now would choose MuJoCo's renderer for good
        return -(-1000 // repeat)
    with make_env(name) as env:
        steps = getattr(env.spec, "max_episode_steps", None)
    return None if steps is None else -(-steps // repeat)


def collect(env: gym.Env, steps: int, *, hold: int = 1, seed: int = 0) -> SequenceReplay:
    """A replay of random play, in which each action is held for `hold` steps."""
    replay = SequenceReplay(env.observation_space, env.action_space, steps + 1, seed=seed)
    recorder, actions = Recorder(env, replay), random_actions(env, hold, seed)
    recorder.reset(seed=seed)
    with meter("Playing at random", steps, "step") as bar:
        while len(replay) < steps:
            recorder.step(next(actions))
            bar.update(min(len(replay), steps) - bar.n)
    return replay
