"""The examples' environments, by name."""

import importlib
import os

import gymnasium as gym
import numpy as np
from PIL import Image

PENDULUM_PIXELS = "pendulum-pixels"


class PendulumPixels(gym.ObservationWrapper):
    """Gymnasium's pendulum as 64x64 frames. The torque arrow would give the action away."""

    def __init__(self):
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        super().__init__(gym.make("Pendulum-v1", render_mode="rgb_array", max_episode_steps=40))
        self.unwrapped.screen_dim = 256  # it draws on whole pixels, so draw large and shrink
        self.observation_space = gym.spaces.Box(0, 255, (64, 64, 3), "uint8")

    def observation(self, _):
        self.unwrapped.last_u = None
        return np.asarray(Image.fromarray(self.render()[64:192, 64:192]).reduce(2))


class Crafter(gym.Env):
    """The `crafter` package (Hafner 2022) behind Gymnasium's interface."""

    observation_space = gym.spaces.Box(0, 255, (64, 64, 3), "uint8")
    action_space = gym.spaces.Discrete(17)

    def reset(self, *, seed=None, options=None):
        import crafter

        super().reset(seed=seed)
        # A random player never gets far, and a quarter of the usual map is much quicker to make.
        self.game = crafter.Env(area=(32, 32), seed=int(self.np_random.integers(2**31)))
        return self.game.reset(), {}

    def step(self, action):
        image, reward, done, info = self.game.step(action)
        dead = info["discount"] == 0
        return image, reward, dead, done and not dead, {}


class Repeat(gym.Wrapper):
    """Holds each action for `count` steps, and sums their rewards."""

    def __init__(self, env, count):
        super().__init__(env)
        self.count = count

    def step(self, action):
        total = 0.0
        for _ in range(self.count):
            obs, reward, terminated, truncated, info = self.env.step(action)
            total += reward
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, info


def import_extra(module, extra, name):
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ValueError(f"{name} needs an extra: pip install 'worldnets[{extra}]'.") from None


def make_env(name, **options):
    if name == PENDULUM_PIXELS:
        return PendulumPixels()
    if name == "crafter":
        return Crafter()
    if name.startswith("ALE/") or "NoFrameskip" in name:
        gym.register_envs(import_extra("ale_py", "atari", name))
    if name.startswith("dm_control/"):
        if "render_mode" not in options:
            os.environ.setdefault("MUJOCO_GL", "disable")
        import_extra("dm_control", "control", name)
        gym.register_envs(import_extra("shimmy", "control", name))
    if name.startswith("MinAtar/") and "MinAtar/Breakout-v1" not in gym.registry:
        import_extra("minatar.gym", "minatar", name).register_envs()
    return gym.make(name, **options)


def make_vector_env(name, count, pixels=False, repeat=1):
    """`count` environments for an agent. With `pixels`, they show 64x64 renderings."""

    def shrink(frame):
        return np.asarray(Image.fromarray(frame).resize((64, 64), Image.Resampling.BOX))

    def make():
        env = make_env(name, **({"render_mode": "rgb_array"} if pixels else {}))
        if getattr(env.spec, "max_episode_steps", None) is None:  # an evaluation has to end
            env = gym.wrappers.TimeLimit(env, 27_000)
        env = Repeat(env, repeat)
        if pixels:
            space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
            env = gym.wrappers.AddRenderObservation(env)
            env = gym.wrappers.TransformObservation(env, shrink, space)
        return env

    return gym.vector.SyncVectorEnv([make] * count, autoreset_mode="SameStep")
