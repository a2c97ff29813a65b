"""An old path, which pickled models name."""

from worldnets.dynamics.cores import BlockGRUCore, GRUCore

__all__ = ["BlockGRUCore", "GRUCore"]
