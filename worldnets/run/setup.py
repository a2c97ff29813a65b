"""What `fit` and `train` do alike before their loops."""

import dataclasses
import inspect
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from worldnets.core.model import Model
from worldnets.core.registry import BUILDERS, create_model
from worldnets.run.folder import RunFolder, has_save, read_settings
from worldnets.run.learner import Learn, learner
from worldnets.run.team import Team
from worldnets.training.graphs import capture
from worldnets.training.recipe import Recipe

Kind = TypeVar("Kind", bound=Recipe)

# These belong to one start of a run. The settings after them may change on resuming.
_UNSAVED = {"logdir", "resume", "debug", "overwrite", "device", "threads"}
_MAY_CHANGE = {
    "steps",
    "updates",
    "seconds",
    "episodes",
    "evaluation",
    "save_every",
    "context",
    "horizon",
}
_MAY_CHANGE |= {
    "accelerate",
    "compile",
    "capture",
    "bfloat16",
    "accumulate",
    "cache",
    "evaluate_every",
}


def choose_folder(given: Mapping[str, Any], source: str, default_model: str) -> Path:
    """`--logdir`, or else one that is named after the run."""
    if "logdir" in given:
        return Path(given["logdir"]).expanduser()
    model = given.get("model", default_model)
    parts = [source, *([] if model == default_model else [model]), given.get("seed", 0)]
    return Path("outputs", re.sub(r"[^\w.-]+", "-", "-".join(map(str, parts))).strip("-."))


def resolve(given: Mapping[str, Any], defaults: Mapping[str, Any], folder: Path) -> Namespace:
    """The flags that were given, over those of a run that is resumed, over the defaults."""
    saved: dict[str, Any] = {}
    if given.get("resume"):
        if (found := read_settings(folder)) is None:
            raise ValueError(f"{folder} has no checkpoint to resume; check --logdir.")
        saved = {name: x for name, x in found.items() if name not in _UNSAVED}
    elif has_save(folder) and not (given.get("overwrite") and _is_demo(folder)):
        raise ValueError(f"{folder} already holds a run; add --resume, or choose another --logdir.")
    for name in sorted(saved.keys() & given.keys() - _MAY_CHANGE):
        if given[name] != saved[name]:
            raise ValueError(f"The run in {folder} has {name}={saved[name]}, which cannot change.")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shared = {"model": "dreamer_v3", "size": "tiny", "changes": {}, "seed": 0, "device": device}
    shared |= {"accelerate": True, "save_every": 300, "resume": False, "conditions": None}
    shared |= {"compile": False, "capture": False, "bfloat16": False, "accumulate": 1}
    args = Namespace(**{**shared, **defaults, **saved, **given})
    try:
        torch.zeros(0, device=args.device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device {args.device} cannot be used: {error}") from None
    if "threads" in args:
        torch.set_num_threads(args.threads)
    if torch.device(args.device).type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32, as the papers' own code has it
    torch.manual_seed(args.seed)
    return args


@contextmanager
def opened(
    given: Mapping[str, Any], defaults: Mapping[str, Any], path: Path, team: Team
) -> Iterator[tuple[Namespace, RunFolder]]:
    """The settings, and the folder, which the first rank holds until the block ends."""
    resolve(given, defaults, path)  # before anything is made
    with ExitStack() as stack:
        folder = stack.enter_context(RunFolder(path)) if team.leads else RunFolder(path)
        args = resolve(given, defaults, path)  # again, now that no other run can start here
        team.gather(None)
        yield args, folder


def make_learner(
    args: Namespace, module: nn.Module, optimizer: torch.optim.Optimizer, team: Team
) -> Learn:
    """One update, as the flags ask."""
    if args.capture and team.size > 1:
        raise ValueError("--capture is for one process; leave it out under torchrun.")
    if args.compile:
        module.compile(dynamic=False)
    if team.size > 1:  # statistics are of the joined batch, and so equal already
        module = nn.parallel.DistributedDataParallel(module, broadcast_buffers=False)
    learn = learner(module.train(), optimizer, args.bfloat16, args.accumulate)
    return capture(learn, optimizer) if args.capture else learn


def _is_demo(folder: Path) -> bool:
    return bool((read_settings(folder) or {}).get("demo"))


def settings_of(args: Namespace, recipe: Recipe) -> dict[str, object]:
    """What a resumed run needs."""
    return {
        name: x
        for name, x in (vars(args) | dataclasses.asdict(recipe)).items()
        if name not in _UNSAVED
    }


def build_model(
    args: Namespace,
    obs_space: object,
    action_space: object,
    kind: type[Recipe],
    parts: Mapping[str, object],
    **hints: object,
) -> Model:
    """The model of `args`. It gets those `hints` about the data that its builder takes."""
    taken = inspect.signature(BUILDERS[args.model]).parameters if args.model in BUILDERS else {}
    changes = {name: x for name, x in hints.items() if name in taken and x is not None}
    if is_open := any(x.kind is x.VAR_KEYWORD for x in taken.values()):
        changes |= {name: x for name, x in parts.items() if x}
    if parts.get("conditions") and not is_open:
        raise ValueError(f"The model {args.model!r} takes no conditions; leave them out.")
    changes |= {
        name: x for name, x in args.changes.items() if name not in kind.__dataclass_fields__
    }
    return create_model(args.model, obs_space, action_space, args.size, **changes)


def with_flags(recipe: Kind, args: Namespace) -> Kind:
    """`recipe` with the fields that flags or `--set` name."""
    given = args.changes | vars(args)
    return dataclasses.replace(
        recipe, **{x.name: given[x.name] for x in dataclasses.fields(recipe) if x.name in given}
    )
