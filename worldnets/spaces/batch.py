"""The keys of a batch, for type checkers."""

from typing import Any

from torch import Tensor
from typing_extensions import NotRequired, TypedDict


class Batch(TypedDict):
    """Sequences `(B, T, ...)`. Row t holds observation t with what *led to* it."""

    obs: Any
    """Raw, and nested like its space."""
    prev_action: Any
    """Likewise; ignored where `is_first` is set."""
    is_first: Tensor
    reward: NotRequired[Tensor]
    is_terminal: NotRequired[Tensor]
    is_last: NotRequired[Tensor]
    obs_missing: NotRequired[Tensor]
    """Where an episode's last step has a real action, reward and flags, but `obs` is only a
    placeholder. From replays that hold or have held such a step."""
    index: NotRequired[Tensor]
    """From a replay: names each row for its `update`."""
    extras: NotRequired[dict[str, Tensor]]
    """From a replay: the further fields that it was built with."""
    precomputed: NotRequired[Tensor]
    """From `wn.replay.Precomputing`: what `model.precompute` gave for each observation."""
