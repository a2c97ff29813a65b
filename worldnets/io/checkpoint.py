"""One safetensors file that holds a model's weights and all it takes to build it again."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import nn

from worldnets._files import PathLike, atomic_path
from worldnets._version import __version__
from worldnets.io import blueprint
from worldnets.layers.base import COMPILED, unwrap
from worldnets.spaces.values import Device

FORMAT = 1
_ENTRY = "worldnets"  # of the file's metadata
_DTYPES = ("F16", "BF16", "F32", "F64")
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RuntimeError, OverflowError)


def _mismatch(shapes: Mapping[str, Sequence[int]], model: nn.Module) -> str | None:
    wanted = {name: tuple(x.shape) for name, x in model.state_dict().items()}
    for name in {**wanted, **shapes}:
        found = tuple(shapes[name]) if name in shapes else "absent"
        if found != wanted.get(name):
            return f"`{name}` is {found}, but should be {wanted.get(name, 'absent')}"
    return None


def _own_parts(model: Any, reason: str) -> ValueError:
    return ValueError(
        f"wn.load could not rebuild this {type(model).__name__}: {reason}. For a model with parts "
        "of your own, save `model.state_dict()`; later build it again and call `load_state_dict`."
    )


def save(model: nn.Module, path: PathLike) -> None:
    """Write a `WorldModel`, an `Actor` or a `Critic` to one safetensors file, atomically.

    The file keeps the config, the spaces, the loss weights and the weights in their own dtype.
    The model may be compiled or wrapped in DistributedDataParallel. One that holds parts of your
    own is refused, since `load` could not build them: use its `state_dict`.
    """
    model = unwrap(model)
    if not isinstance(model, blueprint.Saved):
        raise TypeError(
            f"wn.save(model, path) takes a WorldModel, an Actor or a Critic, got "
            f"{type(model).__name__}. For any other module, save its `state_dict`."
        )
    description = {"format": FORMAT, "version": __version__, **blueprint.describe(model)}
    for name, value in description["config"].items():
        if callable(value):
            raise _own_parts(model, f"its `{name}` is a class that no preset names")
    header = json.dumps(description)
    rebuilt = blueprint.build(json.loads(header))
    state = {k.replace(f"{COMPILED}.", ""): x for k, x in model.state_dict().items()}
    reason = blueprint.difference(model, rebuilt)
    reason = reason or _mismatch({name: x.shape for name, x in state.items()}, rebuilt)
    if reason:
        raise _own_parts(model, reason)
    if any(x.is_meta for x in state.values()):
        raise ValueError("The model is on the meta device, so it has no weights to save.")
    # Copies, because safetensors refuses views of one buffer, as flat optimisers make.
    tensors = {name: x.to("cpu", copy=True).contiguous() for name, x in state.items()}
    with atomic_path(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode
        try:
            safetensors.torch.save_file(tensors, temporary, {_ENTRY: header})
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from None
        temporary.chmod(mode)  # safetensors makes its files private, whatever the umask


def _description(file: Any, path: PathLike) -> dict[str, Any]:
    try:
        description = json.loads(file.metadata()[_ENTRY])
        found = description["format"]
    except _MALFORMED:
        found = None
    if type(found) is not int or found < 1:
        raise ValueError(
            f"{path} is a safetensors file, but not one from wn.save. If it holds a `state_dict`, "
            "build the model and pass safetensors.torch.load_file(path) to `load_state_dict`."
        )
    if found > FORMAT:
        raise ValueError(
            f"{path} has format {found}, from worldnets {description.get('version')}, but "
            f"worldnets {__version__} reads formats up to {FORMAT}. Upgrade worldnets."
        )
    return description


def _skeleton(file: Any, path: PathLike) -> blueprint.Saved:
    """The model on the meta device, checked against the header before a weight is read."""
    description = _description(file, path)
    slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    shapes = {name: part.get_shape() for name, part in slices.items()}
    try:
        blueprint.check_size(description, len(shapes), Path(path).stat().st_size // 2)
        model = blueprint.build(description)
        fault = _mismatch(shapes, model)
    except _MALFORMED as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
    for name, part in slices.items():
        if part.get_dtype() not in _DTYPES:
            fault = f"`{name}` is {part.get_dtype()}, but should be one of {_DTYPES}"
    if fault:
        raise ValueError(
            f"{path} is damaged, or needs a newer worldnets (it is from "
            f"{description.get('version')}, this is {__version__}): {fault}."
        )
    return model


def load(path: PathLike, device: Device = "cpu") -> Any:
    """The `WorldModel`, `Actor` or `Critic` that `save` wrote, on `device`, in its saved dtype.

    Nothing in the file is run. A cut, foreign or newer file is a ValueError that names it.

    >>> import tempfile
    >>> from worldnets.actor_critic import Critic
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(Critic(8, units=16), f"{folder}/critic.safetensors")
    ...     load(f"{folder}/critic.safetensors").arguments["units"]
    16
    """
    open(path, "rb").close()  # for Python's own errors about a missing file or a folder
    try:
        with safe_open(path, "pt") as file:
            model = _skeleton(file, path)
            # Copies, so that the model does not depend on a mapping of the file.
            state = {k: file.get_tensor(k).to(device, copy=True) for k in model.state_dict()}
    except SafetensorError as error:
        raise ValueError(
            f"{path} is cut short, or not a file from wn.save ({error}). Files from torch.save "
            "open with torch.load, and official DreamerV3 runs with wn.load_dreamerv3."
        ) from None
    model.load_state_dict(state, assign=True)
    return model
