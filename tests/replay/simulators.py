"""Stand-ins for batched simulators that need a GPU, with the interfaces of the real ones.

Environment `e` observes `[e, episode, step]`, and pays its action. Environment 0 ends for good
after 2 steps; the others reach their time limit after 3.
"""

import pytest
import torch

gym = pytest.importorskip("gymnasium")

BOX = gym.spaces.Box(-99, 99, (3,))


class Batched(gym.Env):
    """Like both ManiSkill's and Isaac Lab's, it is no VectorEnv, and it reuses its buffers."""

    def __init__(self, num_envs=2, key="policy"):
        self.num_envs, self.device, self.key, self.metadata = num_envs, "cpu", key, {}
        self.single_observation_space = gym.spaces.Dict({key: BOX}) if key else BOX
        self.single_action_space = gym.spaces.Box(-99, 99, (1,))
        self.observation_space, self.action_space = (
            gym.vector.utils.batch_space(space, num_envs)
            for space in (self.single_observation_space, self.single_action_space)
        )
        self.state = torch.tensor([[e, -1.0, 0] for e in range(num_envs)])

    def observe(self, state):
        return {self.key: state} if self.key else state

    def restart(self, chosen=slice(None)):
        self.state[chosen, 1] += 1
        self.state[chosen, 2] = 0
        return self.observe(self.state)

    def advance(self, action):
        reward = action.to(self.device)[:, 0]  # which fails on an array
        self.state[:, 2] += 1
        return reward, (self.state[:, 0] == 0) & (self.state[:, 2] == 2), self.state[:, 2] == 3


class ManiSkill(Batched):
    """Its BaseEnv (3.0) never resets by itself, and resets some by options["env_idx"]."""

    reconfiguration_freq = 0

    def reset(self, seed=None, options=None):
        return self.restart((options or {}).get("env_idx", slice(None))), {}

    def step(self, action):
        return self.observe(self.state), *self.advance(action), {}


class ManiSkillVectorEnv(gym.vector.VectorEnv):
    """It declares same-step autoreset in the inner environment's metadata, even if that is off."""

    def __init__(self, env, auto_reset=True):
        self._env, self.auto_reset, self.metadata = env, auto_reset, env.metadata
        for name in ("num_envs", "single_observation_space", "single_action_space"):
            setattr(self, name, env.get_wrapper_attr(name))
        self.metadata["autoreset_mode"] = gym.vector.AutoresetMode.SAME_STEP

    unwrapped = property(lambda self: self._env.unwrapped)

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed=seed, options=options)

    def step(self, actions):
        obs, reward, terminated, truncated, info = self._env.step(actions)
        if self.auto_reset and (done := terminated | truncated).any():
            final = self.unwrapped.observe(self.unwrapped.state.clone())
            obs, info = self.reset(options={"env_idx": done.nonzero()[:, 0]})
            info |= {"final_observation": final, "_final_observation": done}
        return obs, reward, terminated, truncated, info


class IsaacLab(Batched):
    """Its ManagerBasedRLEnv resets in the same step, and keeps one `extras` dict for good.

    Earlier versions declare no mode, and `final_obs` comes only with cfg.compute_final_obs.
    """

    is_vector_env = True

    def __init__(self, declares=True, compute_final_obs=True):
        super().__init__()
        self.extras, self.compute_final_obs = {}, compute_final_obs
        if declares:
            self.metadata["autoreset_mode"] = gym.vector.AutoresetMode.SAME_STEP

    def reset(self, seed=None, env_ids=None, options=None):
        return self.restart(), self.extras

    def step(self, action):
        reward, terminated, truncated = self.advance(action)
        if (done := terminated | truncated).any():
            if self.compute_final_obs:
                self.extras["final_obs"] = self.observe(self.state.clone())
            self.restart(done)
        return self.observe(self.state), reward, terminated, truncated, self.extras
