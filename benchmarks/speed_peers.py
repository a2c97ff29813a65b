"""The world models and agents of SheepRL 0.8.4 and TorchRL 0.15, at a worldnets preset's sizes.

Each is driven as its own training code drives it. `tune` applies the stock speed-ups: compiled
steps and networks, and channels-last convolutions.
"""

import copy
import importlib
import types

import torch
from torch import nn

import worldnets as wn

ACTIONS, VECTOR, SIDE = 6, 24, 64


class Peer(nn.Module):
    """States are (deter, stoch) of `(N, width)`; `imagine_step` maps them and an action onward."""

    def dream(self, state, choose, horizon):
        states = []
        for t in range(horizon):
            state = self.imagine_step(*state, choose(t, wn.RSSMState(*state)))
            states.append(state)
        return [torch.stack(column, 1) for column in zip(*states, strict=True)]


class SheepRL(Peer):
    """What the three generations share. A subclass builds the networks and runs the scan."""

    def __init__(self, config, pixels):
        super().__init__()
        self.config, self.pixels = config, pixels
        self.build(config)
        self.filter_step, self.prior_step = self.rssm.dynamic, self.rssm.imagination

    def tune(self):
        for net in (self.encoder, self.decoder):
            net.to(memory_format=torch.channels_last).compile(dynamic=False)
        self.filter_step = torch.compile(self.filter_step, dynamic=False)
        self.prior_step = torch.compile(self.prior_step, dynamic=False)
        return self

    def scaled(self, obs):
        return obs.movedim(-1, -3) / 255 - 0.5 if self.pixels else obs

    def act(self, obs, action, first, state):
        embed = self.encoder({"obs": self.scaled(obs)[:, None]})
        return self.scan(embed, action[:, None], first[:, None], state)[:2]

    def observe(self, embed, actions, first):
        sizes = self.config.deter, self.config.stoch_dim
        state = [actions.new_zeros(len(embed), n) for n in sizes]
        deter, stoch, posterior, *prior = self.scan(embed, actions, first, state)
        return deter, stoch, prior[0] if prior else self.rssm.prior_logits(deter), posterior

    def loss(self, batch):
        return self.loss_and_features(batch)[0]

    def loss_and_features(self, batch):
        config, obs = self.config, self.scaled(batch["obs"])
        embed = self.encoder({"obs": obs})
        deter, stoch, *logits = self.observe(embed, batch["prev_action"], batch["is_first"])
        features = torch.cat((stoch, deter), -1)
        target = wn.functional.symlog(obs) if config.symlog and not self.pixels else obs
        error = self.decoder(features)["obs"].float() - target
        alive = self.alive(features)[..., 0].float()
        terms = [
            error.square().flatten(2).sum(-1),
            self.reward_loss(self.reward(features).float(), batch["reward"]),
            -nn.functional.logsigmoid(torch.where(batch["is_terminal"], -alive, alive)),
        ]
        q, p = (x.float().reshape(*alive.shape, config.stoch, -1).log_softmax(-1) for x in logits)
        for weight, p_, q_ in ((1.0, p.detach(), q), (0.1, p, q.detach())):
            terms.append(weight * (p_.exp() * (p_ - q_)).sum((2, 3)).clamp(min=config.free_nats))
        return sum(terms).mean(), features


