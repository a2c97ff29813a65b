"""Run folders of the example agent of releases 459c94a and 0a49a6e."""

import dataclasses
from pathlib import Path

from worldnets.agents import Actor, Critic, Dreamer
from worldnets.io.folders import OLD_CHECKPOINT, read_state
from worldnets.layers.base import keeping_random_state
from worldnets.models.dreamer import presets
from worldnets.models.dreamer.model import WorldModel
from worldnets.observations.actions import is_bounded
from worldnets.replay import SequenceReplay

_TINY = {"deter": 64, "blocks": 2, "stoch": 8, "classes": 8, "bins": 63, "prior_layers": 1}
_TINY |= {"encoder_layers": 2, "decoder_layers": 2, "heads": 2, "kv_heads": 1, "window": 8}


def read_agent(folder: Path) -> Dreamer:
    """Its checkpoint has only the flags and the weights, so the spaces come from its replay."""
    saved, replay = read_state(folder / OLD_CHECKPOINT), SequenceReplay.load(folder / "replay")
    name, size = saved["args"].get("preset", "dreamer_v3"), saved["args"]["size"]
    if name not in ("dreamer_v3", "transformer", "state_space", "r2dreamer"):
        raise ValueError(f"{folder / OLD_CHECKPOINT} names the unknown preset {name!r}.")
    changes: dict = dict(_TINY) if size == "tiny" else {}
    changes["clip_unbounded"] = not all(map(is_bounded, replay.action_space.leaves.values()))
    config = dataclasses.replace(
        getattr(presets, name)("1m" if size == "tiny" else size), **changes
    )
    with keeping_random_state():
        model, layers = (
            WorldModel(replay.obs_space, replay.action_space, config),
            2 if size == "tiny" else 3,
        )
        actor = Actor.from_preset(config, model.action_space, layers=layers)
        agent = Dreamer(model, actor, Critic.from_preset(config, layers=layers))
    agent.load_state_dict(saved["agent"])
    return agent
