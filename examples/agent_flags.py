"""The command line of dreamer_agent.py."""

import argparse
import math
import re
from pathlib import Path

import torch

PRESETS = ["dreamer_v3", "transformer", "state_space", "r2dreamer"]
# The official agent's defaults. Its benchmarks change the size, the train ratio and the repeat.
PAPER = {"size": "200m", "batch": 16, "length": 64, "train_ratio": 32, "envs": 16, "lr": 4e-5}
PAPER |= {"warmup": 1000, "schedule": "constant", "capacity": 5_000_000, "online": True}
PAPER |= {"evaluation": "sample", "bfloat16": True}
MAY_CHANGE = {"steps", "episodes", "device", "threads", "logdir", "resume"}  # on resuming
MAY_CHANGE |= {"evaluation", "accelerate", "compile", "capture", "bfloat16"}


def read_checkpoint(logdir):
    return torch.load(logdir / "checkpoint.pt", "cpu", weights_only=True)


def make_parser():
    parser = argparse.ArgumentParser(
        description="Train a Dreamer agent. Ctrl-C saves the run, and --resume continues it.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    ids = "a Gymnasium id, also dm_control/walker-stand-v0 or MinAtar/Breakout-v1"
    add("env", nargs="?", default="CartPole-v1", help=ids)
    add("--pixels", action="store_true", help="observe 64x64 renderings")
    add("--repeat", type=int, default=1, help="simulator steps for each action")
    add("--paper", action="store_true", help="the official settings, which other flags overrule")
    add("--preset", choices=PRESETS, default="dreamer_v3", help="the kind of world model")
    add("--size", default="tiny", help="tiny, or a DreamerV3 size: 1m, 12m, ..., 400m")
    add("--steps", type=int, default=28_000, help="agent steps, over all environments")
    add("--envs", type=int, default=8, help="environments that step together")
    add("--batch", type=int, default=8, help="sequences per update")
    add("--length", type=int, default=16, help="steps per sequence")
    add("--train-ratio", type=float, default=8, help="replayed steps per agent step")
    add("--lr", type=float, default=2e-3, help="the learning rate")
    decay = "decay falls to 0 over the second half of --steps"
    add("--schedule", choices=["decay", "constant"], default="decay", help=decay)
    add("--warmup", type=int, default=100, help="updates over which the rate rises")
    add("--capacity", type=int, default=200_000, help="steps in the replay")
    add("--online", action=switch, default=False, help="replay each new step soon")
    add("--episodes", type=int, default=10, help="for the final evaluation")
    add("--evaluation", choices=["mode", "sample"], default="mode", help="of the policy")
    add("--seed", type=int, default=0, help="of the weights, the replay and the environments")
    add("--device", default="cpu", help="such as cuda")
    add("--threads", type=int, default=1, help="of torch; larger sizes gain from more")
    add("--accelerate", action=switch, default=True, help="call wn.accelerate")
    add("--compile", action=switch, default=False, help="torch.compile the loss; takes minutes")
    add("--capture", action=switch, default=False, help="run each update as one CUDA graph")
    add("--bfloat16", action=switch, default=False, help="learn under autocast")
    add("--logdir", type=Path, help="None means outputs/<env>-<seed>")
    add("--resume", action="store_true", help="continue the run in --logdir with its settings")
    return parser


def parse_args(argv=None):
    parser = make_parser()
    defaults, args = vars(parser.parse_args([])), parser.parse_args(argv)
    logdir = args.logdir or Path("outputs", re.sub(r"[/:]", "-", f"{args.env}-{args.seed}"))
    if args.resume and not (logdir / "checkpoint.pt").exists():
        parser.error(f"{logdir} has no checkpoint to resume; check --logdir")
    if not args.resume and (logdir / "checkpoint.pt").exists():
        parser.error(f"{logdir} already holds a run; add --resume, or choose another --logdir")
    saved = defaults | read_checkpoint(logdir)["args"] if args.resume else {}
    parser.set_defaults(**(PAPER if args.paper else {}) | saved)
    args = parser.parse_args(argv)
    for key in sorted(saved.keys() - MAY_CHANGE):
        if vars(args)[key] != saved[key]:
            parser.error(f"the run in {logdir} has {key}={saved[key]}, which cannot change")
    for key in ("steps", "envs", "batch", "train_ratio", "lr", "episodes", "threads", "repeat"):
        if not 0 < vars(args)[key] < math.inf:
            parser.error(f"--{key.replace('_', '-')} must be positive, got {vars(args)[key]}")
    if args.seed < 0 or not 2 <= args.length <= args.capacity // args.envs:
        parser.error("--seed must be at least 0, and --length from 2 to --capacity / --envs")
    args.logdir = logdir
    return args
