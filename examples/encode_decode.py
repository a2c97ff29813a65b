"""Train a world model on episodes, then show what it reconstructs and what it dreams.

By default the episodes are random play in Crafter (Hafner 2022).
"""

import argparse
import itertools
import math
import re
import time
from pathlib import Path

import gymnasium as gym
import torch
from encode_decode_pictures import draw
from muon import Muon
from tqdm import tqdm

import worldnets as wn

# In two minutes on a CPU, more channels under smaller kernels learn more than the plain 1m size.
DEMO = wn.presets.dreamer_v3("1m", depth=8, kernel=3, classes=8)
SIZES = ["demo", "1m", "12m", "25m", "50m", "100m", "200m", "400m"]
TRAIN_UNTIL = 155  # seconds from the start, which leaves time to score and to draw
CONTEXT, WINDOW = 4, 16  # a dream starts from CONTEXT real steps, and ends at WINDOW


class Crafter(gym.Env):
    """The `crafter` package behind Gymnasium's interface."""

    observation_space = gym.spaces.Box(0, 255, (64, 64, 3), "uint8")
    action_space = gym.spaces.Discrete(17)

    def reset(self, *, seed=None, options=None):
        import crafter

        super().reset(seed=seed)
        # A random player never gets far, and a quarter of the usual map is much quicker to make.
        self.game = crafter.Env(area=(32, 32), seed=int(self.np_random.integers(2**31)))
        return self.game.reset(), {}

    def step(self, action):
        image, reward, done, info = self.game.step(action)
        dead = info["discount"] == 0
        return image, reward, dead, done and not dead, {}


def make_env(name):
    if name == "crafter":
        return Crafter()
    if name.startswith("ALE/") or "NoFrameskip" in name:
        try:
            import ale_py
        except ImportError:
            raise ValueError(f"{name} needs an extra: pip install 'worldnets[atari]'.") from None
        gym.register_envs(ale_py)
    return gym.make(name)


def collect(env, rows, seed, label):
    """A replay of random play, which starts with a new episode."""
    replay = wn.SequenceReplay(env.observation_space, env.action_space, rows + 1, seed=seed)
    recorder = wn.Recorder(env, replay)
    recorder.reset(seed=seed)
    env.action_space.seed(seed)
    with tqdm(total=rows, desc=label, unit="step") as bar:
        while len(replay) < rows:
            recorder.step(env.action_space.sample())
            bar.update(min(len(replay), rows) - bar.n)
    return replay


