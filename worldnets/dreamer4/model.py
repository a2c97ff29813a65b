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
        if not isinstance(tokenizer, Tokenizer) or not isinstance(dynamics, ShortcutDynamics):
            kinds = f"{type(tokenizer).__name__} and {type(dynamics).__name__}"
            raise TypeError(f"Dreamer4 takes a Tokenizer and ShortcutDynamics, got {kinds}.")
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
        if missing := [name for name in ("obs", "prev_action", "is_first") if name not in batch]:
            raise ValueError(f"The batch lacks {missing}.")
        obs, first = batch["obs"], batch["is_first"]
        loss = self.tokenizer(obs, first, sample=sample, generator=generator)
        with torch.no_grad():
            latents, _ = self.tokenizer.encode(obs, first)
        rows = latents, batch["prev_action"], first
        return {
            "tokenizer": loss,
            "dynamics": self.dynamics(*rows, sample=sample, generator=generator),
        }

    def _example_inputs(self) -> tuple[object, ...]:
        (obs,), (_, actions, first) = (
            self.tokenizer._example_inputs(),
            self.dynamics._example_inputs(),
        )
        return ({"obs": obs, "prev_action": actions, "is_first": first},)
