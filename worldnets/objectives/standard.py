"""Dreamer's own objectives. The networks that they train belong to the world model."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from worldnets.dynamics.protocol import LatentDistribution
from worldnets.functional import at_least_float32, floor_kl
from worldnets.objectives.context import Context
from worldnets.objectives.heads import ScalarHead
from worldnets.observations.decoder import MultiDecoder
from worldnets.spaces import Schema
from worldnets.training.joined import joined


class KL(NamedTuple):
    """KL(posterior, prior), floored at `free_nats`, with gradients to one side only."""

    distribution: Callable[[Tensor], LatentDistribution]
    free_nats: float
    over: Literal["step", "mean"]

    def dynamics(self, context: Context) -> Tensor:
        """Pulls the prior toward the posterior."""
        return self._between(context.posterior.detach(), context.prior)

    def representation(self, context: Context) -> Tensor:
        """Pulls the posterior toward the prior."""
        return self._between(context.posterior, context.prior.detach())

    def _between(self, posterior: Tensor, prior: Tensor) -> Tensor:
        kl = self.distribution(posterior).kl(self.distribution(prior))
        if self.over == "mean":  # which is that of all ranks
            return torch.where(joined(kl.detach()).mean() < self.free_nats, self.free_nats, kl)
        return floor_kl(kl, self.free_nats)


def reward_loss(head: ScalarHead, context: Context) -> Tensor:
    """The head's loss on the reward that led to each row."""
    return head.predict(context.features).loss(context.batch["reward"])


def continue_loss(head: ScalarHead, horizon: float | None, context: Context) -> Tensor:
    """The head's loss on "not terminal". With a `horizon`, it learns the discount too."""
    alive = ~context.batch["is_terminal"].bool()
    target = alive.to(at_least_float32(context.features.dtype)) * (
        1 - 1 / horizon if horizon else 1
    )
    return head.predict(context.features).loss(target)


def reconstruction_losses(
    decoder: MultiDecoder,
    space: Schema,
    keys: Sequence[str],
    shapes_features: bool,
    context: Context,
) -> dict[str, Tensor]:
    """The decoder's loss on each of `keys`."""
    features = context.features if shapes_features else context.features.detach()
    predictions = space.flatten(decoder.predict(features), partial=True)
    for key in keys:
        if key not in predictions:
            raise ValueError(
                f"The decoder predicts no {space.label(key)}; list {key!r} in `encode_only`."
            )
    truth = space.flatten(context.batch["obs"])
    return {key: predictions[key].loss(truth[key]) for key in keys}
