"""What the families share that predict the next observation itself, from the last few."""

from collections.abc import Collection
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from typing_extensions import Self, Unpack

from worldnets._base.settings import Settings, by_size
from worldnets._base.states import expand, fold, stack, unfold
from worldnets.core.family import Family
from worldnets.core.model import Draw, Trajectory
from worldnets.core.parts import Parts, Steps, take_parts
from worldnets.functional import upcast
from worldnets.layers.base import Carry
from worldnets.observations.raw import RawFeatures
from worldnets.spaces.batch import Batch
from worldnets.spaces.schema import Checked
from worldnets.training.standardizer import Standardizer

_PIXEL_WEIGHT = 20  # most of a frame never changes, so its root mean square is small


class Recent(NamedTuple):
    """The features of the last K steps, newest last, and the codes that led to them."""

    history: Tensor  # (*B, K, F)
    codes: Tensor  # (*B, K, A)
    carry: Carry = ()

    @property
    def features(self) -> Tensor:
        return self.history[..., -1, :]


class Mover(NamedTuple):
    """Adds a change in z-scores to vectors, which go no further beyond the bounds than they are."""

    drift: Tensor
    unit: Tensor
    low: Tensor
    high: Tensor

    def __call__(self, vectors: Tensor, change: Tensor) -> Tensor:
        moved = torch.addcmul(vectors + self.drift, self.unit, change)
        return moved.clamp(self.low.minimum(vectors), self.high.maximum(vectors)).to(vectors.dtype)


