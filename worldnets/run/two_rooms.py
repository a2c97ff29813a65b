"""A dot in two rooms, seen from above: a small task for planning to a goal image."""

from typing import Any

import gymnasium as gym
import numpy as np

_SIDE, _RADIUS, _SPEED = 64, 3.0, 3.0
_WALL, _DOOR = (30, 34), (24, 40)  # its columns, and the rows that are open


class TwoRooms(gym.Env):
    """An action is the dot's velocity, and a door joins the rooms. There is no reward.

    The observation is a 64x64 frame, and `info["position"]` the dot's column and row.
    """

    observation_space = gym.spaces.Box(0, 255, (_SIDE, _SIDE, 3), np.uint8)

    def __init__(self, length: int = 50) -> None:
        self.action_space, self.length = gym.spaces.Box(-1, 1, (2,), np.float32), length
        self._rows, self._columns = np.mgrid[:_SIDE, :_SIDE] + 0.5
        is_wall = (self._columns > _WALL[0]) & (self._columns < _WALL[1])
        is_wall &= (self._rows < _DOOR[0]) | (self._rows > _DOOR[1])
        self._background = np.where(is_wall[..., None], 40.0, np.full(3, 240.0))

    @staticmethod
    def reached(info: dict[str, Any], goal: dict[str, Any]) -> bool:
        """Whether the dot covers the goal's centre."""
        return bool(np.linalg.norm(info["position"] - goal["position"]) < _RADIUS)

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps, self._position = 0, np.zeros(2)
        while not _is_free(self._position):
            self._position = self.np_random.uniform(0, _SIDE, 2)
        return self._frame(), {"position": self._position}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        for move in np.diag(_SPEED * np.clip(action, -1, 1)):  # one axis at a time, so it slides
            if _is_free(self._position + move):
                self._position = self._position + move
        self._steps += 1
        return self._frame(), 0.0, False, self._steps >= self.length, {"position": self._position}

    def _frame(self) -> np.ndarray:
        distance = np.hypot(self._columns - self._position[0], self._rows - self._position[1])
        cover = np.clip(_RADIUS + 1.5 - distance, 0, 1)[..., None]
        return (self._background + cover * ((220, 30, 30) - self._background)).astype(np.uint8)


def _is_free(position: np.ndarray) -> bool:
    column, row = position
    in_wall = _WALL[0] - _RADIUS < column < _WALL[1] + _RADIUS
    in_door = _DOOR[0] + _RADIUS < row < _DOOR[1] - _RADIUS
    return bool(
        position.min() > _RADIUS and position.max() < _SIDE - _RADIUS and (in_door or not in_wall)
    )
