"""DINO-WM checkpoints of the authors' code, gaoyuezhou/dino_wm."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from worldnets._base.files import PathLike, user_path
from worldnets.io.pickles import read_modules
from worldnets.io.weights import assign_weights, read_settings
from worldnets.models.jepa.config import DinoConfig
from worldnets.models.jepa.dino import DinoWM
from worldnets.models.jepa.dinov2 import read_dinov2
from worldnets.spaces import Image, Vector
from worldnets.spaces.values import Device
from worldnets.training.standardizer import Standardizer

_LAYER = r"predictor\.transformer\.layers\.(\d+)"
_NAMES = {
    r"action_encoder\.patch_embed": "embed_action",
    r"proprio_encoder\.patch_embed": "embed_others",
    r"predictor\.pos_embedding": "positions",
    r"predictor\.transformer\.norm": "norm",
    rf"{_LAYER}\.0\.norm": r"blocks.\1.attention_norm",
    rf"{_LAYER}\.0\.to_qkv": r"blocks.\1.attention.qkv",
    rf"{_LAYER}\.0\.to_out\.0": r"blocks.\1.attention.out",
    rf"{_LAYER}\.1\.net\.0": r"blocks.\1.mlp_norm",
    rf"{_LAYER}\.1\.net\.1": r"blocks.\1.mlp._model.0",
    rf"{_LAYER}\.1\.net\.4": r"blocks.\1.mlp._model.2",
}
_USUAL = {"concat_dim": 1, "num_action_repeat": 1, "num_proprio_repeat": 1, "num_pred": 1}


def load_dino_wm(
    folder: PathLike,
    frames: Image | None = None,
    *,
    encoder: PathLike | nn.Module = "facebook/dinov2-small",
    device: Device = "cpu",
) -> DinoWM:
    """The model in a run's folder, with `hydra.yaml` and `checkpoints/`, in eval mode.

    Only tensors and numbers are read, and nothing that the files name is imported. It takes the
    uint8 frames "visual", and the authors' z-scores of "proprio" and of blocks of actions.

    Args:
        frames: Their spec; by default RGB at the run's `img_size`.
        encoder: As for `wn.create_model`. A run does not save it.
    """
    folder = user_path(folder)
    file, run = folder / "checkpoints/model_latest.pth", read_settings(folder / "hydra.yaml")
    state = renamed(read_modules(file, ("predictor", "action_encoder", "proprio_encoder")))
    try:
        config = _config(run, state)
        widths = (state[f"embed_{name}.weight"].shape[1] for name in ("others", "action"))
        proprio, actions = map(Vector, widths)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"{folder} holds no whole DINO-WM of the authors' code: {error!r}."
        ) from None
    if not isinstance(encoder, nn.Module):
        config, encoder = read_dinov2(encoder, config)
    space = {"visual": frames or Image((run["img_size"], run["img_size"], 3)), "proprio": proprio}
    model = DinoWM(space, actions, config, encoder=encoder)
    state |= {f"encoder.{name}": x for name, x in encoder.state_dict().items()}
    state |= {f"scale.{name}": x for name, x in Standardizer(proprio.width).state_dict().items()}
    return assign_weights(model, state, file).to(device).eval()


def renamed(saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Their tensors under our names, and in our shapes."""
    state = {}
    for name, x in saved.items():
        for pattern, ours in _NAMES.items():
            name = re.sub(pattern, ours, name)
        state[name] = x.flatten(0, 1) if name == "positions" else x[..., 0] if x.dim() == 3 else x
    return state


def _config(run: Mapping[str, Any], state: Mapping[str, Tensor]) -> DinoConfig:
    if odd := {name: run[name] for name, usual in _USUAL.items() if run.get(name, usual) != usual}:
        raise ValueError(f"only {_USUAL} are read, but it has {odd}")
    heads = run["predictor"]["heads"]
    return DinoConfig(
        authors=True,
        crop=run["img_size"],
        image_size=run["img_size"] // 16 * 14,
        history=run["num_hist"],
        layers=sum(name.endswith("attention.qkv.weight") for name in state),
        heads=heads,
        head_dim=len(state["blocks.0.attention.qkv.weight"]) // (3 * heads),
        hidden=len(state["blocks.0.mlp._model.0.bias"]),
        dropout=run["predictor"].get("dropout", 0.0),
        extra_dim=len(state["embed_action.bias"]),
        normalize_actions=False,
        normalize_others=False,
    )
