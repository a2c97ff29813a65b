"""The losses of a world model. An objective is a module from a `Context` to a loss."""

from worldnets.objectives.context import Context

__all__ = ["Context"]
