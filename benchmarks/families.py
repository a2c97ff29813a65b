"""Time an update and a planning step: of every tiny model, or of published ones beside peers.

The peers come with: pip install torchrl==0.15.0 transformers loguru gymnasium hydra-core
                     pip install --no-deps stable-worldmodel==0.1.1
"""

import argparse
import copy
import statistics

import family_peers
import torch
from timing import hardware, peak_bytes, seconds, warm_allocator

import worldnets as wn
from worldnets.run.loops import learner
from worldnets.spaces import Discrete, Image, Vector

WINDOWS, LENGTH = 8, 16
SEARCH = {"horizon": 6, "candidates": 100, "elites": 10, "iterations": 3}
LEWM_SEARCH = {"horizon": 5, "candidates": 300, "elites": 30, "iterations": 30}  # the authors'


def controls(count):
    return Vector(count, low=-1, high=1)


def tiny(name, has_frames=True):
    """On 64x64 frames, or 24 values. DINOv2 has random weights, which cost the same."""
    torch.manual_seed(0)
    obs_space = Image((64, 64, 3)) if has_frames and name != "pets" else Vector(24)
    offline = {"encoder": None} if name == "dino_wm" else {}
    return wn.create_model(name, obs_space, controls(2), **offline)


def cost(name, device="cpu", rounds=9):
    """Every model gets one batch and one search."""
    model = wn.accelerate(tiny(name).to(device))
    batch = model.example_batch(WINDOWS, LENGTH)
    learn, planner = learner(model, model.make_optimizer()), wn.CEM(model, **SEARCH)
    figures = {"parameters": wn.training.numel(model)}
    figures["update_ms"] = milliseconds({"": lambda: learn(batch)}, device, rounds)[""]
    figures["peak_mib"] = peak_bytes(lambda: learn(batch), device) / 2**20
    with torch.no_grad():
        state = (
            model.eval().observe(*(batch[k][0] for k in ("obs", "prev_action", "is_first"))).last
        )
    jobs = {"": lambda: planner(state, goal=batch["obs"][1, 0])}
    return figures | {"plan_ms": milliseconds(jobs, device, rounds)[""]}


def milliseconds(jobs, device, rounds):
    """The median of each, taking turns, after two turns to warm up."""
    turns = [{name: seconds(job, device) for name, job in jobs.items()} for _ in range(2 + rounds)]
    return {name: 1e3 * statistics.median(turn[name] for turn in turns[2:]) for name in jobs}


def paths(device, rounds):
    """How many times as fast as the plain path each tiny model's update is, and its agent's."""
    switches = {"plain": lambda x: wn.set_fast(x, False), "default": lambda x: x}
    switches["accelerated"] = wn.accelerate

    def update(learnt, batch):
        learn = learner(learnt, learnt.make_optimizer())
        return lambda: learn(batch)

    learners = {name: tiny(name) for name in wn.list_models()}
    for name in "dreamer_v3", "transformer", "state_space", "r2dreamer", "dreamer4", "tdmpc2":
        agent = wn.TDMPC2 if name == "tdmpc2" else wn.Dreamer
        learners[f"{name} agent"] = agent(tiny(name, has_frames=False))
    for name, each in learners.items():
        model, recipe = getattr(each.to(device), "model", each), each.recipe
        batch = model.example_batch(recipe.batch_size, recipe.length)
        jobs = {k: update(switch(copy.deepcopy(each)), batch) for k, switch in switches.items()}
        times = milliseconds(jobs, device, rounds)
        ratios = (f"{k} {times['plain'] / times[k]:.2f}x" for k in ("default", "accelerated"))
        print(f"{name:20} plain {times['plain']:6,.0f} ms", *ratios, sep="  ", flush=True)


def diamond(device):
    """The peer is our plain path, since none on PyPI has the authors' network."""
    heads = {"reward": False, "continuation": False}
    model = wn.create_model("diamond", Image((64, 64, 3)), Discrete(18), "published", **heads)
    batch = model.to(device).example_batch(4, model.recipe.length)

    def jobs(own):
        learn, sample = learner(own, own.make_optimizer()), torch.no_grad()(own.imagine)
        state, action = own.initial(1), batch["prev_action"][:1, :1]
        work = {"update": lambda: learn(batch), "sample": lambda: sample(state, action)}
        return work, family_peers.trainable(own)

    def peer(tuned):
        own = wn.set_fast(copy.deepcopy(model), False)
        if tuned:
            own.denoisers[0].compile()
        return jobs(own)

    return lambda accelerated: jobs(wn.accelerate(copy.deepcopy(model), accelerated)), peer


