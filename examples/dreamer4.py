"""Train Dreamer 4's tokenizer and then its dynamics on the demo's data, and draw their dreams."""

import argparse
import math
import time
from pathlib import Path

import torch
from encode_decode import CONTEXT, collect, positive, write
from environments import PENDULUM_PIXELS, make_env
from muon import Optimizer
from tqdm import trange

import worldnets as wn

HORIZON, LATENTS = 8, (1, 32)
# Training sees short clips, so a longer window would meet distances that it has never seen.
TOKENIZER = {"patch": 16, "width": 64, "heads": 2, "layers": 2, "time_every": 2, "window": 2}
DYNAMICS = {"width": 64, "heads": 4, "layers": 4, "time_every": 2, "window": 4}
DYNAMICS |= {"registers": 0, "soft_cap": None}


def train(part, loss, steps, lr):
    optimizer = Optimizer(part, lr)
    for step in (bar := trange(steps, desc=type(part).__name__)):
        optimizer.minimize(value := loss().mean(), step / steps)
        if step % 20 == 0:
            bar.set_postfix(loss=f"{value.item():.2g}", refresh=False)


@torch.no_grad()
def encode_all(tokenizer, replay):
    """A replay of latents, so that the frozen tokenizer runs once, and not on every batch."""
    rows, carry, pieces = replay.sample(1, len(replay)), None, []
    for obs, first in zip(rows["obs"].split(256, 1), rows["is_first"].split(256, 1), strict=True):
        latents, carry = tokenizer.encode(obs, first, carry)
        pieces.append(latents.cpu())
    rows["obs"], space = torch.cat(pieces, 1), wn.spaces.Vector(LATENTS)
    encoded = wn.SequenceReplay(space, replay.action_space, len(replay), seed=torch.initial_seed())
    for t in range(len(replay)):
        encoded.add(**{name: x[:, t] for name, x in rows.items() if name != "index"})
    return encoded


def main(argv=None):
    parser, start = argparse.ArgumentParser(description=__doc__), time.perf_counter()
    add = parser.add_argument
    add("--frames", type=positive, default=7000, help="how many to collect for training")
    add("--tokenizer-steps", type=positive, default=700)
    add("--dynamics-steps", type=positive, default=4500)
    add("--seed", type=int, default=0)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--out", type=Path, default=Path("outputs/dreamer4"), help="the folder for the results")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    args.out.mkdir(parents=True, exist_ok=True)
    with make_env(PENDULUM_PIXELS) as env:
        replay = collect(env, args.frames, 2 * args.seed, 5, "Collecting")
        held_out = collect(env, max(args.frames // 4, 40), 2 * args.seed + 1, 5, "Held out")

    tokenizer = wn.dreamer4.Tokenizer(replay.obs_space, *LATENTS, max_masked=0.2, **TOKENIZER)
    dynamics = wn.dreamer4.ShortcutDynamics(replay.action_space, *LATENTS, **DYNAMICS)
    model = wn.dreamer4.Dreamer4(tokenizer, dynamics).to(args.device)

    def tokenizer_loss():
        batch = replay.sample(12, 2)
        return tokenizer(batch["obs"], batch["is_first"])

    def dynamics_loss():
        batch = encoded.sample(64, 4, device=args.device)
        rows = batch["obs"], batch["prev_action"], batch["is_first"]
        return dynamics(*rows, context=3, shortcut_share=0.25)

    train(tokenizer, tokenizer_loss, args.tokenizer_steps, 1.5e-3)
    encoded = encode_all(tokenizer, replay)
    train(dynamics, dynamics_loss, args.dynamics_steps, 3e-3)

    report = wn.evaluate(model, held_out, CONTEXT, HORIZON)
    print(report)
    error = report.errors["obs"]["reconstruction"].mean()
    print(f"The tokenizer reaches {-10 * math.log10(error):.1f} dB")
    write(report, PENDULUM_PIXELS, args.out)
    wn.save(model, args.out / "model.safetensors")
    print(
        f"Done in {time.perf_counter() - start:.0f} s, and {time.process_time():.0f} s of CPU time"
    )


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    main()
