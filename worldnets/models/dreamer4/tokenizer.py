"""The causal tokenizer: frames to a few bounded latents, and back."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from worldnets._base.tensors import constant, noise_like
from worldnets.core.saveable import Saveable
from worldnets.functional import upcast
from worldnets.layers.base import Carry, as_size, by_key, placement
from worldnets.layers.linear import Linear
from worldnets.layers.patches import patch_grid, patchify, unpatchify
from worldnets.layers.reach import TrainedLength
from worldnets.layers.space_time import SpaceTimeTransformer
from worldnets.models.dreamer4.backbone import Backbone, Slots, check_latents, plain
from worldnets.observations import keys
from worldnets.observations.images import from_hwc, to_hwc
from worldnets.observations.own import encode_with, output_width
from worldnets.spaces import Discrete, Image, Schema, Vector
from worldnets.spaces.values import as_tensor

_ALONE = 0.3  # the chance that a frame in training cannot see those before it


class _Modality(nn.Module):
    """One key to tokens and back: a token for each patch of an image, or one for any other key."""

    def __init__(
        self, space: Schema, key: str, patch: int, width: int, own: nn.Module | None
    ) -> None:
        super().__init__()
        self.spec = spec = space.leaves[key]
        self.label, self.patch = space.label(key), patch
        self.tokens = math.prod(patch_grid(spec.size, patch)) if isinstance(spec, Image) else 1
        values = spec.channels * patch**2 if isinstance(spec, Image) else spec.width
        self.centre = 0.5 * (isinstance(spec, Image) and keys.is_unit_range(spec))
        widths = (values, width) if own is None else (output_width(own, key), self.tokens * width)
        self.embed, self.read = Linear(*widths), Linear(width, values, scale=0.1)
        if own is not None:
            self.own, self.source = own, (space, key)

    def encode(self, raw: Tensor) -> Tensor:
        """`(*B, *shape)` to `(*B, tokens, width)`."""
        spec, dtype = self.spec, self.embed.weight.dtype
        if hasattr(self, "own"):
            return self.embed(encode_with(self.own, *self.source, raw)).unflatten(
                -1, (self.tokens, -1)
            )
        if isinstance(spec, Discrete):
            return self.embed(keys.one_hot_code(spec, raw, dtype, self.label)[..., None, :])
        x = keys.scaling(spec, True).encode(raw, dtype) - self.centre
        if isinstance(spec, Image):
            return self.embed(patchify(to_hwc(spec, x).movedim(-1, -3), self.patch))
        return self.embed(keys.flatten_event(spec, x)[..., None, :])

    def predict(self, tokens: Tensor) -> keys.Prediction:
        spec, x = self.spec, self.read(tokens) + self.centre
        if isinstance(spec, Image):
            x = from_hwc(spec, unpatchify(x, self.patch, spec.size).movedim(-3, -1))
        else:
            shape = spec.shape if isinstance(spec, Vector) else (spec.width,)
            x = x.reshape((*x.shape[:-2], *shape))
        return keys.prediction(spec, x, symlog=True, gaussian=False)


class Tokenizer(Saveable):
    """Dreamer 4's masked autoencoder, for any observation space. No frame sees a later one.

    Each key is a modality. In the encoder, latents see everything, and patches their own modality.
    In the decoder, patches see their modality and the latents, and latents only each other.

    Args:
        obs_space: As `WorldModel` takes it.
        latents, latent_dim: A frame becomes that many tokens of that many values in (-1, 1).
        patch: The side of an image's patches.
        width, backbone: Of the two `SpaceTimeTransformer`s.
        max_masked: In training, each frame hides its patches with a probability drawn up to this.
        encoders: By key, your own module, from whose output that key's tokens are made.

    >>> tokenizer = Tokenizer(Image((64, 64, 3)), 4, 8, width=32)
    >>> tokenizer.encode(torch.zeros(2, 10, 64, 64, 3, dtype=torch.uint8))[0].shape
    torch.Size([2, 10, 4, 8])
    """

    _editable = _training_settings = ("max_masked",)

    def __init__(
        self,
        obs_space: object,
        latents: int = 16,
        latent_dim: int = 16,
        *,
        patch: int = 16,
        width: int = 256,
        max_masked: float = 0.9,
        encoders: Mapping[str, nn.Module] | None = None,
        **backbone: Unpack[Backbone],
    ) -> None:
        super().__init__()
        if not 0 <= max_masked <= 1:
            raise ValueError(f"`max_masked` is a probability, got {max_masked}.")
        self.obs_space, self.max_masked = Schema(obs_space), float(max_masked)
        self.latent_shape = as_size(latents, "latents"), as_size(latent_dim, "latent_dim")
        space, patch, width = self.obs_space, as_size(patch, "patch"), as_size(width, "width")
        space.require(encoders := encoders or {}, "encoders")
        parts = {
            key: _Modality(space, key, patch, width, encoders.get(key)) for key in space.leaves
        }
        self.modalities, self._tokens = by_key(parts), [part.tokens for part in parts.values()]
        count = sum(self._tokens) + latents
        self.encoder_slots, self.decoder_slots = Slots(count, width), Slots(count, width)
        self.encoder = SpaceTimeTransformer(width, **backbone)
        self.decoder = SpaceTimeTransformer(width, **backbone)
        self.narrow, self.widen = Linear(width, latent_dim), Linear(latent_dim, width)
        self.trained_length = TrainedLength()
        sizes = plain(latents=latents, latent_dim=latent_dim, patch=patch, width=width)
        self.arguments = {**sizes, "max_masked": self.max_masked, **self.encoder._keywords}

    def forward(
        self,
        obs: object,
        is_first: object = None,
        *,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """The loss `(*B, T)`: each key's, per value, summed. `sample=False` hides no patches."""
        leaves, tokens = self._read(obs)
        if sample and self.max_masked:
            share = self.max_masked * noise_like(torch.rand, tokens[..., :1, :1], generator)
            tokens = torch.where(
                noise_like(torch.rand, tokens[..., :1], generator) < share, 0, tokens
            )
        latents, first = self._encode(tokens, is_first, None)[0], _flags(is_first)
        if sample and any(self.decoder.windows):  # some frames decode alone, as in `decode_frames`
            alone = noise_like(torch.rand, latents[..., 0, 0], generator) < _ALONE
            first = alone if first is None else alone | first.to(alone.device, torch.bool)
        predictions = self._predictions(self._decode(latents, first, None)[0])
        specs = self.obs_space.leaves
        losses = [predictions[k].loss(x) / math.prod(specs[k].shape) for k, x in leaves.items()]
        return self.trained_length.note(torch.stack(losses).sum(0), tokens.shape[-3], self)

    def encode(
        self, obs: object, is_first: object = None, carry: Carry | None = None
    ) -> tuple[Tensor, Carry]:
        """Raw `(*B, T, ...)` to latents `(*B, T, latents, latent_dim)`, and the encoder's cache."""
        return self._encode(self._read(obs)[1], is_first, carry)

    def decode(
        self, latents: Tensor, is_first: object = None, carry: Carry | None = None
    ) -> tuple[Any, Carry]:
        """Distributions `(*B, T)` as from `MultiDecoder.predict`, and the decoder's cache."""
        tokens, carry = self._decode(latents, is_first, carry)
        return self.obs_space.unflatten(self._predictions(tokens)), carry

    def decode_frames(self, latents: Tensor) -> Any:
        """Distributions `(*B)` from latents `(*B, latents, latent_dim)`, each frame on its own."""
        tokens, _ = self._decode(latents.unsqueeze(-3), None, None)
        return self.obs_space.unflatten(self._predictions(tokens.squeeze(-3)))

    def _read(self, obs: object) -> tuple[dict[str, Tensor], Tensor]:
        leaves, _ = self.obs_space.tensors(obs, placement(self)[0])
        return leaves, torch.cat([part.encode(leaves[key]) for key, part in self._parts()], -2)

    def _parts(self) -> list[tuple[str, _Modality]]:
        parts = (part for part in self.modalities if isinstance(part, _Modality))
        return list(zip(self.obs_space.leaves, parts, strict=True))

    def _owners(self, like: Tensor) -> Tensor:
        """The modality of each token, patches first; -1 for the latents."""
        patches = (i for i, count in enumerate(self._tokens) for _ in range(count))
        return constant((*patches, *[-1] * self.latent_shape[0]), torch.int64, like)

    def _encode(
        self, tokens: Tensor, is_first: object, carry: Carry | None
    ) -> tuple[Tensor, Carry]:
        owners = self._owners(tokens)
        sees = (owners[:, None] == owners) | (owners[:, None] < 0)
        inputs = self.encoder_slots(tokens), _flags(is_first), carry
        x, carry = self.encoder(*inputs, mask=sees, trained=self.trained_length())
        return upcast(self.narrow(x[..., -self.latent_shape[0] :, :])).tanh(), carry

    def _decode(
        self, latents: Tensor, is_first: object, carry: Carry | None
    ) -> tuple[Tensor, Carry]:
        check_latents(self, latents, self.latent_shape)
        count = self.latent_shape[0]
        owners = self._owners(latents).roll(count)  # here the latents come first
        sees = (owners[:, None] == owners) | (owners < 0)
        x = self.decoder_slots(self.widen(latents.to(placement(self)[1])))
        x, carry = self.decoder(
            x, _flags(is_first), carry, mask=sees, trained=self.trained_length()
        )
        return x[..., count:, :], carry

    def _predictions(self, tokens: Tensor) -> dict[str, keys.Prediction]:
        pieces = zip(self._parts(), tokens.split(self._tokens, -2), strict=True)
        return {key: part.predict(each) for (key, part), each in pieces}

    def _example_inputs(self) -> tuple[object, ...]:
        return (self.obs_space.example(1, 1, device=placement(self)[0]),)


def _flags(is_first: object) -> Tensor | None:
    return None if is_first is None else as_tensor(is_first, label="is_first")
