"""Control in PushT's simulator, from a model of recorded episodes alone.

python benchmarks/pusht.py record pusht.zarr replays.npz
worldnets fit replays.npz --logdir outputs/pusht
python benchmarks/pusht.py goals pusht.zarr outputs/pusht

From frames, record with --frames, and fit with --model lewm --stride 2 --resize 48 --updates 12000.

pusht.zarr is Diffusion Policy's (Chi et al. 2023). It needs: pip install gym-pusht "pymunk<7"
"""

import argparse
import math
from functools import partial
from pathlib import Path

import numpy as np
import torch
import zarr
from gym_pusht.envs import PushTEnv

import worldnets as wn

HELD_OUT = 21  # of the 206 demonstrations, the last
STEPS = 40  # of a replayed piece
TARGET = torch.tensor([256, 256, math.sqrt(0.5), math.sqrt(0.5)])  # the demonstrations' block pose


def demonstrations(path):
    """Each has the `state` and the `action` that follows it."""
    root = zarr.open(path, mode="r")
    states, actions, ends = (root[k][:] for k in ("data/state", "data/action", "meta/episode_ends"))
    return [(states[a:b], actions[a:b]) for a, b in zip([0, *ends], ends, strict=False)]


class Table:
    """Shows the pusher, the block, and its angle's cosine and sine; or frames and the pusher."""

    def __init__(self, frames=False):
        self.simulator, self.frames = PushTEnv(obs_type="state"), frames
        self.action_space, self.close = self.simulator.action_space, self.simulator.close
        self.simulator._get_coverage = float  # the reward is most of a step's cost

    def restore(self, state):
        """From the pusher's place, the block's, and its angle."""
        world, (*places, angle) = self.simulator, map(float, state)
        world._setup()
        world.block.angle = angle  # first, since the block turns about another point
        world.agent.position, world.block.position = places[:2], places[2:]
        world.space.step(world.dt)
        obs, info = self.look()
        return obs, info | {"is_start": True}

    def step(self, action):
        self.simulator.step(np.clip(action, 0, 512).astype(float))
        obs, info = self.look()
        return obs, 0.0, False, False, info

    def look(self):
        pusher, block = self.simulator.agent, self.simulator.block
        turn = math.cos(block.angle), math.sin(block.angle)
        state = np.float32([*pusher.position, *block.position, *turn])
        obs = {"image": self.simulator._render(), "pusher": state[:2]} if self.frames else state
        return obs, {"state": state}


def reached(info, goal):
    """Within 20 pixels and 20 degrees. A goal is replaced if the block starts there."""
    now, wanted = info["state"], goal["state"]
    places = slice(2 * info.get("is_start", False), 4)
    is_near = math.dist(now[places], wanted[places]) < 20
    return is_near and now[4:] @ wanted[4:] > math.cos(math.radians(20))


def record(demos, path, episodes, seed, frames):
    """Pieces of the demonstrations, played again with noise that is correlated in time."""
    rng, table, rows = np.random.default_rng(seed), Table(frames), []
    for index in rng.integers(len(demos) - HELD_OUT, size=episodes):
        states, actions = demos[index]
        start, level, drift = rng.integers(len(states) - STEPS), rng.choice([0, 5, 10, 20]), 0
        rows.append((table.restore(states[start])[0], states[start, :2], True))
        for action in actions[start : start + STEPS]:
            drift = 0.8 * drift + rng.normal(0, 0.6 * level, 2)
            played = np.clip(action + drift, 0, 512).astype(np.float32)
            rows.append((table.step(played)[0], played, False))
    seen, played, is_first = zip(*rows, strict=True)
    obs = {f"obs/{key}": [x[key] for x in seen] for key in seen[0]} if frames else {"obs": seen}
    np.savez_compressed(path, **obs, prev_action=played, is_first=is_first)


def goal(demos, model, replan, seed):
    """Where a held-out demonstration was 25 steps later, to be reached within 50."""
    episodes = [{"obs": x, "prev_action": np.roll(a, 1, 0)} for x, a in demos[-HELD_OUT:]]
    return wn.evaluation.reach_goals(
        wn.Controller(model, replan=replan),
        partial(Table, len(model.obs_space.leaves) > 1),
        reached,
        goals=1,
        distance=25,
        budget=50,
        seed=seed,
        episodes=wn.replay.from_episodes(episodes),
        restore=Table.restore,
    )


