"""The numbers of a LeWM and of a DINO-WM, and how they train."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from typing_extensions import Self

from worldnets._base.settings import Settings
from worldnets.training.recipe import Recipe


class Shared(Settings):
    """The fields of both. The defaults are the published ones."""

    history: int = 3
    """The frames that the predictor reads."""
    width: int | None = None
    """Of the predictor; by default that of its tokens."""
    layers: int = 6
    heads: int = 16
    head_dim: int = 64
    hidden: int = 2048
    dropout: float = 0.1
    normalize_actions: bool = True
    """Turn action codes into z-scores, by the statistics of the training batches."""
    decoder: bool = False
    """Add a decoder that learns on stopped gradients, to look at."""
    tiny: bool = False
    """Train by the recipe for a laptop's CPU, not by the published one."""

    @classmethod
    def changed(cls, size: Mapping[str, Any], changes: Mapping[str, Any]) -> Self:
        """These models have no heads, so `reward=False` and `continuation=False` already hold."""
        heads = "reward", "continuation"
        return cls(**{k: x for k, x in {**size, **changes}.items() if x or k not in heads})


class LeWMConfig(Shared):
    """What `wn.create_model("lewm", ...)` builds from."""

    _may_be_zero = ("plain_vectors",)

    embed_dim: int = 192
    """The embedding of each camera. That of a vector is at most as wide as the vector."""
    plain_vectors: int = 0
    """The embedding of a vector of up to so many values is its z-scores, which cannot collapse."""
    encoder: Literal["vit", "cnn", "keypoints"] = "vit"
    image_size: int = 224
    """Images are resized to this side, and a ViT's positions learnt for it. See `resize`."""
    resize: bool = True
    """False gives a ViT the images as they are, with its positions interpolated."""
    patch: int = 14
    encoder_width: int = 192
    """Of the ViT, of a vector's MLP, or of the CNN's last layer; or twice the keypoints."""
    encoder_layers: int = 12
    encoder_heads: int = 3
    encoder_hidden: int | None = None
    projector_hidden: int = 2048
    read_dim: int | None = None
    """What the predictor hands to its projector; by default as wide as the embedding."""
    prediction_hidden: int | None = None
    """Of that projector; by default `projector_hidden`."""
    action_smoothing: int = 10
    """The width of the linear layer that first reads the action."""
    action_hidden: int | None = None
    """Of the action's MLP; by default four times the embedding."""
    residual: bool = False
    """The predictor gives the embedding's change, so that it starts from "nothing moves"."""
    sigreg_weight: float = 0.09
    slowness_weight: float = 0.0
    """Of the squared change of the embedding from step to step. The authors have none."""
    slow_goals: bool = False
    """Measure a goal's distance in steps: each direction over how fast it changes in training."""
    rms_goals: bool = False
    """Sum each key's root mean square, so that a wide or a far key does not drown the others."""
    directions: int = 1024
    """SIGReg's."""


class DinoConfig(Shared):
    """What `wn.create_model("dino_wm", ...)` builds from."""

    image_size: int = 196
    """Images are resized to this side."""
    extra_dim: int = 10
    """The embeddings of the other keys and of the action, which join every token."""
    extra_weight: float = 1.0
    """Of the other keys in a goal's cost."""

    authors: bool = False
    """As in their code: the encoder's positions are scaled by DINOv2's own rule, not that of
    transformers, and a goal's other keys are compared with the first token alone."""
    normalize_others: bool = True
    """Turn the keys that are no images into z-scores, by the statistics of the training batches."""
    crop: int | None = None
    """First resize each frame's short side to this, and cut out the central square."""

    # The frozen ViT. Pretrained weights set these.
    patch: int = 14
    encoder_size: int = 518
    encoder_width: int = 384
    encoder_layers: int = 12
    encoder_heads: int = 6
    encoder_hidden: int | None = None


_TINY = {"tiny": True, "layers": 2, "heads": 4, "head_dim": 16, "hidden": 128, "dropout": 0.0}
LEWM_SIZES: dict[str, dict[str, Any]] = {
    "tiny": _TINY
    | {"width": 64, "embed_dim": 12, "encoder": "cnn", "image_size": 48, "encoder_width": 32}
    | {"encoder_layers": 3, "projector_hidden": 128, "directions": 128}
    | {"residual": True, "slowness_weight": 1.0, "slow_goals": True},
    "published": {},
}
DINO_SIZES: dict[str, dict[str, Any]] = {
    "tiny": _TINY | {"width": 128, "head_dim": 32, "hidden": 256, "image_size": 56, "history": 2},
    "published": {"authors": True, "crop": 224},
}


def lewm_recipe(config: LeWMConfig, only_vectors: bool) -> Recipe:
    """On windows of the history and one step: AdamW, or Muon for a laptop's keypoints."""
    length = config.history + 1
    if config.tiny and config.encoder == "keypoints":
        muon: Any = {"optimizer": "muon", "lr": 1.5e-3, "warmup": 20, "weight_decay": 0.1}
        return Recipe(**muon, batch_size=64, length=length, updates=5000)
    recipe = Recipe(weight_decay=1e-3, clip=1, length=length, schedule="cosine")
    if config.tiny:
        return replace(recipe, lr=2e-3, batch_size=64, updates=8000 if only_vectors else 2000)
    return replace(recipe, lr=5e-5, batch_size=128, updates=100_000)


def dino_recipe(config: DinoConfig) -> Recipe:
    """AdamW, or Muon for a laptop."""
    recipe = Recipe(batch_size=32, length=config.history + 1)
    if config.tiny:
        return replace(recipe, optimizer="muon", lr=3e-3, warmup=20, updates=1500)
    return replace(recipe, lr=5e-4, weight_decay=0.01, updates=100_000, schedule="constant")
