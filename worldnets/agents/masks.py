"""Action masks that come with the observations, and are predicted in imagination."""

from collections.abc import Mapping

import torch
from torch import Tensor

from worldnets._base.states import features_of
from worldnets.core.model import Model
from worldnets.observations.actions import action_specs
from worldnets.spaces import Discrete


class ObservedMasks:
    """`mask` is an observation key, such keys by action key, or None for no masks."""

    def __init__(self, model: Model, mask: str | Mapping[str, str] | None) -> None:
        self.obs_space, self.action_space = model.obs_space, model.action_space
        specs = action_specs(model.action_space)
        widths = {key: spec.width for key, spec in specs.items() if isinstance(spec, Discrete)}
        if isinstance(mask, str) and len(widths) != 1:
            raise ValueError(
                f"The discrete actions are {list(widths)}, so `mask` must be a dict from some of "
                "those to observation keys."
            )
        self.sources = dict.fromkeys(widths, mask) if isinstance(mask, str) else dict(mask or {})
        flat = [key for key, spec in self.obs_space.leaves.items() if len(spec.shape) == 1]
        blank = features_of(model.initial(1))
        decoded = list(model.decode_keys(blank, flat)) if self.sources else []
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

    def predict(self, model: Model, features: Tensor) -> object:
        """The masks that the decoder expects at `features` `(*B, F)`."""
        if not self.sources:
            return None
        decoded = model.decode_keys(features, self.sources.values())
        found = {k: self._likely(k, decoded[source].mean) for k, source in self.sources.items()}
        return self.action_space.unflatten(found)

    def _likely(self, action: str, chances: Tensor) -> Tensor:
        """The choices that are more likely allowed than not, and always the likeliest one."""
        spec = self.action_space.leaves[action]
        sizes = spec.n if isinstance(spec, Discrete) else ()
        groups = chances.nan_to_num().split(list(sizes) if len(sizes) > 1 else sizes[0], -1)
        return torch.cat([(x > 0.5) | (x == x.amax(-1, keepdim=True)) for x in groups], -1)
