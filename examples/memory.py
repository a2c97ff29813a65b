"""How long can each model remember? Tiny models get the same batches and updates.

An episode shows a cue of -1 or 1 in its first step, then nothing while random actions are taken.
After the delay it shows a flag, and pays the cue as its reward. Models never read rewards, so only
their memory can predict that one.
"""

import argparse
import time

import torch
from tqdm import trange

import worldnets as wn
from worldnets.run.loops import learner, set_rate

OBS, ACTIONS = wn.spaces.Vector(2), wn.spaces.Discrete(2)
UPDATES, BATCH_SIZE = 450, 8


def episodes(count, delay, generator):
    """A batch `(count, delay + 1)`, with as many cues of each sign."""
    cue = torch.arange(count) % 2 * 2.0 - 1
    obs, reward = torch.zeros(count, delay + 1, 2), torch.zeros(count, delay + 1)
    obs[:, 0, 0], obs[:, -1, 1], reward[:, -1] = cue, 1, cue
    return {
        "obs": obs,
        "prev_action": torch.randint(2, reward.shape, generator=generator),
        "reward": reward,
        "is_first": (torch.arange(delay + 1) == 0).expand(count, -1),
    }


def build(name, delay):
    """Attention gets a window of the episode, since it cannot recall what it cannot see."""
    window = {"window": delay + 1} if name in ("transformer", "dreamer4") else {}
    return wn.accelerate(wn.create_model(name, OBS, ACTIONS, continuation=False, **window))


@torch.no_grad()
def recall(model, batch):
    """The share of last rewards predicted with the right sign, and their mean squared error."""
    seen = model.eval().observe(batch["obs"], batch["prev_action"], batch["is_first"])
    guess, cue = seen.reward[:, -1], batch["reward"][:, -1]
    return (guess * cue > 0).float().mean().item(), (guess - cue).square().mean().item()


def trial(name, delay, seed=0, updates=UPDATES, batch_size=BATCH_SIZE, lr=None):
    torch.manual_seed(seed)
    model, data = build(name, delay), torch.Generator().manual_seed(seed)
    learn = learner(model, optimizer := model.make_optimizer(lr))
    for step in trange(updates, desc=f"{name}, {delay} steps", leave=False, disable=None):
        set_rate(optimizer, model.recipe.rate(step / updates))
        learn(episodes(batch_size, delay, data))
    return recall(model, episodes(200, delay, data))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", "--presets", nargs="+", default=["dreamer_v3", "transformer", "state_space"])
    add("--delays", nargs="+", type=int, default=[8, 64, 256], help="steps from cue to reward")
    add("--updates", type=int, default=UPDATES)
    add("--batch-size", type=int, default=BATCH_SIZE, help="episodes in each update")
    add("--lr", type=float, help="by default the model's own")
    add("--seed", type=int, default=0)
    args, results = parser.parse_args(argv), {}
    if min(*args.delays, args.updates) < 1 or args.batch_size < 2:
        parser.error("--delays and --updates start at 1, and --batch-size at 2.")

    print("Without memory, the recall is 50% and the squared error 1.")
    print(f"{'model':12} parameters  delay  recall  error  CPU seconds")
    for name in args.models:
        size = wn.training.numel(build(name, 1))
        for delay in args.delays:
            start, budget = time.process_time(), (args.updates, args.batch_size, args.lr)
            share, error = results[name, delay] = trial(name, delay, args.seed, *budget)
            seconds = time.process_time() - start
            row = f"{size:10,} {delay:6} {share:7.0%} {error:6.2f} {seconds:12.0f}"
            print(f"{name:12} {row}", flush=True)
    return results


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # a gradient that fades over time underflows, which is slow
    main()
