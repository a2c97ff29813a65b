"""Small presets, and random values of any space, for the tests."""

import torch

import worldnets as wn
from worldnets.spaces import Discrete, Image, Schema

PRESETS = {
    "v1": wn.presets.dreamer_v1,
    "v2": wn.presets.dreamer_v2,
    "v3_2023": wn.presets.dreamer_v3_2023,
    "transformer": wn.presets.transformer,
    "state_space": wn.presets.state_space,
    "r2dreamer": wn.presets.r2dreamer,
    "v3": wn.presets.dreamer_v3,
}

DREAMERS = [name for name in PRESETS if name.startswith("v")]


def fitting(preset, shared, changes=()):
    """The preset with `changes`, and with those of `shared` that mean something to it."""
    config = preset(**dict(changes))
    return preset(**{k: x for k, x in shared.items() if not config._why_unused(k)} | dict(changes))


def small(preset, **changes):
    """The preset's architecture, a few units wide."""
    widths = {"deter": 16, "hidden": 8, "units": 8, "stoch": 3, "classes": 4, "depth": 2}
    widths |= {"heads": 2, "kv_heads": 1, "window": 3, "state_size": 4}
    widths |= {"core_layers": 2} if preset == "state_space" else {}
    layers = {f"{part}_layers": 1 for part in ("encoder", "decoder", "reward", "continue")}
    return fitting(PRESETS[preset], widths | layers, changes)


def random_leaf(spec, lead):
    shape, dtype = (*lead, *spec.shape), getattr(torch, spec.dtype)
    if isinstance(spec, Discrete):
        n, start = (
            torch.tensor(v).reshape(spec.shape if len(v) > 1 else ()) for v in (spec.n, spec.start)
        )
        return (torch.randint(2**30, shape) % n + start).to(dtype)
    if dtype.is_floating_point:
        return torch.randn(shape).to(dtype)
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    return torch.randint(spec.high + 1 if isinstance(spec, Image) else 100, shape).to(dtype)


def random_value(space, *lead):
    schema = space if isinstance(space, Schema) else Schema(space)
    return schema.unflatten({key: random_leaf(spec, lead) for key, spec in schema.leaves.items()})


def random_batch(model, *lead):
    return {
        "obs": random_value(model.obs_space, *lead),
        "prev_action": random_value(model.action_space, *lead),
        "reward": torch.randn(lead),
        "is_first": torch.rand(lead) < 0.2,
        "is_terminal": torch.rand(lead) < 0.2,
    }


@torch.no_grad()
def scramble(module, amount=0.1):
    """Move every weight off its start: zero layers and unit scales would hide mistakes."""
    for parameter in module.parameters():
        parameter.add_(amount * torch.randn_like(parameter))
    return module
