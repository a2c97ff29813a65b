"""How each Dreamer trains."""

import dataclasses
from typing import Any

from worldnets.models.dreamer.presets import Config
from worldnets.training.recipe import AgentRecipe, Recipe

_V1 = Recipe(lr=6e-4, eps=1e-7, clip=100, batch_size=50, length=50, updates=200_000)
_V2 = Recipe(lr=2e-4, eps=1e-5, clip=100, batch_size=16, length=50, updates=200_000)
_V3_2023 = Recipe(lr=1e-4, clip=1000, length=64, updates=200_000)
_V3 = Recipe(optimizer="laprop", lr=4e-5, warmup=1000, length=64, updates=200_000)
_OLDER_AGENTS: dict[Recipe, dict[str, Any]] = {
    _V1: {"lr": 8e-5, "train_ratio": 500, "random_steps": 2500, "entropy_weight": 0.0},
    _V2: {"lr": 4e-5, "train_ratio": 50, "random_steps": 50_000, "entropy_weight": 1e-4}
    | {"choice_entropy_weight": 1e-3},
}
_TINY_AGENT = AgentRecipe(
    optimizer="laprop",
    lr=2e-3,
    warmup=50,
    model_optimizer="muon",
    model_lr=1.5e-3,
    choice_entropy_weight=0.01,
    centred=True,
)


def of(config: Config, only_vectors: bool = False) -> Recipe:
    """That of the paper which `config` follows, or the one for a laptop."""
    if config.tiny:
        rows = 24 if only_vectors else 4
        return Recipe(
            optimizer="muon", lr=1.5e-3, warmup=20, batch_size=rows, length=12, updates=4000
        )
    if config.core == "layer_norm_gru":
        return _V2 if config.norm == "none" else _V3_2023
    return _V1 if config.core == "gru" else _V3


def of_agent(config: Config) -> AgentRecipe:
    """That of the paper which `config` follows, or the one for a laptop."""
    if config.tiny:
        if config.objective == "reconstruction":
            return dataclasses.replace(_TINY_AGENT, entropy_weight=0.01, saturation_weight=1e-3)
        # With no decoder updates are cheaper, and the policy settles before it has met every end.
        return dataclasses.replace(_TINY_AGENT, steps=40_000)
    model = of(config)
    shared: dict[str, Any] = dataclasses.asdict(model) | {
        "schedule": "constant",
        "steps": 1_000_000,
    }
    if model in (_V1, _V2):
        return AgentRecipe(
            **shared | _OLDER_AGENTS[model],
            model_lr=model.lr,
            envs=1,
            backprop=True,
            shapes_features=False,
            capacity=2_000_000,
        )
    own: dict[str, Any] = (
        {"lr": 3e-5, "model_lr": model.lr, "shapes_features": False} if model == _V3_2023 else {}
    )
    return AgentRecipe(**shared | own, envs=16, train_ratio=32, capacity=5_000_000, online=True)
