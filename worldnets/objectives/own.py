"""The losses that a user adds to a model."""

from collections.abc import Callable, Collection, Mapping

from torch import Tensor, nn

from worldnets.objectives.context import Context

Objective = Callable[[Context], Tensor]


class _Function(nn.Module):
    def __init__(self, function: Objective) -> None:
        super().__init__()
        self.function, self.loss_weight = function, getattr(function, "loss_weight", 1.0)

    def forward(self, context: Context) -> Tensor:
        return self.function(context)


def as_modules(objectives: Mapping[str, Objective], taken: Collection[str]) -> nn.ModuleDict:
    """Modules or functions, by names that are not `taken`."""
    modules = nn.ModuleDict()
    for name, objective in objectives.items():
        if not callable(objective):
            raise TypeError(
                f"objectives[{name!r}] must be an nn.Module or a function, got "
                f"{type(objective).__name__}."
            )
        if name in taken or not name or "." in name or hasattr(modules, name):
            raise ValueError(
                f"An objective cannot be called {name!r}; choose a name without a dot that is "
                f"none of {sorted(taken)}. A weight of 0 switches one of those off."
            )
        modules[name] = objective if isinstance(objective, nn.Module) else _Function(objective)
    return modules


def losses_of(objectives: nn.ModuleDict, context: Context) -> dict[str, Tensor]:
    """An objective that gives a dict has a loss for each entry."""
    losses: dict[str, Tensor] = {}
    for name, objective in objectives.items():
        result = objective(context)
        parts = result.items() if isinstance(result, Mapping) else [("", result)]
        losses |= {f"{name}/{key}" if key else name: loss for key, loss in parts}
    return losses
