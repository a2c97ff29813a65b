"""LeWM's networks."""

import torch
from torch import Tensor, nn

from worldnets._base.tensors import constant
from worldnets.functional import upcast
from worldnets.layers.base import Composite, fold_images, placement, unfold_images
from worldnets.layers.cnn import CNN
from worldnets.layers.conditioning import pixel_grid
from worldnets.layers.mlp import MLP
from worldnets.layers.norm import LayerNorm
from worldnets.layers.vit import AdaLNBlock, ViT
from worldnets.models.jepa.config import LeWMConfig
from worldnets.observations import keys
from worldnets.observations.images import HALVING, as_pictures
from worldnets.observations.own import encode_with, output_width
from worldnets.spaces import Image, Schema, Vector
from worldnets.training.joined import joined, on_joined
from worldnets.training.standardizer import Standardizer

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # the mean and the deviation
_CHANGE = 0.1  # about what a step moves an embedding of unit variance


def _normalized(norm: nn.Module, x: Tensor) -> Tensor:
    """By a batch norm, whose batch is that of all ranks."""
    return on_joined(norm, x) if norm.training else norm(x)


class Projector(Composite):
    """Linear, BatchNorm, GELU, linear, on `(*B, input_dim)`."""

    def __init__(self, input_dim: int, hidden: int, output_dim: int) -> None:
        super().__init__()
        self.widen, self.norm = nn.Linear(input_dim, hidden), nn.BatchNorm1d(hidden)
        self.narrow = nn.Linear(hidden, output_dim)

    def forward(self, x: Tensor) -> Tensor:
        rows = _normalized(self.norm, self.widen(x.reshape(-1, x.shape[-1])))
        return self.narrow(nn.functional.gelu(rows)).reshape(
            *x.shape[:-1], self.narrow.out_features
        )


class SpatialSoftmax(Composite):
    """Images `(*B, C, H, W)` to the places `(*B, 2 count)` of a CNN's heat maps, in [-1, 1].

    After Levine et al. (2016). A flattened grid is slow to learn places within its cells.
    """

    def __init__(self, in_channels: int, count: int, halvings: int) -> None:
        super().__init__()
        self.features = CNN(in_channels, [count] * halvings, **HALVING)
        self.heat, self.norm = nn.Conv2d(count, count, 3, padding=1), nn.BatchNorm2d(count)

    def forward(self, x: Tensor) -> Tensor:
        images = fold_images(x).contiguous(memory_format=torch.channels_last)
        heat = _normalized(self.norm, self.heat(self.features(images)))
        places = heat.flatten(2).softmax(-1) @ pixel_grid(heat).flatten(-2).mT
        return unfold_images(places.flatten(1), x)


