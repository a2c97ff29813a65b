"""Observations themselves as one vector of features, for models that have no encoder."""

from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor

from worldnets.observations import keys
from worldnets.observations.images import from_hwc, to_hwc
from worldnets.spaces import Discrete, Image, Schema


class RawFeatures:
    """The cameras' pixels from -1 to 1, and after them the other keys, scaled or one-hot.

    Args:
        has_cameras: False takes an image for a vector.
    """

    def __init__(self, space: Schema, has_cameras: bool = True) -> None:
        self.space, specs = space, space.leaves.items()
        self.cameras = {key: x for key, x in specs if isinstance(x, Image) and has_cameras}
        self.others = {key: x for key, x in specs if key not in self.cameras}
        self.places, self.width = dict[str, slice](), 0
        for key, spec in (self.cameras | self.others).items():
            self.places[key] = slice(self.width, self.width + keys.flat_width(spec))
            self.width += keys.flat_width(spec)
        self.vector_dim = sum(map(keys.flat_width, self.others.values()))
        self.vectors = slice(self.width - self.vector_dim, self.width)

    def among_vectors(self, key: str) -> slice:
        """The place of a key that is no camera, within `vectors`."""
        return slice(
            self.places[key].start - self.vectors.start, self.places[key].stop - self.vectors.start
        )

    def encode(self, obs: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        """The features `(*B, width)` of each key that `obs` has."""
        found = {}
        for key in (key for key in self.places if key in obs):
            spec = self.space.leaves[key]
            if key in self.cameras and isinstance(spec, Image):
                x = keys.scaling(spec, True).encode(to_hwc(spec, obs[key]), dtype).flatten(-3)
                found[key] = 2 * x - 1 if keys.is_unit_range(spec) else x
            else:
                found[key] = keys.flat_code(spec, obs[key], dtype, self.space.label(key), False)
        return found

    def frame(self, features: Tensor, key: str) -> Tensor:
        """A camera's `(*B, C, H, W)`."""
        shape = *self.cameras[key].size, self.cameras[key].channels
        return features[..., self.places[key]].unflatten(-1, shape).movedim(-1, -3)

    def join(self, frames: Iterable[Tensor], vectors: Tensor) -> Tensor:
        """The features of all cameras' `(*B, C, H, W)`, and of the other keys."""
        return torch.cat(
            (*(x.movedim(-3, -1).flatten(-3).to(vectors.dtype) for x in frames), vectors), -1
        )

    def predict(self, features: Tensor, wanted: Collection[str]) -> dict[str, keys.Prediction]:
        """Distributions in the data's units."""
        found = {}
        for key in (key for key in self.places if key in wanted):
            spec, x = self.space.leaves[key], features[..., self.places[key]]
            if key in self.cameras and isinstance(spec, Image):
                x = from_hwc(spec, x.unflatten(-1, (*spec.size, spec.channels)))
                x = (x + 1) / 2 if keys.is_unit_range(spec) else x
            elif not isinstance(spec, Discrete):
                x = x.reshape((*x.shape[:-1], *spec.shape))
            if isinstance(spec, Discrete) or spec.dtype == "bool":
                x = 20 * (x - 0.5)  # logits
            found[key] = keys.prediction(spec, x, key in self.cameras, gaussian=False)
        return found
