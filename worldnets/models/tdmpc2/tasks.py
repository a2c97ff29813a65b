"""One model for several tasks."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from worldnets._base.tensors import constant
from worldnets.models.tdmpc2.config import Config
from worldnets.observations import keys
from worldnets.observations.actions import action_width
from worldnets.spaces import Discrete, Schema, Vector


class Tasks(nn.Module):
    """Raw leaves to their task's embedding `(*B, task_dim)` and action mask `(*B, A)`."""

    def __init__(self, obs_space: Schema, action_space: Schema, config: Config) -> None:
        super().__init__()
        self.key, width = str(config.task), action_width(action_space)
        spec = obs_space.leaves.get(self.key)
        if not isinstance(spec, Discrete) or spec.width != spec.n[0]:
            raise ValueError(
                f"`task` must name one discrete choice among {list(obs_space.leaves)}; got "
                f"{config.task!r}, which is {spec}."
            )
        dims = config.action_dims or (width,) * spec.width
        is_continuous = all(isinstance(x, Vector) for x in action_space.leaves.values())
        if (
            len(dims) != spec.width
            or max(dims) > width
            or (config.action_dims and not is_continuous)
        ):
            raise ValueError(
                f"`action_dims` must give each of {spec.width} tasks up to {width} continuous "
                f"values; got {dims} for {action_space}."
            )
        self.spec, self.label = spec, obs_space.label(self.key)
        self.masks = tuple(float(i < used) for used in dims for i in range(width))
        self.weight = nn.Parameter(torch.empty(spec.width, config.task_dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.weight, -0.02, 0.02)

    def forward(self, leaves: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        task = keys.one_hot_code(self.spec, leaves[self.key], self.weight.dtype, self.label)
        within_ball = self.weight / self.weight.detach().norm(dim=-1, keepdim=True).clamp(min=1)
        masks = constant(self.masks, task.dtype, task).view(len(self.weight), -1)
        return task @ within_ball, task @ masks
