"""One embedding from many observation keys."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from worldnets.init import Scheme
from worldnets.layers.base import Composite, as_size, placement, required
from worldnets.layers.factories import ModuleType
from worldnets.layers.norm import RMSNorm
from worldnets.observations.geometry import ImageNet, plan_stages
from worldnets.observations.images import ImageEncoder
from worldnets.observations.vectors import VectorEncoder
from worldnets.spaces import Image, Schema
from worldnets.spaces.specs import Spec


def child_keys(child: nn.Module | None) -> Sequence[str]:
    """The `keys` of an encoder or decoder that may be absent."""
    return [] if child is None else required(child, "The encoder or decoder", "keys")


class MultiEncoder(Composite):
    """Joins the embeddings of an image encoder and a vector encoder.

    `MultiEncoder.from_space(space)` builds both for you. To bring your own, pass them here.

    Args:
        cnn_encoder, mlp_encoder: Modules with the attributes `input_dim`, `output_dim` and `keys`.
            Each is called with the whole observation and any extra arguments. One may be None.

    Shape: observations with leading dimensions `*B` to `(*B, output_dim)`, the image part first.
    """

    def __init__(self, cnn_encoder: nn.Module | None, mlp_encoder: nn.Module | None) -> None:
        super().__init__()
        if cnn_encoder is None and mlp_encoder is None:
            raise ValueError("`cnn_encoder` and `mlp_encoder` are both None; give at least one.")
        for name, child in (("cnn_encoder", cnn_encoder), ("mlp_encoder", mlp_encoder)):
            for attribute in ("input_dim", "output_dim"):
                if child is not None and getattr(child, attribute, None) is None:
                    raise AttributeError(
                        f"`{name}` needs an `{attribute}` attribute, which this "
                        f"{type(child).__name__} lacks; set it in its constructor."
                    )
        self.cnn_encoder, self.mlp_encoder = cnn_encoder, mlp_encoder
        self.has_cnn_encoder = cnn_encoder is not None
        self.has_mlp_encoder = mlp_encoder is not None
        self.has_both_encoders = self.has_cnn_encoder and self.has_mlp_encoder
        self.cnn_input_dim = getattr(cnn_encoder, "input_dim", None)
        self.mlp_input_dim = getattr(mlp_encoder, "input_dim", None)
        self.cnn_output_dim: int = getattr(cnn_encoder, "output_dim", 0)
        self.mlp_output_dim: int = getattr(mlp_encoder, "output_dim", 0)
        self.output_dim = self.cnn_output_dim + self.mlp_output_dim
        self.space: Schema | None = None
        self._vectors_first = False

    @classmethod
    def from_space(
        cls,
        space: object,
        *,
        overrides: Mapping[str, Spec] | None = None,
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
    ) -> "MultiEncoder":
        """An encoder of raw observations from `space`. The defaults are DreamerV3's at 12m.

        Images of one size share a CNN, and all other keys share an MLP; `repr` shows the routing.
        With "pooled" the vector part of the embedding comes first, as in the official code.

        Args:
            space: A Gymnasium space, a spec from `wn.spaces`, or nested dicts and tuples of them.
            overrides: Specs by key ("arm/camera"), used in place of the inferred ones.
            image_net: "pooled" (DreamerV3, Nature), "strided" (2023) or "valid" (V1 and V2).
            depth, mults: Stage i has `depth * mults[i]` channels. Very small images get fewer
                stages and very large ones more.
            kernel: The size of a "pooled" network's kernels.
            units, layers: Of the MLP.
            symlog: Whether floats go through symlog, where their spec does not say.
            norm, activation: Classes for every hidden layer.
            image_activation: A different activation for the CNNs.
            init: See `wn.init.variance_scaling_`.

        >>> from worldnets.spaces import Vector
        >>> encoder = MultiEncoder.from_space({"image": Image((64, 64, 3)), "speed": Vector(())})
        >>> encoder({"image": torch.zeros(2, 64, 64, 3).byte(), "speed": torch.ones(2)}).shape
        torch.Size([2, 1280])
        """
        schema = Schema(space, overrides=overrides)
        images = {key: spec for key, spec in schema.leaves.items() if isinstance(spec, Image)}
        groups = plan_stages(images, image_net, depth, mults)
        cnn = mlp = None
        if images:
            cnn = ImageEncoder(groups, kernel, symlog, norm, image_activation or activation, init)
        if len(images) < len(schema.leaves):
            hidden = [units] * as_size(layers, "layers")
            mlp = VectorEncoder(schema, hidden, symlog, norm=norm, activation=activation, init=init)
        encoder = cls(cnn, mlp)
        encoder.space, encoder._vectors_first = schema, image_net == "pooled"
        return encoder

    @property
    def cnn_keys(self) -> Sequence[str]:
        """The keys that the image encoder reads."""
        return child_keys(self.cnn_encoder)

    @property
    def mlp_keys(self) -> Sequence[str]:
        """The keys that the vector encoder reads."""
        return child_keys(self.mlp_encoder)

    def _example_inputs(self) -> tuple[object, ...]:
        return () if self.space is None else (self.space.example(1, device=placement(self)[0]),)

    def forward(self, obs: object, *args: object, **kwargs: object) -> Tensor:
        if self.space is not None:
            obs, _ = self.space.tensors(obs, placement(self)[0])
        children = (self.cnn_encoder, self.mlp_encoder)
        parts = [child(obs, *args, **kwargs) for child in children if child is not None]
        if len(parts) == 1:
            return parts[0]
        return torch.cat(parts[::-1] if self._vectors_first else parts, -1)
