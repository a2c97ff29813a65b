"""Many observation keys from one feature vector."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from worldnets._base.tensors import Array
from worldnets.init import Scheme
from worldnets.layers.base import Composite, as_size, check_width, required
from worldnets.layers.factories import ModuleType
from worldnets.layers.mlp import Style
from worldnets.layers.norm import RMSNorm
from worldnets.observations import keys
from worldnets.observations.encoder import child_keys
from worldnets.observations.geometry import ImageNet, plan_stages
from worldnets.observations.images import ImageDecoder
from worldnets.observations.vectors import VectorDecoder
from worldnets.spaces import Image, Schema
from worldnets.spaces.specs import Spec


class Predictions(Protocol):
    """For type checkers: one key's distribution, or dicts and tuples of them, like the space."""

    @property
    def mean(self) -> Tensor: ...

    @property
    def mode(self) -> Tensor: ...

    def loss(self, target: Array) -> Tensor: ...

    def items(self) -> Iterable[tuple[str, "Predictions"]]: ...

    def __getitem__(self, key: str | int) -> "Predictions": ...


def _labelled(name: str, child: nn.Module, output: object) -> Mapping[str, object]:
    if isinstance(output, Mapping):
        return output
    items = output if isinstance(output, list | tuple) else [output]
    labels = getattr(child, "keys", None)
    if labels is None or len(labels) != len(items) or len(set(labels)) != len(labels):
        raise ValueError(
            f"`{name}` returned {len(items)} unnamed outputs, but its `keys` are {labels}. "
            "Return a dict, or give it one distinct key per output."
        )
    return dict(zip(labels, items, strict=True))


