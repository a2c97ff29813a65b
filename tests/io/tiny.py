"""Tiny models of every preset. `python -m tests.io.tiny` adds the missing checkpoint fixtures.

A fixture that exists is never rewritten: every later version must open it as it is.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file

import worldnets as wn
from tests.observations.samples import fitting
from worldnets.agents import Actor, Critic
from worldnets.io import save
from worldnets.spaces import Discrete, Image, Vector

FIXTURES = Path(__file__).parents[1] / "fixtures" / "checkpoints"
PRESETS = ["dreamer_v1", "dreamer_v2", "dreamer_v3_2023", "dreamer_v3"]
NAMES = [*PRESETS, "actor", "critic"]
LATER_PRESETS = ["transformer", "state_space", "r2dreamer"]  # than the first release
OBS_SPACE = {
    "image": Image((64, 64, 3)),
    "arm": {"joints": Vector((3,)), "tool": Discrete(3, start=1)},
}
ACTION_SPACE = {"grip": Discrete([2, 3]), "move": Vector((2,), low=[-2, 0], high=[2, 5])}


def config(preset="dreamer_v3"):
    sizes = {"deter": 8, "hidden": 4, "stoch": 2, "classes": 3, "units": 4, "bins": 9}
    channels = {"depth": 2, "mults": (1, 1, 1, 2), "blocks": 2, "decoder_blocks": 2}
    if preset in LATER_PRESETS:
        sizes |= {"heads": 2, "kv_heads": 1, "window": 2, "state_size": 2}
    return fitting(getattr(wn.presets, preset), sizes | channels)


def scrambled(module):
    """With weights as after training: no layer is still zero, and no norm still one."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return module


def build(name="dreamer_v3", obs_space=OBS_SPACE, action_space=ACTION_SPACE, **options):
    if name == "actor":
        return scrambled(Actor.from_preset(config(), action_space, unimix=0.1, **options))
    if name == "critic":
        return scrambled(Critic.from_preset(config(), **options))
    return scrambled(wn.WorldModel(obs_space, action_space, config(name), **options))


def wave(*shape):
    """Values in [-1, 1] that no change of a random generator can alter."""
    return torch.arange(torch.Size(shape).numel()).double().sin().float().reshape(shape)


@torch.no_grad()
def outputs(model):
    """What a model of `build` computes from fixed inputs."""
    if isinstance(model, Critic):
        features = wave(4, model.input_dim)
        return {"value": model(features), "loss": model.loss(features, wave(4))}
    steps = torch.arange(6).reshape(2, 3)
    action = {"grip": torch.stack((steps % 2, steps % 3), -1), "move": 1 + wave(2, 3, 2)}
    if isinstance(model, Actor):
        policy = model.predict(wave(2, 3, model.input_dim))
        return {"move": policy.mode["move"], "log_prob": policy.log_prob(action)}
    image = (127 * wave(2, 3, 64, 64, 3) + 128).byte()
    obs = {"image": image, "arm": {"joints": 3 * wave(2, 3, 3), "tool": 1 + steps % 3}}
    flags = {"is_first": steps % 4 == 0, "is_terminal": steps == 3, "reward": wave(2, 3)}
    out = model({"obs": obs, "prev_action": action, **flags}, sample=False)
    return {"loss": out.loss, "features": out.states.features, **out.losses}


if __name__ == "__main__":
    FIXTURES.mkdir(exist_ok=True)
    for name in NAMES + LATER_PRESETS:
        if not (FIXTURES / f"{name}.safetensors").exists():
            torch.manual_seed(0)
            model = wn.set_fast(build(name), False)
            save(model, FIXTURES / f"{name}.safetensors")
            save_file(outputs(model), FIXTURES / f"{name}.outputs.safetensors")
