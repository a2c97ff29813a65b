"""Learnt loss weights, from HarmonyDream (Ma et al., 2024)."""

from collections.abc import Iterable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldnets.functional import upcast
from worldnets.spaces.values import Device


class Harmonizer(nn.Module):
    """Weights a loss by a learnt scale s: `loss * exp(-s) + log(1 + exp(s))`.

    The scale follows the loss's magnitude, whatever its sign. Give `parameters()` to the optimiser.

    Args:
        device: Of the parameter.
        names: Learn one scale for each of these losses. A mapping, such as a world model's
            `loss_weights`, also gives each a fixed factor that is applied first.

    >>> harmonizer = Harmonizer(names={"reward": 1.0, "representation": 0.1})
    >>> losses = {"reward": torch.ones(4, 8), "representation": torch.ones(4, 8)}
    >>> harmonizer(losses, regularize=False).detach()
    tensor(1.1000)
    """

    def __init__(
        self, device: Device = None, *, names: Mapping[str, float] | Iterable[str] | None = None
    ) -> None:
        super().__init__()
        self.weights: dict[str, float] | None = None
        if names is not None:
            if not isinstance(names, Mapping):
                names = dict.fromkeys([names] if isinstance(names, str) else names, 1.0)
            if not names or not all(weight >= 0 for weight in names.values()):
                raise ValueError(f"`names` needs a loss, and no negative factor; got {names}.")
            self.weights = {name: float(names[name]) for name in sorted(names)}
        shape = () if self.weights is None else (len(self.weights),)
        self.harmony_s = nn.Parameter(torch.zeros(shape, device=device))

    def reset_parameters(self) -> None:
        """Set every scale to 0, which is a weight of 1."""
        nn.init.zeros_(self.harmony_s)

    def get_harmony(self) -> nn.Parameter:
        """The parameter s itself: a scalar, or one entry per name in sorted order."""
        return self.harmony_s

    def forward(self, loss: Tensor | Mapping[str, Tensor], regularize: bool = True) -> Tensor:
        """Weight a tensor elementwise; or, with `names`, sum the weighted means of a mapping.

        The result is at least float32. `regularize=False` leaves out the logarithm.
        """
        if self.weights is None:
            if isinstance(loss, Mapping):
                raise TypeError("To weight named losses, build Harmonizer(names=...) with them.")
            return self._weigh(torch.as_tensor(loss), regularize)
        if not isinstance(loss, Mapping) or set(loss) != set(self.weights):
            found = sorted(loss) if isinstance(loss, Mapping) else type(loss).__name__
            raise ValueError(f"Expected a mapping of losses {list(self.weights)}, got {found}.")
        means = [weight * upcast(loss[name]).mean() for name, weight in self.weights.items()]
        terms = self._weigh(torch.stack(means), regularize).unbind()
        # A loss that is switched off would drive its scale down for ever.
        used = [term * bool(w) for term, w in zip(terms, self.weights.values(), strict=True)]
        return torch.stack(used).sum()

    def _weigh(self, loss: Tensor, regularize: bool) -> Tensor:
        s = upcast(self.harmony_s)
        # A negative loss would pull s down without bound, so its pull is reversed.
        weighted = upcast(loss) * torch.exp(-torch.where(loss < 0, 2 * s.detach() - s, s))
        return weighted + F.softplus(s) if regularize else weighted

    def extra_repr(self) -> str:
        return "" if self.weights is None else f"names={self.weights}"
