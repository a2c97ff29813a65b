"""DINOv2 (Oquab et al. 2024), as our own ViT, so that a saved model needs nothing else."""

import dataclasses
import json

import safetensors.torch
import torch
from torch import Tensor

from worldnets._base.files import PathLike, user_path
from worldnets.io.weights import assign_weights
from worldnets.layers.base import Composite
from worldnets.layers.vit import ViT
from worldnets.models.jepa.config import DinoConfig
from worldnets.models.jepa.vit_weights import vit_weights

_FILES = ["config.json", "model.safetensors"]


class PatchTokens(Composite):
    """`(N, 3, H, W)` to a ViT's normalised tokens, without the class token."""

    def __init__(self, config: DinoConfig) -> None:
        super().__init__()
        self.vit = ViT(
            3,
            config.encoder_size,
            patch=config.patch,
            width=config.encoder_width,
            layers=config.encoder_layers,
            heads=config.encoder_heads,
            hidden=config.encoder_hidden,
            eps=1e-6,
            offset=0.1 * config.authors,
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.vit(images)[..., 1:, :]


def read_dinov2(source: PathLike, config: DinoConfig) -> tuple[DinoConfig, PatchTokens]:
    """`config` with the encoder's sizes, and the encoder, from a folder or else from the hub."""
    folder = user_path(source)
    if not folder.is_dir():
        try:
            from huggingface_hub import snapshot_download
        except ImportError:
            raise ImportError(
                f"Fetching {source} needs an extra: pip install 'worldnets[dino]'."
            ) from None
        folder = user_path(snapshot_download(str(source), allow_patterns=_FILES))
    try:
        sizes = json.loads((folder / _FILES[0]).read_bytes())
        if sizes["model_type"] != "dinov2" or sizes.get("use_swiglu_ffn"):
            raise ValueError(f"it is a {sizes['model_type']}, or the giant size")
        config = dataclasses.replace(
            config,
            patch=sizes["patch_size"],
            encoder_size=sizes["image_size"],
            encoder_width=sizes["hidden_size"],
            encoder_layers=sizes["num_hidden_layers"],
            encoder_heads=sizes["num_attention_heads"],
            encoder_hidden=int(sizes["mlp_ratio"] * sizes["hidden_size"]),
        )
        weights = vit_weights(safetensors.torch.load_file(folder / _FILES[1]))
    except (KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise ValueError(
            f"{source} is no DINOv2 as transformers saves it ({error!r}). Pass any other encoder "
            "as a module."
        ) from None
    with torch.device("meta"):
        encoder = PatchTokens(config)
    assign_weights(encoder.vit, weights, source)
    return config, encoder
