"""One safetensors file that holds a model's weights and all it takes to build it again."""

import hashlib
import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from worldnets._base.files import PathLike, atomic_path, refuse_pointer, user_path
from worldnets._base.hub import local_path
from worldnets._base.version import __version__
from worldnets.core.saveable import Description, Saveable, rebuild, upgraded
from worldnets.io import blueprint, folders, pickles
from worldnets.layers.base import COMPILED, Module, Upgrading, unwrap
from worldnets.spaces.values import Device

FORMAT = 2
_ENTRY, _CHECKSUM = "worldnets", "sha256"  # of the file's metadata
_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
MAX_TENSORS, MAX_DESCRIPTION = 2**16, 2**24  # the second in characters
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RuntimeError, OverflowError)


def _state(model: nn.Module) -> dict[str, Tensor]:
    return {key.replace(f"{COMPILED}.", ""): x for key, x in model.state_dict().items()}


def _mismatch(shapes: Mapping[str, Sequence[int]], model: nn.Module) -> str | None:
    wanted = {name: tuple(x.shape) for name, x in _state(model).items()}
    for name in {**wanted, **shapes}:
        found = tuple(shapes[name]) if name in shapes else "absent"
        if found != wanted.get(name):
            return f"`{name}` is {found}, but should be {wanted.get(name, 'absent')}"
    return None


def _saved_kind(model: nn.Module, call: str) -> Saveable:
    model = unwrap(model)
    if not isinstance(model, Saveable):
        raise TypeError(
            f"{call} takes a wn.Model, an agent, an Actor or a Critic, got "
            f"{type(model).__name__}. For any other module, use its `state_dict`."
        )
    return model


def _blank(description: Description) -> Saveable:
    """The described module, without memory for its weights."""
    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they were shown when it was first built
        return rebuild(description)


def _own_parts(model: Saveable, state: Mapping[str, Tensor]) -> str | None:
    """Why `load` could not build `model` from its description alone, if it could not."""
    description = blueprint.described(model)
    try:
        rebuilt = _blank(description)
    except Exception as error:  # a user's constructor may fail in any way
        return str(error).rstrip(".")
    shapes = {name: x.shape for name, x in state.items()}
    reason = blueprint.difference(model, rebuilt) or _mismatch(shapes, rebuilt)
    blueprint.loss_weights(description, model if reason else rebuilt)
    return reason


def _check_values(model: nn.Module, state: Mapping[str, Tensor], path: PathLike) -> None:
    buffers = {name.replace(f"{COMPILED}.", "") for name, _ in model.named_buffers()}
    for name, x in state.items():
        if not isinstance(x, Tensor):
            raise ValueError(f"`{name}` is a {type(x).__name__}, but a checkpoint holds tensors.")
        if x.is_meta:
            raise ValueError("The model is on the meta device, so it has no weights to save.")
        if (x.isnan() if name in buffers else ~x.isfinite()).any():  # a mask may hold -inf
            raise ValueError(
                f"`{name}` holds NaN or infinite values, so {path} was left as it was. Go back to "
                "the last good checkpoint; to keep these weights, torch.save the `state_dict`."
            )


