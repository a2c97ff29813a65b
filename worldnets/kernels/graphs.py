"""An old path, which pickled models name."""


class Graphs:
    """An empty cache that a pickled RSSM holds. Nothing reads it."""
