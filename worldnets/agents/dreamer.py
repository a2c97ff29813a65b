"""DreamerV3's whole loss: the world model's, the actor's and the critic's."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import Unpack

from worldnets._base.states import State, features_of, map_tensors, stack
from worldnets.agents.actor import Actor, saturation
from worldnets.agents.agent import Agent
from worldnets.agents.critic import Critic
from worldnets.agents.masks import ObservedMasks
from worldnets.core.model import Draw, Model, Output, Trajectory
from worldnets.core.saveable import Description
from worldnets.distributions import Bernoulli, Regression, TwoHot
from worldnets.distributions.policy import Policy, stack_policies
from worldnets.layers.base import as_size, learns
from worldnets.spaces import Discrete
from worldnets.spaces.batch import Batch
from worldnets.spaces.values import as_tensor
from worldnets.training import ReturnNorm, frozen, lambda_returns
from worldnets.training.ranks import is_distributed

_METHOD = "reward", "returns", "actor_loss"  # what a subclass may replace, expecting REINFORCE
# Settings that follow the recipe, with the values of an agent that was stored without them.
_BY_RECIPE: dict[str, Any] = {"backprop": False, "centred": False}
_BY_RECIPE |= {"saturation_weight": 0.0, "stochastic": True}
_FEW_VALUES = 2**17  # in the features of one imagined step


class Dream(NamedTuple):
    """Rollouts of H steps from each replayed state. With REINFORCE, only `policy` has a graph."""

    features: Tensor
    """`(B, T, H + 1, F)`: the start, then the state after each action."""
    actions: Any
    """`(B, T, H, ...)`, nested like the space. Continuous ones are not clipped."""
    policy: Policy
    """`(B, T, H)`: what the actions were drawn from."""
    reward: Tensor | None = None
    """`(B, T, H)`: what the model predicts after each action."""


class Dreamer(Agent):
    """The agent of DreamerV3 (Hafner et al. 2025), around any world model. You own the loop.

    To change the method, subclass it and replace `reward`, `returns` or `actor_loss`.

    Args:
        model: Any `wn.Model` that predicts rewards.
        actor, critic: By default, ones that suit the model.
        horizon: The steps of each rollout.
        lam: Of the lambda returns.
        entropy_weight: Of the policy's entropy in the actor's gain. By default the recipe's.
        backprop: The actor learns from the returns' gradient through the dynamics, as in Dreamer V1
            and V2, not by REINFORCE. By default as the recipe says, for continuous actions.
        centred: Subtract the batch's mean from the advantages. While the critic lags, that mean is
            noise which can saturate the policy. By default likewise.
        saturation_weight: Of a penalty on a continuous mean near its bounds, where it would stop
            learning. By default the recipe's.
        stochastic: Whether rollouts draw the model's states, or take their mode. Likewise.
        replay_value_weight: Of the critic's loss on replayed rewards.
        mask: The observation key that marks the allowed choices, or such keys by action key. In
            imagination the decoder predicts them.
        pool: The ranks whose returns the normaliser pools: a process group, or False for none.
            By default all, if `torch.distributed` is initialised.

    Attributes:
        discount: The model's.
        return_norm: The running scale of returns. It moves only while the actor learns.

    >>> from worldnets import create_model, spaces
    >>> model = create_model("dreamer_v3", spaces.Vector(5), spaces.Discrete(3))
    >>> agent = Dreamer(model)
    >>> agent(model.example_batch(2, 4)).metrics["entropy/policy"].round(decimals=2)
    tensor(1.1000)
    """

    _saved_parts = "model", "actor", "critic"
    _training_settings = "lam", "pool", *_BY_RECIPE
    _editable = "horizon", "lam", "entropy_weight", *_BY_RECIPE, "replay_value_weight"
    backprop, centred, saturation_weight, stochastic = _BY_RECIPE.values()
    _shapes_features = True

    def __init__(
        self,
        model: Model,
        actor: Actor | None = None,
        critic: Critic | None = None,
        *,
        horizon: int = 15,
        lam: float = 0.95,
        entropy_weight: float | None = None,
        backprop: bool | None = None,
        centred: bool | None = None,
        saturation_weight: float | None = None,
        stochastic: bool | None = None,
        replay_value_weight: float = 0.3,
        mask: str | Mapping[str, str] | None = None,
        pool: object = None,
    ) -> None:
        super().__init__(model)
        if not model.has_reward and type(self).reward is Dreamer.reward:
            raise ValueError("The model has no reward head; give it one, or replace `reward`.")
        if actor is None:
            actor = Actor.from_preset(model, model.action_space).to(*model.placement)
        critic = Critic.from_preset(model).to(*model.placement) if critic is None else critic
        _check_parts(model, actor, critic)
        self.actor, self.critic = actor, critic
        self.return_norm = ReturnNorm(device=model.placement[0])
        self.horizon, self.lam, self.pool = as_size(horizon, "horizon"), lam, pool
        recipe = model.agent_recipe
        choices = [isinstance(x, Discrete) for x in model.action_space.leaves.values()]
        usual = recipe.choice_entropy_weight if all(choices) else recipe.entropy_weight
        self.entropy_weight = usual if entropy_weight is None else entropy_weight
        is_stock = all(getattr(type(self), name) is getattr(Dreamer, name) for name in _METHOD)
        self.backprop = (
            recipe.backprop and is_stock and not any(choices) if backprop is None else backprop
        )
        if self.backprop and any(choices):
            raise ValueError("No gradient leads through a discrete action; pass backprop=False.")
        self.centred = recipe.centred and not any(choices) if centred is None else centred
        self.saturation_weight = (
            recipe.saturation_weight if saturation_weight is None else saturation_weight
        )
        self.stochastic = recipe.stochastic if stochastic is None else stochastic
        self.replay_value_weight = replay_value_weight
        self._shapes_features = recipe.shapes_features
        self.discount, self._masks = model.discount, ObservedMasks(model, mask)
        self._stored_names = list(self.stored_specs)

    def forward(
        self, batch: Batch, *, sample: bool = True, generator: torch.Generator | None = None
    ) -> Output:
        """All losses on a batch as the model takes it, which may also have `is_last`.

        If its `extras` hold `stored_specs`, each sequence goes on from the state in its first step.
        `sample=False` takes the mode of every latent and action.

        Returns:
            The model's losses, with "policy" and "value" `(B, T)`, and "replay_value" `(B, T - 1)`.
            Its `model` is the model's output, and its `stored` the states before steps 1 to T - 1,
            for `replay.update(batch["index"][:, 1:], stored)`.
        """
        # The world model learns from the replay.
        batch = self.model.read(batch)
        draw: Draw = {"sample": sample, "generator": generator}
        seen = self.model(batch, **self._stored_state(batch), **draw)

        # The actor and the critic learn from rollouts that start at the replayed states.
        starts = self.model.starts(batch, seen, **draw)
        dream, alive = self._dream(batch, starts, draw)
        prediction = self.critic.predict(dream.features.detach())
        is_training = learns(self.actor)
        with torch.no_grad():
            value, slow = prediction.mean, self.critic.slow.predict(dream.features).mean
            reward, weight = self.reward(dream), alive[..., :-1].cumprod(-1) / self._rate
            returns = self.returns(reward, value, alive)
            if is_training:
                pool = is_distributed() if self.pool is None else self.pool
                self.return_norm.update(returns, pool=pool)
            advantage = (returns - value[..., :-1]) / self.return_norm.scale
            baseline = (weight * advantage).sum() / weight.sum().clamp(min=1) if self.centred else 0
        if self.backprop and torch.is_grad_enabled():
            with frozen(self.critic):
                reached = self.returns(
                    self.reward(dream), self.critic.predict(dream.features).mean, alive
                )
            advantage = advantage + (reached - reached.detach()) / self.return_norm.scale
        value_loss = _critic_loss(prediction, returns, slow)
        replayed = starts.features if seen.features is None else seen.features
        replayed = replayed if self._shapes_features else replayed.detach()
        policy_loss = self.actor_loss(dream, advantage - baseline)
        if self.saturation_weight:
            policy_loss = policy_loss + self.saturation_weight * saturation(dream.policy)
        losses = {
            "policy": (weight * policy_loss).mean(-1),
            "value": (weight * value_loss).mean(-1),
            "replay_value": self._replay_value_loss(batch, replayed, returns[..., 0], slow[..., 0]),
        }
        means = {name: x.sum() / max(x.numel(), 1) for name, x in losses.items()}
        loss = seen.loss + means["policy"] + means["value"]
        loss = loss + self.replay_value_weight * means["replay_value"]

        with torch.no_grad():
            watched = {
                "loss": loss,
                **{f"loss/{name}": x for name, x in (seen.losses | means).items()},
                **seen.metrics,
                "entropy/policy": dream.policy.entropy(),
                "reward": reward[..., 1:],
                "value": value,
                "return": returns,
                "return_scale": self.return_norm.scale,
                "advantage": advantage,
                "advantage_magnitude": advantage.abs(),
            }
            metrics = {name: x.mean() for name, x in watched.items()}
        stored = {name: x[:, :-1] for name, x in self.model.store(starts.states).items()}
        details = {"model": seen, "stored": stored}
        return Output(loss, seen.losses | losses, metrics, seen.last, seen.features, details)

    if TYPE_CHECKING:
        __call__ = forward

    def reward(self, dream: Dream) -> Tensor:
        """`(B, T, H + 1)`: the reward on entering each state. That of the start is not used."""
        if dream.reward is None:
            raise ValueError("The model has no reward head; give it one, or replace `reward`.")
        return F.pad(dream.reward, (1, 0))

    def returns(self, reward: Tensor, value: Tensor, alive: Tensor) -> Tensor:
        """`(B, T, H)`, from three `(B, T, H + 1)`. `alive` includes the discount."""
        return lambda_returns(reward, value, discount=1, lam=self.lam, continuation=alive)

    def actor_loss(self, dream: Dream, advantage: Tensor) -> Tensor:
        """`(B, T, H)`: REINFORCE on the scaled `advantage`, or that itself; and entropy."""
        gain = advantage if self.backprop else dream.policy.log_prob(dream.actions) * advantage
        return -(gain + self.entropy_weight * dream.policy.entropy())

    @torch.no_grad()
    def act(
        self,
        obs: object,
        prev_action: object,
        is_first: object,
        state: State = None,
        **draw: Unpack[Draw],
    ) -> tuple[Any, State]:
        state = self.model.step(obs, prev_action, is_first, state, **draw)
        policy = self._policy(features_of(state), self._masks.read(obs))
        action = policy.sample(draw.get("generator")) if draw.get("sample", True) else policy.mode
        return action, state

    def update_slow(self) -> None:
        self.critic.update_slow()

    @property
    def _rate(self) -> float:
        """What is left of the discount, beside that which the model has learnt."""
        return self.discount / self.model.learnt_discount

    def _policy(self, features: Tensor, mask: object) -> Policy:
        return self.actor.predict(features) if mask is None else self.actor.predict(features, mask)

    def _dream(self, batch: Batch, starts: Trajectory, draw: Draw) -> tuple[Dream, Tensor]:
        """The rollouts, and the discounted chance `(B, T, H + 1)` to go on from each state."""
        learning, count = torch.is_grad_enabled(), starts.features.shape[1]
        # For a small job, a second pass over all steps costs less than a graph for each.
        through = learning and self.backprop
        again = (
            learning
            and not through
            and type(self.actor) is Actor
            and starts.features.numel() < _FEW_VALUES
        )
        policies: list[Policy] = []
        actions: list[object] = []
        masks: list[object] = []

        def choose(state: State) -> object:
            features = features_of(state).detach()
            if policies:
                masks.append(self._masks.predict(self.model, features))
            else:
                masks.append(self._masks.read(batch["obs"], count))
            with torch.set_grad_enabled(learning and not again):
                policies.append(policy := self._policy(features, masks[-1]))
            is_drawn = draw.get("sample", True)
            actions.append(
                policy.sample(draw.get("generator"), clip=False) if is_drawn else policy.mode
            )
            if not through:
                return policy.clipped(actions[-1])
            # Straight through the bounds, or an action beyond them could never come back.
            pair = policy.clipped(actions[-1]), actions[-1]
            return map_tensors(lambda inside, x: inside.detach() + (x - x.detach()), *pair)

        with frozen(self.model) if through else torch.no_grad():
            own: Draw = draw if self.stochastic else {**draw, "sample": False}
            ahead = self.model.rollout(starts.states, choose, self.horizon, **own)
            features = torch.cat((starts.features[:, :, None], ahead.features), 2)
            alive = torch.ones(features.shape[:-1], device=features.device)
            if ahead.alive is not None:
                goes_on = ~_ends(batch)[0][:, -count:] * self.model.learnt_discount
                first = goes_on if starts.alive is None else starts.alive
                alive = torch.cat((first[..., None], ahead.alive), -1)
        if again:
            policy = self._policy(
                features[:, :, :-1], None if masks[0] is None else stack(masks, 2)
            )
        else:
            policy = stack_policies(policies, 2)
        return Dream(features, stack(actions, 2), policy, ahead.reward), self._rate * alive

    def _replay_value_loss(
        self, batch: Batch, features: Tensor, dreamt: Tensor, slow: Tensor
    ) -> Tensor:
        """The critic on real rewards, with the rollouts' returns `(B, K)` in place of values."""
        steps = slice(-dreamt.shape[1], None)
        if "reward" not in batch:
            return torch.zeros_like(dreamt[:, 1:])
        reward = as_tensor(batch["reward"], dreamt.device)[:, steps]
        terminal, last = (x[:, steps] for x in _ends(batch))
        ends = {"is_terminal": terminal, "is_last": last}
        returns = lambda_returns(reward, dreamt, discount=self.discount, lam=self.lam, **ends)
        prediction = self.critic.predict(features[:, steps])
        return torch.where(last[:, :-1], 0, _critic_loss(prediction, returns, slow))

    def _stored_state(self, batch: Batch) -> dict[str, State]:
        """The keyword with which the model goes on from the replay's states, if it holds any."""
        extras = batch.get("extras", {})
        found = {name: extras[name] for name in self._stored_names if name in extras}
        if not found:
            return {}
        if len(found) < len(self._stored_names):
            raise ValueError(
                f"The batch's `extras` hold {list(found)}, but a state is "
                f"{self._stored_names}. Build the replay with extras=agent.stored_specs."
            )
        return {"state": self.model.restore({k: as_tensor(x)[:, 0] for k, x in found.items()})}

    @classmethod
    def upgraded(cls, description: Description) -> Description:
        return description | {"config": _BY_RECIPE | description["config"]}

    def _example_inputs(self) -> tuple[object, ...]:
        return (self.model.example_batch(1, 2),)


