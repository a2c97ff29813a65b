"""A Dreamer's losses, from what it inferred."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from worldnets.core.parts import check_loss
from worldnets.functional import at_least_float32, floor_kl, upcast
from worldnets.objectives.context import Context
from worldnets.training.joined import joined

if TYPE_CHECKING:
    from worldnets.models.dreamer.model import WorldModel


def compute(
    model: "WorldModel", inferred: Context, obs: dict[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Each loss, `(N, T)`, and the metrics."""
    batch, features = inferred.batch, inferred.features
    losses, metrics = _kl(model, inferred)
    if model.reward is not None:
        losses["reward"] = model.reward.predict(features).loss(batch["reward"])
    if model.continuation is not None:
        alive = (~batch["is_terminal"].bool()).to(at_least_float32(features.dtype))
        losses["continue"] = model.continuation.predict(features).loss(
            alive * model.learnt_discount
        )
    if model.decoder is not None:
        decoded = model.decoder.predict(features if model.reconstructs else features.detach())
        predictions = model.obs_space.flatten(decoded, partial=True)
        for key in model._decoded:
            label = model.obs_space.label(key)
            if key not in predictions:
                raise ValueError(f"The decoder predicts no {label}; list {key!r} in `encode_only`.")
            losses[label] = predictions[key].loss(obs[key])
    for name, loss in losses.items():
        check_loss(name, loss, features.shape[:-1])
        if "obs_missing" in batch and loss.dim() and name not in ("reward", "continue"):
            loss = loss.where(inferred.seen, 0)
        losses[name] = upcast(loss)
    return losses, metrics


def _kl(model: "WorldModel", inferred: Context) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """KL(posterior, prior) as one floored loss for each side, and the metrics."""
    config, distribution, mean = model.config, model.dynamics.distribution, None
    prior, posterior = torch.as_tensor(inferred.prior), torch.as_tensor(inferred.posterior)
    fixed = {"prior": distribution(prior.detach()), "posterior": distribution(posterior.detach())}
    sides = {
        "dynamics": fixed["posterior"].kl(distribution(prior)),
        "representation": distribution(posterior).kl(fixed["prior"]),
    }
    kl = sides["dynamics"].detach()
    if config.free_nats_over == "mean":  # of the steps whose observation was seen, on all ranks
        sums = torch.stack((kl.where(inferred.seen, 0).sum(), inferred.seen.sum()))
        mean = torch.div(*joined(sums[None]).sum(0))
    floor = config.free_nats, config.free_nats_over
    metrics = {
        f"entropy/{k}": x.entropy().mean() for k, x in fixed.items() if hasattr(x, "entropy")
    }
    return {k: floor_kl(x, *floor, mean=mean) for k, x in sides.items()}, {
        "kl": kl.mean(),
        **metrics,
    }
