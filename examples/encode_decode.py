"""Collect episodes, train a world model on them, score its predictions, and draw its dreams.

By default it watches a pendulum under random torques, as 64x64 frames.
"""

import argparse
import itertools
import json
import math
import re
import time
from pathlib import Path

import gymnasium as gym
import torch
from agent_flags import PRESETS
from environments import PENDULUM_PIXELS, make_env
from muon import Optimizer
from tqdm import tqdm

import worldnets as wn

SIZES = ["demo", "1m", "12m", "25m", "50m", "100m", "200m", "400m"]
STEPS, CONTEXT, HORIZON = 1800, 5, 15
# Changes to the 1m size. A pendulum's angle is continuous, so a small Gaussian latent suits it.
DEMO = {"depth": 8, "kernel": 3, "classes": 8, "window": 8}
PENDULUM_DEMO = {
    "latent": "gaussian",
    "stoch": 8,
    "deter": 128,
    "blocks": 2,
    "kernel": 3,
    "bins": 63,
}
PENDULUM_DEMO |= {"free_nats": 0.1, "representation_weight": 0.3, "dynamics_weight": 1.0}
PENDULUM_DEMO |= {"window": 4}  # a transformer must not look further back than it did in training


def collect(env, rows, seed, hold, label):
    """A replay of random play, in which each action is held for `hold` steps."""
    replay = wn.SequenceReplay(env.observation_space, env.action_space, rows + 1, seed=seed)
    recorder = wn.Recorder(env, replay)
    recorder.reset(seed=seed)
    env.action_space.seed(seed)
    actions = (a for _ in itertools.count() for a in [env.action_space.sample()] * hold)
    with tqdm(total=rows, desc=label, unit="step") as bar:
        while len(replay) < rows:
            recorder.step(next(actions))
            bar.update(min(len(replay), rows) - bar.n)
    return replay


def load_episodes(args):
    """Replays to train and to test on, which share no episode, and the heads the data can train."""
    if args.data is None:
        hold = 5 if args.env == PENDULUM_PIXELS else 1  # torques that flicker would cancel out
        held_out = max(args.frames // 4, CONTEXT + HORIZON)
        with make_env(args.env) as env:
            train = collect(env, args.frames, 2 * args.seed, hold, "Collecting")
            return train, collect(env, held_out, 2 * args.seed + 1, hold, "Held out"), {}
    folder = wn.replay.EpisodeFolder(args.data, obs_keys=args.keys, alignment=args.alignment)
    print(folder)
    if len(folder) < 2:
        raise ValueError(f"{args.data} needs at least two .npz files or episodes, to test on one.")
    train, test = folder.split(0.2, seed=args.seed)
    return train, test, {"reward": folder.has_reward, "continuation": folder.has_terminal}


def longest_window(replay):
    """CONTEXT + HORIZON, or less if every episode is shorter."""
    for length in range(CONTEXT + HORIZON, 1, -1):
        try:
            replay.sample(1, length, within_episode=True)
        except ValueError:
            continue
        return length
    raise ValueError("The held-out episodes are too short: a prediction needs two steps.")


def make_config(args):
    preset = getattr(wn.presets, args.preset)
    if args.size != "demo":
        return preset(args.size)
    is_pendulum = args.data is None and args.env == PENDULUM_PIXELS
    return preset("1m", **PENDULUM_DEMO if is_pendulum else DEMO)


def train(model, replay, args):
    """For `args.steps`, or else `args.seconds`."""
    optimizer = Optimizer(model, args.lr)
    large = any(math.prod(spec.shape) > 2**16 for spec in model.obs_space.leaves.values())
    # A linear recurrence drifts beyond the length that it trained on.
    length = args.length or (CONTEXT + HORIZON if args.preset == "state_space" else 12)
    batch_size, length = args.batch_size or (2 if large else 4), min(length, len(replay))
    steps, start = args.steps or (None if args.seconds else STEPS), time.monotonic()
    with tqdm(desc="Training", total=1, bar_format="{l_bar}{bar}| {elapsed}{postfix}") as bar:
        for step in itertools.count():
            done = step / steps if steps else (time.monotonic() - start) / args.seconds
            bar.update(min(done, 1) - bar.n)
            if done >= 1:
                break
            loss = model(replay.sample(batch_size, length)).loss
            optimizer.minimize(loss, done)
            if step % 10 == 0:  # reading the loss makes a GPU wait
                bar.set_postfix(step=step, loss=f"{loss.item():.1f}", refresh=False)
    print(f"Trained for {step:,} steps")


def write(report, source, folder):
    """The errors as JSON and as a plot, and a strip and an animation of each observation key."""
    errors = {key: {k: x.tolist() for k, x in each.items()} for key, each in report.errors.items()}
    (folder / "report.json").write_text(json.dumps(errors, indent=1))
    report.plot().save(folder / "errors.png")
    keys = [key for key in errors if key.startswith("obs")] or ["reward"] * ("reward" in errors)
    for key in keys:
        name = f"{source} {key.removeprefix('obs/')}" if len(keys) > 1 else source
        stem, title = folder / re.sub(r"[^\w-]+", "_", name), f"{name}, held-out episodes"
        report.draw(key, title=title).save(f"{stem}.png")
        report.draw(key, title=title, animated=True).save(f"{stem}.gif")
        print(f"Wrote {stem}.png and {stem}.gif")


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    source, add = parser.add_mutually_exclusive_group(), parser.add_argument
    source.add_argument("--env", default=PENDULUM_PIXELS, help="or crafter, or a Gymnasium id")
    source.add_argument("--data", type=Path, help=".npz, HDF5 or Minari; a fifth is held out")
    add("--keys", nargs="+", help="with --data: the arrays that are observations")
    add("--alignment", choices=["before", "after", "dreamerv3", "rlds"], help="see docs/data.md")
    add("--frames", type=positive, default=7000, help="how many to collect for training")
    add("--preset", choices=PRESETS, default="dreamer_v3", help="the kind of world model")
    add("--size", choices=SIZES, default="demo", help="of the preset")
    add("--steps", type=positive, help=f"of training; {STEPS} by default")
    add("--seconds", type=positive, help="of training, in place of the default number of steps")
    add("--batch-size", type=positive, help="sequences per step; 4, or 2 of large frames")
    add("--length", type=positive, help="of a sequence; 12, or 20 for state_space")
    add("--lr", type=float, default=1.5e-3, help="the learning rate")
    add("--seed", type=int, default=0)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--out", type=Path, default=Path("outputs"), help="the folder for the results")
    return parser


def main(argv=None):
    parser, start = make_parser(), time.perf_counter()
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    try:
        device = torch.device(args.device)
        args.out.mkdir(parents=True, exist_ok=True)
        train_replay, test_replay, heads = load_episodes(args)
        window = longest_window(test_replay)
    except (ValueError, OSError, RuntimeError, gym.error.Error) as problem:
        parser.error(str(problem))

    spaces = train_replay.obs_space, train_replay.action_space
    # A preset without a decoder gets one too, which only looks on: it does not shape the features.
    model = wn.WorldModel(*spaces, make_config(args), decoder=True, **heads)
    model = wn.accelerate(model.to(device))
    print(f"{sum(p.numel() for p in model.parameters()):,} parameters on {device}")
    train(model, train_replay, args)

    context = min(CONTEXT, window // 2)
    report = wn.evaluate(model, test_replay, context, window - context)
    print(report)
    write(report, args.env if args.data is None else args.data.resolve().name, args.out)
    print(f"Done in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # unlikely bins underflow, and a CPU is slow on such numbers
    main()
