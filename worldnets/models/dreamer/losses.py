"""A Dreamer's losses, from what it inferred."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from worldnets.functional import at_least_float32, upcast
from worldnets.layers.base import required
from worldnets.model import Draw
from worldnets.models.dreamer.dynamics import RSSM, Dynamics, RSSMState, State
from worldnets.models.dreamer.dynamics.rssm import kl_losses
from worldnets.objectives.context import Context
from worldnets.spaces.batch import Batch

if TYPE_CHECKING:
    from worldnets.models.dreamer.model import WorldModel


def compute(model: "WorldModel", inferred: Context) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Each loss, `(B, T)` or a scalar, and the metrics."""
    config, batch, features = model.config, inferred.batch, inferred.features
    sides = model.dynamics.distribution, inferred.prior, inferred.posterior
    losses, kl = kl_losses(*sides, config.free_nats, config.free_nats_over, inferred.seen)
    if model.reward is not None:
        losses["reward"] = model.reward.predict(features).loss(batch["reward"])
    if model.continuation is not None:
        alive = (~batch["is_terminal"].bool()).to(at_least_float32(features.dtype))
        losses["continue"] = model.continuation.predict(features).loss(
            alive * model.learnt_discount
        )
    if model.decoder is not None:
        losses |= _reconstruction(
            model, features if model.reconstructs else features.detach(), batch
        )
    for name, objective in getattr(model, "objectives", {}).items():
        result = objective(inferred)
        parts = result.items() if isinstance(result, Mapping) else [("", result)]
        losses |= {f"{name}/{key}" if key else name: loss for key, loss in parts}

    lead = batch["is_first"].shape
    for name, loss in losses.items():
        if not isinstance(loss, Tensor) or (loss.dim() and loss.shape != lead):
            raise ValueError(
                f"The loss {name!r} must be a scalar, or have the leading dimensions "
                f"{tuple(lead)}; got {getattr(loss, 'shape', loss)}."
            )
        if "obs_missing" in batch and loss.dim() and name not in ("reward", "continue"):
            loss = loss.where(inferred.seen, 0)
        losses[name] = upcast(loss)
    return losses, {"kl": kl.mean(), **_entropies(model.dynamics, inferred)}


def _reconstruction(model: "WorldModel", features: Tensor, batch: Batch) -> dict[str, Tensor]:
    space = model.obs_space
    predictions = space.flatten(model.decoder.predict(features), partial=True)
    for key in model._decoded:
        if key not in predictions:
            raise ValueError(
                f"The decoder predicts no {space.label(key)}; list {key!r} in `encode_only`."
            )
    truth = space.flatten(batch["obs"])
    return {space.label(key): predictions[key].loss(truth[key]) for key in model._decoded}


@torch.no_grad()
def _entropies(dynamics: Dynamics, inferred: Context) -> dict[str, Tensor]:
    sides = {"prior": inferred.prior, "posterior": inferred.posterior}
    found = {name: dynamics.distribution(params) for name, params in sides.items()}
    return {f"entropy/{k}": x.entropy().mean() for k, x in found.items() if hasattr(x, "entropy")}


def with_prior_draws(
    dynamics: Dynamics, states: State, prior: Tensor, batch: Batch, draw: Draw
) -> State:
    """Where an episode's last observation is missing, the heads see what imagination would."""
    if not isinstance(dynamics, RSSM):
        return states
    noise = dynamics._noise(1, batch["is_first"].numel(), **draw)
    noise = None if noise is None else noise[0].unflatten(0, batch["is_first"].shape)
    stoch = dynamics.latent.draw(prior, noise).detach().to(states.stoch.dtype)
    missing = batch["obs_missing"].bool()[..., None]
    return RSSMState(states.deter, torch.where(missing, stoch, states.stoch))


def goal_cost(model: "WorldModel", features: Tensor, goal: dict[str, Tensor] | Tensor) -> Tensor:
    """See `WorldModel.goal_cost`."""
    lead = features.shape[:-1]
    if isinstance(goal, Tensor):
        latent, distribution = (
            required(model.dynamics, "dynamics", "latent"),
            model.dynamics.distribution,
        )
        deter = features[..., : latent.deter_dim]
        posterior = latent.posterior(deter, goal.expand(*lead, -1))
        return distribution(posterior).kl(distribution(latent.prior(deter)))
    specs, predictions = model.obs_space.leaves, model.decode_keys(features, goal)
    costs = [x.loss(goal[key].expand(*lead, *specs[key].shape)) for key, x in predictions.items()]
    return torch.stack(costs).sum(0)
