"""TD-MPC2's networks, from the zoo's parts."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldnets._tensors import noise_like
from worldnets.distributions.draws import draw_one_hot
from worldnets.distributions.gaussian import HALF_LOG_2PI
from worldnets.functional import upcast
from worldnets.layers.base import Composite, placement
from worldnets.layers.cnn import CNN
from worldnets.layers.linear import EnsembleLinear
from worldnets.layers.mlp import MLP
from worldnets.layers.norm import LayerNorm, SimNorm
from worldnets.layers.shift import random_shift
from worldnets.models.tdmpc2.config import Config
from worldnets.observations import keys
from worldnets.observations.actions import action_specs
from worldnets.observations.images import as_pictures
from worldnets.spaces import Discrete, Image, Schema

_SIDE, _SMALLEST_SIDE = 64, 25
_CHOICE_ENTROPY = 30  # a saturated softmax gets no gradient, so a choice needs a larger bonus


def head(input_dim: int, width: int, output_dim: int) -> MLP:
    """Two blocks of linear, LayerNorm and Mish, and then a linear layer."""
    return MLP(input_dim, output_dim, [width, width], norm_layer=LayerNorm, activation=nn.Mish)


def to_latent(input_dim: int, hidden: Sequence[int], latent_dim: int) -> nn.Sequential:
    """Such blocks, of which the last has SimNorm in place of Mish."""
    activations = [*[nn.Mish] * len(hidden), None]
    mlp = MLP(input_dim, None, [*hidden, latent_dim], norm_layer=LayerNorm, activation=activations)
    return nn.Sequential(mlp, SimNorm())


def initialize(module: nn.Module, zero_last: bool = False) -> None:
    """Linear weights start small, or in the last layer at 0."""
    layers = [x for x in module.modules() if isinstance(x, nn.Linear | EnsembleLinear)]
    for layer in layers:
        nn.init.normal_(layer.weight, std=0 if zero_last and layer is layers[-1] else 0.02)
        nn.init.zeros_(layer.bias)


class Encoder(Composite):
    """Raw leaves `(*B, ...)`, and a task's embedding, to a latent `(*B, latent_dim)`.

    Each image is resized to 64x64 for a CNN of its own; a small grid counts as a vector. An MLP
    joins all keys. As in the authors' code, a lone image whose CNN gives `latent_dim` has none.
    """

    def __init__(self, space: Schema, config: Config) -> None:
        super().__init__()
        self.space, self.cnns = space, nn.ModuleList()
        self.images, self.vectors = {}, {}
        width = config.task_dim if config.task is not None else 0
        for key, spec in space.leaves.items():
            if isinstance(spec, Image) and max(spec.size) >= _SMALLEST_SIDE:
                self.images[key], width = spec, width + 16 * config.channels
                self.cnns.append(
                    CNN(
                        spec.channels,
                        [config.channels] * 4,
                        kernel_size=[7, 5, 3, 3],
                        stride=[2, 2, 2, 1],
                        activation=[nn.ReLU] * 3 + [None],
                    )
                )
            elif key != config.task:
                self.vectors[key], width = spec, width + keys.flat_width(spec)
        hidden = [config.encoder_width] * config.encoder_layers
        is_bare = len(self.images) == len(space.leaves) == 1 and width == config.latent_dim
        self.join = SimNorm() if is_bare else to_latent(width, hidden, config.latent_dim)

    def forward(
        self,
        leaves: Mapping[str, Tensor],
        task: Sequence[Tensor],
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        _, dtype = placement(self)
        parts = [
            keys.flat_code(spec, leaves[key], dtype, self.space.label(key), symlog=False)
            for key, spec in self.vectors.items()
        ]
        for (key, spec), cnn in zip(self.images.items(), self.cnns, strict=True):
            pictures = as_pictures(spec, leaves[key], dtype, _SIDE) - 0.5
            pictures = random_shift(pictures, 3, generator) if sample else pictures
            parts.append(cnn(pictures).flatten(-3))
        return self.join(torch.cat((*parts, *task), -1))


class PolicyPrior(Composite):
    """Features to action codes `(*B, A)` with their gradient, and their entropy bonus `(*B)`.

    A continuous value is a normal draw squashed by tanh. A choice is a straight-through one-hot.
    """

    def __init__(self, input_dim: int, width: int, action_space: Schema) -> None:
        super().__init__()
        specs = action_specs(action_space).values()
        # Each choice is a group of the code, and so is each continuous key.
        self.groups = [
            group
            for spec in specs
            for group in (
                [(n, True) for n in spec.n * (spec.width // sum(spec.n))]
                if isinstance(spec, Discrete)
                else [(spec.width, False)]
            )
        ]
        self.action_dim = sum(size for size, _ in self.groups)
        self.continuous_dim = sum(size for size, is_choice in self.groups if not is_choice)
        self.mlp = head(input_dim, width, self.action_dim + self.continuous_dim)

    def forward(
        self,
        features: Tensor,
        mask: Tensor | None,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, Tensor]:
        centres, spreads = upcast(self.mlp(features)).split(
            [self.action_dim, self.continuous_dim], -1
        )
        log_std = -10 + 6 * (spreads.tanh() + 1)
        noise = noise_like(torch.randn, log_std, generator) if sample else torch.zeros_like(log_std)
        if mask is not None:
            centres, log_std, noise = centres * mask, log_std * mask, noise * mask
        # The authors scale the log-probability by the number of actions, and tanh's term cancels.
        used = self.continuous_dim if mask is None else mask.sum(-1)
        entropy = used * (noise.square() / 2 + log_std + HALF_LOG_2PI).sum(-1)

        codes, offsets = [], log_std.exp() * noise
        pieces = centres.split([size for size, _ in self.groups], -1)
        for centre, (size, is_choice) in zip(pieces, self.groups, strict=True):
            if is_choice:
                uniform = noise_like(torch.rand, centre[..., 0], generator) if sample else None
                codes.append(draw_one_hot(centre, uniform, 0.0))
                entropy = entropy - _CHOICE_ENTROPY * (
                    centre.softmax(-1) * F.log_softmax(centre, -1)
                ).sum(-1)
            else:
                codes.append((centre + offsets[..., :size]).tanh())
                offsets = offsets[..., size:]
        return torch.cat(codes, -1), entropy