def save(model: nn.Module, path: PathLike) -> None:
    """Write a model, an agent, an `Actor` or a `Critic` to one file, atomically.

    The safetensors file keeps the config, the spaces, the loss weights and the weights as they are.
    The model may be compiled or wrapped in DistributedDataParallel. One with parts of your own is
    opened with `load(path, into=model)`. Weights that are not finite are refused.
    """
    model = _saved_kind(model, "wn.save(model, path)")
    state = _state(model)
    _check_values(model, state, path)
    description = {"format": FORMAT, "version": __version__, **model.describe()}
    header = json.dumps(description | {"own_parts": _own_parts(model, state)})
    # Copies, because safetensors refuses views of one buffer, as flat optimisers make.
    tensors = {name: x.to("cpu", copy=True).contiguous() for name, x in state.items()}
    with atomic_path(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode
        try:
            metadata = {_ENTRY: header, _CHECKSUM: _checksum(header, sorted(tensors.items()))}
            safetensors.torch.save_file(tensors, temporary, metadata)
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from None
        temporary.chmod(mode)  # safetensors makes its files private, whatever the umask


def _checksum(description: str, tensors: Iterable[tuple[str, Tensor]]) -> str:
    digest = hashlib.sha256(description.encode())
    for name, x in tensors:
        digest.update(json.dumps([name, str(x.dtype), x.shape]).encode())
        digest.update(x.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _description(file: safe_open, path: PathLike) -> dict[str, Any]:
    text = (file.metadata() or {}).get(_ENTRY, "")
    if len(text) > MAX_DESCRIPTION or len(file.keys()) > MAX_TENSORS:
        raise ValueError(
            f"{path} is beyond a checkpoint's limits of {MAX_TENSORS:,} tensors and a description "
            f"of {MAX_DESCRIPTION:,} characters. Use a `state_dict` for such a model."
        )
    try:
        description = json.loads(text)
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
    stored = file.metadata().get(_CHECKSUM)
    tensors = ((name, file.get_tensor(name)) for name in sorted(file.keys()))
    if (found > 1 or stored) and stored != _checksum(text, tensors):
        raise ValueError(
            f"{path} is damaged: it does not match its checksum. Restore it from a copy."
        )
    return description


def _restore(
    description: Description,
    state: dict[str, Tensor],
    path: PathLike,
    into: Saveable | None,
    device: Device,
) -> Saveable:
    """`into`, or else a new module, with these weights. All is checked before any is copied."""
    if into is None and description.get("own_parts"):
        raise ValueError(
            f"{path} holds a model with parts of your own ({description['own_parts']}). Build it "
            "again, and call wn.load(path, into=model)."
        )
    try:
        description = upgraded(description)
        if into is None:
            blueprint.check_size(description, len(state), user_path(path).stat().st_size // 2)
        model = _blank(description) if into is None else into
        for name, part in model.named_modules():
            if isinstance(part, Upgrading):
                part.upgrade(state, f"{name}.".replace(f"{COMPILED}.", "").lstrip("."))
        fault = None if into is None else blueprint.disagreement(description, into)
        fault = fault or _mismatch({name: x.shape for name, x in state.items()}, model)
        for name, x in () if fault else _state(model).items():
            if x.is_floating_point() and state[name].dtype not in _DTYPES:
                fault = f"`{name}` is {state[name].dtype}, but should be one of {_DTYPES}"
        loss_weights = [] if fault else blueprint.loss_weights(description, model)
    except _MALFORMED as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
    if fault and into is not None:
        raise ValueError(
            f"{path} does not fit this {type(into).__name__}, which was left as it was: {fault}. "
            "Build it as the saved one was built."
        )
    if fault:
        raise ValueError(
            f"{path} is damaged, or needs a newer worldnets (it is from "
            f"{description.get('version')}, this is {__version__}): {fault}."
        )
    # Copies, so that the model does not depend on a mapping of the file.
    state = {name: state[name].to(device, copy=True) for name in _state(model)}
    if into is None:
        model.load_state_dict(state, assign=True)
    else:
        _fill(model, state)
    model.adopt(description)
    for part_model, weights in loss_weights:
        part_model.loss_weights = weights
    return model


def _fill(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Copy in place, so that optimisers keep their weights; all or nothing."""
    before = {name: x.clone() for name, x in model.state_dict().items()}
    if any(x.is_meta for x in before.values()):
        raise ValueError("`into` is on the meta device; give it memory with `to_empty` first.")
    try:
        model.load_state_dict(dict(zip(before, state.values(), strict=True)))
    except BaseException:
        with torch.no_grad():
            for name, x in model.state_dict().items():
                x.copy_(before[name])
        raise


@overload
def load(path: PathLike, device: Device = "cpu", *, into: None = None) -> Any: ...


@overload
def load(path: PathLike, *, into: Module) -> Module: ...


def load(path: PathLike, device: Device = "cpu", *, into: nn.Module | None = None) -> Any:
    """What `save` wrote, on `device`, in its saved dtype.

    Nothing in the file is run. A cut, foreign or newer file is a ValueError that names it. It also
    opens a run's folder, "hf://owner/name", and a whole model, or a dict of them,
    that an earlier release pickled.

    Args:
        into: A model built as the saved one was, for one with parts of your own. It is filled and
            returned, and keeps its own device and dtype. If anything does not fit, it is unchanged.

    >>> import tempfile
    >>> from worldnets import Critic
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(Critic(8, units=16), f"{folder}/critic.safetensors")
    ...     load(f"{folder}/critic.safetensors").arguments["units"]
    16
    """
    target = None if into is None else _saved_kind(into, "wn.load(path, into=model)")
    if (path := local_path(path, "model")).is_dir():
        return _newest(user_path(path), device, into)
    refuse_pointer(user_path(path))
    if pickles.is_pickle(user_path(path)):
        found = pickles.read(user_path(path))
        restored = {k: _restore(*saved, path, target, device) for k, saved in found.items()}
        return restored.get(None, restored) if into is None else into
    try:
        with safe_open(user_path(path), "pt") as file:
            description = _description(file, path)
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (no dict)
            model = _restore(description, state, path, target, device)
    except SafetensorError as error:
        raise ValueError(
            f"{path} is cut short, or not a file from wn.save ({error}). Official DreamerV3 runs "
            "open with wn.load_dreamerv3."
        ) from None
    return model if into is None else into


def _newest(folder: Path, device: Device, into: Any) -> Any:
    def opened(save: Path) -> Any:
        path = save / folders.WEIGHTS
        return load(path, device) if into is None else load(path, into=into)

    while found := folders.saves(folder):
        try:
            return opened(found[-1])
        except FileNotFoundError:
            if folders.saves(folder) == found:  # or else the run has just replaced it
                raise
    if (folder / folders.WEIGHTS).is_file():  # one save, or a repository on the hub
        return opened(folder)
    if into is None and (folder / folders.OLD_CHECKPOINT).exists():
        return folders.OLD_READERS[0](folder).to(device)
    raise IsADirectoryError(f"{folder} is a folder, and holds no save of a run. Name a file in it.")


def is_checkpoint(path: Path) -> bool:
    """Whether its start or its name says that `load` is the way to open it."""
    with open(path, "rb") as file:
        return file.read(9)[8:] == b"{" or path.suffix in (".safetensors", ".pt", ".pth", ".pkl")


def describe_file(path: Path) -> Description | None:
    """A checkpoint's description, or None for a pickle."""
    if pickles.is_pickle(path):
        return None
    try:
        with safe_open(path, "pt") as file:
            return upgraded(_description(file, path))
    except SafetensorError as error:
        raise ValueError(f"{path} is cut short, or not a file from wn.save ({error}).") from None
