"""Train Dreamer 4's tokenizer and then its dynamics on the demo's data, and draw their predictions.

`worldnets fit pendulum-pixels --model dreamer4` trains both at once. In two stages, the frozen
tokenizer encodes each frame only once.
"""

import argparse
import json
import math
import time
from pathlib import Path

import torch
from tqdm import trange

import worldnets as wn
from worldnets.run.environments import collect, make_env
from worldnets.run.loops import set_rate

CONTEXT, HORIZON = 5, 8


def train(part, loss, updates, lr):
    recipe = wn.training.Recipe(optimizer="muon", lr=lr, warmup=20)
    optimizer = recipe.make_optimizer(part)
    for update in trange(updates, desc=type(part).__name__, mininterval=1):
        set_rate(optimizer, recipe.rate(update / updates))
        optimizer.zero_grad()
        loss().mean().backward()
        optimizer.step()


def main(argv=None):
    parser, start = argparse.ArgumentParser(description=__doc__), time.perf_counter()
    add = parser.add_argument
    add("--frames", type=int, default=7000, help="how many to collect for training")
    add("--tokenizer-steps", type=int, default=700)
    add("--dynamics-steps", type=int, default=3000)
    add("--seed", type=int, default=0)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--out", type=Path, default=Path("outputs/dreamer4"), help="the folder for the results")
    args = parser.parse_args(argv)
    if min(args.frames, args.tokenizer_steps, args.dynamics_steps) < 1:
        parser.error("--frames and the steps start at 1.")
    torch.manual_seed(args.seed)
    args.out.mkdir(parents=True, exist_ok=True)
    with make_env("pendulum-pixels") as env:
        replay = collect(env, args.frames, hold=5, seed=2 * args.seed)
        held_out = collect(env, max(args.frames // 4, 40), hold=5, seed=2 * args.seed + 1)

    spaces = replay.obs_space, replay.action_space
    model = wn.create_model("dreamer4", *spaces, reward=False, continuation=False).to(args.device)
    tokenizer, dynamics = model.tokenizer, model.dynamics
    # At this size the tokenizer has no layers over time, so a frame's latents can be kept.
    encoded = wn.replay.Precomputing(replay, lambda obs: tokenizer.encode(obs[:, None])[0][:, 0])

    def dynamics_loss():
        batch = encoded.sample(32, 6, args.device)
        return dynamics(batch["precomputed"], batch["prev_action"], batch["is_first"])

    train(tokenizer, lambda: tokenizer(replay.sample(24, 1)["obs"]), args.tokenizer_steps, 1.5e-3)
    train(dynamics, dynamics_loss, args.dynamics_steps, 3e-3)

    report = wn.evaluate(model, held_out, CONTEXT, HORIZON)
    print(report)
    print(f"The tokenizer reaches {-10 * math.log10(report.means('obs')['reconstruction']):.1f} dB")
    errors = {kind: x.tolist() for kind, x in report.errors["obs"].items()}
    (args.out / "report.json").write_text(json.dumps({"obs": errors}, indent=1))
    report.draw(title="pendulum-pixels, held-out episodes").save(args.out / "pendulum-pixels.png")
    report.draw(animated=True).save(args.out / "pendulum-pixels.gif")
    wn.save(model, args.out / "model.safetensors")
    print(
        f"Done in {time.perf_counter() - start:.0f} s, and {time.process_time():.0f} s of CPU time"
    )


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    main()
