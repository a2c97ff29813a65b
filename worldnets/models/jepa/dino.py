"""DINO-WM: a predictor over the patch tokens of a frozen, pretrained encoder."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from einops import repeat
from torch import Tensor, nn
from typing_extensions import Self

from worldnets._files import PathLike
from worldnets.functional import upcast
from worldnets.layers.base import Composite, evaluating, learns
from worldnets.layers.norm import LayerNorm
from worldnets.layers.vit import ViTBlock
from worldnets.model import Output
from worldnets.models.jepa.base import JEPA
from worldnets.models.jepa.config import DINO_SIZES, DinoConfig, dino_recipe
from worldnets.models.jepa.dinov2 import PatchTokens, read_dinov2
from worldnets.models.jepa.networks import adapter, causal
from worldnets.observations import keys
from worldnets.observations.images import as_pictures
from worldnets.settings import by_size
from worldnets.spaces import Image, Schema
from worldnets.spaces.batch import Batch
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
    _unused_in_acting = "blocks", "decoder"

    def __init__(
        self,
        obs_space: object,
        action_space: object,
        config: DinoConfig | None = None,
        *,
        encoder: nn.Module | None = None,
    ) -> None:
        self.config = config = DinoConfig() if config is None else config
        super().__init__(obs_space, action_space, 1)
        leaves = self.obs_space.leaves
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
        extra_dim = config.extra_dim if self.images and values else values
        self.scale = Standardizer(values)
        self.embed_others = (
            nn.Linear(values, extra_dim) if self.images and values else nn.Identity()
        )
        self.embed_action = nn.Linear(self.action_dim, config.extra_dim)

        self.token_dim = self.visual_dim + extra_dim
        joint, width = (
            self.token_dim + config.extra_dim,
            config.width or self.token_dim + config.extra_dim,
        )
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
        overrides: Any = None,
        **changes: Any,
    ) -> Self:
        """From a size and changes to its `DinoConfig`.

        `encoder` is a DINOv2 on the Hugging Face hub or in a folder, a module, or None for a ViT
        with random weights.
        """
        config = DinoConfig.changed(by_size(DINO_SIZES, size), changes | {"decoder": decoder})
        space = Schema(obs_space, overrides=overrides)
        has_images = any(isinstance(spec, Image) for spec in space.leaves.values())
        if has_images and not isinstance(encoder, nn.Module | None):
            config, encoder = read_dinov2(encoder, config)
        return cls(
            space, action_space, config, encoder=encoder if isinstance(encoder, nn.Module) else None
        )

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

    def encode(self, obs: object, visual: Tensor | None = None) -> Tensor:
        """`visual` is what `precompute` gave, if it has run."""
        leaves, lead = self.obs_space.tensors(obs, self.placement[0])
        visual = self.precompute(obs) if visual is None else visual.to(*self.placement)
        parts = [] if visual is None else [visual]
        if self.others:
            parts.append(self._others(leaves)[..., None, :].expand(*lead, self.tokens, -1))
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
    def action_reader(self) -> nn.Module:
        return self.embed_action

    def forward(
        self, batch: Batch, *, sample: bool = True, generator: torch.Generator | None = None
    ) -> Output:
        """The "prediction" loss `(B, T - 1)`, toward fixed targets."""
        batch = self.read(batch)
        embeddings = self.encode(batch["obs"], batch.get("precomputed"))
        if self.narrow is not None:
            self.narrow.statistics.update(embeddings)
        prediction, last = self._prediction_loss(batch, embeddings, embeddings.detach())
        losses = {"prediction": prediction, **self._decoder_losses(batch["obs"], embeddings)}
        return Output(self.total(losses), losses, {}, last, embeddings)

    if TYPE_CHECKING:
        __call__ = forward

    def encode_goal(self, goal: object) -> tuple[dict[str, Tensor], Tensor | None]:
        """The tokens of the cameras that it has, and the embedding of the other keys."""
        leaves, _ = self.obs_space.tensors(goal, self.placement[0], partial=True)
        given = [key for key in self.others if key in leaves]
        if given and len(given) < len(self.others):
            raise ValueError(f"A goal has all or none of {list(self.others)}, got only {given}.")
        with evaluating(self):
            seen = {key: self._see(key, leaves[key]) for key in self.images if key in leaves}
            return seen, self._others(leaves) if given else None

    def goal_cost(self, features: Tensor, goal: tuple[dict[str, Tensor], Tensor | None]) -> Tensor:
        """The mean squared error of each camera's tokens, plus that of the other keys."""
        (seen, others), tokens = goal, features.unflatten(-1, (self.tokens, self.token_dim))
        counts = [self.patches * count for count in self.cameras.values()] or [1]
        cameras = dict(
            zip(self.images, tokens[..., : self.visual_dim].split(counts, -2), strict=False)
        )
        costs = [upcast(cameras[key] - x).square().mean((-2, -1)) for key, x in seen.items()]
        if others is not None:
            errors = upcast(tokens[..., self.visual_dim :] - others[..., None, :])
            costs.append(self.config.extra_weight * errors.square().mean((-2, -1)))
        return torch.stack(costs).sum(0)

    @property
    def recipe(self) -> Recipe:
        return dino_recipe(self.config)

    def _see(self, key: str, raw: Tensor) -> Tensor:
        """One image's tokens."""
        encoder = self.get_submodule("encoder")
        x = 2 * as_pictures(self.images[key], raw, self.placement[1], self.config.image_size) - 1
        x = x.expand(*x.shape[:-3], 3, -1, -1) if x.shape[-3] == 1 else x
        pictures = F.pad(x, (0, 0, 0, 0, 0, -x.shape[-3] % 3)).reshape(-1, 3, *x.shape[-2:])
        with evaluating(encoder):
            return encoder(pictures).reshape(
                *x.shape[:-3], self.cameras[key] * self.patches, self.visual_dim
            )

    def _others(self, leaves: Mapping[str, Tensor]) -> Tensor:
        dtype, label = self.placement[1], self.obs_space.label
        codes = [
            keys.flat_code(x, leaves[key], dtype, label(key), False)
            for key, x in self.others.items()
        ]
        values = torch.cat(codes, -1)
        if learns(self.embed_others if self.images else self.blocks):
            self.scale.update(values)
        return self.embed_others(self.scale(values))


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
