"""The examples' environments, by name."""

import os

import gymnasium as gym

PENDULUM_PIXELS = "pendulum-pixels"


class PendulumPixels(gym.ObservationWrapper):
    """Gymnasium's pendulum as 64x64 frames. The torque arrow would give the action away."""

    def __init__(self):
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        super().__init__(gym.make("Pendulum-v1", render_mode="rgb_array", max_episode_steps=40))
        self.unwrapped.screen_dim = 128
        self.observation_space = gym.spaces.Box(0, 255, (64, 64, 3), "uint8")

    def observation(self, _):
        self.unwrapped.last_u = None
        return self.render()[32:96, 32:96]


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


def make_env(name, **options):
    if name == PENDULUM_PIXELS:
        return PendulumPixels()
    if name == "crafter":
        return Crafter()
    if name.startswith("ALE/") or "NoFrameskip" in name:
        try:
            import ale_py
        except ImportError:
            raise ValueError(f"{name} needs an extra: pip install 'worldnets[atari]'.") from None
        gym.register_envs(ale_py)
    return gym.make(name, **options)