def tdmpc2(device):
    """By contender, its jobs and its parameters."""
    model = wn.create_model("tdmpc2", Vector(24), controls(6), "5m").to(device)
    batch = model.example_batch(model.recipe.batch_size, model.recipe.length)

    def ours(accelerated):
        agent = wn.accelerate(wn.TDMPC2(copy.deepcopy(model)), accelerated)
        learn, now = learner(agent, agent.make_optimizer()), batch["obs"][0, 0]
        jobs = {
            "update": lambda: (learn(batch), agent.update_slow()),
            "plan": lambda: agent.act(now, batch["prev_action"][0, 0], True),
        }
        return jobs, family_peers.trainable(agent)

    return ours, lambda tuned: family_peers.torchrl_tdmpc2(model, batch, tuned)


def lewm(device):
    """Both encode the frame and the goal, and search as the authors do."""
    model = wn.create_model("lewm", Image((224, 224, 3)), controls(10), "published")
    batch = model.to(device).eval().example_batch(1, 2)
    frame, goal = batch["obs"][0]

    def ours(accelerated):
        own = wn.accelerate(copy.deepcopy(model), accelerated)
        planner = wn.CEM(own, **LEWM_SEARCH, published=True)

        @torch.no_grad()
        def search():
            planner(own.step(frame, batch["prev_action"][0, 0], True), goal=goal)

        return {"plan": search}, family_peers.trainable(own)

    return ours, lambda tuned: family_peers.stable_worldmodel_lewm(
        model, batch, tuned, **LEWM_SEARCH
    )


def context(device, rounds):
    """CEM in each core at 1m, after 64 steps."""
    jobs = {}
    for name in ("dreamer_v3", "transformer", "state_space"):
        model = wn.create_model(name, Vector(24), controls(6), "1m").to(device).eval()
        batch = wn.accelerate(model).example_batch(1, 64)
        with torch.no_grad():
            state = model.observe(batch["obs"], batch["prev_action"], batch["is_first"]).last
        planner = wn.CEM(model, horizon=6, candidates=500, elites=50, iterations=5)
        jobs[name] = lambda planner=planner, state=state: planner(state)
    times = milliseconds(jobs, device, rounds)
    for name, each in times.items():
        print(f"CEM in {name:12} {each:9,.1f} ms, {each / times['dreamer_v3']:.2f} of the RSSM's")


RACES = {"tdmpc2": tdmpc2, "lewm": lewm, "diamond": diamond}


def race(name, device, rounds):
    ours, peer = RACES[name](device)
    contenders = {"default": ours(False), "accelerated": ours(True)}
    contenders |= {"peer": peer(False), "peer, compiled": peer(True)}
    if len({count for _, count in contenders.values()}) > 1:
        raise RuntimeError(f"The sizes differ: { {k: x[1] for k, x in contenders.items()} }")
    for job in contenders["default"][0]:
        times = milliseconds({k: x[0][job] for k, x in contenders.items()}, device, rounds)
        best_peer = min(times["peer"], times["peer, compiled"])
        for label, each in times.items():
            print(f"{name} {job:6} {label:14} {each:9,.1f} ms {best_peer / each:5.2f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("job", nargs="?", choices=["zoo", "paths", "context", *RACES], default="zoo")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--rounds", type=int, default=9)
    args = parser.parse_args()
    warm_allocator()
    torch.set_flush_denormal(True)
    print(f"{hardware(args.device)}, torch {torch.__version__}", flush=True)
    if args.job == "context":
        context(args.device, args.rounds)
    elif args.job == "paths":
        paths(args.device, args.rounds)
    elif args.job != "zoo":
        race(args.job, args.device, args.rounds)
    for name in wn.list_models() if args.job == "zoo" else ():
        figures = cost(name, args.device, args.rounds)
        print(f"{name:16}", *(f"{k} {x:<10,.0f}" for k, x in figures.items()), flush=True)


if __name__ == "__main__":
    main()
