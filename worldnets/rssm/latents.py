"""An old path, which pickled models name."""

from worldnets.dynamics.latents import CategoricalLatent, GaussianLatent, Latent

__all__ = ["CategoricalLatent", "GaussianLatent", "Latent"]
