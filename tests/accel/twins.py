"""Run the same job on a module's plain path and on a fast one, and compare."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import worldnets as wn
from tests.io.tiny import scrambled
from tests.observations.samples import fitting
from worldnets.accel import gate
from worldnets.accel.native import calls

ACTIONS = {"grip": wn.spaces.Discrete(3), "move": wn.spaces.Vector((2,), low=-1, high=1)}
# Stacks of these alone leave nothing for a native kernel to do.
BARE = wn.CNN, wn.DeCNN, nn.Sequential, nn.Conv2d, nn.ConvTranspose2d, nn.Tanh
BARE += wn.MLP, nn.Linear, nn.Identity
OBS = {"image": wn.spaces.Image((11, 14, 3)), "joints": wn.spaces.Vector((5,))}


def world_model(preset="dreamer_v3", obs_space=OBS, **changes):
    """No width is a multiple of a SIMD vector's."""
    sizes = {"deter": 21, "hidden": 13, "stoch": 3, "classes": 5, "units": 7, "bins": 9}
    sizes |= {"depth": 3, "mults": (1, 1, 2, 3), "blocks": 3, "decoder_blocks": 3}
    config = fitting(getattr(wn.presets, preset), sizes | {"free_nats": 0.0}, changes)
    return scrambled(wn.WorldModel(obs_space, ACTIONS, config))


def batch_for(model, rows=3, length=5):
    batch = model.example_batch(rows, length)
    for key, x in batch["obs"].items():
        x.copy_(torch.randint(256, x.shape) if key == "image" else torch.randn(x.shape))
    return batch | {
        "prev_action": actions_for(rows, length),
        "reward": torch.randn(rows, length),
        "is_first": torch.rand(rows, length) < 0.25,
        "is_terminal": torch.rand(rows, length) < 0.25,
    }


def actions_for(*lead):
    return {"grip": torch.randint(3, lead), "move": torch.randn(*lead, 2)}


def learn(model, rows=3, length=5, **options):
    out = model(batch_for(model, rows, length), **options)
    out.loss.backward()
    return out


@torch.no_grad()
def act(model):
    """Four steps without a batch axis, from arrays, across a reset."""
    batch, states = batch_for(model, 1, 4), [None]
    for t in range(4):
        obs, action = (
            {key: x[0, t].cpu().numpy() for key, x in batch[name].items()}
            for name in ("obs", "prev_action")
        )
        states.append(model.step(obs, action, t == 2, states[-1]))
    return states


def weighted(x):
    return (x * torch.randn(x.shape).to(x.device)).sum()


def gradients(module):
    return [p.grad if p.grad is None else p.grad.clone() for p in module.parameters()]


def assert_close(found, wanted, tolerance=1e-4):
    """Each tensor, relative to its norm."""
    assert tree_leaves(wanted)
    for i, (x, y) in enumerate(zip(tree_leaves(found), tree_leaves(wanted), strict=True)):
        if x is None or y is None:
            assert x is y, i
            continue
        assert (x.shape, x.dtype) == (y.shape, y.dtype), i
        assert (x - y).double().norm() <= tolerance * (y.double().norm() + 1e-3), i


@contextmanager
def running(path, jobs, word=None):
    """Fails unless each of `jobs`, such as "filtering", took the path within the block."""
    word, launched, export = word or path.word, [], calls._export
    with gate.watching() as choices, pytest.MonkeyPatch.context() as patch:
        patch.setattr(calls, "_export", lambda name: launched.append(name) or export(name))
        yield choices
    for job in jobs:
        taken = [choice for choice in choices if choice.job == job]
        assert any(choice.path.startswith(word) for choice in taken), (job, taken)
        if job == "layers" and path.name == "recompute" and torch.is_grad_enabled():
            assert any("recomputing" in choice.path for choice in taken)
    is_bare = all(isinstance(m, BARE) for choice in choices for m in choice.part.modules())
    assert launched or is_bare or not jobs or word != "native"


@contextmanager
def on_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def kernels_of(job):
    launched, export = [], calls._export
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calls, "_export", lambda name: launched.append(name) or export(name))
        job()
    return {name.removeprefix("run_") for name in launched}


def assert_twins(module, path, job, tolerance=1e-4, ran=("layers", "filtering"), word=None):
    """`job(module)` returns the same on both paths, and leaves the same gradients."""
    fast, plain = path(copy.deepcopy(module)), wn.set_fast(copy.deepcopy(module), False)
    with running(path, ran, word):
        torch.manual_seed(1)
        found = job(fast), gradients(fast)
    torch.manual_seed(1)
    assert_close(found, (job(plain.to(path.device)), gradients(plain)), tolerance)
    return fast