class SheepRLNature(SheepRL):
    def build(self, c):
        from sheeprl.algos.dreamer_v3_5 import agent

        def head(inputs, layers, outputs):
            return nn.Sequential(
                *agent.mlp(inputs, c.units, layers), agent.Linear(c.units, outputs)
            )

        if self.pixels:
            self.encoder = agent.CNNEncoder(["obs"], [3], (SIDE, SIDE), c.depth)
            self.decoder = agent.CNNDecoder(
                ["obs"], [3], c.depth, c.stoch_dim, c.deter, (SIDE, SIDE), dense_units=c.units
            )
        else:
            self.encoder = agent.MLPEncoder(["obs"], [VECTOR], c.encoder_layers, c.units)
            self.decoder = agent.MLPDecoder(
                ["obs"], [VECTOR], c.feature_dim, c.decoder_layers, c.units
            )
        self.rssm = agent.RSSM(
            agent.RecurrentModel(c.deter, c.stoch_dim, ACTIONS, c.hidden),
            agent.RepresentationModel(c.deter, self.encoder.output_dim, c.hidden, c.stoch_dim),
            head(c.deter, c.prior_layers, c.stoch_dim),
            c.classes,
        )
        self.reward, self.alive = head(c.feature_dim, 1, c.bins), head(c.feature_dim, 1, 1)

    def reward_loss(self, logits, reward):
        from sheeprl.algos.dreamer_v3_5.loss import TwoHot

        return TwoHot(logits).loss(reward)

    def scan(self, embed, actions, first, state):
        (deter, stoch), rows, first = state, [], first[..., None].float()
        actions = self.rssm.embed_actions(actions * (1 - first))
        columns = (x.transpose(0, 1).contiguous() for x in (actions, embed, first))
        actions, embed, first = columns
        for row in zip(actions, self.rssm.project_observations(embed), first, strict=True):
            rows.append(self.filter_step(stoch, deter, *row))
            deter, stoch, _ = rows[-1]
        return [torch.stack(column, 1) for column in zip(*rows, strict=True)]

    def imagine_step(self, deter, stoch, action):
        return self.prior_step(stoch, deter, action)[::-1]


class SheepRLAgent(nn.Module):
    """Its DreamerV3 agent, which compiles the imagination and the losses on it when tuned."""

    def __init__(self, c, pixels):
        from sheeprl.algos.dreamer_v3_5 import agent, dreamer_v3_5, optim

        super().__init__()
        self.model = SheepRLNature(c, pixels)
        self.actor = agent.Actor(c.feature_dim, [ACTIONS], True, c.units)
        trunk = agent.mlp(c.feature_dim, c.units, 3)
        self.critic = nn.Sequential(*trunk, agent.Linear(c.units, c.bins, outscale=0))
        self.slow = copy.deepcopy(self.critic).requires_grad_(False)
        self.optimizer = optim.LaProp([x for x in self.parameters() if x.requires_grad])
        self.imagine, self.learn = dreamer_v3_5.imagine, dreamer_v3_5.actor_critic_loss
        self.follow = dreamer_v3_5.update_target_critic

    def tune(self):
        self.model.tune()
        self.imagine = torch.compile(self.imagine, dynamic=False)
        self.learn = torch.compile(self.learn, dynamic=False)
        return self

    def loss(self, batch):
        model, nets = self.model, (self.actor, self.critic, self.slow)
        loss, features = model.loss_and_features(batch)
        features = features.transpose(0, 1)
        world = types.SimpleNamespace(
            rssm=model.rssm, reward_model=model.reward, continue_model=model.alive
        )
        with torch.no_grad():
            starts = features.detach().split([model.config.stoch_dim, model.config.deter], -1)
            dream = self.imagine(world, *nets, *starts, horizon=15, discount=1.0, lmbda=0.95)
            ends = torch.tensor([0.05, 0.95], device=features.device)
            scale = dream[4].float().quantile(ends).diff()[0].clamp(min=1)
        outcomes = [batch[name].T.float() for name in ("is_last", "is_terminal", "reward")]
        weights = {"ent_coef": 3e-4, "slow_regularizer": 1.0, "policy_scale": 1.0}
        weights |= {"value_scale": 1.0, "replay_value_scale": 0.3}
        options = {"actions_dim": (ACTIONS,), "gamma": 0.997, "lmbda": 0.95, "replay_loss": True}
        return loss + self.learn(*nets, *dream, scale, features, *outcomes, **weights, **options)[0]

    def update_slow(self):
        self.follow(self.critic, self.slow, 0.02)


