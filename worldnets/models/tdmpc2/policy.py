"""The policy prior: the authors' for continuous values, and ours for choices."""

from typing import NamedTuple

import torch
from torch import Tensor

from worldnets._base.tensors import noise_like
from worldnets.distributions.draws import draw_one_hot
from worldnets.distributions.gaussian import HALF_LOG_2PI
from worldnets.functional import upcast
from worldnets.layers.base import Composite
from worldnets.models.tdmpc2.networks import head
from worldnets.observations.actions import action_specs
from worldnets.spaces import Discrete, Schema

_MOST_RIVALS = 8


class Proposal(NamedTuple):
    """One draw of the policy."""

    codes: Tensor
    """`(*B, A)`. Gradients reach the continuous values."""
    entropy: Tensor
    """`(*B)`: the bonus of the continuous values."""
    log_probs: Tensor
    """`(*B, A)`: of each option of a choice, and 0 for a continuous value."""


class PolicyPrior(Composite):
    """A continuous value is a normal draw squashed by tanh, and a choice a categorical one."""

    def __init__(self, input_dim: int, width: int, action_space: Schema) -> None:
        super().__init__()
        # Each choice is a group of the code, and so is each continuous key.
        self.sizes, self.is_choice = list[int](), list[bool]()
        for spec in action_specs(action_space).values():
            sizes = (
                spec.n * (spec.width // sum(spec.n)) if isinstance(spec, Discrete) else [spec.width]
            )
            self.sizes += sizes
            self.is_choice += [isinstance(spec, Discrete)] * len(sizes)
        self.choices = [
            n for n, is_choice in zip(self.sizes, self.is_choice, strict=True) if is_choice
        ]
        self.continuous_dim = sum(self.sizes) - sum(self.choices)
        self.mlp = head(input_dim, width, sum(self.sizes) + self.continuous_dim)

    def forward(
        self,
        features: Tensor,
        mask: Tensor | None = None,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> Proposal:
        centres, spreads = upcast(self.mlp(features)).split(
            [sum(self.sizes), self.continuous_dim], -1
        )
        log_std = -10 + 6 * (spreads.tanh() + 1)
        noise = noise_like(torch.randn, log_std, generator) if sample else torch.zeros_like(log_std)
        used: Tensor | int = self.continuous_dim
        if mask is not None and not self.choices:
            centres = centres * mask
            log_std = log_std * mask
            noise = noise * mask
            used = mask.sum(-1)
        # The authors scale the log-probability by the number of actions, and tanh's term cancels.
        entropy = used * (noise.square() / 2 + log_std + HALF_LOG_2PI).sum(-1)

        codes, log_probs, offsets = [], [], log_std.exp() * noise
        for centre, is_choice in zip(centres.split(self.sizes, -1), self.is_choice, strict=True):
            if is_choice:
                uniform = noise_like(torch.rand, centre[..., 0], generator) if sample else None
                codes.append(draw_one_hot(centre.detach(), uniform, 0.0))
                log_probs.append(centre.log_softmax(-1))
            else:
                own, offsets = offsets.tensor_split([centre.shape[-1]], -1)
                codes.append((centre + own).tanh())
                log_probs.append(torch.zeros_like(centre))
        return Proposal(torch.cat(codes, -1), entropy, torch.cat(log_probs, -1))

    def rivals(
        self, codes: Tensor, sample: bool = True, generator: torch.Generator | None = None
    ) -> Tensor:
        """`(M, *B, A)`: `codes`, and then those with other choices; all others of a small one."""
        count, groups = min(len(self.choices) * max(self.choices), _MOST_RIVALS), []
        for code, is_choice in zip(
            codes.detach().split(self.sizes, -1), self.is_choice, strict=True
        ):
            options = torch.arange(size := code.shape[-1], device=code.device)
            shifts = torch.zeros(count, dtype=torch.int64, device=code.device)
            if is_choice:
                order = torch.arange(max(size, count) - 1, device=code.device, dtype=code.dtype)
                order = noise_like(torch.rand, order, generator) if sample else order
                shifts[1:] = 1 + order.argsort()[: count - 1]
            groups.append(code[..., (options + shifts[:, None]) % size].movedim(-2, 0))
        return torch.cat(groups, -1)
