"""One face for the ways in which simulators depart from a Gymnasium vector environment."""

import itertools
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch

from worldnets._base import trees

MODES = NEXT_STEP, SAME_STEP, DISABLED = "NextStep", "SameStep", "Disabled"
_FINAL_KEYS = ("final_obs", "final_observation")


class Environment(Protocol):
    """Gymnasium's interface."""

    def reset(self, *, seed: Any, options: Any) -> object: ...

    def step(self, action: Any, /) -> object: ...


def _layers(env: object) -> list[object]:
    """The wrappers from the outside in, and then the environment itself."""
    layers = [env]
    while (inner := getattr(layers[-1], "env", None)) is not None and hasattr(inner, "step"):
        if inner is layers[-1] or getattr(layers[-1], "unwrapped", None) is layers[-1]:
            break
        layers.append(inner)
    return [*layers, getattr(env, "unwrapped", layers[-1])]


def _find(env: object, name: str) -> Any:
    """An attribute of any layer, since wrappers pass on only those that they know."""
    return next((getattr(layer, name) for layer in _layers(env) if hasattr(layer, name)), None)


def _shows_batch(env: object) -> bool:
    return hasattr(env, "single_action_space") and hasattr(env, "num_envs")


def _hides_batch(env: object) -> bool:
    """Whether wrappers for single environments, as `gym.make` adds, are around a batched one."""
    if _find(env, "single_action_space") is None or _find(env, "num_envs") is None:
        return False
    # A wrapper may turn a batch of one into a true single environment.
    outer = getattr(env, "observation_space", None)
    inner = getattr(_layers(env)[-1], "observation_space", None)
    return _find(env, "num_envs") > 1 or outer == inner


def _mode_name(mode: object, source: str) -> str:
    name = getattr(mode, "value", mode)
    if not isinstance(name, str) or name not in MODES:
        raise ValueError(
            f"{source} must be a gymnasium.vector.AutoresetMode, or one of {MODES}; got {mode!r}."
        )
    return name


def _declared_mode(env: object) -> str:
    inner = _layers(env)[-1]
    # ManiSkill resets by itself only in its vector wrapper, which writes "SameStep" into metadata
    # that all its environments share.
    if hasattr(inner, "reconfiguration_freq"):
        return SAME_STEP if _find(env, "auto_reset") else DISABLED
    # The attribute comes first: vector environments of one class can share one metadata dict too.
    mode = getattr(inner, "autoreset_mode", None)
    mode = mode or getattr(env, "metadata", {}).get("autoreset_mode")
    if mode is None:
        raise ValueError(
            "The environment does not say how its finished episodes restart. Pass the Recorder "
            "autoreset_mode='NextStep' (the next step gives the new first observation), 'SameStep' "
            "(the last step gives it, as in Isaac Lab) or 'Disabled' (it waits for a reset)."
        )
    return _mode_name(mode, "The environment's autoreset mode")


def _rewrites_obs(env: object) -> bool:
    """Whether a wrapper changes the observations after the reset, and so misses the final one."""
    outer = itertools.takewhile(lambda layer: not hasattr(layer, "auto_reset"), _layers(env))
    wrappers = (type(layer) for layer in outer if layer is not _layers(env)[-1])
    return any(hasattr(kind, "observation") or hasattr(kind, "observations") for kind in wrappers)


def _final_obs(info: object) -> object:
    if not isinstance(info, Mapping):
        return None
    return next((info[key] for key in _FINAL_KEYS if key in info), None)


def _old_gym(what: str) -> ValueError:
    return ValueError(
        f"The environment has the old Gym interface: {what}. Gymnasium's reset(seed=, options=) "
        "gives (obs, info), and its step five values. Wrap it in shimmy.GymV21CompatibilityV0."
    )


class Simulator:
    """An environment, with what can be found out about it.

    Attributes:
        is_batched: Whether values have a first axis of `num_envs`.
        mode: How finished episodes restart; one of `MODES`.
    """

    def __init__(self, env: Environment, mode: object) -> None:
        self.env, self.is_batched = env, _shows_batch(env) or _hides_batch(env)
        self.num_envs = int(_find(env, "num_envs")) if self.is_batched else 1
        self._device: torch.device | None = None  # where it wants tensors, if it does
        if mode is not None:
            self.mode = _mode_name(mode, "`autoreset_mode`")
        else:
            self.mode = _declared_mode(env) if self.is_batched else DISABLED
        self._rewrites_obs = _rewrites_obs(env)

    def space(self, name: str) -> object:
        """The "observation_space" or "action_space" of one environment."""
        return _find(self.env, f"single_{name}" if self.is_batched else name)

    def reset(self, seed: object = None, options: object = None) -> tuple[object, object]:
        try:
            result = self.env.reset(seed=seed, options=options)
        except TypeError as error:
            if any(f"keyword argument {name!r}" in str(error) for name in ("seed", "options")):
                raise _old_gym("its reset lacks those keywords") from error
            raise
        obs, info = result if isinstance(result, tuple | list) and len(result) == 2 else (None, 0)
        if not isinstance(info, Mapping | list | None):
            raise _old_gym("its reset gives no info")
        if self.is_batched and self.mode == SAME_STEP and isinstance(info, list):
            raise ValueError(
                "Under same-step autoreset the recorder reads info['final_obs'], but info is a "
                "list. Remove the DictInfoToList wrapper."
            )
        self._device = self._action_device(obs)
        return obs, info

    def _action_device(self, obs: object) -> torch.device | None:
        tensors = [leaf for _, leaf in trees.leaves(obs) if isinstance(leaf, torch.Tensor)]
        if not tensors:
            return None
        # A wrapper that turns only the observations into tensors leaves the actions as arrays.
        is_foreign = not type(_layers(self.env)[-1]).__module__.startswith("gymnasium")
        has_device = any(hasattr(layer, "device") for layer in _layers(self.env))
        return tensors[0].device if has_device or (self.is_batched and is_foreign) else None

    def send(self, array: np.ndarray) -> object:
        """A copy of `array` `(num_envs, ...)`, in the form that the environment takes."""
        value = array.copy() if self.is_batched else array.copy()[0]
        return value if self._device is None else torch.as_tensor(value, device=self._device)

    def step(self, action: object) -> tuple[object, ...]:
        result = self.env.step(action)
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise _old_gym("its step does not give five values")
        if self.is_batched and self.mode != SAME_STEP and _final_obs(result[-1]) is not None:
            raise ValueError(
                "The environment gives a final observation, so it resets in the same step, but "
                f"its mode is {self.mode!r}. Pass autoreset_mode='SameStep' to the Recorder."
            )
        return tuple(result)

    def final_obs(self, info: object) -> object:
        """The last observations that a same-step reset has left in `info`, if they can be used."""
        return None if self._rewrites_obs else _final_obs(info)

    def restart(self, done: np.ndarray) -> object:
        """Reset the finished environments, and give the observations of all."""
        options = {"reset_mask": self.send(done)} if self.is_batched else None
        if options and self._device is not None:  # ManiSkill's spelling
            options["env_idx"] = self.send(np.flatnonzero(done))
        return self.reset(options=options)[0]
