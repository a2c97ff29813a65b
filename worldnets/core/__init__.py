"""`wn.Model`, what our families share beneath it, the registry, and how a model is described."""
