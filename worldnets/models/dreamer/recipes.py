"""How each Dreamer trains."""

import dataclasses

from worldnets.models.dreamer.presets import Config
from worldnets.training.recipe import AgentRecipe, Recipe

_V1 = Recipe(lr=6e-4, eps=1e-7, clip=100, batch_size=50, length=50)
_V2 = Recipe(lr=2e-4, eps=1e-5, clip=100, batch_size=16, length=50)
_V3_2023 = Recipe(lr=1e-4, clip=1000, length=64)
_V3 = Recipe(optimizer="laprop", lr=4e-5, warmup=1000, length=64)


def of(config: Config) -> Recipe:
    """That of the paper which `config` follows, or the one for a laptop."""
    if config.tiny:
        return Recipe(optimizer="muon", lr=1.5e-3, warmup=20, batch_size=4, length=12, updates=4000)
    if config.core == "layer_norm_gru":
        return _V2 if config.norm == "none" else _V3_2023
    return _V1 if config.core == "gru" else _V3


def of_agent(config: Config) -> AgentRecipe:
    """DreamerV3's, or the one for a laptop."""
    if config.tiny:
        # With no decoder updates are cheaper, and the policy settles before it has met every end.
        steps = 24_000 if config.objective == "reconstruction" else 40_000
        return AgentRecipe(optimizer="laprop", lr=2e-3, warmup=100, steps=steps)
    return AgentRecipe(
        **dataclasses.asdict(dataclasses.replace(of(config), schedule="constant")),
        steps=1_000_000,
        envs=16,
        train_ratio=32,
        capacity=5_000_000,
        online=True,
    )
