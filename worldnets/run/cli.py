"""The `worldnets` command: its flags, and one line for each mistake."""

import argparse
import ast
import ctypes
import importlib
import math
import platform
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from worldnets._base.text import printable
from worldnets._base.version import __version__
from worldnets.core.registry import list_models
from worldnets.run.team import joined_team

DEMO = {"source": "pendulum-pixels", "logdir": "outputs", "demo": True, "updates": 1800}
DEMO["model"] = "dreamer_v3"
_EXTRAS = ("gymnasium", "matplotlib", "PIL", "pygame")
_FLAGS = {"obs_keys": "--keys", "action_keys": "--action-keys", "action_space": "--action-space"}
_FLAGS |= {"alignment": "--alignment", "scaled_actions": "--scaled-actions"}


class _Parser(argparse.ArgumentParser):
    """Only the flags that were given reach the result, so that a resumed run keeps its own."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, argument_default=argparse.SUPPRESS)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See --help.\n")


def _at_least(kind: Callable[[str], float], least: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be finite and at least {least:g}, got {text}")
        return kind(text)

    return number


def _change(text: str) -> tuple[str, object]:
    name, sign, value = text.partition("=")
    if not sign:
        raise argparse.ArgumentTypeError(f"expected FIELD=VALUE, got {text!r}")
    try:
        literal = ast.literal_eval(
            {"true": "True", "false": "False", "null": "None"}.get(value, value)
        )
    except (ValueError, SyntaxError):
        return name, value
    return name, list(literal) if isinstance(literal, tuple) else literal


_count, _whole, _positive = _at_least(int, 1), _at_least(int, 0), _at_least(float, 1e-12)
_Switch = argparse.BooleanOptionalAction


def _add_shared(add: Callable[..., object]) -> None:
    add(
        "--model",
        "--preset",
        metavar="NAME",
        help=f"{', '.join(list_models())}; by default dreamer_v3, or for fit what suits the data",
    )
    add("--size", help="tiny, or one of the family's published sizes")
    add(
        "--set",
        dest="changes",
        type=_change,
        nargs="+",
        action="extend",
        metavar="FIELD=VALUE",
        help="change the model's config or its recipe",
    )
    add("--conditions", nargs="*", metavar="KEY", help="keys that steer, and are not predicted")
    add("--batch", "--batch-size", dest="batch_size", type=_count, help="windows in an update")
    add("--length", type=_at_least(int, 2), help="time steps in a window")
    add("--lr", type=_positive, help="the learning rate")
    add("--warmup", type=_whole, help="updates over which LaProp's or Muon's rate rises")
    add(
        "--schedule",
        choices=["decay", "constant", "cosine"],
        help="decay falls to 0 over the second half",
    )
    add("--seed", type=_whole, help="0 by default")
    add("--device", help="by default cuda if there is one, else cpu")
    add("--threads", type=_count, help="of torch")
    add("--accelerate", action=_Switch, help="call wn.accelerate; on by default")
    add("--compile", action=_Switch, help="torch.compile the loss; takes minutes")
    add("--capture", action=_Switch, help="run each update as one CUDA graph")
    add("--bfloat16", action=_Switch, help="learn under autocast")
    add("--accumulate", type=_count, metavar="PARTS", help="split each batch, to save memory")
    add("--logdir", "--out", help="the run's folder; by default under outputs/")
    add("--resume", action="store_true", help="go on with the run in --logdir")
    add("--save-every", type=_positive, metavar="SECONDS", help="300 by default")


def _add_reading(add: Callable[..., object]) -> None:
    add("--keys", nargs="+", help="the arrays that are observations")
    add("--action-keys", nargs="*", help="the arrays that are actions")
    add("--action-space", choices=["continuous", "discrete"], help="if the data does not tell")
    add("--scaled-actions", action=_Switch, help="whether actions are stored scaled to ±1")
    add(
        "--alignment",
        choices=["before", "after", "dreamerv3", "rlds"],
        help="if the data does not tell",
    )


def _add_fit(add: Callable[..., object]) -> None:
    _add_shared(add)
    _add_reading(add)
    add("--hide", nargs="+", metavar="KEY", help="keys that only the probe reads, not the model")
    add("--stride", type=_count, help="keep every n-th frame, with blocks of actions")
    add("--resize", type=_count, metavar="SIDE", help="of the frames")
    add("--frames", type=_count, help="of random play; 7,000 by default")
    add("--updates", "--steps", type=_count, help="by default the recipe's")
    add("--seconds", type=_positive, help="a limit; without --updates, they are chosen to fit in")
    add("--init", metavar="CHECKPOINT", help="fine-tune this model, adapted to the data's spaces")
    add("--freeze", nargs="+", metavar="PART", help="parts that stay as they are, such as encoder")
    _add_scoring(add)


def _add_scoring(add: Callable[..., object]) -> None:
    add("--context", type=_count, help="steps seen in the evaluation; 5 by default")
    add("--horizon", type=_count, help="steps predicted in the evaluation; 15 by default")
    add("--cache", action=_Switch, help="keep decoded frames on disk; on by default")


def _add_evaluate(add: Callable[..., object]) -> None:
    add("checkpoint", help="a file, a run's folder, or hf://owner/name")
    add("source", help="recorded episodes, or a Gymnasium id to play at random")
    _add_reading(add)
    _add_scoring(add)
    add("--stride", type=_count, help="by default the model's")
    add("--seed", type=_whole, help="0 by default")
    add("--device", help="by default cuda if there is one, else cpu")
    add("--logdir", "--out", help="for the report; by default under outputs/")


def _add_train(add: Callable[..., object]) -> None:
    add(
        "env",
        nargs="?",
        help="a Gymnasium id, also dm_control/walker-stand-v0 or MinAtar/Breakout-v1",
    )
    _add_shared(add)
    add("--pixels", action="store_true", help="observe 64x64 renderings")
    add("--repeat", type=_count, help="simulator steps for each action")
    add(
        "--paper",
        action="store_true",
        help="the settings of the model's paper, which other flags overrule",
    )
    add(
        "--benchmark",
        choices=["atari100k", "dmc_proprio", "dmc_vision", "crafter"],
        help="its protocol, as the model's paper runs it; other flags overrule that",
    )
    add("--evaluate-every", type=_count, metavar="STEPS", help="by default only at the end")
    add("--steps", type=_count, help="agent steps, over all environments")
    add("--envs", type=_count, help="environments that step together")
    add("--train-ratio", type=_positive, help="replayed time steps for each agent step")
    add("--capacity", type=_count, help="time steps in the replay")
    add("--online", action=_Switch, help="replay each new step soon")
    add("--episodes", type=_count, help="of the final evaluation; 10 by default")
    add("--evaluation", choices=["mode", "sample"], help="of the policy; mode by default")


def make_parser() -> argparse.ArgumentParser:
    """Of all commands. What no flag sets comes from the model's recipe."""
    parser = _Parser(prog="worldnets", description="Fit, train and inspect world models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    purposes = {
        "demo": "fit a model to a pendulum's frames, and draw its predictions in outputs/",
        "fit": "train a model on recorded episodes or random play, and evaluate it",
        "train": "train an agent; Ctrl-C saves the run, and --resume continues it",
        "evaluate": "score a saved model on any episodes, and write a report",
        "inspect": "show a dataset, a checkpoint or a run",
    }
    add = {
        name: commands.add_parser(name, help=text, description=text).add_argument
        for name, text in purposes.items()
    }
    add["fit"]("source", nargs="?", help="recorded episodes, or a Gymnasium id to play at random")
    add["demo"]("--env", "--data", dest="source", help="another source, as `fit` takes it")
    add["inspect"]("path")
    _add_fit(add["fit"])
    _add_fit(add["demo"])
    _add_train(add["train"])
    _add_evaluate(add["evaluate"])
    _add_reading(add["inspect"])
    for each in add.values():
        each("--debug", action="store_true", help="show the traceback of an error")
    return parser


