"""An old path, which pickled models name."""

from worldnets.objectives.heads import ScalarHead

__all__ = ["ScalarHead"]
