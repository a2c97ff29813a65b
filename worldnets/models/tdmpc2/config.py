"""The numbers of a TD-MPC2, and how it trains."""

from typing import Any

from worldnets._base.settings import Settings
from worldnets.training.recipe import AgentRecipe, Recipe


class Config(Settings):
    """What the model and its agent are built from. The defaults are the authors', at 5m."""

    # The model
    encoder_width: int = 256
    encoder_layers: int = 1
    """The encoder's hidden blocks."""
    channels: int = 32
    """Of each convolution."""
    width: int = 512
    """Of the two hidden blocks of every other network."""
    latent_dim: int = 512
    bins: int = 101
    limit: float = 10.0
    """The bins reach so far in symlog space, which is to rewards and values of 22,025."""
    clips: bool = False
    """Cut off what lies beyond them, as the authors do, in place of refusing it."""
    reward: bool = True
    """Whether a head predicts rewards."""
    sigreg_weight: float = 0.02
    """Of the loss that keeps the latents spread out when no head predicts rewards."""
    states: bool = False
    """For goals: a head predicts the vectors in that loss's place, and dynamics are residual."""
    termination: bool | None = None
    """Whether a head predicts true ends. By default none does, and a batch with one is refused."""
    rho: float = 0.5
    """Step t of a window has the weight rho ** t."""
    episode_length: int = 500
    """The decisions of an episode, which set the discount and the random start."""
    discount: float | None = None
    """By default 1 - 5 / `episode_length`, kept from 0.95 to 0.995."""

    # Several tasks
    task: str | None = None
    """The discrete observation key that names the task, which then gets an embedding."""
    task_dim: int = 96
    action_dims: tuple[int, ...] | None = None
    """For each task, how many of the first action values it uses."""

    # The agent
    q_heads: int = 5
    dropout: float = 0.01
    """In the first block of each Q head."""
    slow_rate: float = 0.01
    """How far each update moves the target Q heads."""
    horizon: int = 3
    candidates: int = 512
    elites: int = 64
    proposals: int = 24
    iterations: int | None = None
    """By default 6, or 8 for 20 or more action values."""
    tiny: bool = False
    """Train by the recipe for a laptop's CPU, not by the published one."""

    def __post_init__(self) -> None:
        if self.latent_dim % 8 or self.q_heads < 2:
            raise ValueError(
                "`latent_dim` must be a multiple of 8, and `q_heads` at least 2; got "
                f"{self.latent_dim} and {self.q_heads}."
            )
        for name in ("rho", "discount", "dropout", "slow_rate"):
            if (getattr(self, name) or 0) > 1:
                raise ValueError(f"`{name}` must be from 0 to 1, got {getattr(self, name)}.")
        if self.action_dims and self.task is None:
            raise ValueError("`action_dims` are by task, so name the task's key with `task`.")


_WIDTHS = "encoder_width", "encoder_layers", "width", "latent_dim", "q_heads"
SIZES: dict[str, dict[str, Any]] = {
    name: dict(zip(_WIDTHS, row, strict=True))
    for name, row in {
        "tiny": (64, 1, 128, 64, 2),
        "1m": (256, 1, 384, 128, 2),
        "5m": (256, 1, 512, 512, 5),
        "19m": (1024, 2, 1024, 768, 5),
        "48m": (1792, 3, 1792, 768, 5),
        "317m": (4096, 4, 4096, 1376, 8),
    }.items()
}
SIZES["tiny"] |= {"channels": 16, "termination": True, "slow_rate": 0.05, "tiny": True}
SIZES["tiny"] |= {"candidates": 128, "elites": 16, "proposals": 8, "iterations": 3}


def recipe(config: Config) -> Recipe:
    """For the model alone."""
    if config.tiny and config.states:
        return Recipe(optimizer="muon", lr=1e-3, warmup=20, batch_size=48, length=8, updates=7000)
    lr, batch_size, updates = (1e-3, 128, 3000) if config.tiny else (3e-4, 256, 1_000_000)
    return Recipe(lr=lr, clip=20, batch_size=batch_size, length=config.horizon + 1, updates=updates)


def agent_recipe(config: Config, has_choices: bool) -> AgentRecipe:
    """One update for each decision, random ones included.

    The authors' rate is constant. Noise in Q flips whole choices, so with those it decays.
    """
    base = recipe(config)
    return AgentRecipe(
        agent="TDMPC2",
        **{name: getattr(base, name) for name in ("lr", "clip", "batch_size", "length")},
        steps=12_000 if config.tiny else 1_000_000,
        envs=4 if config.tiny else 1,
        train_ratio=base.batch_size * base.length,
        random_steps=1000 if config.tiny else max(1000, 5 * config.episode_length),
        schedule="decay" if has_choices else "constant",
        capacity=1_000_000,
        frame_stack=3,
    )