def _keep_freed_memory() -> None:
    """By default glibc returns large blocks to the system, and each update pays the page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        for option, value in (trim_threshold, 2**31 - 1), (mmap_max, 0):
            ctypes.CDLL(None).mallopt(option, value)


def _in_flags(message: str) -> str:
    """The library's advice, with each keyword as the flag that sets it."""

    def flag(found: re.Match[str]) -> str:
        name, value = _FLAGS[found[1]], ast.literal_eval(found[2])
        if isinstance(value, bool):
            return name if value else name.replace("--", "--no-")
        return shlex.join([name, *([value] if isinstance(value, str) else value)])

    text = r"'[^'\\]*'"
    value = rf"True|False|{text}|\[(?:{text}(?:, )?)*\]"
    message = re.sub(rf"\b({'|'.join(_FLAGS)})=({value})", flag, message)
    return message.replace("`obs_keys`", "--keys").replace("`action_keys`", "--action-keys")


def run(arguments: Sequence[str] | None = None) -> int:
    """The exit status: 1 or 2 after a mistake, and 130 after an interruption."""
    given = vars(make_parser().parse_args(arguments))
    if "changes" in given:
        given["changes"] = dict(given["changes"])
    if given["command"] == "demo":
        given = DEMO | given | {"command": "fit", "overwrite": "logdir" not in given}
    try:
        command = importlib.import_module(f"worldnets.run.{given['command']}_command")
        with joined_team(given.get("device")) as team:
            return 0 if command.run(given, team) else 130
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if given.get("debug"):
            raise
        message = printable(_in_flags(" ".join(str(error).split()))) or type(error).__name__
        if isinstance(error, ImportError) and (error.name or "").partition(".")[0] in _EXTRAS:
            message += ". It comes with: pip install 'worldnets[examples]'"
        print(f"worldnets: {message}", file=sys.stderr)
        return 1


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """`run`, in a process of its own."""
    _keep_freed_memory()
    torch.set_flush_denormal(True)  # unlikely bins underflow, and a CPU is slow on such numbers
    sys.exit(run(arguments))
