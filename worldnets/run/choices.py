"""What `worldnets fit` chooses from the data, where no flag says."""

from argparse import Namespace
from collections.abc import Iterable, Mapping
from typing import Any

from worldnets.core.model import Model
from worldnets.core.registry import suited_model
from worldnets.io import load
from worldnets.run.sources import Data, is_recorded, observed_space
from worldnets.spaces import Image, Schema
from worldnets.training.recipe import Recipe

_TASK = "task_index"  # LeRobot's


def complete(args: Namespace, given: Mapping[str, Any], data: Data) -> None:
    """Set the conditions and the model, and say why."""
    specs = {key: x for key, x in data.train.obs_space.leaves.items() if key not in args.hide}
    if args.conditions is None:
        args.conditions = [_TASK] if _TASK in specs and len(specs) > 1 else []
    # A size or a field of a config names something of the default family's.
    is_open = args.size == "tiny" and args.changes.keys() <= Recipe.__dataclass_fields__.keys()
    predicted = [spec for key, spec in specs.items() if key not in args.conditions]
    if "model" not in given and is_open and (found := suited_model(predicted)):
        args.model, reason = found
        print(f"The model is {args.model}, since {reason}; --model chooses another.")


def read_as(model: Model, args: Namespace, given: Mapping[str, Any]) -> None:
    """Read the data at the model's stride and frame size, where no flag says otherwise."""
    if "stride" not in given and model.data is not None and is_recorded(args.source):
        args.stride = model.data.stride
    sizes = {x.size for x in model.obs_space.leaves.values() if isinstance(x, Image)}
    if "resize" not in given and len(sizes) == 1 and is_recorded(args.source):
        args.resize = list(sizes.pop())


def load_model(checkpoint: str) -> Model:
    """A saved model, or a saved agent's."""
    found = load(checkpoint)
    if not isinstance(
        model := found if isinstance(found, Model) else getattr(found, "model", None), Model
    ):
        raise ValueError(f"{checkpoint} holds a {type(found).__name__}, but no world model.")
    return model


def starting_model(args: Namespace, given: Mapping[str, Any]) -> Model:
    """That of `--init`."""
    own = [
        *given.keys() & {"model", "size", "conditions"},
        *args.changes.keys() - Recipe.__dataclass_fields__.keys(),
    ]
    if own:
        raise ValueError(f"--init gives the model as it is, so leave out {sorted(own)}.")
    model = load_model(args.init)
    is_tiny = getattr(getattr(model, "config", None), "tiny", True)
    args.model, args.size = type(model).__name__, "tiny" if is_tiny else "its own"
    read_as(model, args, given)
    return model


def adapted(model: Model, args: Namespace, data: Data) -> Model:
    """For the data's spaces. A vector that it knows keeps the scale that its weights expect."""
    space, known = observed_space(data.train, args.hide), model.obs_space.leaves
    space = Schema(
        space, overrides={k: known[k] for k, x in space.leaves.items() if known.get(k) == x}
    )
    if (space, data.train.action_space) != (model.obs_space, model.action_space):
        model = model.adapt(space, data.train.action_space, data=data.train)
    for name, is_given in ("reward", data.has_reward), ("continue", data.has_terminal):
        if name in model.loss_weights and not is_given:  # the replay's zeros are no data
            model.loss_weights[name] = 0.0
    return model


def freeze(model: Model, parts: Iterable[str]) -> None:
    known = dict(model.named_modules())
    for name in parts:
        if name not in known:
            names = ", ".join(part for part, _ in model.named_children())
            raise ValueError(f"--freeze names {name!r}, but the model's parts are {names}.")
        known[name].requires_grad_(False)
    if not any(weight.requires_grad for weight in model.parameters()):
        raise ValueError("--freeze leaves nothing to train; name fewer parts.")
