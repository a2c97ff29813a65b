"""How long can each kind of dynamics remember? Tiny models get the same batches and updates.

An episode shows a cue of -1 or 1 in its first row, then nothing while random actions are taken.
After the delay it shows a flag, and pays the cue as its reward. Models never read rewards, so only
their memory can predict that one.
"""

import argparse
import time

import torch
from tqdm import trange

import worldnets as wn
from worldnets.run.loops import learner, set_rate

OBS, ACTIONS = wn.spaces.Vector((2,)), wn.spaces.Discrete(2)
# The presets' own proportions at a quarter of the 1m size's width, for like numbers of parameters.
CORES = {
    "dreamer_v3": {"deter": 128},
    "transformer": {"deter": 32, "heads": 2, "kv_heads": 1},
    "state_space": {"deter": 48, "state_size": 8},
}
SHARED = {"units": 16, "hidden": 16, "stoch": 4, "encoder_layers": 1, "decoder_layers": 1}
SHARED |= {"prior_layers": 1, "reward_output": "gaussian", "obs_weight": 10.0}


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


def build(preset, delay):
    """A transformer's window is set to the episode, since it cannot recall what it cannot see."""
    window = {"window": delay + 1} if preset == "transformer" else {}
    config = getattr(wn.presets, preset)("1m", **window, **SHARED, **CORES[preset])
    # At this width Python costs the RSSM far more than arithmetic does, unless it is accelerated.
    return wn.accelerate(wn.WorldModel(OBS, ACTIONS, config, continuation=False))


@torch.no_grad()
def recall(model, batch):
    """The share of last rewards predicted with the right sign, and their mean squared error."""
    guess, cue = model.reward.predict(model(batch).last.features).mean, batch["reward"][:, -1]
    return (guess * cue > 0).float().mean().item(), (guess - cue).square().mean().item()


def trial(preset, delay, args):
    torch.manual_seed(args.seed)
    model, data = build(preset, delay), torch.Generator().manual_seed(args.seed)
    recipe = wn.training.Recipe(optimizer="muon", lr=args.lr, warmup=20)
    learn = learner(model, optimizer := recipe.make_optimizer(model))
    for step in trange(args.updates, desc=f"{preset}, {delay} steps", leave=False):
        set_rate(optimizer, recipe.rate(step / args.updates))
        learn(episodes(args.batch_size, delay, data))
    return recall(model, episodes(200, delay, data))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--presets", nargs="+", choices=CORES, default=list(CORES))
    add("--delays", nargs="+", type=int, default=[8, 64, 256], help="steps from cue to reward")
    add("--updates", type=int, default=450)
    add("--batch-size", type=int, default=8, help="episodes in each update")
    add("--lr", type=float, default=3e-3, help="the learning rate")
    add("--seed", type=int, default=0)
    args, results = parser.parse_args(argv), {}
    if min(*args.delays, args.updates) < 1 or args.batch_size < 2:
        parser.error("--delays and --updates start at 1, and --batch-size at 2.")

    print("Without memory, the recall is 50% and the squared error 1.")
    print(f"{'preset':12} parameters  delay  recall  error  CPU seconds")
    for preset in args.presets:
        size = sum(p.numel() for p in build(preset, 1).parameters())
        for delay in args.delays:
            start = time.process_time()
            share, error = results[preset, delay] = trial(preset, delay, args)
            seconds = time.process_time() - start
            row = f"{size:10,} {delay:6} {share:7.0%} {error:6.2f} {seconds:12.0f}"
            print(f"{preset:12} {row}", flush=True)
    return results


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # a gradient that fades over time underflows, which is slow
    main()
