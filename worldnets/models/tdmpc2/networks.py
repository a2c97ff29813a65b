"""TD-MPC2's networks, from the zoo's parts."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from worldnets.layers.base import Composite, by_key, placement
from worldnets.layers.cnn import CNN
from worldnets.layers.linear import EnsembleLinear
from worldnets.layers.mlp import MLP
from worldnets.layers.norm import LayerNorm, SimNorm
from worldnets.layers.shift import random_shift
from worldnets.models.tdmpc2.config import Config
from worldnets.observations import keys
from worldnets.observations.images import as_pictures
from worldnets.observations.own import encode_with, output_width
from worldnets.spaces import Image, Schema

_SIDE, _SMALLEST_SIDE = 64, 25


def head(input_dim: int, width: int, output_dim: int) -> MLP:
    """Two blocks of linear, LayerNorm and Mish, and then a linear layer."""
    return MLP(input_dim, output_dim, [width, width], norm_layer=LayerNorm, activation=nn.Mish)


def to_latent(input_dim: int, hidden: Sequence[int], latent_dim: int) -> nn.Sequential:
    """Such blocks, of which the last has SimNorm in place of Mish."""
    activations = [*[nn.Mish] * len(hidden), None]
    mlp = MLP(input_dim, None, [*hidden, latent_dim], norm_layer=LayerNorm, activation=activations)
    return nn.Sequential(mlp, SimNorm())


class Drift(Composite):
    """Dynamics that add to the logits of the latent, which so stays put until they learn more."""

    def __init__(self, input_dim: int, width: int, latent_dim: int) -> None:
        super().__init__()
        self.change, self.norm = head(input_dim, width, latent_dim), SimNorm()

    def forward(self, joint: Tensor) -> Tensor:
        change = 0.1 * self.change(joint)
        return self.norm(joint[..., : change.shape[-1]].clamp(min=1e-8).log() + change)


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

    own: nn.ModuleList

    def __init__(self, space: Schema, config: Config, own: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.space, cnns = space, {}
        self.images, self.vectors = {}, {}
        width = config.task_dim if config.task is not None else 0
        for key, spec in space.leaves.items():
            if key in own:
                width += output_width(own[key], key)
            elif isinstance(spec, Image) and max(spec.size) >= _SMALLEST_SIDE:
                self.images[key], width = spec, width + 16 * config.channels
                cnns[key] = CNN(
                    spec.channels,
                    [config.channels] * 4,
                    kernel_size=[7, 5, 3, 3],
                    stride=[2, 2, 2, 1],
                    activation=[nn.ReLU] * 3 + [None],
                )
            elif key != config.task:
                self.vectors[key], width = spec, width + keys.flat_width(spec)
        self.cnns = by_key(cnns)
        if own:
            self.own = by_key(own)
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
        if hasattr(self, "own"):
            pairs = zip(vars(self.own)["keys"], self.own, strict=True)
            parts += [encode_with(module, self.space, key, leaves[key]) for key, module in pairs]
        return self.join(torch.cat((*parts, *task), -1))
