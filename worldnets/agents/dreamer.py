"""DreamerV3's whole loss: the world model's, the actor's and the critic's."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from worldnets.agents.actor import Actor
from worldnets.agents.critic import Critic
from worldnets.agents.masks import ObservedMasks
from worldnets.distributions import Bernoulli, Regression, TwoHot
from worldnets.distributions.policy import Policy, stack_policies
from worldnets.dynamics import State
from worldnets.layers.base import Composite, as_size
from worldnets.output import WorldModelOutput
from worldnets.spaces import Vector
from worldnets.spaces.batch import Batch
from worldnets.spaces.values import as_tensor
from worldnets.training import ReturnNorm, lambda_returns
from worldnets.training.ranks import is_distributed
from worldnets.world_model import WorldModel

_DEFAULT_HORIZON = 333


class Dream(NamedTuple):
    """Rollouts of H steps, one from each replayed state. Only `policy` has a graph."""

    features: Tensor
    """`(B, T, H + 1, F)`: the start, then the state after each action."""
    actions: Any
    """`(B, T, H, ...)`, nested like the space. Continuous ones are not clipped."""
    policy: Policy
    """`(B, T, H)`: what the actions were drawn from."""


class DreamerOutput(NamedTuple):
    """The result for a `(B, T)` batch."""

    loss: Tensor
    """The scalar to minimise."""
    metrics: dict[str, Tensor]
    """Detached scalars on the model's device."""
    losses: dict[str, Tensor]
    """Unweighted: the model's, "policy" and "value" `(B, T)`, and "replay_value" `(B, T - 1)`."""
    model: WorldModelOutput
    """What the world model inferred."""
    stored: dict[str, Tensor]
    """The states before rows 1 to T - 1, for `replay.update(batch["index"][:, 1:], stored)`."""


