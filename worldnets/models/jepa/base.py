"""What LeWM and DINO-WM share: a predictor over the last few embeddings, and its rollouts."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from worldnets._base.states import select
from worldnets.core.family import Family
from worldnets.core.model import Draw, Trajectory
from worldnets.core.parts import Steps, require_transitions
from worldnets.functional import upcast
from worldnets.layers.base import evaluating, learns
from worldnets.models.jepa.config import Shared
from worldnets.objectives.own import Objective
from worldnets.observations.actions import Clip
from worldnets.observations.decoder import MultiDecoder
from worldnets.spaces.batch import Batch
from worldnets.spaces.schema import Checked
from worldnets.training.standardizer import Standardizer


class History(NamedTuple):
    """The last K embeddings, newest last. Those from before the episode's start are 0."""

    embeddings: Tensor  # (*B, K, F)
    codes: Tensor  # (*B, K, A): of the action that led to each
    filled: Tensor  # (*B): how many are of this episode

    @property
    def features(self) -> Tensor:
        return self.embeddings[..., -1, :]


class JEPA(Family, abstract=True):
    """A subclass has `_encode` and `predict`, and calls `_finish` once it knows its features.

    Observing and imagining always run as in eval mode: without dropout or batch statistics.
    """

    config: Shared
    decoder: MultiDecoder | None

    _training_settings = ("tiny",)

    def _finish(self, feature_dim: int, weights: dict[str, float], **objectives: Objective) -> None:
        self.action_scale = self.decoder = None
        if self.config.normalize_actions:
            self.action_scale = Standardizer(self.action_dim, of=self.action_space)
        if self.config.decoder:
            sizes: Any = {"depth": 4, "kernel": 3, "units": 64} if self.config.tiny else {}
            sizes["encode_only"], weights["decoder"] = self.conditions, 1.0
            self.decoder = MultiDecoder.from_space(self.obs_space, feature_dim, **sizes)
        super()._finish(feature_dim, weights)

    def encode(self, obs: object) -> Tensor:
        """Raw `(*B, ...)` to embeddings `(*B, F)`."""
        return self._encode(self.obs_space.tensors(obs, self.placement[0]))

    def _encode(self, obs: Checked) -> Tensor:
        raise NotImplementedError

    def predict(self, embeddings: Tensor, codes: Tensor) -> Tensor:
        """From `(N, K, F)` and the actions that *leave* them, each one's next, causally."""
        raise NotImplementedError

    @property
    def _action_reader(self) -> nn.Module:
        """The part that reads the actions, with which their statistics are frozen."""
        raise NotImplementedError

    @property
    def _clip(self) -> Clip:
        return "none"

    def _initial(self, *lead: int) -> History:
        (device, dtype), size = self.placement, self.config.history
        embeddings, codes = (
            torch.zeros(*lead, size, width, device=device, dtype=dtype)
            for width in (self.feature_dim, self.code_dim)
        )
        return History(embeddings, codes, torch.zeros(lead, device=device, dtype=torch.int64))

    def _observe(self, steps: Steps, state: History | None, draw: Draw) -> Trajectory:
        with evaluating(self):
            embeddings = self._encode(steps.checked)
        return Trajectory(embeddings, self._after(state, embeddings, steps.codes, steps.first))

    def _imagine(self, state: History, codes: Tensor, draw: Draw) -> Trajectory:
        size, goes_on, results = self.config.history, torch.zeros_like(codes[:, :1, 0]).bool(), []
        rows, slots = (torch.arange(n, device=codes.device) for n in (codes.shape[0], size))
        with evaluating(self):
            for code in codes.split(1, 1):
                # A history that is not yet full takes the first positions.
                count = state.filled.clamp(min=1)
                order = rows[:, None], (slots - count[:, None]) % size
                leaving = self._scaled(torch.cat((state.codes[:, 1:], code), 1))
                results.append(
                    self.predict(state.embeddings[order], leaving[order])[rows, count - 1]
                )
                state = self._after(state, results[-1][:, None], code, goes_on)
        return Trajectory(torch.stack(results, 1), state)

    def decode(self, features: Tensor) -> Any:
        return None if self.decoder is None else self.decoder.predict(features)

    def read(self, batch: Batch, *scalars: str) -> Batch:
        """A real step of the window stands in for each placeholder, so that no statistic moves."""
        entries: Any = super().read(batch, *scalars)
        if "obs_missing" in entries and entries["obs_missing"].dim() == 2:
            is_real = ~entries["obs_missing"].bool()
            rows, steps = (torch.arange(n, device=is_real.device) for n in is_real.shape)
            source = steps.where(is_real, is_real.byte().argmax(1, keepdim=True))
            for name in entries.keys() & {"obs", "precomputed"}:
                entries[name] = select(entries[name], rows[:, None], source)
        return entries

    def _scaled(self, codes: Tensor) -> Tensor:
        if self.action_scale is None:
            return codes
        action, steering = codes.tensor_split([self.action_dim], -1)
        return torch.cat((self.action_scale(action), steering), -1)

    def _after(
        self, state: History | None, embeddings: Tensor, codes: Tensor, first: Tensor
    ) -> History:
        """The history after these `(*B, T)` steps."""
        state, size = state or self._initial(first.shape[0]), self.config.history
        since = (first.flip(-1).cumsum(-1) == 0).sum(-1)  # the steps after the last start
        count = (since + torch.where(first.any(-1), 1, state.filled)).clamp(max=size)
        is_kept = (torch.arange(size, device=count.device) >= size - count[..., None])[..., None]
        embeddings, codes = (
            torch.cat((old, new.to(old.dtype)), 1)[:, -size:].where(is_kept, 0)
            for old, new in ((state.embeddings, embeddings), (state.codes, codes))
        )
        return History(embeddings, codes, count)

    def _prediction_loss(
        self, steps: Steps, batch: Batch, embeddings: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each next embedding's error `(N, T - 1)`, teacher-forced, and its prediction.

        A window longer than the history is cut into pieces. After an episode's end, the rest of a
        piece has a loss of 0.
        """
        require_transitions(first := steps.first)
        if self.action_scale is not None and learns(self._action_reader):
            self.action_scale.update(steps.codes[..., : self.action_dim], ~first)
        length = first.shape[1] - 1
        size = min(self.config.history, length)
        pieces = -(-length // size)

        def in_pieces(x: Tensor) -> Tensor:
            return rearrange(F.pad(x, (0, 0, 0, -length % size)), "n (p k) d -> (n p) k d", k=size)

        def whole(x: Tensor) -> Tensor:
            return rearrange(x, "(n p) k d -> n (p k) d", p=pieces)[:, :length]

        inputs = embeddings[:, :-1], self._scaled(steps.codes[:, 1:])
        predicted = whole(self.predict(*map(in_pieces, inputs)))
        is_void = whole(in_pieces(first[:, 1:, None].long()).cumsum(1))[..., 0] > 0
        errors = (upcast(predicted) - upcast(targets[:, 1:])).square().mean(-1)
        return errors.masked_fill(is_void | is_jump(batch), 0), predicted

    def _decoder_losses(self, steps: Steps, embeddings: Tensor) -> dict[str, Tensor]:
        """The error for each value, on a few windows' first frames: it only gives pictures."""
        if self.decoder is None:
            return {}
        truth, features = select((steps.obs, embeddings.detach()), slice(16), 0)
        decoded = self.decode_keys(features, truth).items()
        losses = [x.loss(truth[key]).mean() / truth[key][0].numel() for key, x in decoded]
        return {"decoder": torch.stack(losses).sum()}


def is_jump(batch: Batch) -> Tensor:
    """`(B, T - 1)`: where the next observation does not follow from this one."""
    first = batch["is_first"]
    missing = batch.get("obs_missing", torch.zeros_like(first)).bool()
    return (first | missing)[:, 1:] | missing[:, :-1]