class Direct(Family, abstract=True):
    """Its features are `RawFeatures`, and then the conditions. A subclass writes `_next`,
    or the whole of `_imagine`.

    Before an episode's start, the history repeats its first step.

    Attributes:
        scale, change_scale: The statistics of the keys that are no cameras, and of their change.
    """

    reconstructs = True
    config: Any
    _sizes: dict[str, dict[str, Any]]
    _training_settings = ("tiny",)

    def __init__(
        self,
        obs_space: object,
        action_space: object,
        config: Settings,
        has_cameras: bool,
        **parts: Unpack[Parts],
    ) -> None:
        super().__init__(obs_space, action_space, **parts)
        if self._predicted_encoders:
            raise ValueError(
                f"{type(self).__name__} predicts observations themselves, so it has no encoders "
                f"but for its conditions; got one for {list(self._predicted_encoders)}."
            )
        self.config, self.raw = config, RawFeatures(self.predicted, has_cameras)
        self.feature_dim = self.raw.width + self._condition_dim
        self.scale = Standardizer(self.raw.vector_dim, of=self.raw.others)
        self.change_scale = Standardizer(self.raw.vector_dim, of=self.raw.others)

    @classmethod
    def create(
        cls,
        obs_space: object,
        action_space: object,
        size: str = "tiny",
        *,
        reward: bool = True,
        continuation: bool = True,
        **changes: Any,
    ) -> Self:
        """From a size and changes to its config."""
        parts, build = take_parts(changes), cast(Any, cls)
        fields = (
            by_size(cls._sizes, size) | changes | {"reward": reward, "continuation": continuation}
        )
        return build(obs_space, action_space, build._config_class(**fields), **parts)

    def _next(self, state: Recent, code: Tensor, draw: Draw, heads: bool) -> Trajectory:
        """One step, with no time axis. Its `last` is the state after it."""
        raise NotImplementedError

    def _initial(self, *lead: int) -> Recent:
        (device, dtype), size = self.placement, self.config.history
        widths = self.feature_dim, self.code_dim
        history, codes = (torch.zeros(*lead, size, n, device=device, dtype=dtype) for n in widths)
        return Recent(history, codes)

    def _observe(self, steps: Steps, state: Recent | None, draw: Draw) -> Trajectory:
        features = self._features(steps)
        return Trajectory(features, self._last(steps, features, state))

    def _last(self, steps: Steps, features: Tensor, state: Recent | None) -> Recent:
        """The state after these steps."""
        length = steps.first.shape[1]
        state = state or self._start(features[:, 0], steps.codes[:, 0])
        for t in range(max(length - self.config.history, 0), length):
            state = self._push(state, features[:, t], steps.codes[:, t], steps.first[:, t])
        return state

    def _imagine(self, state: Recent, codes: Tensor, draw: Draw, heads: bool = True) -> Trajectory:
        steps = []
        for code in codes.unbind(1):
            step = self._next(state, code, draw, heads)
            state = step.last
            steps.append(step._replace(last=None))
        return stack(steps, 1)._replace(last=state)

    def _search(self, state: Recent, codes: Tensor, heads: bool, draw: Draw) -> Trajectory:
        lead = codes.shape[0], codes.shape[1]
        starts, codes = fold((expand(state, 1, lead[1]), codes), lead)
        return unfold(self._imagine(starts, codes, draw, heads)._replace(last=None), lead)

    def _features(self, steps: Steps) -> Tensor:
        """`(N, T, F)`."""
        parts = self.raw.encode(steps.obs, self.placement[1]).values()
        return torch.cat((*parts, steps.codes[..., self.code_dim - self._condition_dim :]), -1)

    def _padding(self, features: Tensor, code: Tensor) -> tuple[Tensor, Tensor]:
        """What stands for the steps before these."""
        return features, torch.zeros_like(code)

    def _start(self, features: Tensor, code: Tensor) -> Recent:
        """A state that knows nothing of the steps before these."""
        history, codes = expand(self._padding(features, code), 1, self.config.history)
        return Recent(history, codes, self._initial(features.shape[0]).carry)

    def _push(
        self, state: Recent, features: Tensor, code: Tensor, first: Tensor | None = None
    ) -> Recent:
        """The state after one more step."""
        history, codes = state.history[:, 1:], state.codes[:, 1:]
        if first is not None:
            blank, no_action = self._padding(features, code)
            history = torch.where(first[:, None, None], blank[:, None], history)
            codes = torch.where(first[:, None, None], no_action[:, None], codes)
            code = torch.where(first[:, None], no_action, code)
        history = torch.cat((history, features[:, None].to(history.dtype)), 1)
        return Recent(history, torch.cat((codes, code[:, None].to(codes.dtype)), 1), state.carry)

    def _follows(self, steps: Steps, batch: Batch) -> Tensor:
        """`(N, T - 1)`: where the next observation is real, and follows from this one."""
        missing = batch.get("obs_missing", torch.zeros_like(steps.first)).bool()
        return ~((steps.first | missing)[:, 1:] | missing[:, :-1])

    def _note_vectors(self, features: Tensor, follows: Tensor) -> None:
        """Update the statistics of the keys that are no cameras."""
        if self.raw.vector_dim:
            vectors = features[..., self.raw.vectors]
            self.scale.update(vectors[:, 1:], follows)
            self.change_scale.update(vectors.diff(dim=1), follows)

    def _vector_inputs(self, state: Recent, code: Tensor) -> Tensor:
        """Z-scores of the keys that are no cameras and of their last change, and `code`."""
        now, before = (
            state.history[:, t, self.raw.vectors].detach()
            for t in (-1, -min(2, self.config.history))
        )
        scores = torch.cat((self.scale(now), self.change_scale(now - before)), -1)
        return torch.cat((scores.clamp(-10, 10), code), -1)

    def _vector_error(self, guess: Tensor, truth: Tensor, key: str) -> Tensor:
        """`(*B)`: a key's mean absolute error, in units of its change in a step."""
        error = upcast(guess[..., self.raw.places[key]] - truth[..., self.raw.places[key]])
        return (error / self.change_scale.deviation[self.raw.among_vectors(key)]).abs().mean(-1)

    def _mover(self) -> Mover:
        """Vectors stay within ten deviations of the data."""
        mean, reach, change = self.scale.mean, 10 * self.scale.deviation, self.change_scale
        return Mover(change.mean, change.deviation, mean - reach, mean + reach)

    def decode(self, features: Tensor) -> Any:
        return self.obs_space.unflatten(self.decode_keys(features, self.raw.places))

    def decode_keys(self, features: Tensor, keys: Collection[str]) -> dict[str, Any]:
        return self.raw.predict(features, keys)

    def latent(self, features: Tensor) -> Tensor:
        return features[..., : self.raw.width]

    def _encode_goal(self, goal: Checked) -> dict[str, Tensor]:
        return self.raw.encode(goal.leaves, self.placement[1])

    def goal_cost(self, features: Tensor, goal: dict[str, Tensor]) -> Tensor:
        """The sum of each key's distance: in z-scores, or for a camera that of its pixels."""
        costs = []
        for key, target in goal.items():
            offset = upcast(features[..., self.raw.places[key]] - target)
            if key in self.raw.cameras:
                offset = offset * (_PIXEL_WEIGHT / offset.shape[-1] ** 0.5)
            else:
                offset = offset / self.change_scale.deviation[self.raw.among_vectors(key)]
            costs.append(torch.linalg.vector_norm(offset, dim=-1))
        return torch.stack(torch.broadcast_tensors(*costs)).sum(0)

    @property
    def has_reward(self) -> bool:
        return self.config.reward

    @property
    def _scalars(self) -> list[str]:
        return ["reward"] * self.config.reward + ["is_terminal"] * self.config.continuation
