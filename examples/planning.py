"""Swing up Gymnasium's pendulum with no actor: a planner searches a learned model's imagination.

As in PlaNet (Hafner et al. 2019), the model first learns from random play, then from the planner's.
"""

import argparse
import time

import numpy as np
import torch
from tqdm import trange

import worldnets as wn
from worldnets.run.environments import make_vector_env, observed_env
from worldnets.run.loops import learner, set_rate

PLANNERS = {"cem": wn.CEM, "mppi": wn.MPPI}
ENVS, REPEAT = 10, 2  # each action is held for two steps, so a plan sees twice as far
DECISIONS = 200 // REPEAT
# The state is three numbers, so a small Gaussian latent holds it, and must hold it precisely.
CONFIG = wn.presets.dreamer_v3(
    "1m",
    latent="gaussian",
    stoch=8,
    deter=64,
    blocks=1,
    hidden=32,
    prior_layers=1,
    encoder_layers=2,
    decoder_layers=2,
    reward_output="gaussian",
    free_nats=0.1,
    representation_weight=0.3,
    obs_weight=30.0,
    reward_weight=3.0,
)


def play(recorder, policy, seed):
    """One episode in each environment; gives their returns."""
    recorder.reset(seed=seed)
    return sum(recorder.step(policy(recorder))[1] for _ in range(DECISIONS))


def random_policy():
    """Torques that flicker would cancel out, so each is held for three decisions on average."""
    torque = torch.zeros(ENVS, 1)

    def act(_):
        nonlocal torque
        torque = torch.where(torch.rand(ENVS, 1) < 1 / 3, 4 * torch.rand(ENVS, 1) - 2, torque)
        return torque

    return act


def planning_policy(planner):
    controller = wn.planning.Controller(planner)
    return lambda recorder: controller(recorder.obs, recorder.is_first)


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("planner", choices=PLANNERS)
    add("--rounds", type=int, default=2, help=f"each plays {ENVS} episodes, then trains")
    add("--updates", type=int, default=500, help="in each round")
    add("--horizon", type=int, default=12, help=f"of a plan, in actions held for {REPEAT} steps")
    add("--candidates", type=int, default=128, help="the best eighth are the elites")
    add("--iterations", type=int, default=3, help="of each search")
    add("--evaluations", type=int, default=2, help=f"each plays {ENVS} fresh episodes at the end")
    add("--seed", type=int, default=0)
    return parser


def main(argv=None):
    parser, start = make_parser(), time.process_time()
    args = parser.parse_args(argv)
    if min(args.rounds, args.updates, args.evaluations) < 1 or args.seed < 0:
        parser.error("--rounds, --updates and --evaluations start at 1, and --seed at 0.")
    torch.manual_seed(args.seed)
    seeds = iter(range(10**6 * args.seed, 10**6 * (args.seed + 1), ENVS))  # no start comes twice
    env = make_vector_env(lambda: observed_env("Pendulum-v1", REPEAT), ENVS)
    spaces = env.single_observation_space, env.single_action_space
    model = wn.WorldModel(*spaces, CONFIG, continuation=False)  # a pendulum never terminates
    search = {name: getattr(args, name) for name in ("horizon", "candidates", "iterations")}
    try:
        planner = PLANNERS[args.planner](model, elites=max(args.candidates // 8, 1), **search)
    except ValueError as problem:
        parser.error(str(problem))

    replay = wn.SequenceReplay(*spaces, 100_000, num_envs=ENVS, seed=args.seed)
    recipe = wn.training.Recipe(optimizer="muon", lr=3e-3, warmup=20)
    recorder, optimizer = wn.Recorder(env, replay), recipe.make_optimizer(model)
    learn = learner(model, optimizer)
    for turn in range(args.rounds):
        policy = planning_policy(planner) if turn else random_policy()
        returns = play(recorder, policy, next(seeds))
        player = f"{args.planner} after {turn * args.updates} updates" if turn else "random play"
        print(f"Mean return of {player}: {returns.mean():.0f}", flush=True)
        for update in trange(args.updates, desc="Training", leave=False):
            set_rate(optimizer, recipe.rate((turn + update / args.updates) / args.rounds))
            learn(replay.sample(32, 12))

    recorder, policy = wn.Recorder(env), planning_policy(planner)
    returns = np.concatenate([play(recorder, policy, next(seeds)) for _ in range(args.evaluations)])
    print(
        f"Mean return of {args.planner} on {len(returns)} fresh episodes: {returns.mean():.0f} "
        f"(from {returns.min():.0f} to {returns.max():.0f})"
    )
    print(f"Done in {time.process_time() - start:.0f} s of CPU")
    return returns


if __name__ == "__main__":
    main()
