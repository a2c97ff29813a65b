"""An old path, which pickled models name."""

from worldnets.dynamics.state import RSSMState

__all__ = ["RSSMState"]
