"""An old path to the RSSM and its parts, which live in `wn.dynamics`."""

from worldnets.dynamics import (
    RSSM,
    BlockGRUCore,
    CategoricalLatent,
    GaussianLatent,
    GRUCore,
    Latent,
    RSSMState,
)

__all__ = [
    "RSSM",
    "BlockGRUCore",
    "CategoricalLatent",
    "GRUCore",
    "GaussianLatent",
    "Latent",
    "RSSMState",
]
