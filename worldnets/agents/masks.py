"""Action masks that come with the observations, and are predicted in imagination."""

from collections.abc import Mapping

import torch
from torch import Tensor

from worldnets.dynamics.actions import action_specs
from worldnets.layers.base import required
from worldnets.observations import keys
from worldnets.spaces import Discrete
from worldnets.world_model import WorldModel


class ObservedMasks:
    """`mask` is an observation key, such keys by action key, or None for no masks."""

    def __init__(self, model: WorldModel, mask: str | Mapping[str, str] | None) -> None:
        self.obs_space, self.action_space = model.obs_space, model.action_space
        specs = action_specs(model.action_space)
        widths = {key: spec.width for key, spec in specs.items() if isinstance(spec, Discrete)}
        if isinstance(mask, str) and len(widths) != 1:
            raise ValueError(
                f"The discrete actions are {list(widths)}, so `mask` must be a dict from some of "
                "those to observation keys."
            )
        self.sources = dict.fromkeys(widths, mask) if isinstance(mask, str) else dict(mask or {})
        decoded = getattr(model.decoder, "mlp_keys", ())
        for action, source in self.sources.items():
            spec = self.obs_space.leaves.get(source)
            if spec is None or source not in decoded or spec.shape != (widths.get(action),):
                raise ValueError(
                    f"The mask of action {action!r} must be a flat key that the model decodes, "
                    f"with one flag per choice. The choices are {widths} and the decoded keys "
                    f"{list(decoded)}; got {source!r}, which is {spec}."
                )

    def read(self, obs: object, last: int | None = None) -> object:
        """The masks in `obs`, as `Actor.predict` takes them; of sequences, the `last` steps'."""
        if not self.sources:
            return None
        leaves, _ = self.obs_space.tensors(obs)
        found = {action: leaves[source] != 0 for action, source in self.sources.items()}
        if last is not None:  # a final observation may allow nothing, and still starts a rollout
            found = {
                action: self._likely(action, x[:, -last:].float()) for action, x in found.items()
            }
        return self.action_space.unflatten(found)

    def predict(self, model: WorldModel, features: Tensor) -> object:
        """The masks that the decoder expects at `features` `(*B, F)`."""
        if not self.sources:
            return None
        outputs, found = required(model.decoder, "decoder", "mlp_decoder")(features), {}
        for action, source in self.sources.items():
            spec, symlog = self.obs_space.leaves[source], model.config.symlog
            chances = keys.prediction(spec, outputs[source], symlog, False).mean
            found[action] = self._likely(action, chances)
        return self.action_space.unflatten(found)

    def _likely(self, action: str, chances: Tensor) -> Tensor:
        """The choices that are more likely allowed than not, and always the likeliest one."""
        spec = self.action_space.leaves[action]
        sizes = spec.n if isinstance(spec, Discrete) else ()
        groups = chances.nan_to_num().split(list(sizes) if len(sizes) > 1 else sizes[0], -1)
        return torch.cat([(x > 0.5) | (x == x.amax(-1, keepdim=True)) for x in groups], -1)
