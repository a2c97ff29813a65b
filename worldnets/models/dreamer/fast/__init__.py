"""The twins of an RSSM's loops and of the acting step. Importing this registers them."""

from worldnets.models.dreamer.fast import acting, dynamics  # noqa: F401
