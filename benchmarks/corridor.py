"""Whether a whole agent learns on this device, on a task that needs no other package.

The agent starts anywhere in a corridor, and earns 1 for each step that ends in the middle cell.
On a GPU, updates run in bfloat16 as one CUDA graph.
"""

import argparse
import sys

import torch

import worldnets as wn

CELLS, STEPS, ENVS, ROUNDS, UPDATES = 7, 12, 28, 6, 40
SPACES = wn.spaces.Discrete(CELLS), wn.spaces.Discrete(3)  # left, stay, right
BEST = STEPS - sum(max(abs(cell - CELLS // 2) - 1, 0) for cell in range(CELLS)) / CELLS


def make_agent():
    widths = {"deter": 32, "hidden": 32, "units": 32, "blocks": 2, "stoch": 4, "classes": 8}
    layers = {"encoder_layers": 1, "decoder_layers": 1, "prior_layers": 1}
    config = wn.presets.dreamer_v3("1m", bins=63, **widths, **layers)
    actor = wn.Actor.from_preset(config, SPACES[1], layers=1)
    critic = wn.Critic.from_preset(config, layers=1)
    return wn.Dreamer(wn.WorldModel(*SPACES, config), actor, critic, horizon=5)


def play(agent, replay):
    """Add an episode from each environment to the replay, and return their mean return."""
    cell, action = torch.arange(ENVS) % CELLS, torch.ones(ENVS, dtype=torch.int64)
    reward, state, total = torch.zeros(ENVS), None, 0.0
    for step in range(STEPS + 1):
        first, last, terminal = (torch.full((ENVS,), x) for x in (step == 0, step == STEPS, False))
        flags = {"is_first": first, "is_last": last, "is_terminal": terminal}
        replay.add(obs=cell, prev_action=action, reward=reward, **flags)
        total += reward.mean().item()
        action, state = agent.act(cell, action, first, state)
        cell = (cell + action.cpu() - 1).clamp(0, CELLS - 1)
        reward = (cell == CELLS // 2).float()
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # the tensors are tiny
    agent = make_agent().to(args.device)
    optimizer = wn.LaProp(agent.parameters(), 5e-3, warmup=10, heads_of=agent)
    replay = wn.SequenceReplay(*SPACES, 10_000, ENVS, seed=args.seed)

    def update(batch):
        with torch.autocast(args.device, torch.bfloat16, enabled=args.device == "cuda"):
            loss = agent(batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        agent.update_slow()
        return loss

    update = wn.capture(update, optimizer)
    print(f"Untrained: return {play(agent, replay):.1f}; the best possible is {BEST:.1f}")
    for done in range(UPDATES, ROUNDS * UPDATES + 1, UPDATES):
        for _ in range(UPDATES):
            loss = update(replay.sample(16, 6, device=args.device))
        score = play(agent, replay)
        print(f"{done} updates: loss {loss.item():.2f}, return {score:.1f}")
    if score < 0.7 * BEST:
        sys.exit("It did not learn: the return is under 70% of the best.")


if __name__ == "__main__":
    main()
