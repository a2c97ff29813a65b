"""The numbers of a whole Dreamer 4."""

from typing import Any

from worldnets._base.settings import Settings


class Config(Settings):
    """What `wn.create_model("dreamer4", ...)` builds from. The halves' docstrings say more."""

    _may_be_zero = ("registers",)

    # The tokenizer
    latents: int = 16
    latent_dim: int = 16
    patch: int = 16
    max_masked: float = 0.9
    tokenizer_width: int = 256
    tokenizer_layers: int = 4
    tokenizer_heads: int = 8
    tokenizer_kv_heads: int | None = None
    tokenizer_time_every: int = 4
    tokenizer_window: int = 64
    tokenizer_soft_cap: float | None = 50.0

    # The dynamics
    width: int = 256
    layers: int = 4
    heads: int = 8
    kv_heads: int | None = None
    time_every: int = 4
    window: int = 64
    soft_cap: float | None = 50.0
    registers: int = 4
    max_steps: int = 8
    context_noise: float = 0.1
    context_scale: float = 1.0
    clip_unbounded: bool = False

    # The whole
    steps: int = 4
    """The denoising steps of each imagined frame, at most `max_steps`."""
    shortcut_share: float = 0.25
    tokenizer_frames: int | None = None
    """The tokenizer learns from so many first frames of each window, or from all."""
    units: int = 256
    """The width of the reward and continuation heads."""
    bins: int = 255
    tiny: bool = False
    """Train by the recipe for a laptop's CPU."""


_SHARED = "width", "layers", "heads", "kv_heads", "time_every", "window", "soft_cap"
# By each half's keyword, the field that holds it.
TOKENIZER_FIELDS = {name: name for name in ("latents", "latent_dim", "patch", "max_masked")}
TOKENIZER_FIELDS |= {name: f"tokenizer_{name}" for name in _SHARED}
_OWN = "latents", "latent_dim", "registers", "max_steps", "clip_unbounded"
DYNAMICS_FIELDS = {name: name for name in (*_SHARED, *_OWN, "context_noise", "context_scale")}

SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"latents": 1, "latent_dim": 32, "max_masked": 0.2, "tokenizer_frames": 1}
    | {
        "tokenizer_width": 64,
        "tokenizer_layers": 2,
        "tokenizer_heads": 2,
        "tokenizer_soft_cap": None,
    }
    | {"width": 64, "heads": 4, "time_every": 2, "window": 4, "soft_cap": None, "registers": 0}
    | {"steps": 1, "units": 64, "bins": 63, "tiny": True},
    "10m": {},
    # The paper's parameter counts, tokens and context. It gives no widths, so those are ours.
    "2b": {"latents": 256, "latent_dim": 32, "window": 192, "max_steps": 64, "units": 1024}
    | {"tokenizer_width": 1024, "tokenizer_layers": 16, "tokenizer_heads": 16}
    | {"width": 2048, "layers": 36, "heads": 16, "kv_heads": 4},
}
# For a tiny model without cameras: a mask would hide a whole key, and noise a torque's effect.
FOR_VECTORS: dict[str, Any] = {"max_masked": 0.0, "tokenizer_frames": None, "context_scale": 0.2}
