"""The weights of a transformers ViT or DINOv2, under the names of our `ViT`."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

_TOP = {
    "embeddings.cls_token": "class_token",
    "embeddings.position_embeddings": "positions",
    "embeddings.patch_embeddings.projection.weight": "embed.weight",
    "embeddings.patch_embeddings.projection.bias": "embed.bias",
    "layernorm.weight": "norm.weight",
    "layernorm.bias": "norm.bias",
}
# Ours, by the names under transformers 4 and 5.
_BLOCK = {
    theirs: ours
    for ours, names in {
        "query": ("attention.attention.query", "attention.q_proj"),
        "key": ("attention.attention.key", "attention.k_proj"),
        "value": ("attention.attention.value", "attention.v_proj"),
        "attention.out": ("attention.output.dense", "attention.o_proj"),
        "attention_norm": ("layernorm_before", "norm1"),
        "mlp_norm": ("layernorm_after", "norm2"),
        "mlp._model.0": ("intermediate.dense", "mlp.fc1"),
        "mlp._model.2": ("output.dense", "mlp.fc2"),
        "attention.out.scale": ("layer_scale1",),
        "mlp._model.2.scale": ("layer_scale2",),
    }.items()
    for theirs in names
}


def vit_weights(saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """DINOv2's layer scales are folded into the layers before them. Unknown names stay."""
    state = {}
    for name, x in saved.items():
        found = re.fullmatch(r"(?:encoder\.layer|layers)\.(\d+)\.(.*)\.(\w+)", name)
        if found and found[2] in _BLOCK:
            state[f"blocks.{found[1]}.{_BLOCK[found[2]]}.{found[3]}"] = x
        elif not name.startswith(("embeddings.mask_token", "pooler.")):
            state[_TOP.get(name, name)] = x
    state["class_token"], state["positions"] = state["class_token"].flatten(), state["positions"][0]
    state["embed.weight"] = state["embed.weight"].flatten(1)
    for name in list(state):
        if ".query." in name:
            parts = [state.pop(name.replace("query", part)) for part in ("query", "key", "value")]
            state[name.replace("query", "attention.qkv")] = torch.cat(parts)
        elif name.endswith(".scale.lambda1"):
            layer, scale = name.removesuffix(".scale.lambda1"), state.pop(name)
            state[f"{layer}.weight"] = scale[:, None] * state[f"{layer}.weight"]
            state[f"{layer}.bias"] = scale * state[f"{layer}.bias"]
    return state
