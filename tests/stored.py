"""Small models of every family, and what they compute. Run it to write a release's fixtures:

    python -m tests.stored tests/fixtures/COMMIT

A fixture that exists is never rewritten: every later version must open it as it is.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import worldnets as wn
from tests.io.tiny import wave
from worldnets.run import cli
from worldnets.spaces import Discrete, Image, Vector

OBS_SPACE = {"eye": Image((32, 32, 3)), "joints": Vector(3, mean=1, std=2), "tool": Discrete(3)}
ACTION_SPACE = {"grip": Discrete(2), "move": Vector(2, low=[-2, 0], high=[2, 5])}
_DREAMER = {"deter": 8, "hidden": 4, "stoch": 2, "units": 4, "depth": 4, "mults": (1, 1, 2)}
_JEPA = {"layers": 1, "heads": 2, "head_dim": 4, "hidden": 8, "width": 8, "decoder": False}
CHANGES = {
    **dict.fromkeys(["dreamer_v1", "dreamer_v2", "dreamer_v3_2023", "dreamer_v3"], _DREAMER),
    **dict.fromkeys(["transformer", "r2dreamer"], _DREAMER),
    "state_space": _DREAMER | {"state_size": 2},
    "dreamer4": {"tokenizer_width": 8, "width": 8, "heads": 2, "layers": 2, "patch": 8}
    | {"latent_dim": 4, "units": 4, "bins": 9},
    "tdmpc2": {"encoder_width": 8, "channels": 2, "width": 8, "latent_dim": 16, "bins": 9}
    | {"task": "tool", "task_dim": 4},
    "lewm": _JEPA | {"embed_dim": 4, "encoder_width": 4, "projector_hidden": 8},
    "dino_wm": _JEPA
    | {"encoder": None, "image_size": 28, "encoder_size": 28}
    | {"encoder_width": 4, "encoder_layers": 1, "encoder_heads": 2},
}
AGENTS = {"dreamer_v3": wn.Dreamer, "state_space": wn.Dreamer, "tdmpc2": wn.TDMPC2}
_SMALL = "--set deter=8 hidden=4 units=4 stoch=2 --no-accelerate"
RUNS = {
    "fit": f"fit episodes.npz --updates 6 --context 2 --horizon 2 {_SMALL}",
    "train": f"train CartPole-v1 --steps 160 --envs 2 --batch 2 --length 8 --episodes 1 {_SMALL}",
    "train_tdmpc2": "train Pendulum-v1 --model tdmpc2 --steps 40 --envs 2 --batch 2 --episodes 1 "
    "--no-accelerate --set random_steps=20 width=8 encoder_width=8 latent_dim=8 bins=9",
}


def batch(length):
    steps = torch.arange(3 * length).reshape(3, length)
    eye = (127 * wave(3, length, 32, 32, 3) + 128).byte()
    return {
        "obs": {"eye": eye, "joints": 3 * wave(3, length, 3), "tool": steps % 3},
        "prev_action": {"grip": steps % 2, "move": 1 + wave(3, length, 2)},
        "reward": wave(3, length),
        "is_first": steps % 29 == 0,
        "is_terminal": steps % 29 == 28,
    }


def episodes():
    steps = np.arange(60)
    obs = np.stack([np.sin(steps), np.cos(steps / 3)], 1).astype(np.float32)
    return {"obs": obs, "prev_action": np.cos(steps)[:, None], "is_first": steps % 12 == 0}


def build(name):
    return wn.create_model(name, OBS_SPACE, ACTION_SPACE, **CHANGES[name])


def update(module, optimizer):
    optimizer.zero_grad()
    module.train()(batch(6), sample=False).loss.backward()
    optimizer.step()


def trained(module):
    """With every weight off its start, and every statistic in use."""
    with torch.no_grad():
        for weight in module.parameters():
            weight.add_(0.2 * torch.randn_like(weight))
    optimizer = module.make_optimizer()
    for _ in range(3):
        update(module, optimizer)
    return module.eval(), optimizer


@torch.no_grad()
def outputs(model):
    """On sequences longer than it has trained on."""
    given = batch(20)
    seen = model.eval().observe(given["obs"], given["prev_action"], given["is_first"], sample=False)
    ahead = model.imagine(seen.last, batch(5)["prev_action"], sample=False)
    found = {"observed": seen.features, "imagined": ahead.features, "reward": ahead.reward}
    found |= {"alive": ahead.alive, "loss": model(given, sample=False).loss}
    decoded = model.decode(ahead.features)
    found["joints"] = None if decoded is None else decoded["joints"].mean
    return {name: x for name, x in found.items() if x is not None}


def write(folder):
    folder.mkdir()
    torch.manual_seed(0)
    models, saved = {}, {}
    for name in CHANGES:
        models[name], optimizer = trained(build(name))
        wn.save(models[name], folder / f"{name}.safetensors")
        saved[name] = {"weights": models[name].state_dict(), "optimizer": optimizer.state_dict()}
        saved[name] |= {"outputs": outputs(models[name])}
        saved[name] |= {"parameters": list(dict(models[name].named_parameters()))}
    for name, kind in AGENTS.items():
        agent, optimizer = trained(kind(build(name)))
        wn.save(agent, folder / f"{name}_agent.safetensors")
        saved[f"{name}_agent"] = {
            "weights": agent.state_dict(),
            "optimizer": optimizer.state_dict(),
            "loss": agent(batch(6), sample=False).loss.detach(),
            "parameters": list(dict(agent.named_parameters())),
        }
    for model in models.values():
        model.zero_grad()
    torch.save(models, folder / "models.pt")
    torch.save(saved, folder / "states.pt")

    ending = {"obs": episodes()["obs"][:5], "action": np.arange(5) % 2, "reward": np.ones(5)}
    wn.replay.from_episodes([ending] * 2, alignment="after").save(folder / "replay.npz")
    with tempfile.TemporaryDirectory() as runs:
        np.savez(Path(runs, "episodes.npz"), **episodes())
        for name, command in RUNS.items():
            words = command.replace("episodes.npz", f"{runs}/episodes.npz").split()
            cli.run([*words, "--logdir", f"{runs}/{name}", "--debug"])
        for pattern in "*/*.png", "*/*.gif", "*/events.*":
            for path in Path(runs).glob(pattern):
                path.unlink()
        shutil.make_archive(str(folder / "runs"), "zip", runs)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
