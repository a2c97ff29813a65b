"""LeWM checkpoints of the authors' code, galilai-group/stable-worldmodel."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from worldnets._base.files import PathLike, user_path
from worldnets.io.weights import assign_weights, read_tensors
from worldnets.models.jepa.config import LeWMConfig
from worldnets.models.jepa.lewm import LeWM
from worldnets.models.jepa.vit_weights import vit_weights
from worldnets.spaces import Image, Vector
from worldnets.spaces.values import Device

_MAX_CONFIG_BYTES = 2**20
_VIT_HEADS = {"tiny": 3, "small": 6, "base": 12, "large": 16, "huge": 16}
_BLOCK = r"predictor\.transformer\.layers\.(\d+)"
_NAMES = {
    r"^projector\.net": "encoders.0.projector.net",
    r"pred_proj\.net": "predictor.projector.net",
    r"projector\.net\.0": "projector.widen",
    r"projector\.net\.1": "projector.norm",
    r"projector\.net\.3": "projector.narrow",
    r"action_encoder\.patch_embed": "predictor.action.0",
    r"action_encoder\.embed": "predictor.action.1._model",
    r"predictor\.pos_embedding": "predictor.positions",
    rf"{_BLOCK}\.attn\.norm": r"predictor.blocks.\1.block.attention_norm",
    rf"{_BLOCK}\.attn\.to_qkv": r"predictor.blocks.\1.block.attention.qkv",
    rf"{_BLOCK}\.attn\.to_out\.0": r"predictor.blocks.\1.block.attention.out",
    rf"{_BLOCK}\.mlp\.net\.0": r"predictor.blocks.\1.block.mlp_norm",
    rf"{_BLOCK}\.mlp\.net\.1": r"predictor.blocks.\1.block.mlp._model.0",
    rf"{_BLOCK}\.mlp\.net\.4": r"predictor.blocks.\1.block.mlp._model.2",
    rf"{_BLOCK}\.adaLN_modulation\.1": r"predictor.blocks.\1.modulation",
    r"transformer\.norm": "norm",
    r"transformer\.input_proj": "widen",
    r"transformer\.cond_proj": "widen_action",
    r"transformer\.output_proj": "narrow",
}


def load_lewm(folder: PathLike, obs_space: object = None, *, device: Device = "cpu") -> LeWM:
    """The model in a folder with the authors' `config.json` and weights, in eval mode.

    Only tensors and numbers are read, and nothing that the config names is imported. The model
    takes uint8 frames, and the authors' normalised blocks of actions as they are.

    Args:
        folder: With `weights.pt`, or else the last `weights_epoch_N.pt`; or one of those files.
        obs_space: One RGB image; by default of the config's size. For another, the encoder's
            positions are interpolated.
    """
    file = _weights_file(user_path(folder))
    path, saved = file.with_name("config.json"), read_tensors(file, inner="state_dict")
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        raise ValueError(f"{path} is larger than the limit of {_MAX_CONFIG_BYTES:,} bytes.")
    try:
        state = _renamed(saved)
        config = _config(json.loads(path.read_bytes()), state)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{folder} holds no whole LeWM of the authors' code: {error!r}.") from None
    for i in range(config.layers):  # one head of full width has no output layer
        prefix = f"predictor.blocks.{i}.block.attention.out"
        width = len(state["predictor.norm.bias"])
        if config.heads == 1 and config.head_dim == width and f"{prefix}.weight" not in state:
            state |= {f"{prefix}.weight": torch.eye(width), f"{prefix}.bias": torch.zeros(width)}
    obs_space = Image((config.image_size, config.image_size, 3)) if obs_space is None else obs_space
    with torch.device("meta"):
        model = LeWM(obs_space, Vector(state["predictor.action.0.weight"].shape[1]), config)
    return assign_weights(model, state, file).to(device).eval()


def _weights_file(path: Path) -> Path:
    if path.is_file():
        return path
    epochs = sorted(path.glob("weights_epoch_*.pt"), key=lambda x: (len(x.name), x.name))
    return epochs[-1] if epochs and not (path / "weights.pt").exists() else path / "weights.pt"


def _renamed(saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    vit = {k.removeprefix("encoder."): x for k, x in saved.items() if k.startswith("encoder.")}
    state = {f"encoders.0.net.{name}": x for name, x in vit_weights(vit).items()}
    for name, x in saved.items():
        if not name.startswith("encoder."):
            for pattern, ours in _NAMES.items():
                name = re.sub(pattern, ours, name)
            state[name] = x
    state["predictor.positions"] = state["predictor.positions"][0]
    state["predictor.action.0.weight"] = state["predictor.action.0.weight"].flatten(1)
    return state


def _config(settings: Mapping[str, Any], state: Mapping[str, Tensor]) -> LeWMConfig:
    """The shapes give all but the numbers of heads and the dropout."""
    encoder, predictor = settings["encoder"], settings["predictor"]

    def width(layer: str) -> int:
        return len(state[f"{layer}.weight"])

    def count(prefix: str) -> int:
        return len(
            {name.removeprefix(prefix).split(".")[0] for name in state if name.startswith(prefix)}
        )

    patch = math.isqrt(state["encoders.0.net.embed.weight"].shape[1] // 3)
    grid = math.isqrt(len(state["encoders.0.net.positions"]) - 1)
    side = encoder.get("image_size", grid * patch)
    return LeWMConfig(
        embed_dim=width("encoders.0.projector.narrow"),
        image_size=side,
        resize=False,
        patch=patch,
        encoder_width=width("encoders.0.net.norm"),
        encoder_layers=count("encoders.0.net.blocks."),
        encoder_heads=encoder.get("num_attention_heads") or _VIT_HEADS[encoder.get("size", "tiny")],
        encoder_hidden=width("encoders.0.net.blocks.0.mlp._model.0"),
        projector_hidden=width("encoders.0.projector.widen"),
        prediction_hidden=width("predictor.projector.widen"),
        history=len(state["predictor.positions"]),
        width=width("predictor.norm"),
        read_dim=state["predictor.projector.widen.weight"].shape[1],
        layers=count("predictor.blocks."),
        heads=predictor["heads"],
        head_dim=width("predictor.blocks.0.block.attention.qkv") // (3 * predictor["heads"]),
        hidden=width("predictor.blocks.0.block.mlp._model.0"),
        dropout=predictor.get("dropout", 0.0),
        action_smoothing=width("predictor.action.0"),
        action_hidden=width("predictor.action.1._model.0"),
        normalize_actions=False,
    )
