"""World models by name."""

import inspect
from collections.abc import Callable, Sequence

from worldnets._base.settings import suggestion
from worldnets.core.model import Model
from worldnets.spaces.specs import Spec

Builder = Callable[..., Model]

BUILDERS: dict[str, Builder] = {}
# By "model", and by "model/benchmark": the flags with which its authors train agents.
PAPERS: dict[str, dict[str, object]] = {}
# By model: which observations it is the first choice for, and why.
SUITS: dict[str, tuple[Callable[[Sequence[Spec]], bool], str]] = {}
_ORIGIN = "__module__", "__qualname__"


def register_model(name: str, build: Builder) -> None:
    """Let `create_model(name, ...)` call `build(obs_space, action_space, **changes)`.

    `build` may be a class. It gets the size if it has a parameter `size`.
    """
    if not isinstance(name, str) or not callable(build):
        raise TypeError(f"Expected a name and a class or function, got {name!r} and {build!r}.")
    taken = BUILDERS.get(name, build)
    # A notebook's cell may run twice.
    if any(getattr(taken, x, taken) != getattr(build, x, build) for x in _ORIGIN):
        raise ValueError(f"A model is registered as {name!r} already; choose another name.")
    BUILDERS[name] = build


def list_models() -> list[str]:
    """The names that `create_model` takes."""
    return list(BUILDERS)


def suited_model(specs: Sequence[Spec]) -> tuple[str, str] | None:
    """The name of the model that best predicts these keys offline, and the reason."""
    return next(((name, why) for name, (suits, why) in SUITS.items() if suits(specs)), None)


def paper_settings(name: str, benchmark: str | None = None) -> dict[str, object]:
    """The size, and the other flags of `worldnets train`, that a model's paper has."""
    if name not in PAPERS:
        models = ", ".join(x for x in PAPERS if "/" not in x)
        raise ValueError(f"Only {models} have a paper's settings; choose a --size.")
    return PAPERS[name] | PAPERS.get(f"{name}/{benchmark}", {})


def create_model(
    name: str, obs_space: object, action_space: object, size: str = "tiny", **changes: object
) -> Model:
    """A world model with new weights, for any observation and action space.

    Args:
        name: One of `list_models()`.
        obs_space, action_space: Gymnasium spaces, specs from `wn.spaces`, or dicts of them.
        size: "tiny" learns on a laptop's CPU. Each family also has its published sizes.
        changes: To the fields of the family's config. `reward=False` and `continuation=False`
            leave out those heads.

    >>> from worldnets.spaces import Discrete, Vector
    >>> create_model("dreamer_v3", Vector(5), Discrete(3), "1m", deter=256).feature_dim
    384
    """
    if name not in BUILDERS:
        raise ValueError(f"There is no model {name!r}. {suggestion(name, BUILDERS)}")
    if "size" in inspect.signature(BUILDERS[name]).parameters:
        changes["size"] = size
    elif size != "tiny":
        raise ValueError(f"The model {name!r} has one size, so leave out size={size!r}.")
    model = BUILDERS[name](obs_space, action_space, **changes)
    if not isinstance(model, Model):
        raise TypeError(
            f"The builder of {name!r} must give a wn.Model, got {type(model).__name__}."
        )
    return model
