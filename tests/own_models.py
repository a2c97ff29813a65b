"""World models as a researcher might write them, on `wn.Model` alone."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import worldnets as wn


class State(NamedTuple):
    features: torch.Tensor


class Mine(wn.Model):
    """Its state is the last observation, a vector, and one layer predicts the next."""

    def __init__(self, obs_space, action_space):
        super().__init__(obs_space, action_space, feature_dim=obs_space.shape[0])
        self.net = nn.Linear(self.feature_dim + self.action_dim, self.feature_dim + 1)

    def initial(self, *lead):
        return State(torch.zeros(*lead, self.feature_dim))

    def observe(self, obs, prev_action, is_first, state=None, **draw):
        return wn.Trajectory(obs, State(obs[:, -1]))

    def imagine(self, state, actions, **draw):
        x, steps = state.features, []
        for code in self.encode_actions(actions).unbind(1):
            steps.append(self.net(torch.cat((x, code), -1)))
            x = steps[-1][:, :-1]
        steps = torch.stack(steps, 1)
        return wn.Trajectory(steps[..., :-1], State(x), reward=steps[..., -1])

    def forward(self, batch, **draw):
        obs, codes = batch["obs"], self.encode_actions(batch["prev_action"])
        guess = self.net(torch.cat((obs[:, :-1], codes[:, 1:]), -1))
        truth = torch.cat((obs, batch["reward"][..., None]), -1)[:, 1:]
        loss = (guess - truth).square().sum(-1) * ~batch["is_first"][:, 1:]
        return wn.Output(loss.mean(), {"next": loss})


class Recurrent(wn.Model):
    """Any spaces, a dict as the state, noise, a decoder, an end, and keywords of its own."""

    reconstructs = True

    def __init__(self, obs_space, action_space, width=8, hidden=(6, 5), *, noise=0.1):
        super().__init__(obs_space, action_space, width)
        sizes = {"units": 8, "layers": 1, "depth": 2, "mults": (1,)}
        self.encoder = wn.MultiEncoder.from_space(obs_space, **sizes)
        self.decoder = wn.MultiDecoder.from_space(obs_space, width, **sizes)
        self.advance = nn.GRUCell(self.action_dim, width)
        self.correct = nn.GRUCell(self.encoder.output_dim, width)
        self.heads = wn.MLP(width, 2, hidden, norm_layer=nn.BatchNorm1d, activation=nn.Tanh)
        self.hidden, self.noise, self.loss_weights = hidden, noise, {"obs": 1.0, "heads": 0.5}

    def initial(self, *lead):
        return {"features": torch.zeros(*lead, self.feature_dim), "age": torch.zeros(lead).long()}

    def observe(self, obs, prev_action, is_first, state=None, **draw):
        x, age = (state or self.initial(len(is_first))).values()
        embed, codes, steps = self.encoder(obs), self.encode_actions(prev_action, is_first), []
        for t, first in enumerate(is_first.unbind(1)):
            x = self.correct(embed[:, t], self.advance(codes[:, t], x * ~first[:, None]))
            age = age * ~first + 1
            steps.append(x)
        return wn.Trajectory(torch.stack(steps, 1), {"features": x, "age": age})

    def imagine(self, state, actions, sample=True, generator=None):
        x, steps = state["features"], []
        for code in self.encode_actions(actions).unbind(1):
            x = self.advance(code, x)
            x = x + self.noise * torch.randn(x.shape, generator=generator) if sample else x
            steps.append(x)
        features, last = torch.stack(steps, 1), {"features": x, "age": state["age"] + len(steps)}
        reward, alive = self.heads(features).unbind(-1)
        return wn.Trajectory(features, last, reward, alive.sigmoid())

    def decode(self, features):
        return self.decoder.predict(features)

    def forward(self, batch, **draw):
        batch = self.read(batch, "reward", "is_terminal")
        seen = self.observe(batch["obs"], batch["prev_action"], batch["is_first"])
        decoded, truth = map(self.obs_space.flatten, (self.decode(seen.features), batch["obs"]))
        reward, alive = self.heads(seen.features).unbind(-1)
        ends = F.binary_cross_entropy_with_logits(-alive, batch["is_terminal"].float())
        losses = {
            "obs": sum(x.loss(truth[key]) for key, x in decoded.items()),
            "heads": F.mse_loss(reward, batch["reward"]) + ends,
        }
        return wn.Output(self.total(losses), losses, last=seen.last, features=seen.features)


class Stack(NamedTuple):
    frames: torch.Tensor

    @property
    def features(self):
        return self.frames.flatten(-2)


class Stacking(wn.Model):
    """It knows its own observations, calls its space otherwise, and predicts no rewards."""

    def __init__(self, actions, frames=2, activation=nn.Tanh):
        super().__init__(wn.spaces.Vector(2), actions, 2 * frames)
        self.net = wn.MLP(self.feature_dim + self.action_dim, 2, [8], activation=activation)
        self.register_buffer("blank", torch.zeros(frames, 2))

    def initial(self, *lead):
        return Stack(self.blank.expand(*lead, -1, -1))

    def _push(self, frames, frame):
        return Stack(torch.cat((frames[:, 1:], frame[:, None]), 1))

    def observe(self, obs, prev_action, is_first, state=None, **draw):
        state, steps = state or self.initial(obs.shape[0]), []
        for frame, first in zip(obs.unbind(1), is_first.unbind(1), strict=True):
            state = self._push(state.frames.masked_fill(first[:, None, None], 0), frame)
            steps.append(state.features)
        return wn.Trajectory(torch.stack(steps, 1), state)

    def imagine(self, state, actions, **draw):
        steps = []
        for code in self.encode_actions(actions).unbind(1):
            state = self._push(state.frames, self.net(torch.cat((state.features, code), -1)))
            steps.append(state.features)
        return wn.Trajectory(torch.stack(steps, 1), state)

    def forward(self, batch, **draw):
        obs, actions = batch["obs"], batch["prev_action"]
        seen = self.observe(obs, actions, batch["is_first"]).features
        guess = self.net(torch.cat((seen[:, :-1], self.encode_actions(actions)[:, 1:]), -1))
        return wn.Output(loss := F.mse_loss(guess, obs[:, 1:]), {"next": loss})
