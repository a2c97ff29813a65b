"""Compare a world model with numbers from the official DreamerV3; see data/README.md.

model = official.load().world_model
official.assert_matches(wn.accelerate(model))
"""

import functools
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from worldnets import load_dreamerv3
from worldnets.spaces import Discrete, Image, Vector

DATA = Path(__file__).parent / "fixtures" / "dreamerv3_mixed"
LOGDIR = DATA / "logdir"
OBS_SPACE = {
    "image": Image((48, 64, 3)),
    "wrist": Image((48, 64, 1)),
    "proprio": Vector((5,)),
    "speed": Vector(()),
    "tool": Discrete(4),
}
ACTION_SPACE = {"grip": Discrete(3), "move": Vector((2,))}


def load(logdir=LOGDIR, obs_space=OBS_SPACE, action_space=ACTION_SPACE, **options):
    """The reference run, or a changed copy of it."""
    pytest.importorskip("yaml")
    options = {"camera_order": ["image", "wrist"]} | options
    return load_dreamerv3(logdir, obs_space, action_space, **options)


def tensors(name):
    with np.load(DATA / name) as arrays:
        return {key: torch.from_numpy(value) for key, value in arrays.items()}


def group(flat, prefix):
    return {k.removeprefix(f"{prefix}/"): x for k, x in flat.items() if k.startswith(f"{prefix}/")}


def inputs():
    """The batch, which also holds the `future_action` to imagine with."""
    flat = tensors("inputs.npz")
    nested = {name: group(flat, name) for name in ("obs", "prev_action", "future_action")}
    return nested | {key: value for key, value in flat.items() if "/" not in key}


def expected():
    return tensors("expected.npz")


def checkpoint_of(logdir):
    return logdir / "ckpt" / (logdir / "ckpt" / "latest").read_text() / "agent.pkl"


def params():
    return pickle.loads(checkpoint_of(LOGDIR).read_bytes())["params"]


def copy_run(folder, arrays=None):
    """A writable copy of the run in `folder`, holding `arrays` in place of its weights."""
    logdir = Path(folder) / "logdir"
    (logdir / checkpoint_of(LOGDIR).parent.relative_to(LOGDIR)).mkdir(parents=True, exist_ok=True)
    for source in filter(Path.is_file, LOGDIR.rglob("*")):
        shutil.copyfile(source, logdir / source.relative_to(LOGDIR))
    if arrays is not None:
        checkpoint_of(logdir).write_bytes(pickle.dumps({"params": arrays, "counters": {}}))
    return logdir


@functools.cache
def expected_gradients():
    """By our parameter names. They are laid out like weights, so they load like weights."""
    gradients = {name: value.numpy() for name, value in group(expected(), "grad").items()}
    with tempfile.TemporaryDirectory() as folder:
        return load(copy_run(folder, params() | gradients)).world_model.state_dict()


def error(actual, wanted):
    """The largest difference: absolute for values up to 1, and relative beyond."""
    assert actual.shape == wanted.shape
    actual, wanted = actual.detach().cpu().double(), wanted.double()
    return float(((actual - wanted).abs() / wanted.abs().clamp(min=1)).max())


def errors(model):
    """How far each result of `model`, which holds the run's weights, is from the official one.

    Gradients are measured relative to their norm, and pixels on the scale from 0 to 1.
    """
    batch, wanted = inputs(), expected()
    model.zero_grad()
    out = model(batch, sample=False)
    out.loss.backward()
    features = out.states.features.detach()
    dream = model.rssm.imagine(out.last.detach(), batch["future_action"], sample=False)
    found = {
        "embed": model.encoder(batch["obs"]),
        "deter": out.states.deter,
        "stoch": out.states.stoch,
        "prior_logits": out.prior,
        "posterior_logits": out.posterior,
        "reward_mean": model.reward.predict(features).mean,
        "continue_prob": model.continuation.predict(features).mean,
        "imagined/deter": dream.deter,
        "imagined/stoch": dream.stoch,
        "loss": out.loss,
        "grad_norm": torch.stack([p.grad.norm() for p in model.parameters()]).norm(),
        **{f"losses/{name}": loss for name, loss in out.losses.items()},
    }
    for key, prediction in model.decoder.predict(features).items():
        found[f"decoded/{key}"] = prediction.mode if key == "tool" else prediction.mean
    for name in ("decoded/image", "decoded/wrist"):
        found[name], wanted[name] = found[name] / 255, wanted[name] / 255
    others = ("grad/", "policy/", "value_mean")
    assert set(found) == {name for name in wanted if not name.startswith(others)}

    result = {name: error(value, wanted[name]) for name, value in found.items()}
    parameters = dict(model.named_parameters())
    for name, gradient in expected_gradients().items():
        difference = parameters[name].grad.cpu() - gradient
        result[f"grad/{name}"] = float(difference.norm() / gradient.norm())
    return result


def assert_matches(model, tolerance=1e-4):
    """Embedding, states, logits, decoded values, imagined steps, every loss and every gradient."""
    beyond = {name: value for name, value in errors(model).items() if not value <= tolerance}
    assert not beyond, beyond