class Dreamer(Composite):
    """The agent of DreamerV3 (Hafner et al. 2025), around any world model. You own the loop.

    To change the method, subclass it and replace `reward`, `returns` or `actor_loss`.

    Args:
        model, actor, critic: Used as they are.
        horizon: The steps of each rollout.
        lam: Of the lambda returns.
        entropy_weight: Of the policy's entropy in the actor's gain.
        replay_value_weight: Of the critic's loss on replayed rewards.
        mask: The observation key that marks the allowed choices, or such keys by action key. In
            imagination the decoder predicts them.
        pool: The ranks whose returns the normaliser pools: a process group, or False for none.
            By default all, if `torch.distributed` is initialised.

    Attributes:
        discount: 1 - 1 / `model.config.horizon`, or DreamerV3's if that is None.
        return_norm: The running scale of returns. It stands still in eval mode.
        stored_specs: The `extras` of a replay that keeps the state before each row.

    >>> from worldnets import presets, spaces
    >>> config, actions = presets.dreamer_v3("1m"), spaces.Discrete(3)
    >>> model = WorldModel(spaces.Vector((5,)), actions, config)
    >>> agent = Dreamer(model, Actor.from_preset(config, actions), Critic.from_preset(config))
    >>> agent(model.example_batch(2, 4)).metrics["entropy/policy"].round(decimals=2)
    tensor(1.1000)
    """

    def __init__(
        self,
        model: WorldModel,
        actor: Actor,
        critic: Critic,
        *,
        horizon: int = 15,
        lam: float = 0.95,
        entropy_weight: float = 3e-4,
        replay_value_weight: float = 0.3,
        mask: str | Mapping[str, str] | None = None,
        pool: object = None,
    ) -> None:
        super().__init__()
        _check_parts(model, actor, critic)
        self.model, self.actor, self.critic = model, actor, critic
        self.return_norm = ReturnNorm(device=model._placement()[0])
        self.horizon, self.lam, self.pool = as_size(horizon, "horizon"), lam, pool
        self.entropy_weight, self.replay_value_weight = entropy_weight, replay_value_weight
        self.discount = 1 - 1 / (model.config.horizon or _DEFAULT_HORIZON)
        self._masks = ObservedMasks(model, mask)
        stored = model.dynamics.store(model.dynamics.initial())
        self.stored_specs = {name: Vector(x.shape, "float16") for name, x in stored.items()}

    def forward(
        self, batch: Batch, *, sample: bool = True, generator: torch.Generator | None = None
    ) -> DreamerOutput:
        """All losses on a batch as `WorldModel` takes it, which may also have `is_last`.

        If its `extras` hold `stored_specs`, each sequence goes on from the state in its first row.
        `sample=False` takes the mode of every latent and action.
        """
        # The world model learns from the replay.
        batch = self.model._read(batch)
        before = self._stored_state(batch)
        seen = self.model(batch, state=before, sample=sample, generator=generator)

        # The actor and the critic learn from rollouts that start at the replayed states.
        rows = batch["prev_action"], batch["is_first"]
        starts = self.model.dynamics.starts(seen.states, *rows, before)
        count = starts.deter.shape[1]
        dream = self._dream(starts, self._masks.read(batch["obs"], count), sample, generator)
        prediction = self.critic.predict(dream.features)
        with torch.no_grad():
            value, slow = prediction.mean, self.critic.slow.predict(dream.features).mean
            reward, (alive, weight) = self.reward(dream), self._survival(dream)
            returns = self.returns(reward, value, alive)
            if self.training:
                pool = is_distributed() if self.pool is None else self.pool
                self.return_norm.update(returns, pool=pool)
            advantage = (returns - value[..., :-1]) / self.return_norm.scale
        value_loss = _critic_loss(prediction, returns, slow)
        losses = {
            "policy": (weight * self.actor_loss(dream, advantage)).mean(-1),
            "value": (weight * value_loss).mean(-1),
            "replay_value": self._replay_value_loss(batch, seen, returns[..., 0], slow[..., 0]),
        }
        means = {name: x.sum() / max(x.numel(), 1) for name, x in losses.items()}
        loss = seen.loss + means["policy"] + means["value"]
        loss = loss + self.replay_value_weight * means["replay_value"]

        with torch.no_grad():
            watched = {
                "loss": loss,
                **{f"loss/{name}": x for name, x in (seen.losses | means).items()},
                **self._latent_metrics(seen),
                "entropy/policy": dream.policy.entropy(),
                "reward": reward[..., 1:],
                "value": value,
                "return": returns,
                "return_scale": self.return_norm.scale,
                "advantage": advantage,
                "advantage_magnitude": advantage.abs(),
            }
            metrics = {name: x.mean() for name, x in watched.items()}
        stored = {name: x[:, :-1] for name, x in self.model.dynamics.store(starts).items()}
        return DreamerOutput(loss, metrics, seen.losses | losses, seen, stored)

    if TYPE_CHECKING:
        __call__ = forward

    def reward(self, dream: Dream) -> Tensor:
        """`(B, T, H + 1)`: the reward on entering each state. That of the start is not used."""
        if self.model.reward is None:
            raise ValueError("The model has no reward head; give it one, or replace `reward`.")
        return self.model.reward.predict(dream.features).mean

    def returns(self, reward: Tensor, value: Tensor, alive: Tensor) -> Tensor:
        """`(B, T, H)`, from three `(B, T, H + 1)`. `alive` includes the discount."""
        return lambda_returns(reward, value, discount=1, lam=self.lam, continuation=alive)

    def actor_loss(self, dream: Dream, advantage: Tensor) -> Tensor:
        """`(B, T, H)`: REINFORCE on the scaled `advantage`, with a bonus for entropy."""
        gain = dream.policy.log_prob(dream.actions) * advantage
        return -(gain + self.entropy_weight * dream.policy.entropy())

    @torch.no_grad()
    def act(
        self,
        obs: object,
        prev_action: object,
        is_first: object,
        state: State | None = None,
        *,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> tuple[Any, State]:
        """The action for the environment and the next state, from what `WorldModel.step` takes."""
        inputs = obs, prev_action, is_first, state
        state = self.model.step(*inputs, sample=sample, generator=generator)
        policy = self._policy(state.features, self._masks.read(obs))
        return policy.sample(generator) if sample else policy.mode, state

    def update_slow(self) -> None:
        """Move the slow critic. Call it after each step of the optimiser."""
        self.critic.update_slow()

    def _policy(self, features: Tensor, mask: object) -> Policy:
        return self.actor.predict(features) if mask is None else self.actor.predict(features, mask)

    def _dream(
        self, starts: State, first_mask: object, sample: bool, generator: torch.Generator | None
    ) -> Dream:
        """The policies that choose the actions keep their graphs, so the actor runs only once."""
        learning, features = torch.is_grad_enabled(), []
        policies: list[Policy] = []

        def choose(state: State) -> object:
            features.append(state.features)
            mask = self._masks.predict(self.model, features[-1]) if policies else first_mask
            with torch.set_grad_enabled(learning):
                policies.append(self._policy(features[-1], mask))
            return policies[-1].sample(generator, clip=False) if sample else policies[-1].mode

        with torch.no_grad():
            states, actions = self.model.dynamics.rollout(
                starts, choose, self.horizon, sample=sample, generator=generator
            )
            features.append(states.select(slice(None), slice(None), -1).features)
        return Dream(torch.stack(features, 2), actions, stack_policies(policies, 2))

    def _survival(self, dream: Dream) -> tuple[Tensor, Tensor]:
        """The discounted chance to go on from each state, and the weight of each step's loss."""
        head, discount = self.model.continuation, self.discount
        if head is None:
            alive = torch.ones(dream.features.shape[:-1], device=dream.features.device)
        else:
            alive = head.predict(dream.features).mean
            discount = 1 if self.model.config.horizon else discount  # which the head has learnt
        return discount * alive, (discount * alive[..., :-1]).cumprod(-1) / discount

    def _replay_value_loss(
        self, batch: Batch, seen: WorldModelOutput, dreamt: Tensor, slow: Tensor
    ) -> Tensor:
        """The critic on real rewards, with the rollouts' returns `(B, K)` in place of values."""
        steps = slice(-dreamt.shape[1], None)
        if "reward" not in batch:
            return torch.zeros_like(dreamt[:, 1:])
        reward, terminal, last = (x[:, steps] for x in _outcomes(batch))
        ends = {"is_terminal": terminal, "is_last": last}
        returns = lambda_returns(reward, dreamt, discount=self.discount, lam=self.lam, **ends)
        prediction = self.critic.predict(seen.states.features[:, steps])
        return torch.where(last[:, :-1], 0, _critic_loss(prediction, returns, slow))

    def _stored_state(self, batch: Batch) -> State | None:
        extras = batch.get("extras", {})
        found = {name: extras[name] for name in self.stored_specs if name in extras}
        if not found:
            return None
        if len(found) < len(self.stored_specs):
            raise ValueError(
                f"The batch's `extras` hold {list(found)}, but a state is "
                f"{list(self.stored_specs)}. Build the replay with extras=agent.stored_specs."
            )
        return self.model.dynamics.restore({k: as_tensor(x)[:, 0] for k, x in found.items()})

    def _latent_metrics(self, seen: WorldModelOutput) -> dict[str, Tensor]:
        prior, posterior = (
            self.model.dynamics.distribution(x) for x in (seen.prior, seen.posterior)
        )
        sides = {"entropy/prior": prior, "entropy/posterior": posterior}
        entropies = {name: x.entropy() for name, x in sides.items() if hasattr(x, "entropy")}
        return {"kl": posterior.kl(prior), **entropies}

    def _example_inputs(self) -> tuple[object, ...]:
        return (self.model.example_batch(1, 2),)


def _critic_loss(
    prediction: TwoHot | Regression | Bernoulli, returns: Tensor, slow: Tensor
) -> Tensor:
    """Toward `returns` and the `slow` value, on all steps but the last, which has no return."""
    returns = torch.nn.functional.pad(returns, (0, 1))  # cheaper than cutting the logits
    if isinstance(prediction, TwoHot):
        return prediction._summed_loss(returns, slow)[..., :-1]
    return (prediction.loss(returns) + prediction.loss(slow))[..., :-1]


def _outcomes(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """`reward`, `is_terminal` and `is_last`. Without the last, `is_first` tells the ends."""
    first = batch["is_first"].bool()
    terminal = as_tensor(batch.get("is_terminal", torch.zeros_like(first)), first.device).bool()
    last = as_tensor(batch.get("is_last", terminal | first.roll(-1, 1)), first.device).bool()
    return as_tensor(batch["reward"], first.device), terminal, last


def _check_parts(model: object, actor: object, critic: object) -> None:
    if not (
        isinstance(model, WorldModel) and hasattr(actor, "predict") and hasattr(critic, "slow")
    ):
        kinds = ", ".join(type(part).__name__ for part in (model, actor, critic))
        raise TypeError(
            f"Dreamer takes a WorldModel, an Actor and a Critic; got {kinds}. Compile or wrap the "
            "agent, not its parts."
        )
    for name, part in ("actor", actor), ("critic", critic):
        if (width := getattr(part, "input_dim", model.feature_dim)) != model.feature_dim:
            raise ValueError(
                f"The {name} reads {width} features, but the model gives {model.feature_dim}. "
                "Build it with from_preset(model.config)."
            )
    if (space := getattr(actor, "action_space", model.action_space)) != model.action_space:
        raise ValueError(
            f"The actor chooses {space}, but the model takes {model.action_space}. Build both for "
            "one space."
        )