def _critic_loss(
    prediction: TwoHot | Regression | Bernoulli, returns: Tensor, slow: Tensor
) -> Tensor:
    """Toward `returns` and the `slow` value, on all steps but the last, which has no return."""
    returns = F.pad(returns, (0, 1))  # cheaper than cutting the logits
    if isinstance(prediction, TwoHot):
        return prediction._summed_loss(returns, slow)[..., :-1]
    return (prediction.loss(returns) + prediction.loss(slow))[..., :-1]


def _ends(batch: Batch) -> tuple[Tensor, Tensor]:
    """`is_terminal` and `is_last`. Without the last, `is_first` tells the ends."""
    first = batch["is_first"].bool()
    terminal = as_tensor(batch.get("is_terminal", torch.zeros_like(first)), first.device).bool()
    last = as_tensor(batch.get("is_last", terminal | first.roll(-1, 1)), first.device).bool()
    return terminal, last


def _check_parts(model: Model, actor: object, critic: object) -> None:
    if not (hasattr(actor, "predict") and hasattr(critic, "slow")):
        raise TypeError(
            f"Dreamer takes an Actor and a Critic; got {type(actor).__name__} and "
            f"{type(critic).__name__}. Compile or wrap the agent, not its parts."
        )
    for name, part in ("actor", actor), ("critic", critic):
        if (width := getattr(part, "input_dim", model.feature_dim)) != model.feature_dim:
            raise ValueError(
                f"The {name} reads {width} features, but the model gives {model.feature_dim}. "
                "Build it with from_preset(model)."
            )
    if (space := getattr(actor, "action_space", model.action_space)) != model.action_space:
        raise ValueError(
            f"The actor chooses {space}, but the model takes {model.action_space}. Build both for "
            "one space."
        )
