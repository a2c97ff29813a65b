"""What our families share: inputs are checked, coded and folded here, and the rest is maths."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self, Unpack

from worldnets._base.states import (
    Lead,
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
from worldnets.core.model import Draw, Model, Output, Trajectory
from worldnets.core.parts import Losses, Parts, Steps, check_loss, described_parts
from worldnets.core.profile import Profile
from worldnets.core.saveable import Description
from worldnets.core.steering import Held, Steered, Steering
from worldnets.distributions.policy import imagining
from worldnets.functional import upcast
from worldnets.layers.base import as_size, evaluating, resting
from worldnets.objectives.context import Context
from worldnets.objectives.own import Objective, as_modules, losses_of
from worldnets.observations.actions import encode_leaves
from worldnets.spaces import Schema, Vector
from worldnets.spaces.batch import Batch
from worldnets.spaces.schema import Checked
from worldnets.spaces.values import common_lead


class Family(Model, abstract=True):
    """A subclass writes `_initial`, `_observe`, `_imagine` and `_losses`, on `(N, T)` rows.

    Its constructor ends with `_finish`.

    Attributes:
        predicted: The space of the keys that are no conditions.
        code_dim: The width of what the dynamics read: an action's code, and any `Steering`.
    """

    steering: Steering | None
    objectives: nn.ModuleDict

    def __init__(self, obs_space: object, action_space: object, **parts: Unpack[Parts]) -> None:
        if unknown := parts.keys() - Parts.__annotations__:
            raise TypeError(f"{type(self).__name__} takes no `{min(unknown)}`.")
        super().__init__(Schema(obs_space, overrides=parts.get("overrides")), action_space, 1)
        space, encoders, data = self.obs_space, parts.get("encoders") or {}, parts.get("data")
        space.require(conditions := parts.get("conditions", ()), "conditions")
        space.require(encoders, "encoders")
        if not space.leaves.keys() - {*conditions}:
            raise ValueError("`conditions` names every key; leave at least one to predict.")
        self.conditions = tuple(sorted({*conditions}))
        self.predicted = space.only(space.leaves.keys() - {*conditions})
        self.data = data if isinstance(data, Profile | None) else self._profile(data)
        reads_change = self.data is not None and self.data.is_smooth
        self.steering, self.code_dim = None, self.action_dim * (1 + reads_change)
        if conditions or reads_change:
            own = {key: x for key, x in encoders.items() if key in conditions}
            self.steering = Steering((space, self.action_space), conditions, own, reads_change)
            self.code_dim += self.steering.condition_dim
        # Plain dicts, so that each module has one name among the weights.
        self._encoders, self._objectives = dict(encoders), dict(parts.get("objectives") or {})

    def _finish(self, feature_dim: int, weights: dict[str, float], **objectives: Objective) -> None:
        self.feature_dim, self.loss_weights = feature_dim, weights
        if objectives := objectives | self._objectives:
            self.objectives = as_modules(
                objectives, {*weights, *(x.split("/")[0] for x in weights)}
            )
            weights |= {k: getattr(x, "loss_weight", 1.0) for k, x in self.objectives.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A release's pickle has no parts."""
        bare = {"conditions": (), "predicted": state["obs_space"], "code_dim": state["action_dim"]}
        bare |= {} if "steering" in state["_modules"] else {"steering": None}
        super().__setstate__(bare | {"_encoders": {}, "_objectives": {}} | state)

    # What a family writes.

    def _initial(self, *lead: int) -> State:
        raise NotImplementedError

    def _observe(self, steps: Steps, state: State, draw: Draw) -> Trajectory:
        raise NotImplementedError

    def _imagine(self, state: State, codes: Tensor, draw: Draw) -> Trajectory:
        raise NotImplementedError

    def _losses(self, steps: Steps, batch: Batch, state: State, draw: Draw) -> Losses:
        """`batch` has the `_scalars`, and perhaps `obs_missing`, as `(N, T)`.

        Objectives read the details "embed", and "learnt" if `features` take no gradients.
        """
        raise NotImplementedError

    # What it may replace.

    def _step(self, steps: Steps, state: State, draw: Draw) -> State:
        return self._observe(steps, state, draw).last

    def _search(self, state: State, codes: Tensor, heads: bool, draw: Draw) -> Trajectory:
        """`_imagine` for `codes` `(N, candidates, H, A)`."""
        lead = codes.shape[0], codes.shape[1]
        ahead = self._imagine(*fold((expand(state, 1, lead[1]), codes), lead), draw)
        return unfold(ahead._replace(last=None), lead)

    def _rollout(
        self, state: State, choose: Callable[[State], Tensor], horizon: int, draw: Draw
    ) -> Trajectory:
        steps = []
        for _ in range(horizon):
            step = self._imagine(state, choose(state)[:, None], draw)
            steps.append(at_time(step._replace(last=None), 0))
            state = step.last
        return stack(steps, 1)._replace(last=state)

    def _starts(self, steps: Steps, out: Output) -> Trajectory | None:
        """`starts`, where the family knows a shorter way than to step through the batch."""
        return None

    def _encode_goal(self, goal: Checked) -> Any:
        """Of the predicted keys that the goal has."""
        self._require_whole(goal)
        blank = goal.leaves[next(iter(goal.leaves))].new_zeros(*goal.lead, self.code_dim)
        first = torch.ones_like(blank[..., 0], dtype=torch.bool)
        steps = Steps(goal.leaves, {}, blank.to(self.placement[1]), first)
        state = self._step(add_time_axis(fold(steps, goal.lead)), None, Draw(sample=False))
        return unfold(self.latent(features_of(state)), goal.lead)

    @property
    def _scalars(self) -> list[str]:
        """The batch's entries that the heads learn from."""
        heads = {"reward": "reward", "is_terminal": "continuation"}
        return [entry for entry, head in heads.items() if getattr(self, head, None) is not None]

    @property
    def _predicted_encoders(self) -> dict[str, nn.Module]:
        return {key: x for key, x in self._encoders.items() if key not in self.conditions}

    def _require_whole(self, goal: Checked) -> None:
        if missing := [key for key in self.predicted.leaves if key not in goal.leaves]:
            raise ValueError(f"This model embeds all keys as one, so a goal needs {missing} too.")

    # The public methods.

    def initial(self, *lead: int) -> State:
        return self._fresh(self._initial(*lead))

    def observe(
        self, obs: Any, prev_action: Any, is_first: Any, state: State = None, **draw: Unpack[Draw]
    ) -> Trajectory:
        steps, full = self._steps(obs, prev_action, is_first, has_time=True)
        with resting(self):
            steps, inner, held = self._steer(steps, state, full[:-1])
            seen = self._observe(steps, inner, draw)
        return unfold(seen._replace(last=_with(seen.last, at_time(held, -1))), full[:-1])

    def step(
        self, obs: Any, prev_action: Any, is_first: Any, state: State = None, **draw: Unpack[Draw]
    ) -> State:
        steps, lead = self._steps(obs, prev_action, is_first, has_time=False)
        with evaluating(self):  # one observation has no batch statistics
            steps, inner, held = self._steer(add_time_axis(fold(steps, lead)), state, lead)
            return unfold(_with(self._step(steps, inner, draw), at_time(held, -1)), lead)

    def imagine(self, state: State, actions: Any, **draw: Unpack[Draw]) -> Trajectory:
        inner, codes, held, lead = self._plan(state, actions, axes=1)
        with resting(self):
            ahead = self._imagine(inner, codes, draw)
        return unfold(ahead._replace(last=_with(ahead.last, held)), lead)

    def imagine_plans(
        self, state: State, plans: Any, *, heads: bool = True, **draw: Unpack[Draw]
    ) -> Trajectory:
        inner, codes, _, lead = self._plan(state, plans, axes=2)
        with evaluating(self):  # candidates must not share batch statistics
            return unfold(self._search(inner, codes, heads, draw), lead)

    def rollout(
        self,
        state: State,
        policy: Callable[[State], object],
        horizon: int = 15,
        **draw: Unpack[Draw],
    ) -> Trajectory:
        lead, chosen = lead_of(state), []
        inner, held = self._apart(fold(state, lead))

        def choose(rows: State) -> Tensor:
            nonlocal held
            action = policy(unfold(_with(rows, held), lead))
            leaves, found = self.action_space.tensors(action, self.placement[0])
            common_lead({"the state": lead, "The policy's action": found})
            chosen.append(self.action_space.unflatten(leaves))
            codes, held = self._steer_plan(fold(self._codes(leaves), lead)[:, None], held)
            return codes[:, 0]

        with imagining(), resting(self):
            ahead = self._rollout(inner, choose, as_size(horizon, "horizon"), draw)
        ahead = unfold(ahead._replace(last=_with(ahead.last, held)), lead)
        return ahead._replace(actions=stack(chosen, len(lead)))

    def forward(
        self,
        batch: Batch,
        *,
        state: State = None,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> Output:
        """The losses on a batch `(B, T)`, as `replay.sample` gives it.

        Args:
            batch: Raw `obs`, `prev_action`, `reward`, `is_first` and `is_terminal`, each
                `(B, T, ...)`, as tensors on any device or as arrays. Only objectives see the rest.
            state: From before the sequences, such as the previous `out.last.detach()`.
        """
        batch = self.read(batch, *self._scalars)
        lead = tuple(batch["is_first"].shape[:-1])
        steps, inner, held = self._steer(self._steps_of(batch), state, lead)
        names = *self._scalars, "is_first", "obs_missing", "precomputed"
        rows: Any = fold({name: x for name, x in batch.items() if name in names}, lead)
        out = self._losses(steps, batch | rows, inner, {"sample": sample, "generator": generator})
        out = out._replace(last=_with(out.last, held and at_time(held, -1)))
        if len(lead) != 1:
            by_step = {name: loss for name, loss in out.losses.items() if loss.dim()}
            unfolded = unfold(out._replace(losses=by_step, metrics={}), lead)
            out = unfolded._replace(losses=out.losses | unfolded.losses, metrics=out.metrics)
        losses = out.losses | self._objective_losses(batch, out, generator)
        details = out.details | ({} if state is None else {"before": state})
        return Output(self.total(losses), losses, out.metrics, out.last, out.features, details)

    def encode_goal(self, goal: Any) -> Any:
        leaves, lead = self.obs_space.tensors(goal, self.placement[0], partial=True)
        if not (leaves := {key: x for key, x in leaves.items() if key not in self.conditions}):
            raise ValueError(f"A goal needs one of the keys {list(self.predicted.leaves)}.")
        with evaluating(self):
            return self._encode_goal(Checked(leaves, lead))

    @torch.no_grad()
    def starts(self, batch: Batch, out: Output, **draw: Unpack[Draw]) -> Trajectory:
        lead, before = tuple(batch["is_first"].shape[:1]), out.details.get("before")
        with evaluating(self):
            steps, inner, held = self._steer(self._steps_of(batch), before, lead)
            found = self._starts(steps, out._replace(details=out.details | {"before": inner}))
        if found is None:
            return super().starts(batch, out, **draw)
        return found._replace(
            states=_with(found.states, at_time(held, slice(-found.features.shape[1], None)))
        )

    def describe(self) -> Description:
        steered = {"conditions": list(self.conditions), "reads_change": self._reads_change}
        return super().describe() | (steered if self.steering else {})

    @classmethod
    def rebuild(cls, description: Description, **more: object) -> Self:
        return super().rebuild(description, **described_parts(description) | more)

    def _own_parts(self, obs_space: Schema) -> dict[str, Any]:
        old, new = self.obs_space.leaves, obs_space.leaves
        encoders = {key: x for key, x in self._encoders.items() if new.get(key) == old[key]}
        conditions = [key for key in self.conditions if key in new]
        return {"encoders": encoders, "objectives": self._objectives, "conditions": conditions}

    # How inputs get to a family.

    @property
    def _sees_only_vectors(self) -> bool:
        """Its updates are then cheap, so that a laptop affords more."""
        return all(isinstance(spec, Vector) for spec in self.predicted.leaves.values())

    @property
    def _condition_dim(self) -> int:
        """The conditions are the last so many values of a code."""
        return 0 if self.steering is None else self.steering.condition_dim

    @property
    def _reads_change(self) -> bool:
        return self.steering is not None and self.steering.reads_change

    def _codes(self, actions: Mapping[str, Tensor], first: Tensor | None = None) -> Tensor:
        return encode_leaves(self.action_space, actions, self.placement[1], self._clip, first)

    def _steps(
        self, obs: object, prev_action: object, is_first: object, has_time: bool
    ) -> tuple[Steps, Lead]:
        observed, actions, first = self._check_steps(obs, prev_action, is_first)
        if has_time and not first.dim():
            raise ValueError("The inputs have no time axis; pass (B, T, ...), or use `step`.")
        steps = Steps(observed, actions, self._codes(actions, first), first)
        return fold(steps, first.shape[:-1]) if has_time else steps, tuple(first.shape)

    def _steps_of(self, batch: Batch) -> Steps:
        """Of a batch that `read` has given."""
        obs, first = self.obs_space.flatten(batch["obs"]), batch["is_first"]
        actions = self.action_space.flatten(batch["prev_action"])
        return fold(Steps(obs, actions, self._codes(actions, first), first), first.shape[:-1])

    def _fresh(self, inner: State) -> State:
        """`inner`, with nothing held."""
        if self.steering is None:
            return inner
        return Steered(inner, self.steering.blank(features_of(inner), self.action_dim, self.data))

    def _apart(self, state: State) -> tuple[State, Held | None]:
        if isinstance(state, Steered) != (self.steering is not None):
            raise TypeError(
                f"This model does not go on from a {type(state).__name__}. Pass what `step` "
                "returned, or a trajectory's `last`."
            )
        return state if self.steering else (state, None)

    def _steer(self, steps: Steps, state: State, lead: Lead) -> tuple[Steps, State, Held | None]:
        """The steps as the dynamics read them, the family's state before, and what each holds."""
        inner = before = None
        if state is not None:
            common_lead({"the batch": lead, "`state`": lead_of(state)})
            inner, before = self._apart(fold(state, lead))
        if self.steering is None:
            return steps, inner, None
        before = before or self.steering.blank(steps.codes[:, 0], self.action_dim, self.data)
        codes, held = self.steering.observe(
            steps.checked, steps.codes, steps.first, before, self.data
        )
        return steps._replace(codes=codes), inner, held

    def _steer_plan(self, codes: Tensor, held: Held | None) -> tuple[Tensor, Held | None]:
        if self.steering is None or held is None:
            return codes, None
        return self.steering.imagine(codes, held, self.data)

    def _plan(
        self, state: State, actions: Any, axes: int
    ) -> tuple[State, Tensor, Held | None, Lead]:
        """Rows of states, and of `actions` with so many more `axes`: candidates, if 2, and time."""
        leaves, found = self.action_space.tensors(actions, self.placement[0])
        lead = lead_of(state)
        if len(found) != len(lead) + axes or found[:-axes] != lead or not found[-1]:
            raise ValueError(
                f"`actions` must have the leading dimensions of the state, {lead}, and then at "
                f"least one step; got {found}. Start from `out.last`, not `out.states`."
            )
        (inner, held), codes = self._apart(fold(state, lead)), fold(self._codes(leaves), lead)
        return (
            inner,
            *self._steer_plan(codes, held if axes == 1 else expand(held, 1, found[-2])),
            lead,
        )

    def _objective_losses(
        self, batch: Batch, out: Losses, generator: torch.Generator | None
    ) -> dict[str, Tensor]:
        if not hasattr(self, "objectives"):
            return {}
        found, lead = out.details, batch["is_first"].shape
        features = found.get("learnt", out.features)
        embed = found.get("embed", out.features)
        sides = (found.get("prior"), found.get("posterior"))
        context = Context(batch, embed, found.get("states"), features, *sides, generator)
        losses = losses_of(self.objectives, context)
        for name, loss in losses.items():
            check_loss(name, loss, lead)
            losses[name] = upcast(loss.where(context.seen, 0) if loss.dim() else loss)
        return losses


def _with(inner: State, held: Held | None) -> State:
    return inner if held is None else Steered(inner, held)