def load_episodes(args):
    """Replays to train and to test on, which share no episode, and the heads the data can train."""
    if args.data is None:
        with make_env(args.env) as env:
            train = collect(env, args.frames, 2 * args.seed, "Collecting")
            test = collect(env, max(args.frames // 4, WINDOW), 2 * args.seed + 1, "Held out")
        return train, test, {}
    folder = wn.replay.EpisodeFolder(args.data, obs_keys=args.keys, alignment=args.alignment)
    if len(folder.files) < 2:
        raise ValueError(f"{args.data} must hold at least two .npz files, so one can be held out.")
    split = -math.ceil(len(folder.files) / 5)
    train = folder.to_replay(folder.files[:split], seed=args.seed)
    test = folder.to_replay(folder.files[split:], seed=args.seed)
    if not (train.can_sample(2) and test.can_sample(2)):
        raise ValueError(f"The episodes in {args.data} are too short: a model needs two steps.")
    return train, test, {"reward": folder.has_reward, "continuation": folder.has_terminal}


def default_batch_size(model):
    large = any(math.prod(spec.shape) > 2**16 for spec in model.obs_space.leaves.values())
    return 2 if large else 8


def train(model, replay, args):
    """For `args.steps`, or else `args.seconds`. The rate falls to 0 over the last half."""
    matrices = Muon(p for p in model.parameters() if p.dim() > 1)
    vectors = wn.LaProp((p for p in model.parameters() if p.dim() < 2), betas=(0.9, 0.99), warmup=0)
    batch_size = args.batch_size or default_batch_size(model)
    length, start = min(args.length, len(replay)), time.monotonic()
    with tqdm(desc="Training", total=1, bar_format="{l_bar}{bar}| {elapsed}{postfix}") as bar:
        for step in itertools.count():
            done = step / args.steps if args.steps else (time.monotonic() - start) / args.seconds
            bar.update(min(done, 1) - bar.n)
            if done >= 1:
                break
            loss = model(replay.sample(batch_size, length)).loss
            model.zero_grad()
            loss.backward()
            rate = args.lr * min(1, (step + 1) / 20, 2 * (1 - done))
            for optimizer, factor in (matrices, 1), (vectors, 6):
                optimizer.param_groups[0]["lr"] = rate * factor
                optimizer.step()
            if step % 10 == 0:  # reading the loss makes a GPU wait
                bar.set_postfix(step=step, loss=f"{loss.item():.1f}", refresh=False)
    print(f"Trained for {step:,} steps")


def cut(space, value, rows=slice(None), steps=slice(None)):
    """Part of a batch of observations or actions, however they are nested."""
    return space.unflatten({key: x[rows, steps] for key, x in space.flatten(value).items()})


@torch.no_grad()
def reconstruct_and_dream(model, batch, context):
    """By key, three `(B, T, ...)` tensors: the truth, its reconstruction, and a dream.

    The dream sees the first `context` observations, and after that only the actions. Both take
    the likeliest latent.
    """
    states = model(batch, sample=False).states
    start = wn.RSSMState(*(x[:, context - 1] for x in states))
    actions = cut(model.action_space, batch["prev_action"], steps=slice(context, None))
    ahead = model.rssm.imagine(start, actions, sample=False)
    dream = torch.cat((states.features[:, :context], ahead.features), 1)
    space = model.obs_space
    decoded = [space.flatten(model.decoder.predict(x)) for x in (states.features, dream)]
    return {
        key: (truth, *(each[key].mode.cpu() for each in decoded))
        for key, truth in space.flatten(batch["obs"]).items()
    }


def error(spec, guess, truth):
    """The mean squared error, with pixels from 0 to 1; for a discrete key, the share it missed."""
    if isinstance(spec, wn.spaces.Discrete):
        return (guess != truth).float().mean().item()
    scale = spec.high if isinstance(spec, wn.spaces.Image) and spec.dtype == "uint8" else 1
    return ((guess.float() - truth.float()) / scale).square().mean().item()


def evaluate(model, train_replay, test_replay):
    """Print each key's held-out errors; return a few windows to draw, and their caption."""
    length = min(WINDOW, len(test_replay))
    context, space = min(CONTEXT, length - 1), model.obs_space
    batches = [test_replay.sample(default_batch_size(model), length) for _ in range(32)]
    results = [reconstruct_and_dream(model, batch, context) for batch in batches]
    # No dream can foresee a new episode, so windows within one come first.
    resets = torch.cat([batch["is_first"][:, 1:].sum(1) for batch in batches])
    unbroken = (resets == resets.min()).nonzero()[:, 0]
    seen = space.flatten(train_replay.sample(1024, 1)["obs"])
    pictures = {}
    for key, spec in space.leaves.items():
        truth, recon, dream = map(torch.cat, zip(*(each[key] for each in results), strict=True))
        if isinstance(spec, wn.spaces.Discrete):
            name, guess = "commonest value", seen[key].long().mode(0).values
        else:
            name = "mean frame" if isinstance(spec, wn.spaces.Image) else "mean value"
            guess = seen[key].mean(0, dtype=torch.float32)
        found, baseline = error(spec, recon, truth), error(spec, guess, truth)
        ahead = error(spec, dream[unbroken, context:], truth[unbroken, context:])
        ratio = f"{found / baseline:.2f}" if baseline else "undefined"
        print(f"Held-out error of {space.label(key)}")
        print(f"  {'reconstruction':<22}{found:.5f}\n  {name:<22}{baseline:.5f}")
        print(f"  {'ratio':<22}{ratio}\n  {'open-loop prediction':<22}{ahead:.5f}")
        caption = f"Held-out episodes. Reconstruction error: {ratio} of the {name}'s."
        # Draw the windows with the most to see, judged by the truth alone.
        shown = unbroken[truth[unbroken].flatten(1).float().var(1).argsort(descending=True)[:4]]
        pictures[key] = [x[shown] for x in (truth, recon, dream)], context, caption
    return pictures


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    source, add = parser.add_mutually_exclusive_group(), parser.add_argument
    source.add_argument("--env", default="crafter", help="a Gymnasium id (default: Crafter)")
    source.add_argument("--data", type=Path, help="a folder of .npz episodes; a fifth is held out")
    add("--keys", nargs="+", help="with --data: the arrays that are observations")
    add("--alignment", choices=["before", "after", "dreamerv3"], help="see wn.replay.EpisodeFolder")
    add("--frames", type=positive, default=7000, help="how many to collect for training")
    add("--size", choices=SIZES, default="demo", help="of the DreamerV3 preset")
    add("--seconds", type=positive, help="of training; by default the run fits in three minutes")
    add("--steps", type=positive, help="of training, in place of --seconds")
    add("--batch-size", type=positive, help="sequences per step; 8, or 2 of large frames")
    add("--length", type=positive, default=3, help="of a sequence")
    add("--lr", type=float, default=1.2e-3, help="the learning rate")
    add("--seed", type=int, default=0)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--out", type=Path, default=Path("outputs"), help="the folder for the pictures")
    return parser


def main(argv=None):
    parser, start = make_parser(), time.perf_counter()
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    try:
        device = torch.device(args.device)
        args.out.mkdir(parents=True, exist_ok=True)
        train_replay, test_replay, heads = load_episodes(args)
    except (ValueError, OSError, RuntimeError, gym.error.Error) as problem:
        parser.error(str(problem))

    spaces = train_replay.obs_space, train_replay.action_space
    config = DEMO if args.size == "demo" else wn.presets.dreamer_v3(args.size)
    model = wn.accelerate(wn.WorldModel(*spaces, config, **heads).to(device), device.type == "cpu")
    print(f"DreamerV3 with {sum(p.numel() for p in model.parameters()):,} parameters on {device}")
    args.seconds = args.seconds or max(60, TRAIN_UNTIL - (time.perf_counter() - start))
    train(model, train_replay, args)

    source = args.env if args.data is None else args.data.resolve().name
    pictures = evaluate(model, train_replay, test_replay)
    for key, (windows, context, caption) in pictures.items():
        name = f"{source} {key}" if len(pictures) > 1 else source
        title = f"A world model of {'Crafter' if name == 'crafter' else name}"
        stem = args.out / re.sub(r"[^\w-]+", "_", name)
        draw(model.obs_space.leaves[key], windows, context, title, caption, stem)
        print(f"Wrote {stem}.png and {stem}.gif")
    print(f"Done in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # unlikely bins underflow, and a CPU is slow on such numbers
    main()
