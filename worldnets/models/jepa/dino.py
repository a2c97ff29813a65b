"""DINO-WM: a predictor over the patch tokens of a frozen, pretrained encoder."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from einops import repeat
from torch import Tensor, nn
from typing_extensions import Self, Unpack

from worldnets._base.files import PathLike
from worldnets._base.settings import by_size
from worldnets.core.model import Draw
from worldnets.core.parts import Losses, Parts, Steps, take_parts
from worldnets.core.saveable import Description
from worldnets.functional import upcast
from worldnets.layers.base import Composite, by_key, evaluating, learns
from worldnets.layers.norm import LayerNorm
from worldnets.layers.vit import ViTBlock
from worldnets.models.jepa.base import JEPA, History
from worldnets.models.jepa.config import DINO_SIZES, DinoConfig, dino_recipe
from worldnets.models.jepa.dinov2 import PatchTokens, read_dinov2
from worldnets.models.jepa.networks import adapter, causal
from worldnets.observations import keys
from worldnets.observations.images import as_pictures, resized
from worldnets.observations.own import encode_with, output_width
from worldnets.spaces import Image, Schema
from worldnets.spaces.batch import Batch
from worldnets.spaces.schema import Checked
from worldnets.training.recipe import Recipe
from worldnets.training.standardizer import Standardizer


class Readout(Composite):
    """The next tokens, from a predictor too narrow to pass them through.

    They are each slot's mean token, a learnt fraction of the present offset from it, and the
    predictor's part. The means hold most of a token, and would drown what moves.
    """

    def __init__(self, width: int, tokens: int, token_dim: int) -> None:
        super().__init__()
        self.statistics = Standardizer(tokens * token_dim)
        self.linear = nn.Linear(width, token_dim)
        self.kept = nn.Parameter(torch.zeros(token_dim))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.kept)

    @property
    def mean(self) -> Tensor:
        """`(tokens, token_dim)`."""
        return self.statistics.mean.view(-1, len(self.kept))

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        """`x` `(*B, tokens, width)` and `offsets` `(*B, tokens, token_dim)` to tokens."""
        return torch.addcmul(self.linear(x) + self.mean, self.kept, offsets)


class DinoWM(JEPA):
    """The features are all tokens, flattened. Each ends with an embedding of the other keys.

    Every three channels of an image count as a camera. Without images there is one token, which
    holds the standardised values themselves.

    Args:
        encoder: Your own, from `(N, 3, image_size, image_size)` in [-1, 1] to `(N, tokens, width)`.
            By default a ViT of the config's sizes, whose weights `create` or `wn.load` fills.
    """

    config: DinoConfig
    _config_class = DinoConfig
    _unused_in_acting = "blocks", "decoder", "objectives"

    def __init__(
        self,
        obs_space: object,
        action_space: object,
        config: DinoConfig | None = None,
        *,
        encoder: nn.Module | None = None,
        **parts: Unpack[Parts],
    ) -> None:
        super().__init__(obs_space, action_space, **parts)
        self.config = config = DinoConfig() if config is None else config
        own = self._predicted_encoders
        leaves = {key: spec for key, spec in self.predicted.leaves.items() if key not in own}
        self.images = {key: spec for key, spec in leaves.items() if isinstance(spec, Image)}
        self.others = {key: spec for key, spec in leaves.items() if key not in self.images}
        self.encoder, self.patches, self.visual_dim = None, 1, 0
        if self.images:
            self.encoder = (PatchTokens(config) if encoder is None else encoder).requires_grad_(
                False
            )
            self.patches, self.visual_dim = _token_shape(self.encoder, config.image_size)
        self.cameras = {key: -(-spec.channels // 3) for key, spec in self.images.items()}
        self.tokens = self.patches * max(sum(self.cameras.values()), 1)

        values = sum(map(keys.flat_width, self.others.values()))
        self.scale = Standardizer(values, of=self.others)
        values += sum(output_width(module, key) for key, module in own.items())
        extra_dim = config.extra_dim if self.images and values else values
        self.embed_others = (
            nn.Linear(values, extra_dim) if self.images and values else nn.Identity()
        )
        self.embed_action = nn.Linear(self.code_dim, config.extra_dim)
        if own:
            self.own = by_key(own)

        self.token_dim = self.visual_dim + extra_dim
        joint = self.token_dim + config.extra_dim
        width = config.width or self.token_dim + config.extra_dim
        sizes = {"head_dim": config.head_dim, "hidden": config.hidden}
        self.widen, self.norm = adapter(joint, width), LayerNorm(width)
        self.positions = nn.Parameter(torch.randn(config.history * self.tokens, width))
        self.blocks = nn.ModuleList(
            ViTBlock(width, config.heads, dropout=config.dropout, qkv_bias=False, eps=1e-5, **sizes)
            for _ in range(config.layers)
        )
        self.narrow = Readout(width, self.tokens, self.token_dim) if config.width else None
        self._finish(self.tokens * self.token_dim, {"prediction": 1.0})

    @classmethod
    def create(
        cls,
        obs_space: object,
        action_space: object,
        size: str = "tiny",
        *,
        encoder: PathLike | nn.Module | None = "facebook/dinov2-small",
        decoder: bool = False,
        **changes: Any,
    ) -> Self:
        """From a size and changes to its `DinoConfig`.

        `encoder` is a DINOv2 on the Hugging Face hub or in a folder, a module, or None for a ViT
        with random weights.
        """
        parts = take_parts(changes)
        config = DinoConfig.changed(by_size(DINO_SIZES, size), changes | {"decoder": decoder})
        specs = Schema(obs_space, overrides=parts.get("overrides")).leaves.values()
        if any(isinstance(x, Image) for x in specs) and not isinstance(encoder, nn.Module | None):
            config, encoder = read_dinov2(encoder, config)
        module = encoder if isinstance(encoder, nn.Module) else None
        return cls(obs_space, action_space, config, encoder=module, **parts)

    @classmethod
    def upgraded(cls, description: Description) -> Description:
        """So that a model from before these fields does not pass for one that has them."""
        return description | {"config": {"authors": False, "crop": None} | description["config"]}

    def _own_parts(self, obs_space: Schema) -> dict[str, Any]:
        return super()._own_parts(obs_space) | {"encoder": self.encoder}

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.normal_(self.positions)

    @torch.no_grad()
    def precompute(self, obs: object) -> Tensor | None:
        """The frozen encoder's tokens, `(*B, tokens, width)`."""
        if self.encoder is None:
            return None
        leaves, _ = self.obs_space.tensors(obs, self.placement[0])
        return torch.cat([self._see(key, leaves[key]) for key in self.images], -2)

    def _encode(self, obs: Checked, visual: Tensor | None = None) -> Tensor:
        """`visual` is what `precompute` gave, if it has run."""
        visual = self.precompute(obs) if visual is None else visual.to(*self.placement)
        parts = [] if visual is None else [visual]
        if self._other_keys:
            parts.append(self._others(obs.leaves)[..., None, :].expand(*obs.lead, self.tokens, -1))
        return torch.cat(parts, -1).flatten(-2)

    def predict(self, embeddings: Tensor, codes: Tensor) -> Tensor:
        tokens = embeddings.unflatten(-1, (self.tokens, self.token_dim))
        actions = repeat(self.embed_action(codes), "n k d -> n k p d", p=self.tokens)
        tokens = tokens if self.narrow is None else tokens - self.narrow.mean.to(tokens.dtype)
        x = self.widen(torch.cat((tokens, actions.to(tokens.dtype)), -1)).flatten(1, 2)
        x, mask = x + self.positions[: x.shape[1]], causal(tokens.shape[1], self.tokens, x)
        for block in self.blocks:
            x = block(x, mask)
        x = self.norm(x).unflatten(1, tokens.shape[1:3])
        x = x[..., : self.token_dim] if self.narrow is None else self.narrow(x, tokens)
        return x.flatten(-2)

    @property
    def _action_reader(self) -> nn.Module:
        return self.embed_action

    def _losses(self, steps: Steps, batch: Batch, state: History | None, draw: Draw) -> Losses:
        """The "prediction" loss `(N, T - 1)`, toward fixed targets."""
        embeddings = self._encode(steps.checked, batch.get("precomputed"))
        if self.narrow is not None:
            self.narrow.statistics.update(embeddings)
        prediction, guess = self._prediction_loss(steps, batch, embeddings, embeddings.detach())
        losses = {"prediction": prediction, **self._decoder_losses(steps, embeddings)}
        last, details = self._after(None, embeddings, steps.codes, steps.first), {}
        if hasattr(self, "objectives"):
            details["learnt"] = torch.cat((embeddings[:, :1], guess), 1)
        return Losses(losses, {}, last, embeddings, details)

    def _encode_goal(self, goal: Checked) -> tuple[dict[str, Tensor], Tensor | None]:
        """The tokens of the cameras that it has, and the embedding of the other keys."""
        given = [key for key in self._other_keys if key in goal.leaves]
        if given and given != self._other_keys:
            raise ValueError(f"A goal has all or none of {self._other_keys}, got only {given}.")
        seen = {key: self._see(key, x) for key, x in goal.leaves.items() if key in self.images}
        return seen, self._others(goal.leaves) if given else None

    def goal_cost(self, features: Tensor, goal: tuple[dict[str, Tensor], Tensor | None]) -> Tensor:
        """The mean squared error of each camera's tokens, plus that of the other keys."""
        (seen, others), tokens = goal, features.unflatten(-1, (self.tokens, self.token_dim))
        counts = [self.patches * count for count in self.cameras.values()] or [1]
        cameras = dict(
            zip(self.images, tokens[..., : self.visual_dim].split(counts, -2), strict=False)
        )
        costs = [upcast(cameras[key] - x).square().mean((-2, -1)) for key, x in seen.items()]
        if others is not None:
            compared = tokens[..., : 1 if self.config.authors else None, self.visual_dim :]
            errors = upcast(compared - others[..., None, :])
            costs.append(self.config.extra_weight * errors.square().mean((-2, -1)))
        return torch.stack(costs).sum(0)

    @property
    def recipe(self) -> Recipe:
        return dino_recipe(self.config)

    def _see(self, key: str, raw: Tensor) -> Tensor:
        """One image's tokens."""
        encoder = self.get_submodule("encoder")
        x = as_pictures(self.images[key], raw, self.placement[1], None)
        x = x if self.config.crop is None else _cropped(x, self.config.crop)
        x = 2 * resized(x, (self.config.image_size,) * 2) - 1
        x = x.expand(*x.shape[:-3], 3, -1, -1) if x.shape[-3] == 1 else x
        pictures = F.pad(x, (0, 0, 0, 0, 0, -x.shape[-3] % 3)).reshape(-1, 3, *x.shape[-2:])
        with evaluating(encoder):
            return encoder(pictures).reshape(
                *x.shape[:-3], self.cameras[key] * self.patches, self.visual_dim
            )

    @property
    def _other_keys(self) -> list[str]:
        return [key for key in self.predicted.leaves if key not in self.images]

    def _others(self, leaves: Mapping[str, Tensor]) -> Tensor:
        space, dtype, own = self.obs_space, self.placement[1], self._predicted_encoders
        parts = [encode_with(module, space, key, leaves[key]) for key, module in own.items()]
        if self.others:
            specs = self.others.items()
            codes = [keys.flat_code(x, leaves[k], dtype, space.label(k), False) for k, x in specs]
            values = torch.cat(codes, -1)
            reader = self.embed_others if self.images else self.blocks
            if self.config.normalize_others and learns(reader):
                self.scale.update(values)
            parts.insert(0, self.scale(values))
        return self.embed_others(torch.cat(parts, -1))


def _cropped(x: Tensor, side: int) -> Tensor:
    """`(*B, C, H, W)` with its short side at `side`, cut to the central square."""
    size = [side * each // min(x.shape[-2:]) for each in x.shape[-2:]]
    top, left = (round((each - side) / 2) for each in size)
    return resized(x, size)[..., top : top + side, left : left + side]


@torch.no_grad()
def _token_shape(encoder: nn.Module, side: int) -> tuple[int, int]:
    if isinstance(encoder, PatchTokens):
        return (side // encoder.vit.patch) ** 2, encoder.vit.output_dim
    like = next(encoder.parameters(), torch.zeros(()))
    with evaluating(encoder):
        tokens = encoder(like.new_zeros(2, 3, side, side))
    if not isinstance(tokens, Tensor) or tokens.dim() != 3:
        raise ValueError(
            f"`encoder` must map (N, 3, {side}, {side}) to a tensor (N, tokens, width); got "
            f"{getattr(tokens, 'shape', type(tokens).__name__)}. Wrap it in a module that does."
        )
    return tokens.shape[1], tokens.shape[2]
