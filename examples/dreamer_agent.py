"""A whole Dreamer agent (Hafner et al. 2025) for any Gymnasium environment.

The defaults suit small control tasks on a CPU. Ctrl-C saves the run, and --resume continues it.
"""

import signal
import sys
import time

import gymnasium as gym
import numpy as np
import torch
from agent_flags import parse_args, read_checkpoint
from environments import make_vector_env
from run_log import RunLog
from tqdm import tqdm

import worldnets as wn

LOG_EVERY, SAVE_EVERY = 100, 300  # updates, and seconds
TINY = {"deter": 64, "blocks": 2, "stoch": 8, "classes": 8, "bins": 63, "prior_layers": 1}
TINY |= {"encoder_layers": 2, "decoder_layers": 2, "heads": 2, "kv_heads": 1, "window": 8}


def make_agent(obs_space, action_space, args):
    preset = getattr(wn.presets, args.preset)
    config, layers = (preset("1m", **TINY), 2) if args.size == "tiny" else (preset(args.size), 3)
    model = wn.WorldModel(obs_space, action_space, config)
    actor = wn.Actor.from_preset(config, action_space, layers=layers)
    agent = wn.Dreamer(model, actor, wn.Critic.from_preset(config, layers=layers))
    return wn.accelerate(agent.to(args.device), args.accelerate)


class Run:
    """Everything that training changes, and so everything that a checkpoint holds."""

    def __init__(self, args):
        torch.manual_seed(args.seed)
        self.args, self.envs = args, make_vector_env(args.env, args.envs, args.pixels, args.repeat)
        spaces = self.envs.single_observation_space, self.envs.single_action_space
        self.agent = agent = make_agent(*spaces, args)
        self.optimizer = wn.LaProp(agent.parameters(), args.lr, warmup=args.warmup, heads_of=agent)
        self.steps, self.updates, self.curve, self.stopped = 0, 0, [], False
        if args.resume:
            saved = read_checkpoint(args.logdir)
            agent.load_state_dict(saved["agent"])
            self.optimizer.load_state_dict(saved["optimizer"])
            self.steps, self.updates, self.curve = saved["steps"], saved["updates"], saved["curve"]
            self.replay = wn.SequenceReplay.load(args.logdir / "replay")
            torch.set_rng_state(saved["random"])
        else:
            options = {"seed": args.seed, "extras": agent.stored_specs, "online": args.online}
            self.replay = wn.SequenceReplay(*spaces, args.capacity, args.envs, **options)
        if args.compile:
            agent.compile(fullgraph=True, dynamic=False)
        if args.capture:
            self.learn = wn.capture(self.learn, self.optimizer)
        self.log = RunLog(args.logdir, self.steps)

    def learn(self, batch):
        with torch.autocast(batch["reward"].device.type, torch.bfloat16, self.args.bfloat16):
            out = self.agent(batch)
        self.optimizer.zero_grad()
        out.loss.backward()
        self.optimizer.step()
        self.agent.update_slow()
        return out.metrics, out.stored

    def update(self):
        args = self.args
        decay = min(1, 2 - 2 * self.steps / args.steps) if args.schedule == "decay" else 1
        self.optimizer.param_groups[0]["lr"] = args.lr * decay
        batch = self.replay.sample(args.batch, args.length, device=args.device, first_extras=True)
        metrics, stored = self.learn(batch)
        self.replay.update(batch["index"][:, 1:], stored)
        self.updates += 1
        if self.updates % LOG_EVERY == 1:
            self.log.write(self.steps, metrics | {"skipped_updates": self.optimizer.skipped})

    def train(self):
        args, agent, recorder = self.args, self.agent, wn.Recorder(self.envs, self.replay)
        state, totals, saved_at = None, np.zeros(args.envs), time.monotonic()
        prefill = max(args.batch, args.envs) * args.length
        updates_per_step = args.train_ratio / (args.batch * args.length)
        recorder.reset(seed=args.seed * args.envs + self.steps)
        with tqdm(total=args.steps, initial=self.steps, unit="step") as bar:
            while self.steps < args.steps and not self.stopped:
                while self.updates < (self.steps - prefill) * updates_per_step:
                    self.update()
                seen = recorder.obs, recorder.prev_action, recorder.is_first
                action, state = agent.act(*seen, state)
                stored = agent.model.dynamics.store(state)
                _, reward, terminated, truncated, _ = recorder.step(action, extras=stored)
                self.steps, totals = self.steps + args.envs, totals + reward
                for i in np.flatnonzero(terminated | truncated):
                    self.curve.append((self.steps, float(totals[i])))
                    self.log.write(self.steps, {"episode_return": totals[i]})
                    totals[i], recent = 0, np.mean([total for _, total in self.curve[-10:]])
                    bar.set_postfix({"return": f"{recent:.1f}"}, refresh=False)
                if time.monotonic() - saved_at > SAVE_EVERY:
                    self.save()
                    saved_at = time.monotonic()
                bar.update(args.envs)

    def save(self):
        logdir = self.args.logdir
        saved = {"agent": self.agent.state_dict(), "optimizer": self.optimizer.state_dict()}
        saved |= {"steps": self.steps, "updates": self.updates, "curve": self.curve}
        saved |= {"args": vars(self.args) | {"logdir": None}, "random": torch.get_rng_state()}
        self.replay.save(logdir / "replay")
        torch.save(saved, logdir / "checkpoint.tmp")
        (logdir / "checkpoint.tmp").replace(logdir / "checkpoint.pt")  # never half a file
        self.log.draw(self.curve, self.args.env)


def evaluate(agent, args):
    """The returns of fresh episodes."""
    wn.accelerate(agent, False)  # compiling for this many environments would not repay itself
    recorder = wn.Recorder(make_vector_env(args.env, args.episodes, args.pixels, args.repeat))
    recorder.reset(seed=2**31 + args.seed * args.episodes)
    state, returns, running = None, np.zeros(args.episodes), np.ones(args.episodes, bool)
    while running.any():
        action, state = agent.act(recorder.obs, recorder.prev_action, recorder.is_first, state)
        if args.evaluation == "mode":
            action = agent.actor.predict(state.features).mode
        _, reward, terminated, truncated, _ = recorder.step(action)
        returns += reward * running
        running &= ~(terminated | truncated)
    recorder.env.close()
    return returns


def main():
    args, started = parse_args(), time.monotonic()
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)  # unlikely bins underflow, and a CPU is slow on such numbers
    try:
        run = Run(args)
    except (gym.error.Error, ImportError, OSError, ValueError) as error:
        sys.exit(f"Cannot start: {error}")
    # The handler only raises a flag, so that a signal never leaves an update or a save half done.
    stop = lambda *_: setattr(run, "stopped", True)  # noqa: E731
    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    run.train()
    run.save()
    for number, handler in before.items():
        signal.signal(number, handler)
    print(f"Saved {run.steps:,} steps and {run.updates:,} updates in {args.logdir}", flush=True)
    if run.stopped:
        print(f"Continue with: --resume --logdir {args.logdir}")
        sys.exit(130)
    returns = evaluate(run.agent, args)
    run.log.write(run.steps, {"evaluation_return": returns.mean()})
    print(f"Mean return {returns.mean():.1f} over {args.episodes} episodes: {returns.round(1)}")
    print(f"Took {time.monotonic() - started:.0f} s, and {time.process_time():.0f} s of CPU time")


if __name__ == "__main__":
    main()
