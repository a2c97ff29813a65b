"""A tokenizer with its dynamics."""

import torch
from torch import Tensor

from worldnets.dreamer4.shortcut import ShortcutDynamics
from worldnets.dreamer4.tokenizer import Tokenizer
from worldnets.layers.base import Composite
from worldnets.spaces.batch import Batch


class Dreamer4(Composite):
    """The pair that `wn.evaluate` and the pictures take, and that one file saves.

    Train the tokenizer first, and then the dynamics on its latents.
    """

    def __init__(self, tokenizer: Tokenizer, dynamics: ShortcutDynamics) -> None:
        super().__init__()
        if tokenizer.latent_shape != dynamics.latent_shape:
            raise ValueError(
                f"The tokenizer gives latents of shape {tokenizer.latent_shape}, but the dynamics "
                f"take {dynamics.latent_shape}. Build them with *tokenizer.latent_shape."
            )
        self.tokenizer, self.dynamics = tokenizer, dynamics
        self.obs_space, self.action_space = tokenizer.obs_space, dynamics.action_space

    def forward(
        self, batch: Batch, *, sample: bool = True, generator: torch.Generator | None = None
    ) -> dict[str, Tensor]:
        """Each part's loss `(B, T)`, as "tokenizer" and "dynamics". Neither trains the other."""
        obs, first = batch["obs"], batch["is_first"]
        with torch.no_grad():
            latents, _ = self.tokenizer.encode(obs, first)
        rows = latents, batch["prev_action"], first
        return {
            "tokenizer": self.tokenizer(obs, first, sample=sample, generator=generator),
            "dynamics": self.dynamics(*rows, sample=sample, generator=generator),
        }

    def _example_inputs(self) -> tuple[object, ...]:
        (obs,), (_, actions, first) = (
            self.tokenizer._example_inputs(),
            self.dynamics._example_inputs(),
        )
        return ({"obs": obs, "prev_action": actions, "is_first": first},)
