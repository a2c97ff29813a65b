"""Replay for world models: sequences, hindsight goals, and ways to get data in."""

from worldnets.replay.episodes import EpisodeFolder, from_episodes
from worldnets.replay.hindsight import HindsightReplay
from worldnets.replay.precomputing import Precomputing
from worldnets.replay.recorder import Recorder
from worldnets.replay.sequences import SequenceReplay

__all__ = [
    "EpisodeFolder",
    "HindsightReplay",
    "Precomputing",
    "Recorder",
    "SequenceReplay",
    "from_episodes",
]
