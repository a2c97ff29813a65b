"""What a world model returns."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from typing_extensions import Self

from worldnets._private import pytree
from worldnets.dynamics import State


class WorldModelOutput(tuple[Tensor, dict[str, Tensor], State, State, Tensor, Tensor]):
    """The result for a `(B, T)` batch. It indexes and unpacks as its fields before `embed`.

    It is no `NamedTuple`, because torch would then rebuild it from those six alone.
    """

    loss: Tensor
    """The weighted sum of the means of `losses`."""
    losses: dict[str, Tensor]
    """Unweighted and at least float32: `(B, T)`, or one scalar for the whole batch."""
    states: State
    """The posterior states, `(B, T)`."""
    last: State
    """The whole state after the last step, `(B)`."""
    prior: Tensor
    """Parameters `(B, T, ...)`, for `model.dynamics.distribution`."""
    posterior: Tensor
    """Likewise."""
    embed: Tensor
    """The encoder's output, `(B, T, E)`."""

    _fields = "loss", "losses", "states", "last", "prior", "posterior"

    def __new__(
        cls,
        loss: Tensor,
        losses: dict[str, Tensor],
        states: State,
        last: State,
        prior: Tensor,
        posterior: Tensor,
        embed: Any = None,
    ) -> Self:
        out = tuple.__new__(cls, (loss, losses, states, last, prior, posterior))
        out.loss, out.losses, out.states, out.last = loss, losses, states, last
        out.prior, out.posterior, out.embed = prior, posterior, embed
        return out

    def __getnewargs__(self) -> tuple[object, ...]:
        return *self, self.embed

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def _replace(self, **changes: Any) -> Self:
        fields = self._asdict()
        fields.update({"embed": self.embed}, **changes)
        return type(self)(**fields)


def _flatten(out: WorldModelOutput) -> tuple[list[object], None]:
    return [*out, out.embed], None


def _unflatten(values: Iterable[Any], _: None) -> WorldModelOutput:
    return WorldModelOutput(*values)


pytree.register_pytree_node(
    WorldModelOutput, _flatten, _unflatten, serialized_type_name="worldnets.WorldModelOutput"
)