def goals(demos, folder, count, replan, seed):
    model = wn.load(folder).eval()
    reports = [goal(demos, model, replan, 1000 * seed + i) for i in range(count)]
    planned, random = np.mean([(x.success, x.random_success) for x in reports], 0)
    print(f"Planning reaches {planned:.0%} of {count} goals, and random play {random:.0%}.")
    reports[0].draw().save(folder / "goal.gif")
    return {"planning": planned, "random": random}


def policies(demos, model, count, seed):
    """The block's progress toward its target in 50 steps: in the model, and in the simulator."""
    states, actions = (
        torch.tensor(np.concatenate(x)) for x in zip(*demos[:-HELD_OUT], strict=True)
    )
    known = torch.cat((states[:, :4], states[:, 4:].cos(), states[:, 4:].sin()), 1)
    units = torch.tensor([1, 1, 1, 1, 60, 60])  # an angle counts as its arc at the block's rim

    def imitate(obs, pace=1.0, every=1, bias=0.0):
        nearest = torch.cdist(obs * units, known[::every] * units).topk(3, largest=False).indices
        return obs[:, :2].lerp(actions[::every][nearest].mean(1) + bias, pace)

    def closeness(obs, _=None):
        return -((obs[:, 2:] - TARGET) * units[2:]).norm(dim=1)

    contenders = {
        "imitate": imitate,
        "at half the pace": partial(imitate, pace=0.5),
        "from a 30th of the data": partial(imitate, every=30),
        "from a 300th": partial(imitate, every=300),
        "40 pixels off": partial(imitate, bias=40),
        "chase the block": lambda obs: obs[:, :2] + (obs[:, 2:4] - obs[:, :2]).clamp(-15, 15),
        "head for the middle": lambda obs: obs[:, :2] + (256 - obs[:, :2]).clamp(-15, 15),
        "stand still": lambda obs: obs[:, :2],
    }
    starts = np.concatenate([x[:-STEPS] for x, _ in demos[-HELD_OUT:]])
    starts = np.random.default_rng(seed).permutation(starts)[:count]
    tables = [Table() for _ in range(count)]
    first = [table.restore(x)[0] for table, x in zip(tables, starts, strict=True)]
    replay = wn.replay.from_episodes(
        [{"obs": np.stack([x, x]), "prev_action": np.stack([x[:2]] * 2)} for x in first],
        model.obs_space,
        model.action_space,
    )
    idle, scores = 50 * closeness(torch.tensor(np.stack(first))).mean().item(), {}
    for name, policy in contenders.items():
        obs, real = [table.restore(x)[0] for table, x in zip(tables, starts, strict=True)], 0
        for _ in range(50):
            moves = zip(tables, policy(torch.tensor(np.stack(obs))).numpy(), strict=True)
            obs = [table.step(action)[0] for table, action in moves]
            real += closeness(torch.tensor(np.stack(obs))).mean().item()
        imagined = wn.evaluate_policy(model, policy, replay, 50, starts=count, reward=closeness)
        scores[name] = (imagined.mean - idle) / 50, (real - idle) / 50
        print(f"{name:24} model {scores[name][0]:6.1f}  simulator {scores[name][1]:6.1f}")
    ranks = torch.tensor(list(scores.values())).argsort(0).argsort(0)
    print(f"Spearman's correlation: {ranks.T.corrcoef()[0, 1]:.2f}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("job", choices=["record", "goals", "policies"])
    add("demonstrations", type=Path)
    add("path", type=Path, help="the file to write, or the run's folder")
    add("--count", type=int, help="2,000 episodes, 50 goals or 50 starts by default")
    add("--frames", action="store_true", help="record frames and the pusher's place")
    add("--replan", type=int, default=1)
    add("--seed", type=int, default=1)
    args = parser.parse_args()
    demos = demonstrations(args.demonstrations)
    if args.job == "record":
        record(demos, args.path, args.count or 2000, args.seed, args.frames)
    elif args.job == "policies":
        policies(demos, wn.load(args.path).eval(), args.count or 50, args.seed)
    else:
        goals(demos, args.path, args.count or 50, args.replan, args.seed)


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    main()
