"""The one interface of every world model."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypedDict

import torch
from torch import Tensor
from typing_extensions import Self, Unpack

from worldnets._base.private import first_parameter
from worldnets._base.states import (
    State,
    add_time_axis,
    at_time,
    expand,
    features_of,
    fold,
    lead_of,
    stack,
    unfold,
)
from worldnets.core.adapting import carry_over, with_statistics
from worldnets.core.profile import Profile
from worldnets.core.saveable import Description, Saveable
from worldnets.distributions.policy import imagining
from worldnets.functional import upcast
from worldnets.layers.base import as_size, evaluating, resting
from worldnets.observations.actions import Clip, action_schema, action_width, encode_leaves
from worldnets.replay import SequenceReplay
from worldnets.spaces import Schema
from worldnets.spaces.batch import Batch
from worldnets.spaces.values import as_tensor, common_lead
from worldnets.training.recipe import AgentRecipe, Recipe


class Draw(TypedDict, total=False):
    """The keywords of whatever draws: `sample=False` takes the mode, and `generator` the noise."""

    sample: bool
    generator: torch.Generator | None


class Trajectory(NamedTuple):
    """What a model observed or imagined over T steps."""

    features: Tensor
    """`(*B, T, F)`: what heads, decoders and policies read."""
    last: State
    """The state `(*B)` after the last step, from which to go on."""
    reward: Tensor | None = None
    """`(*B, T)`: the expected reward on entering each step, if the model predicts one."""
    alive: Tensor | None = None
    """`(*B, T)`: the chance that the episode goes on, times `model.learnt_discount`."""
    actions: Any = None
    """Of a rollout: the raw actions `(*B, T, ...)` that led to each step."""
    states: State = None
    """The family's own record of each step, `(*B, T)`, if it keeps one."""
    doubt: Tensor | None = None
    """`(*B, T)`: how far the members of an ensemble disagree on each step."""


