"""The contenders and the jobs of speed.py."""

import copy
import functools
import importlib.util

import torch
from speed_peers import ACTIONS, SIDE, VECTOR, SheepRLAgent, SheepRLEarlier, SheepRLNature, TorchRL
from torch import nn

import worldnets as wn

HORIZON, ACTING_STEPS = 15, 50
WORKLOADS = {
    "update": "Whole update, vectors",
    "update-pixels": "Whole update, pixels",
    "pixels": "World model's step, pixels",
    "vector": "World model's step, vectors",
    "rssm": "Training the RSSM alone",
    "imagine": "Imagination, given actions",
    "rollout": "Imagination with a policy",
    "act": f"{ACTING_STEPS} acting steps, batch 1",
}
OURS = {
    "plain": lambda model: wn.set_fast(model, False),
    "default": lambda model: model,
    "accelerated": wn.accelerate,
    "captured": wn.accelerate,  # and the update as one CUDA graph
    "recompute": lambda model: wn.set_recompute(wn.accelerate(model)),
}
CONTENDERS = [*OURS, "sheeprl", "sheeprl-tuned", "torchrl", "torchrl-tuned"]


class Ours(nn.Module):
    """A `WorldModel` behind the peers' interface."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def loss(self, batch):
        return self.model(batch).loss

    def observe(self, embed, actions, first):
        states, _, prior, posterior = self.model.dynamics.filter(embed, actions, first)
        return *states, prior, posterior

    def act(self, obs, action, first, state):
        return self.model.step(obs, action, first, state)


class OurAgent(Ours):
    """Likewise a `Dreamer`."""

    def __init__(self, agent):
        super().__init__(agent)
        self.optimizer, self.update_slow = wn.LaProp(agent.parameters()), agent.update_slow


def size(module):
    return sum(parameter.numel() for parameter in module.parameters())


class Workload:
    """One job, with the inputs that all contenders share."""

    def __init__(self, name, config, rows, length, device, dtype):
        self.name, self.config, self.device, self.dtype = name, config, device, dtype
        self.pixels, self.whole = name.endswith(("pixels", "act")), name.startswith("update")
        torch.manual_seed(0)
        space = wn.spaces.Image((SIDE, SIDE, 3)) if self.pixels else wn.spaces.Vector(VECTOR)
        actions = wn.spaces.Vector(ACTIONS, low=-1, high=1)
        self.model = wn.WorldModel(space, actions, config).to(device)
        self.actor = wn.Actor.from_preset(config, self.model.action_space).to(device)
        lead, starts = (1, ACTING_STEPS) if name == "act" else (rows, length), rows * length
        with torch.device(device):
            shape = (*lead, *space.shape)
            self.batch = {
                "obs": torch.randint(256, shape).byte() if self.pixels else torch.randn(shape),
                "prev_action": 2 * torch.rand(*lead, ACTIONS) - 1,
                "reward": torch.randn(lead),
                **{flag: torch.rand(lead) < 0.02 for flag in ("is_first", "is_terminal")},
            }
            self.batch["is_last"] = self.batch["is_terminal"]
            self.embed = torch.randn(*lead, self.model.encoder.output_dim, requires_grad=True)
            self.actions = 2 * torch.rand(starts, HORIZON, ACTIONS) - 1
        self.start = self.model.rssm.initial(1 if name == "act" else starts).detach()
        if self.whole:
            critic = wn.Critic.from_preset(config).to(device)
            self.model = wn.Dreamer(self.model, self.actor, critic)

    def job(self, name):
        """What is timed; None if the contender is not installed, or has nothing for this job."""
        contender = self.ours(name) if name in OURS else self.peer(name)
        if contender is None:
            return None
        run = functools.partial(self.run, contender)
        run = wn.capture(run, contender.optimizer) if name == "captured" else run
        return functools.partial(run, self.batch)

    def ours(self, name):
        fits = {
            "recompute": self.name == "pixels",
            "captured": self.whole and self.device == "cuda",
        }
        if not fits.get(name, True):
            return None
        return (OurAgent if self.whole else Ours)(OURS[name](copy.deepcopy(self.model)))

    def peer(self, name):
        library, nature = name.split("-")[0], self.config.core == "block_gru"
        if importlib.util.find_spec(library) is None or (self.whole and not nature):
            return None
        if library == "sheeprl":
            kind = SheepRLAgent if self.whole else SheepRLNature if nature else SheepRLEarlier
            peer, same = kind(self.config, self.pixels), self.model
        elif nature and self.name in ("rssm", "imagine", "rollout"):
            peer, same = TorchRL(self.config, self.embed.shape[-1]), self.model.rssm
        else:
            return None
        if size(peer) != size(same):
            raise RuntimeError(f"{name} has {size(peer):,} parameters, but we have {size(same):,}.")
        return peer.to(self.device).tune() if name.endswith("tuned") else peer.to(self.device)

    def run(self, contender, batch):
        with torch.autocast(self.device, self.dtype, enabled=self.dtype != torch.float32):
            loss = self.forward(contender, batch)
        if loss is not None:
            loss.backward()
        if self.whole:
            contender.optimizer.step()
            contender.update_slow()
        contender.zero_grad()

    def forward(self, contender, batch):
        """The loss to differentiate, if the job has one."""
        if self.whole or self.name in ("pixels", "vector"):
            return contender.loss(batch)
        if self.name == "rssm":
            outputs = contender.observe(self.embed, batch["prev_action"], batch["is_first"])
            return sum(x.float().square().mean() for x in outputs)
        with torch.no_grad():
            self.act(contender) if self.name == "act" else self.dream(contender)
        return None

    def act(self, contender):
        state, columns = self.start, (self.batch[k] for k in ("obs", "prev_action", "is_first"))
        for row in zip(*(x.unbind(1) for x in columns), strict=True):
            state = wn.RSSMState(*(x.reshape(1, -1) for x in contender.act(*row, state)))

    def dream(self, contender):
        def policy(state):
            return self.actor.predict(state.features).sample()

        def choose(t, state):
            return self.actions[:, t] if self.name == "imagine" else policy(state)

        if not isinstance(contender, Ours):
            contender.dream(self.start, choose, HORIZON)
        elif self.name == "imagine":
            contender.model.rssm.imagine(self.start, self.actions)
        else:
            contender.model.rssm.rollout(self.start, policy, HORIZON)
