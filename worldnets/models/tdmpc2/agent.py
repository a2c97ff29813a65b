"""TD-MPC2's agent: Q heads, a policy prior, and planning with both."""

import copy
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from worldnets._base.tensors import noise_like
from worldnets.agents import Agent
from worldnets.core.model import Draw, Output
from worldnets.layers.base import evaluating, learns
from worldnets.layers.mlp import EnsembleMLP
from worldnets.models.tdmpc2.model import TDMPC2Model
from worldnets.models.tdmpc2.networks import initialize
from worldnets.models.tdmpc2.policy import PolicyPrior, Proposal
from worldnets.observations.actions import decode_actions
from worldnets.planning import MPPI
from worldnets.spaces.batch import Batch
from worldnets.spaces.values import as_tensor
from worldnets.training import Adam, Recipe, polyak_update
from worldnets.training.joined import joined
from worldnets.training.normalizers import percentile

_LOYALTY = 3e-3  # what a nat of the prior is worth to the search, in spreads of Q


class PlanningState(NamedTuple):
    """The model's features, and the plan `(*B, horizon, A)` that warms up the next search."""

    features: Tensor
    plan: Tensor | None


class TDMPC2(Agent):
    """The agent of TD-MPC2, around its model. You own the loop, as with `wn.Dreamer`.

    Args:
        model: From `wn.create_model("tdmpc2", ...)`. Its config sizes the agent and the search.
        plan: False acts through the policy prior alone.
        authors_planner: Search exactly as the authors do, without the two additions of `wn.MPPI`.
        entropy_weight: Of the policy's entropy bonus.
        value_weight: Of the Q heads' loss.

    Attributes:
        scale: The running spread of Q values, which the policy's loss divides by.
    """

    model: TDMPC2Model
    scale: Tensor
    _editable = "plan", "authors_planner", "entropy_weight", "value_weight"

    def __init__(
        self,
        model: TDMPC2Model,
        *,
        plan: bool = True,
        authors_planner: bool = False,
        entropy_weight: float = 1e-4,
        value_weight: float = 0.1,
    ) -> None:
        super().__init__(model)
        if not isinstance(model, TDMPC2Model) or model.reward is None:
            raise ValueError(
                "wn.TDMPC2 needs wn.create_model('tdmpc2', ...) with its reward head; got a "
                f"{type(model).__name__}. Any other model with rewards works in wn.Dreamer."
            )
        config, joint = model.config, model.input_dim + model.action_dim
        self.plan, self.authors_planner = plan, authors_planner
        self.entropy_weight, self.value_weight = entropy_weight, value_weight
        self.policy = PolicyPrior(model.input_dim, config.width, model.action_space)
        self.q = EnsembleMLP(
            joint,
            config.bins,
            [config.width] * 2,
            members=config.q_heads,
            layer_norm=True,
            dropout=[config.dropout, 0.0],
            activation=nn.Mish,
        )
        self.target_q = copy.deepcopy(self.q).requires_grad_(False).eval()
        self.register_buffer("scale", torch.ones(()))
        self._initialize()
        self.to(*model.placement)

    def forward(
        self, batch: Batch, *, sample: bool = True, generator: torch.Generator | None = None
    ) -> Output:
        """The model's losses, with "value" `(B, T - 1)` and "policy" `(B, T)`.

        The policy's loss trains only the policy, and the others all the rest. `sample=False` takes
        the policy's mode, and the first two Q heads for the random pair.
        """
        model = self.model
        draw: Draw = {"sample": sample, "generator": generator}
        seen = model(batch, **draw)
        encoded = torch.as_tensor(seen.features)
        reward = as_tensor(batch["reward"], encoded.device)
        ends = as_tensor(batch.get("is_terminal", torch.zeros_like(reward)), encoded.device)

        with torch.no_grad():
            future = self._pair(
                self.target_q, encoded[:, 1:], self._draw(encoded[:, 1:], draw).codes, draw
            ).amin(0)
            target = reward[:, 1:] + model.discount * torch.where(ends[:, 1:].bool(), 0, future)
            model.check_range(target, "A TD target")
        value_loss = seen.weights * model.scalar(self.q(seen.joints[..., : self.q.input_dim])).loss(
            target
        ).mean(0)

        features = torch.cat((encoded[:, :1], seen.predicted), 1).detach()
        codes, entropy, log_probs = self._draw(features, draw)
        q = self._pair(self.q, features, codes, draw).mean(0)
        gain = q / self._scale_after(q[:, 0]) + self.entropy_weight * entropy
        if self.policy.choices:
            gain = gain + (log_probs * self._best_rival(features, codes, draw)).sum(-1)
        weights = torch.cat((torch.ones_like(q[:, :1]), model.config.rho * seen.weights), 1)

        losses = seen.losses | {"value": value_loss, "policy": -weights * gain}
        loss = seen.loss + self.value_weight * value_loss.mean() + losses["policy"].mean()
        watched = {"loss": loss, **{f"loss/{name}": x for name, x in losses.items()}}
        watched |= {"entropy/policy": entropy, "value": q, "return_scale": self.scale}
        metrics = {name: x.detach().mean() for name, x in watched.items()}
        details = {"model": seen, "stored": {}, "td_target": target}
        return Output(loss, losses, metrics, seen.last, encoded, details)

    if TYPE_CHECKING:
        __call__ = forward

    def _draw(self, features: Tensor, draw: Draw) -> Proposal:
        return self.policy(*self.model.split(features), **draw)

    def _pair(self, q: EnsembleMLP, features: Tensor, codes: Tensor, draw: Draw) -> Tensor:
        """`(2, *B)`: the values of two random heads, whose weights take no gradient."""
        order = torch.arange(q.members, device=features.device, dtype=torch.float32)
        if draw.get("sample", True):
            order = noise_like(torch.rand, order, draw.get("generator"))
        return self.model.scalar(
            q(self.model.joint(features, codes), only=order.argsort()[:2], frozen=True)
        ).mean

    @torch.no_grad()
    def _best_rival(self, features: Tensor, codes: Tensor, draw: Draw) -> Tensor:
        """Q has no gradient between choices, so the policy imitates the best of a few."""
        rivals = self.policy.rivals(codes, **draw)
        values = self._pair(self.q, features.expand(len(rivals), *features.shape), rivals, draw)
        return rivals.take_along_dim(values.mean(0).argmax(0)[None, ..., None], 0)[0]

    def _scale_after(self, q: Tensor) -> Tensor:
        """The scale after a move toward the spread of `q`. Only training keeps the move."""
        is_training = learns(self.policy)
        ordered = (joined(q.detach()) if is_training else q.detach()).sort().values
        if not len(ordered):
            return self.scale
        spread = (percentile(ordered, 95) - percentile(ordered, 5)).clamp(min=1).to(self.scale)
        scale = torch.where(spread.isfinite(), self.scale.lerp(spread, 0.01), self.scale)
        if is_training:
            self.scale.copy_(scale)
        return scale

    @torch.no_grad()
    def act(
        self,
        obs: object,
        prev_action: object,
        is_first: object,
        state: PlanningState | None = None,
        **draw: Unpack[Draw],
    ) -> tuple[Any, PlanningState]:
        """Search, and act on an elite. Noise is added in training mode, unless `sample=False`."""
        model, plan = self.model, None
        now = model.step(obs, prev_action, is_first, **draw)
        if self.plan:
            planner = self.planner(draw.get("generator"))
            planner.explore = self.training and draw.get("sample", True)
            with evaluating(self.q):
                action, plan = planner(
                    now, state and state.plan, is_first, generator=draw.get("generator")
                )
            codes = model.encode_actions(action)
        else:
            codes = self._draw(now.features, draw).codes
        _, mask = model.split(now.features)
        if mask is not None or not self.plan:
            action = decode_actions(model.action_space, codes if mask is None else codes * mask)
        return action, PlanningState(now.features, plan)

    def planner(self, generator: torch.Generator | None = None) -> MPPI:
        """The search that `act` runs."""
        model, config, draw = self.model, self.model.config, Draw(generator=generator)
        return MPPI(
            model,
            horizon=config.horizon,
            candidates=config.candidates,
            elites=config.elites,
            iterations=config.iterations or (6 if model.action_dim < 20 else 8),
            proposals=config.proposals,
            actor=lambda z: decode_actions(model.action_space, self._draw(z, draw).codes),
            critic=lambda z: self._pair(self.q, z, self._draw(z, draw).codes, draw).mean(0),
            bonus=self._loyalty if self.policy.choices else None,
            hard_ends=True,
            published=self.authors_planner,
        )

    def _loyalty(self, features: Tensor, actions: object) -> Tensor:
        """Where choices are worth nearly the same, the prior decides, not model errors."""
        log_probs = self._draw(features, Draw(sample=False)).log_probs
        return _LOYALTY * self.scale * (log_probs * self.model.encode_actions(actions)).sum(-1)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._initialize()

    def _initialize(self) -> None:
        initialize(self.policy)
        initialize(self.q, zero_last=True)
        self.target_q.load_state_dict(self.q.state_dict())
        self.scale.fill_(1)

    def update_slow(self) -> None:
        polyak_update(self.q, self.target_q, self.model.config.slow_rate)

    def train(self, mode: bool = True) -> "TDMPC2":
        super().train(mode)
        self.target_q.eval()
        return self

    def make_optimizer(self, lr: float | None = None, recipe: Recipe | None = None) -> Adam:
        """The authors' two optimisers as one: a slower encoder, and a policy clipped apart."""
        recipe = recipe or self.recipe
        if recipe.optimizer != "adam":
            raise ValueError(f"TD-MPC2 trains with optimizer='adam', got {recipe.optimizer!r}.")
        lr, named = recipe.lr if lr is None else lr, dict(self.named_parameters())
        encoder, policy = (
            [named.pop(name) for name in list(named) if name.startswith(prefix)]
            for prefix in ("model.encoder.", "policy.")
        )
        groups: list[dict[str, Any]] = [
            {"params": [x for x in named.values() if x.requires_grad]},
            {"params": encoder, "lr": 0.3 * lr},
            {"params": policy, "eps": 1e-5, "clip_set": "policy"},
        ]
        return Adam(groups, lr, eps=recipe.eps, weight_decay=recipe.weight_decay, clip=recipe.clip)

    def _example_inputs(self) -> tuple[object, ...]:
        return (self.model.example_batch(1, self.model.config.horizon + 1),)
