"""A world model small enough for quick tests, and batches for it."""

from functools import partial

import torch

import worldnets as wn
from tests.observations.samples import fitting

SIZES = {"deter": 16, "hidden": 8, "units": 8, "stoch": 3, "classes": 4, "depth": 2, "free_nats": 0}
SIZES |= {"mults": (1, 2), "blocks": 2, "decoder_blocks": 2}
PRESETS = {
    "v3": fitting(partial(wn.presets.dreamer_v3, "1m"), SIZES),
    "v3_2023": fitting(partial(wn.presets.dreamer_v3_2023, "XS"), SIZES),
    "v2": fitting(wn.presets.dreamer_v2, SIZES),
    "v1": fitting(wn.presets.dreamer_v1, SIZES),
}


def tiny_model(preset="v3", seed=0):
    torch.manual_seed(seed)
    space = {"image": wn.spaces.Image((16, 16, 3)), "speed": wn.spaces.Vector((3,))}
    model = wn.WorldModel(space, wn.spaces.Vector((2,)), PRESETS[preset])
    with torch.no_grad():  # layers that start at zero would hide the gradients before them
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model


def tiny_batch(rows=slice(None), seed=0):
    torch.manual_seed(seed)
    image, speed = torch.randint(256, (4, 3, 16, 16, 3)).byte(), torch.randn(4, 3, 3)
    return {
        "obs": {"image": image[rows], "speed": speed[rows]},
        "prev_action": torch.rand(4, 3, 2)[rows],
        "reward": torch.randn(4, 3)[rows],
        "is_first": (torch.rand(4, 3) < 0.2)[rows],
        "is_terminal": (torch.rand(4, 3) < 0.2)[rows],
    }
