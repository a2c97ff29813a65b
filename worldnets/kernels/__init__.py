"""An old path, which pickled models name."""