class MultiDecoder(Composite):
    """Merges the outputs of an image decoder and a vector decoder.

    `MultiDecoder.from_space(space, input_dim)` builds both for you, and its `predict` gives
    distributions in the data's own units. To bring your own, pass them here.

    Args:
        cnn_decoder, mlp_decoder: Modules from features to a dict, or to a tensor or a sequence of
            them that their `keys` attribute names. One may be None.

    Shape: `(*B, features)` to one dict of all outputs. A lone decoder's only tensor is returned
    bare.
    """

    def __init__(self, cnn_decoder: nn.Module | None, mlp_decoder: nn.Module | None) -> None:
        super().__init__()
        if cnn_decoder is None and mlp_decoder is None:
            raise ValueError("`cnn_decoder` and `mlp_decoder` are both None; give at least one.")
        self.cnn_decoder, self.mlp_decoder = cnn_decoder, mlp_decoder
        self.space: Schema | None = None
        self._input_dim, self._symlog, self._gaussian = 0, False, False

    @classmethod
    def from_space(
        cls,
        space: object,
        input_dim: int,
        *,
        overrides: Mapping[str, Spec] | None = None,
        encode_only: Collection[str] = (),
        deter_dim: int | None = None,
        blocks: int = 8,
        gaussian: bool = False,
        image_net: ImageNet = "pooled",
        depth: int = 16,
        mults: Sequence[int] = (2, 3, 4, 4),
        kernel: int = 5,
        units: int = 256,
        layers: int = 3,
        symlog: bool = True,
        norm: ModuleType = RMSNorm,
        activation: ModuleType = nn.SiLU,
        image_activation: ModuleType = None,
        init: Scheme = "normal_in",
    ) -> "MultiDecoder":
        """A decoder of every key in `space`, each to exactly its own shape.

        Calling it gives the network's outputs, nested like the space; `predict` gives
        distributions. Arguments not listed here are those of `MultiEncoder.from_space`.

        Args:
            input_dim: The width of the features.
            encode_only: Keys to leave out.
            deter_dim, blocks: If the features are an RSSM's, the width of their deterministic
                part. A "pooled" network then reads it through that many diagonal blocks, as
                DreamerV3 does; otherwise it starts with a dense layer.
            gaussian: Score real values as unit Gaussians (V1 and V2), not by squared error.

        >>> import torch
        >>> decoder = MultiDecoder.from_space({"image": Image((84, 84, 3))}, 32)
        >>> pixels = decoder.predict(torch.zeros(2, 32))["image"].mode
        >>> pixels.shape, pixels.dtype
        (torch.Size([2, 84, 84, 3]), torch.uint8)
        """
        schema, input_dim = Schema(space, overrides=overrides), as_size(input_dim, "input_dim")
        schema.require(encode_only, "encode_only")
        specs = {key: spec for key, spec in schema.leaves.items() if key not in encode_only}
        if not specs:
            raise ValueError("`encode_only` names every key; leave at least one to decode.")
        images = {key: spec for key, spec in specs.items() if isinstance(spec, Image)}
        vectors = {key: spec for key, spec in specs.items() if not isinstance(spec, Image)}
        groups = plan_stages(images, image_net, depth, mults)
        style = Style(norm=norm, activation=activation, init=init)
        cnn = mlp = None
        if images:
            image_style = Style(norm=norm, activation=image_activation or activation, init=init)
            cnn = ImageDecoder(groups, input_dim, deter_dim, blocks, units, kernel, **image_style)
        if vectors:
            hidden = [units] * as_size(layers, "layers", 0)
            mlp = VectorDecoder(vectors, input_dim, hidden, **style)
        decoder = cls(cnn, mlp)
        decoder.space, decoder._input_dim = schema, input_dim
        decoder._symlog, decoder._gaussian = symlog, gaussian
        return decoder

    @property
    def cnn_keys(self) -> Sequence[str]:
        """The keys that the image decoder writes."""
        return child_keys(self.cnn_decoder)

    @property
    def mlp_keys(self) -> Sequence[str]:
        """The keys that the vector decoder writes."""
        return child_keys(self.mlp_decoder)

    def _example_inputs(self) -> tuple[object, ...]:
        return () if self.space is None else (self._zeros(self._input_dim),)

    def forward(self, x: Tensor) -> Any:
        if self.space is not None:
            check_width(self, x, self._input_dim, "features")
        children = {"cnn_decoder": self.cnn_decoder, "mlp_decoder": self.mlp_decoder}
        results = [(name, child, child(x)) for name, child in children.items() if child is not None]
        if len(results) == 1:
            lone = results[0][2]
            if isinstance(lone, list | tuple) and len(lone) == 1:
                return lone[0]
            if isinstance(lone, Tensor):
                return lone
        merged: dict[str, object] = {}
        for result in results:
            outputs = _labelled(*result)
            repeated = [key for key in outputs if key in merged]
            if repeated:
                raise ValueError(f"Both decoders return {repeated}; give each key to only one.")
            merged.update(outputs)
        return merged if self.space is None else self.space.unflatten(merged)

    def predict(self, features: Tensor) -> Predictions:
        """`(*B, input_dim)` to a distribution per key, nested like the space.

        Each has `.mode` (shaped and typed like the observation), `.mean` and `.loss(target)`.
        """
        if self.space is None:
            raise ValueError(
                "`predict` needs to know the space; build the decoder with "
                "MultiDecoder.from_space, or call it for its raw outputs."
            )
        outputs = self.space.flatten(self(features), partial=True)
        return self.space.unflatten(self._distributions(outputs))

    def predict_keys(self, features: Tensor, wanted: Collection[str]) -> dict[str, keys.Prediction]:
        """`predict` for some keys, by key. A network that gives none of them does not run."""
        outputs: dict[str, Tensor] = {}
        for child in self.cnn_decoder, self.mlp_decoder:
            if child is not None and any(key in wanted for key in child_keys(child)):
                outputs |= {key: x for key, x in child(features).items() if key in wanted}
        return self._distributions(outputs)

    def _distributions(self, outputs: Mapping[str, Tensor]) -> dict[str, keys.Prediction]:
        specs, options = required(self.space, "space", "leaves"), (self._symlog, self._gaussian)
        return {key: keys.prediction(specs[key], x, *options) for key, x in outputs.items()}

    def extra_repr(self) -> str:
        if self.space is None:
            return ""
        sources = dict.fromkeys(self.cnn_keys, "cnn") | dict.fromkeys(self.mlp_keys, "mlp")
        return "\n".join(
            f"{keys.describe(key, spec, self._symlog)} <- "
            + (
                f"{sources[key]}_decoder, {keys.describe_loss(spec, self._gaussian)}"
                if key in sources
                else "not decoded"
            )
            for key, spec in self.space.leaves.items()
        )
