"""The two training loops, and the command around them. The library never imports this."""

from worldnets.run.loops import fit, play, train
from worldnets.run.progress import Progress

__all__ = ["Progress", "fit", "play", "train"]
