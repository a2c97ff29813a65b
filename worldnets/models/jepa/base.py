"""What LeWM and DINO-WM share: a predictor over the last few embeddings, and its rollouts."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import Unpack

from worldnets.functional import upcast
from worldnets.layers.base import evaluating, learns
from worldnets.model import Draw, Model, Trajectory
from worldnets.models.jepa.config import Shared
from worldnets.observations.actions import encode_leaves
from worldnets.observations.decoder import MultiDecoder
from worldnets.spaces.batch import Batch
from worldnets.states import fold, lead_of, select, unfold
from worldnets.training.standardizer import Standardizer


class History(NamedTuple):
    """The last K embeddings, newest last. Those from before the episode's start are 0."""

    embeddings: Tensor  # (*B, K, F)
    codes: Tensor  # (*B, K, A): of the action that led to each
    filled: Tensor  # (*B): how many are of this episode

    @property
    def features(self) -> Tensor:
        return self.embeddings[..., -1, :]


class JEPA(Model, abstract=True):
    """A subclass has `encode` and `predict`, and calls `_finish` once it knows its features.

    Observing and imagining always run as in eval mode: without dropout or batch statistics.
    """

    config: Shared
    decoder: MultiDecoder | None

    def _finish(self, feature_dim: int, loss_weights: dict[str, float]) -> None:
        self.feature_dim, self.loss_weights = feature_dim, loss_weights
        self.action_scale = Standardizer(self.action_dim) if self.config.normalize_actions else None
        self.decoder = None
        if self.config.decoder:
            sizes: Any = {"depth": 4, "kernel": 3, "units": 64} if self.config.tiny else {}
            self.decoder = MultiDecoder.from_space(self.obs_space, feature_dim, **sizes)
            self.loss_weights["decoder"] = 1.0

    def encode(self, obs: object) -> Tensor:
        """Raw `(*B, ...)` to embeddings `(*B, F)`."""
        raise NotImplementedError

    def predict(self, embeddings: Tensor, codes: Tensor) -> Tensor:
        """From `(N, K, F)` and the actions that *leave* them, each one's next, causally."""
        raise NotImplementedError

    @property
    def action_reader(self) -> nn.Module:
        """The part that reads the actions, with which their statistics are frozen."""
        raise NotImplementedError

    def encode_actions(self, actions: object, is_first: Tensor | None = None) -> Tensor:
        """Codes before normalisation. None is clipped."""
        device, dtype = self.placement
        leaves, _ = self.action_space.tensors(actions, device)
        return encode_leaves(self.action_space, leaves, dtype, "none", is_first)

    def initial(self, *lead: int) -> History:
        (device, dtype), size = self.placement, self.config.history
        embeddings, codes = (
            torch.zeros(*lead, size, width, device=device, dtype=dtype)
            for width in (self.feature_dim, self.action_dim)
        )
        return History(embeddings, codes, torch.zeros(lead, device=device, dtype=torch.int64))

    def observe(
        self,
        obs: object,
        prev_action: object,
        is_first: object,
        state: History | None = None,
        **draw: Unpack[Draw],
    ) -> Trajectory:
        (obs, actions, first), _ = self.read_steps(obs, prev_action, is_first)
        with evaluating(self):
            embeddings = self.encode(obs)
        return Trajectory(
            embeddings, self._after(state, embeddings, self.encode_actions(actions, first), first)
        )

    def imagine(self, state: History, actions: object, **draw: Unpack[Draw]) -> Trajectory:
        lead, size, results = lead_of(state), self.config.history, []
        state, codes = fold((state, self.read_plan(state, actions)), lead)
        rows, slots = (
            torch.arange(len(codes), device=codes.device),
            torch.arange(size, device=codes.device),
        )
        with evaluating(self):
            for code in codes.split(1, 1):
                # A history that is not yet full takes the first positions.
                count = state.filled.clamp(min=1)
                order = rows[:, None], (slots - count[:, None]) % size
                leaving = self._scaled(torch.cat((state.codes[:, 1:], code), 1))
                results.append(
                    self.predict(state.embeddings[order], leaving[order])[rows, count - 1]
                )
                state = self._after(
                    state, results[-1][:, None], code, torch.zeros_like(code[..., 0]).bool()
                )
        return unfold(Trajectory(torch.stack(results, 1), state), lead)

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
        return codes if self.action_scale is None else self.action_scale(codes)

    def _after(
        self, state: History | None, embeddings: Tensor, codes: Tensor, first: Tensor
    ) -> History:
        """The history after these `(*B, T)` steps."""
        state, size = (
            self.initial(*first.shape[:-1]) if state is None else state,
            self.config.history,
        )
        since = (first.flip(-1).cumsum(-1) == 0).sum(-1)  # the steps after the last start
        count = (since + torch.where(first.any(-1), 1, state.filled)).clamp(max=size)
        is_kept = (torch.arange(size, device=count.device) >= size - count[..., None])[..., None]
        pairs = (state.embeddings, embeddings), (state.codes, codes)
        kept = (
            torch.cat((old, new.to(old.dtype)), -2)[..., -size:, :].where(is_kept, 0)
            for old, new in pairs
        )
        return History(next(kept), next(kept), count)

    def _prediction_loss(
        self, batch: Batch, embeddings: Tensor, targets: Tensor
    ) -> tuple[Tensor, History]:
        """`(B, T - 1)`: the error of each next embedding, teacher-forced; and the last state.

        A window longer than the history is cut into pieces. After an episode's end, the rest of a
        piece has a loss of 0.
        """
        first, size = batch["is_first"], self.config.history
        if first.dim() != 2 or first.shape[1] < 2:
            raise ValueError(
                f"The model learns from windows (B, T) of T >= 2, got {tuple(first.shape)}."
            )
        codes, steps = self.encode_actions(batch["prev_action"], first), first.shape[1] - 1
        if self.action_scale is not None and learns(self.action_reader):
            self.action_scale.update(codes, ~first)
        size = min(size, steps)
        pieces = -(-steps // size)

        def in_pieces(x: Tensor) -> Tensor:
            return F.pad(x, (0, 0, 0, -steps % size)).unflatten(1, (pieces, size)).flatten(0, 1)

        def whole(x: Tensor) -> Tensor:
            return x.unflatten(0, (first.shape[0], pieces)).flatten(1, 2)[:, :steps]

        predicted = whole(
            self.predict(in_pieces(embeddings[:, :-1]), in_pieces(self._scaled(codes[:, 1:])))
        )
        is_void = whole(in_pieces(first[:, 1:, None].long()).cumsum(1))[..., 0] > 0
        errors = (upcast(predicted) - upcast(targets[:, 1:])).square().mean(-1)
        return errors.masked_fill(is_void | is_jump(batch), 0), self._after(
            None, embeddings, codes, first
        )

    def _decoder_losses(self, obs: object, embeddings: Tensor) -> dict[str, Tensor]:
        """The error for each value, on a few windows' first frames: it only gives pictures."""
        if self.decoder is None:
            return {}
        obs, features = select((obs, embeddings.detach()), slice(16), 0)
        truth, decoded = self.obs_space.flatten(obs), self.obs_space.flatten(self.decode(features))
        losses = [decoded[key].loss(x).mean() / x[0].numel() for key, x in truth.items()]
        return {"decoder": torch.stack(losses).sum()}


def is_jump(batch: Batch) -> Tensor:
    """`(B, T - 1)`: where the next observation does not follow from this one."""
    first = batch["is_first"]
    missing = batch.get("obs_missing", torch.zeros_like(first)).bool()
    return (first | missing)[:, 1:] | missing[:, :-1]