class SheepRLEarlier(SheepRL):
    """DreamerV2, and DreamerV3 of 2023. Their steps take a leading time axis of 1."""

    def build(self, c):
        from sheeprl.models import models

        self.v3 = c.learn_initial
        agent = importlib.import_module(f"sheeprl.algos.dreamer_v{2 + self.v3}.agent")

        def net(inputs, outputs, units, layers, kind=models.MLP, **more):
            style = {"activation": nn.ELU}
            if self.v3:
                style = {"activation": nn.SiLU, "layer_args": {"bias": False}}
                style |= {"norm_layer": models.LayerNorm, "norm_args": (units, 1e-3)}
            sizes = {"input_dims": inputs, "output_dim": outputs, "hidden_sizes": [units] * layers}
            return kind(**sizes, **style, **more)

        if self.pixels:
            self.encoder = agent.CNNEncoder(["obs"], [3], (SIDE, SIDE), c.depth)
            self.decoder = agent.CNNDecoder(
                ["obs"], [3], c.depth, c.feature_dim, self.encoder.output_dim, (SIDE, SIDE)
            )
        else:
            units = c.encoder_units or c.units
            self.encoder = agent.MLPEncoder(["obs"], [VECTOR], c.encoder_layers, units)
            self.decoder = agent.MLPDecoder(
                ["obs"], [VECTOR], c.feature_dim, c.decoder_layers, units
            )
        split = (
            {"kind": agent.RepresentationModel, "recurrent_state_size": c.deter} if self.v3 else {}
        )
        self.rssm = agent.RSSM(
            agent.RecurrentModel(c.stoch_dim + ACTIONS, c.deter, c.hidden),
            net(c.deter + self.encoder.output_dim, c.stoch_dim, c.hidden, 1, **split),
            net(c.deter, c.stoch_dim, c.hidden, 1),
            {},
            c.classes,
        )
        self.reward = net(c.feature_dim, c.bins if self.v3 else 1, c.units, c.reward_layers)
        self.alive = net(c.feature_dim, 1, c.units, c.continue_layers)

    def reward_loss(self, output, reward):
        from sheeprl.utils.distribution import TwoHotEncodingDistribution

        if self.v3:
            return -TwoHotEncodingDistribution(output, dims=1).log_prob(reward[..., None])
        return 0.5 * (output[..., 0] - reward).square()

    def scan(self, embed, actions, first, state):
        deter, stoch = state[0][None], state[1].view(1, len(embed), self.config.stoch, -1)
        rows, hoisted = [], ()
        if self.v3:
            embed = self.rssm.project_observations(embed)
            hoisted = self.rssm.get_initial_states((1, len(embed))), True
        columns = (
            x.transpose(0, 1).contiguous() for x in (actions, embed, first[..., None].float())
        )
        for row in zip(*(x.split(1) for x in columns), strict=True):
            deter, stoch, *rest = self.filter_step(stoch, deter, *row, *hoisted)
            rows.append((deter, stoch.flatten(2), *rest[-2:]))
        return [torch.cat(column).transpose(0, 1) for column in zip(*rows, strict=True)]

    def imagine_step(self, deter, stoch, action):
        stoch, deter = self.prior_step(stoch[None], deter[None], action[None])
        return deter[0], stoch[0].flatten(1)


class TorchRL(Peer):
    """The RSSM alone, of DreamerV3 (Nature)."""

    def __init__(self, c, embed_dim):
        from tensordict.nn import TensorDictModule
        from torchrl.modules.models import model_based as parts

        super().__init__()
        sizes = {"hidden_dim": c.hidden, "rnn_hidden_dim": c.deter, "unimix": c.unimix}
        sizes |= {"num_categoricals": c.stoch, "num_classes": c.classes}
        prior = parts.RSSMPriorV3(action_dim=ACTIONS, recurrent_model="block_gru", **sizes)
        posterior = parts.RSSMPosteriorV3(obs_embed_dim=embed_dim, use_rms_norm=True, **sizes)

        def later(*names):
            return [("next", name) for name in names]

        self.config, self.prior_step = c, prior.forward
        self.rssm = parts.RSSMRolloutV3(
            TensorDictModule(
                prior, ["state", "belief", "action"], later("prior_logits", "state", "belief")
            ),
            TensorDictModule(
                posterior, later("belief", "encoded_latents"), later("posterior_logits", "state")
            ),
        )

    def tune(self):
        self.rssm.compile_rollout("step")
        self.prior_step = torch.compile(self.prior_step, dynamic=False)
        return self

    def observe(self, embed, actions, first):
        from tensordict import TensorDict

        sizes = {"belief": self.config.deter, "state": self.config.stoch_dim}
        data = {name: actions.new_zeros(n).expand(*first.shape, n) for name, n in sizes.items()}
        data |= {"action": actions, "is_init": first[..., None], "next": {"encoded_latents": embed}}
        out = self.rssm(TensorDict(data, first.shape))["next"]
        return [out[name] for name in ("belief", "state", "prior_logits", "posterior_logits")]

    def imagine_step(self, deter, stoch, action):
        _, stoch, deter = self.prior_step(stoch, deter, action)
        return deter, stoch