class CameraEncoder(Composite):
    """A raw image `(*B, ...)` to `(*B, output_dim)`: by a ViT's class token, a CNN or keypoints."""

    def __init__(self, spec: Image, config: LeWMConfig) -> None:
        super().__init__()
        self.spec, self.output_dim, width = spec, config.embed_dim, config.encoder_width
        self.side = config.image_size if config.resize or config.encoder != "vit" else None
        self.net: ViT | CNN | SpatialSoftmax
        half = max(width // 2, 1)
        if config.encoder == "vit":
            self.net = ViT(
                spec.channels,
                config.image_size,
                patch=config.patch,
                width=width,
                layers=config.encoder_layers,
                heads=config.encoder_heads,
                hidden=config.encoder_hidden,
            )
        elif config.encoder == "keypoints":
            self.net = SpatialSoftmax(spec.channels, half, max(config.encoder_layers - 1, 1))
            width = 2 * half
        else:
            channels = [half, *[width] * (config.encoder_layers - 1)]
            self.net = CNN(spec.channels, channels, **HALVING)
            width *= (config.image_size >> config.encoder_layers) ** 2
        self.projector = Projector(width, config.projector_hidden, config.embed_dim)

    def forward(self, raw: Tensor) -> Tensor:
        x = as_pictures(self.spec, raw, placement(self)[1], self.side)
        statistics = _IMAGENET if self.spec.channels == 3 else ((0.45,), (0.225,))
        mean, std = (constant(each, x.dtype, x)[:, None, None] for each in statistics)
        y = self.net((x - mean) / std)
        y = y[..., 0, :] if isinstance(self.net, ViT) else y.flatten(x.dim() - 3)
        return self.projector(y)


class VectorEncoder(Composite):
    """Raw `(*B, *shape)` to `(*B, output_dim)`, which is at most as wide."""

    def __init__(self, spec: Vector, config: LeWMConfig) -> None:
        super().__init__()
        self.spec, self.is_plain = spec, spec.width <= config.plain_vectors
        self.output_dim = spec.width if self.is_plain else min(config.embed_dim, spec.width)
        self.scale = Standardizer(spec.width, of=spec)
        sizes = spec.width, config.projector_hidden, self.output_dim
        self.projector = nn.Identity() if self.is_plain else Projector(*sizes)

    def forward(self, raw: Tensor) -> Tensor:
        x = keys.flat_code(self.spec, raw, self.scale.mean.dtype, "", symlog=False)
        self.scale.update(x)
        return self.projector(self.scale(x))


class OwnEncoder(Composite):
    """A user's encoder of one key, and a projector to `(*B, output_dim)`."""

    def __init__(self, net: nn.Module, space: Schema, key: str, config: LeWMConfig) -> None:
        super().__init__()
        self.net, self.space, self.key, width = net, space, key, output_width(net, key)
        self.output_dim = min(config.embed_dim, width)
        self.projector = Projector(width, config.projector_hidden, self.output_dim)

    def forward(self, raw: Tensor) -> Tensor:
        return self.projector(encode_with(self.net, self.space, self.key, raw))


class Predictor(Composite):
    """Embeddings `(N, K, F)` and action codes `(N, K, A)` to each next embedding, causally."""

    def __init__(
        self, feature_dim: int, action_dim: int, steering: int, config: LeWMConfig
    ) -> None:
        super().__init__()
        width, hidden = config.width or feature_dim, config.action_hidden or 4 * feature_dim
        smoothed = config.action_smoothing + steering
        self.action = nn.Sequential(
            nn.Linear(action_dim + steering, smoothed),
            MLP(smoothed, feature_dim, [hidden], activation=nn.SiLU),
        )
        self.positions = nn.Parameter(torch.randn(config.history, feature_dim))
        self.widen, self.widen_action = (adapter(feature_dim, width) for _ in range(2))
        sizes = {"head_dim": config.head_dim, "hidden": config.hidden}
        self.blocks = nn.ModuleList(
            AdaLNBlock(width, config.heads, dropout=config.dropout, qkv_bias=False, **sizes)
            for _ in range(config.layers)
        )
        read_dim = config.read_dim or feature_dim
        self.norm, self.narrow = LayerNorm(width), adapter(width, read_dim)
        self.projector = Projector(
            read_dim, config.prediction_hidden or config.projector_hidden, feature_dim
        )
        self.residual = config.residual

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.normal_(self.positions)

    def forward(self, embeddings: Tensor, codes: Tensor) -> Tensor:
        length = embeddings.shape[-2]
        x = self.widen(embeddings + self.positions[:length])
        condition, mask = self.widen_action(self.action(codes)), causal(length, 1, x)
        for block in self.blocks:
            x = block(x, condition, mask)
        return self.read(x, embeddings)

    def read(self, x: Tensor, embeddings: Tensor) -> Tensor:
        """What follows `embeddings`, from the last block's output for them."""
        y = self.projector(self.narrow(self.norm(x)))
        return embeddings + _CHANGE * y if self.residual else y


class Pace(nn.Module):
    """How an embedding changes from step to step: a moving second moment.

    SIGReg curls a smooth world up until it fills all dimensions, so plain distances saturate
    within a few steps. The directions that change slowly still tell how far a goal is.
    """

    moment: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("moment", torch.eye(width))

    def reset_parameters(self) -> None:
        nn.init.eye_(self.moment)

    def update(self, changes: Tensor) -> None:
        """In training, move toward `changes` `(*B, width)`, of all ranks."""
        if self.training and torch.is_grad_enabled():
            rows = joined(changes.detach().flatten(0, -2))
            moment = (rows.T @ rows / max(len(rows), 1)).to(self.moment.dtype)
            self.moment.lerp_(moment.where(moment.isfinite().all(), self.moment), 0.05)

    def forward(self, offset: Tensor, part: slice) -> Tensor:
        """`(*B)`: the squared Mahalanobis length of an `offset` within `part` of the embedding."""
        fixed = getattr(self, f"precision{part.start}", None)
        return (
            offset @ (self._precision(part) if fixed is None else fixed).to(offset.dtype) * offset
        ).sum(-1)

    def _precision(self, part: slice) -> Tensor:
        moment = upcast(self.moment[part, part])
        floor = (0.02 * moment.diagonal().mean() + 1e-8) * torch.eye(
            len(moment), device=moment.device
        )
        return torch.linalg.inv_ex(moment + floor).inverse

    def fix(self, part: slice) -> None:
        """Invert the moment once and for all, since ONNX cannot."""
        self.register_buffer(f"precision{part.start}", self._precision(part))


def adapter(input_dim: int, output_dim: int) -> nn.Module:
    """A linear layer, where the widths differ."""
    return nn.Identity() if input_dim == output_dim else nn.Linear(input_dim, output_dim)


def causal(frames: int, tokens: int, like: Tensor) -> Tensor:
    """The mask under which each token sees its own frame and those before it."""
    frame = torch.arange(frames * tokens, device=like.device) // tokens
    return frame[:, None] >= frame