class Output(NamedTuple):
    """The result of a loss on a `(B, T)` batch."""

    loss: Tensor
    """The scalar to minimise."""
    losses: dict[str, Tensor]
    """Its unweighted terms: by step, or one scalar for the whole batch."""
    metrics: dict[str, Tensor] = {}  # noqa: RUF012 (never edited)
    """Detached scalars on the device, to log."""
    last: State = None
    """The state `(B)` after the last step."""
    features: Tensor | None = None
    """`(B, T, F)`."""
    details: dict[str, Any] = {}  # noqa: RUF012
    """What else a family or an agent gives. Each entry is an attribute too."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # torch.compile asks before the fields exist
            raise AttributeError(name)
        if name not in self.details:
            raise AttributeError(
                f"This output has no `{name}`, only {[*self._fields, *self.details]}."
            )
        return self.details[name]


class Model(Saveable, abstract=True):
    """A world model. Write `initial`, `observe`, `imagine` and `forward`, and the rest follows.

    Step t holds observation t with the action and the reward that *led to* it, all raw, as the
    environment has them. `is_first` clears the state and that action. A state is any pytree of
    tensors that has `features`.

    Attributes:
        loss_weights: The weight of each named loss, for `total`. Edit it freely.
        discount: Of the returns that agents and critics estimate.
        learnt_discount: The discount that `alive` already includes.
        reconstructs: Whether a decoder shapes the features. If not, they may collapse.
        conditions: The observation keys that steer it, and that it does not predict.
        data: The `Profile` of what it learnt from, if it was told. Planners search by it.
    """

    discount = 1 - 1 / 333
    learnt_discount = 1.0
    reconstructs = False
    conditions: tuple[str, ...] = ()
    data: Profile | None = None
    fresh_layers: Sequence[str] = ()
    _unused_in_acting: ClassVar[tuple[str, ...]] = ()  # parts that an export leaves out

    def __init__(self, obs_space: object, action_space: object, feature_dim: int) -> None:
        super().__init__()
        self.obs_space, self.action_space = Schema(obs_space), action_schema(action_space)
        self.feature_dim = as_size(feature_dim, "feature_dim")
        self.action_dim = action_width(self.action_space)
        self.loss_weights: dict[str, float] = {}

    # What a model must write.

    def initial(self, *lead: int) -> State:
        """The state before an episode's first step, with these leading dimensions."""
        raise NotImplementedError(f"{type(self).__name__} must define `initial`.")

    def observe(
        self, obs: Any, prev_action: Any, is_first: Any, state: State = None, **draw: Unpack[Draw]
    ) -> Trajectory:
        """Follow `(*B, T)` steps, going on from `state` `(*B)` if there is one."""
        raise NotImplementedError(f"{type(self).__name__} must define `observe`.")

    def imagine(self, state: State, actions: Any, **draw: Unpack[Draw]) -> Trajectory:
        """From `state` `(*B)`, predict the step after each of `actions` `(*B, H, ...)`."""
        raise NotImplementedError(f"{type(self).__name__} must define `imagine`.")

    def forward(
        self, batch: Batch, *, sample: bool = True, generator: torch.Generator | None = None
    ) -> Output:
        """The losses on a batch `(B, T)`, as `replay.sample` gives it.

        Ours name the keywords of `Draw`, since `torch.export` takes no `**draw` on this method.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `forward`.")

    # What follows from those.

    def __call__(self, *args: Any, **keywords: Any) -> Output:
        with resting(self):
            return super().__call__(*args, **keywords)

    def step(
        self,
        obs: object,
        prev_action: object,
        is_first: object,
        state: State = None,
        **draw: Unpack[Draw],
    ) -> State:
        """`observe` for one step, to act on: no input has a time axis. Call it under `no_grad`."""
        observed, actions, first = self._check_steps(obs, prev_action, is_first)
        lead = tuple(first.shape)
        if state is not None:
            common_lead({"obs": lead, "`state`": lead_of(state)})
        inputs = self.obs_space.unflatten(observed), self.action_space.unflatten(actions), first
        inputs = add_time_axis(fold(inputs, lead))
        with evaluating(self):  # one observation has no batch statistics
            return unfold(self.observe(*inputs, fold(state, lead), **draw).last, lead)

    def rollout(
        self,
        state: State,
        policy: Callable[[State], object],
        horizon: int = 15,
        **draw: Unpack[Draw],
    ) -> Trajectory:
        """`imagine` with the raw actions that `policy(state)` chooses, which it returns too."""
        lead, steps = lead_of(state), []
        with imagining(), resting(self):
            for _ in range(as_size(horizon, "horizon")):
                leaves, found = self.action_space.tensors(policy(state), self.placement[0])
                common_lead({"the state": lead, "The policy's action": found})
                action = add_time_axis(fold(self.action_space.unflatten(leaves), lead))
                step = self.imagine(fold(state, lead), action, **draw)
                steps.append(at_time(step._replace(last=None, actions=action), 0))
                state = unfold(step.last, lead)
        return unfold(stack(steps, 1), lead)._replace(last=state)

    def example_batch(self, batch_size: int = 1, length: int = 1) -> Batch:
        """A blank but valid batch on the model's device, to show the format or to trace with."""
        device, lead = self.placement[0], (batch_size, length)
        return {
            "obs": self.obs_space.example(*lead, device=device),
            "prev_action": self.action_space.example(*lead, device=device),
            "reward": torch.zeros(lead, device=device),
            "is_first": torch.zeros(lead, dtype=torch.bool, device=device),
            "is_terminal": torch.zeros(lead, dtype=torch.bool, device=device),
        }

    def make_optimizer(self, lr: float | None = None) -> torch.optim.Optimizer:
        """The optimiser of the model's `recipe`, with another rate if you give one."""
        return self.recipe.make_optimizer(self, lr)

    def adapt(
        self, obs_space: object, action_space: object, *, data: SequenceReplay | None = None
    ) -> Self:
        """A new model for other spaces, to fine-tune, with a copy of every layer that still fits.

        It prints the layers that start afresh, which are also the result's `fresh_layers`.

        Args:
            data: The replay that it will train on, as for `create_model`.
        """
        space = with_statistics(Schema(obs_space), self.obs_space)
        actions = action_schema(action_space)
        described = self.describe() | {
            "obs_space": space.to_json(),
            "action_space": actions.to_json(),
        }
        with torch.device("meta"):
            stock = self.rebuild(self.describe(), **copy.deepcopy(self._own_parts(self.obs_space)))
        if own := sorted(self.state_dict().keys() ^ stock.state_dict().keys()):
            raise ValueError(
                f"`{own[0]}` belongs to a part of your own, which `adapt` cannot build for other "
                "spaces. Build the new model yourself, and load the weights that fit."
            )
        known = None if self.data is None or actions != self.action_space else self.data
        if known and any(
            space.leaves.get(k) != self.obs_space.leaves[k] for k in known.anchor_keys
        ):
            known = known._replace(anchor_keys=(), anchor=())
        parts = copy.deepcopy(self._own_parts(space))
        if parts and (data is not None or described.get("reads_change")):
            parts["data"] = known if data is None else data
        model = self.rebuild(described, **parts).to(*self.placement).train(self.training)
        model.data = known if data is None else model._profile(data)
        model.loss_weights |= {
            k: x for k, x in self.loss_weights.items() if k in model.loss_weights
        }
        model.fresh_layers = carry_over(self, model)
        print(f"Adapted, with these layers new: {', '.join(model.fresh_layers) or 'none'}.")
        return model

    # What a model may replace.

    @property
    def recipe(self) -> Recipe:
        """How the model trains."""
        return Recipe()

    @property
    def agent_recipe(self) -> AgentRecipe:
        """Which agent suits the model, and how that trains."""
        return AgentRecipe(choice_entropy_weight=0.01)

    @property
    def search(self) -> dict[str, Any]:
        """The keywords of the `wn.ICEM` that `wn.Controller(model)` plans with."""
        return {"horizon": max(20 // (self.data.stride if self.data else 1), 3)}

    @property
    def head_arguments(self) -> dict[str, Any]:
        """The keywords of a `Critic` that suits the model. An `Actor` takes those that it has."""
        return {"input_dim": self.feature_dim, "units": 64, "layers": 2, "bins": 63}

    @property
    def has_reward(self) -> bool:
        """Whether `imagine` predicts rewards."""
        with torch.no_grad(), evaluating(self):
            actions = self.action_space.example(1, 1, device=self.placement[0])
            return self.imagine(self.initial(1), actions, sample=False).reward is not None

    def decode(self, features: Tensor) -> Any:
        """Distributions `(*B)`, nested like the observation space, or None without a decoder."""
        return None

    def decode_keys(self, features: Tensor, keys: Collection[str]) -> dict[str, Any]:
        """Those of `keys` that `decode` gives, by key. A model can spare itself the others."""
        decoded = self.obs_space.flatten(self.decode(features), partial=True)
        return {key: decoded[key] for key in keys if key in decoded}

    def precompute(self, obs: Any) -> Tensor | None:
        """What a frozen encoder makes of `(*B)` observations, if `forward` can take that ready.

        `wn.replay.Precomputing` then computes it once for each step, as `batch["precomputed"]`.
        """
        return None

    def latent(self, features: Tensor) -> Tensor:
        """The part of `features` that stands for the observation."""
        return features

    def imagine_plans(
        self, state: State, plans: Any, *, heads: bool = True, **draw: Unpack[Draw]
    ) -> Trajectory:
        """`imagine` for a search: N `plans` `(*B, N, H, ...)` from each `state` `(*B)`.

        A planner reads no `last`, and with `heads=False` no `reward` or `alive`.
        """
        lead = self.action_space.tensors(plans)[1][:-1]
        starts = fold(expand(state, len(lead) - 1, lead[-1]), lead)
        with evaluating(self):  # candidates must not share batch statistics
            return unfold(self.imagine(starts, fold(plans, lead), **draw)._replace(last=None), lead)

    def encode_goal(self, goal: Any) -> Any:
        """A goal observation `(*B, ...)` as the tensors `(*B, ...)` that `goal_cost` reads."""
        _, lead = self.obs_space.tensors(goal)
        action = self.action_space.example(*lead, device=self.placement[0])
        state = self.step(goal, action, torch.ones(lead, dtype=torch.bool), sample=False)
        return self.latent(features_of(state))

    def goal_cost(self, features: Tensor, goal: Any) -> Tensor:
        """`(*B)`: how far `features` are from an encoded `goal`, which broadcasts against them."""
        return upcast(self.latent(features) - goal).square().sum(-1)

    @torch.no_grad()
    def starts(self, batch: Batch, out: Output, **draw: Unpack[Draw]) -> Trajectory:
        """Where an agent's rollouts start: whole `states` `(B, K)` for the batch's last K steps."""
        states: list[State] = [None]
        for t in range(batch["is_first"].shape[1]):
            row = at_time((batch["obs"], batch["prev_action"], batch["is_first"]), t)
            states.append(self.step(*row, states[-1], **draw))
        stacked = stack(states[1:], 1)
        return Trajectory(features_of(stacked), states[-1], states=stacked)

    def store(self, state: State) -> dict[str, Tensor]:
        """What a replay keeps of a state, so that `forward(batch, state=)` can go on from it."""
        return {}

    def restore(self, stored: Mapping[str, Tensor]) -> State:
        """The state that `store` kept."""
        raise ValueError(f"A {type(self).__name__} keeps no states in a replay.")

    # What a model's own methods can call.

    @property
    def placement(self) -> tuple[torch.device, torch.dtype]:
        """The device and the dtype of the weights."""
        weight = first_parameter(self)
        return (
            (torch.device("cpu"), torch.float32)
            if weight is None
            else (weight.device, weight.dtype)
        )

    @property
    def _clip(self) -> Clip:
        return "bounded"

    def _check_steps(
        self, obs: object, prev_action: object, is_first: object
    ) -> tuple[dict[str, Tensor], dict[str, Tensor], Tensor]:
        """Those three as checked tensors on the device, the first two by key."""
        device = self.placement[0]
        observed, lead = self.obs_space.tensors(obs, device)
        actions, action_lead = self.action_space.tensors(prev_action, device)
        first = as_tensor(is_first, device, "is_first").bool()
        common_lead({"obs": lead, "prev_action": action_lead, "is_first": tuple(first.shape)})
        return observed, actions, first

    def read(self, batch: Batch, *scalars: str) -> Batch:
        """The batch with its steps and these further entries checked, and on the device."""
        wanted = ["obs", "prev_action", "is_first", *scalars]
        if not hasattr(batch, "keys"):
            raise TypeError(f"`batch` must be a mapping of {wanted}, got {type(batch).__name__}.")
        if missing := [name for name in wanted if name not in batch]:
            raise ValueError(
                f"The batch lacks {missing}; it needs {wanted}. For data without rewards or "
                "terminations, build the model with reward=False or continuation=False."
            )
        entries: Any = dict(batch.items())
        obs, actions, first = self._check_steps(*(entries[name] for name in wanted[:3]))
        if not first.dim():
            raise ValueError("The inputs have no time axis; pass (B, T, ...), or use `step`.")
        names = [*scalars, *entries.keys() & {"obs_missing"}]
        found = {name: as_tensor(entries[name], first.device, name) for name in names}
        common_lead({"obs": tuple(first.shape), **{k: tuple(x.shape) for k, x in found.items()}})
        found |= {"obs": self.obs_space.unflatten(obs), "is_first": first}
        return entries | found | {"prev_action": self.action_space.unflatten(actions)}

    def encode_actions(self, actions: object, is_first: Tensor | None = None) -> Tensor:
        """Raw actions to codes `(*B, action_dim)`: one-hot or from -1 to 1, and 0 at `is_first`."""
        device, dtype = self.placement
        leaves, _ = self.action_space.tensors(actions, device)
        return encode_leaves(self.action_space, leaves, dtype, self._clip, is_first)

    def total(self, losses: Mapping[str, Tensor]) -> Tensor:
        """The sum of the means of `losses`, weighted by `loss_weights`."""
        if set(self.loss_weights) != set(losses):
            raise ValueError(
                f"`loss_weights` must have the keys {list(losses)}, got {list(self.loss_weights)}. "
                "Use a weight of 0 to switch a loss off."
            )
        means = [
            self.loss_weights[name] * x.sum() / max(x.numel(), 1) for name, x in losses.items()
        ]
        return torch.stack(means).sum()

    def describe(self) -> Description:
        weights = {name: float(x) for name, x in self.loss_weights.items()}
        data = {} if self.data is None else {"data": self.data._asdict()}
        return super().describe() | {"loss_weights": weights} | data

    def adopt(self, description: Description) -> None:
        self.data = Profile.from_json(description.get("data"))

    def _profile(self, replay: SequenceReplay) -> Profile | None:
        if not isinstance(replay, SequenceReplay):
            raise TypeError(f"`data` must be a SequenceReplay, got {type(replay).__name__}.")
        if action_width(replay.action_space) != self.action_dim:
            raise ValueError(
                f"`data` has the actions {replay.action_space}, but the model takes "
                f"{self.action_space}. Build it with the replay's space."
            )
        seen = self.obs_space.leaves.keys() & replay.obs_space.leaves.keys() - {*self.conditions}
        return Profile.of(
            replay, self.action_space, {k: self.obs_space.leaves[k] for k in sorted(seen)}
        )

    def _own_parts(self, obs_space: Schema) -> dict[str, Any]:
        """The keywords, beside its description, that build the model for `obs_space`."""
        return {}

    def _example_inputs(self) -> tuple[object, ...]:
        return (self.example_batch(1, 16),)  # a loss may span several steps
