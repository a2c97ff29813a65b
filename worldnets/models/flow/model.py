"""A model that carries each camera's pixels forward, and learns only what moves."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from worldnets._base.states import at_time, stack
from worldnets._base.tensors import noise_like
from worldnets.core.direct import Direct, Recent
from worldnets.core.model import Draw, Trajectory
from worldnets.core.parts import Losses, Parts, Steps, require_transitions
from worldnets.functional import upcast
from worldnets.layers.base import Carry, by_key, learns
from worldnets.layers.heads import ScalarHead
from worldnets.layers.mlp import MLP
from worldnets.layers.shift import random_shift
from worldnets.models.flow.config import SIZES, Config
from worldnets.models.flow.keypoints import Keypoints
from worldnets.models.flow.painter import Painter
from worldnets.spaces.batch import Batch
from worldnets.spaces.specs import Image, Spec
from worldnets.training.recipe import Recipe

_UNSHIFTED = 0.4  # of the windows, so that a camera which never moves is learnt precisely


class Flow(Direct):
    """It is deterministic, and trains on its own rollouts.

    A state's carry is the last real step, and for each camera the flow back to it.

    >>> from worldnets.spaces import Image, Vector
    >>> model = Flow.create(Image((24, 32, 3)), Vector(2, low=-1, high=1))
    >>> list(model(model.example_batch(2, 4)).losses)
    ['obs', 'keypoints', 'reward', 'continue']
    """

    config: Config
    _config_class, _sizes = Config, SIZES
    _unused_in_acting = "painters", "embed", "change", "reward", "continuation", "objectives"

    def __init__(
        self,
        obs_space: object,
        action_space: object,
        config: Config | None = None,
        **parts: Unpack[Parts],
    ) -> None:
        super().__init__(obs_space, action_space, config := config or Config(), True, **parts)
        raw, width = self.raw, config.width
        read, seen = 2 * (raw.vector_dim + self.code_dim), config.channels[0] * len(raw.cameras)
        self.painters = by_key(
            {key: Painter(spec, read, config) for key, spec in raw.cameras.items()}
        )
        self.embed = MLP(read, None, [width, width], activation=nn.SiLU) if raw.cameras else None
        self.change = None
        if raw.others:
            self.change = MLP(read + seen, raw.vector_dim, [2 * width] * 2, activation=nn.SiLU)
        sizes: Any = {"input_dim": read + seen, "units": width, "layers": 2}
        self.reward = (
            ScalarHead(output="symlog_two_hot", bins=63, **sizes) if config.reward else None
        )
        self.continuation = ScalarHead(output="bernoulli", **sizes) if config.continuation else None
        # A frame's mean squared error is small, and must not be drowned in the U-Net.
        weights = {
            self.obs_space.label(key): 100.0 if key in raw.cameras else 1.0 for key in raw.places
        }
        weights |= {"keypoints": 0.1} if raw.cameras else {}
        weights |= {"reward": 0.1} if config.reward else {}
        self._finish(self.feature_dim, weights | ({"continue": 0.1} if config.continuation else {}))

    def _initial(self, *lead: int) -> Recent:
        state = super()._initial(*lead)
        return state._replace(carry=self._anchored(state.features.clone()))

    def _last(self, steps: Steps, features: Tensor, state: Recent | None) -> Recent:
        return super()._last(steps, features, state)._replace(carry=self._anchored(features[:, -1]))

    def _anchored(self, real: Tensor) -> Carry:
        cameras = self.raw.cameras.values()
        return real, *(real.new_zeros(*real.shape[:-1], 2, *x.size) for x in cameras)

    def _advance(self, state: Recent, code: Tensor) -> tuple[Recent, Tensor, list[Tensor]]:
        """The next state, what the heads read, and each camera's keypoints."""
        raw, (real, *origins), paintings = self.raw, state.carry, []
        inputs = self._vector_inputs(state, torch.cat((code, state.codes[:, -1]), -1))
        condition = None if self.embed is None else self.embed(inputs)
        for key, painter, origin in zip(raw.cameras, self.painters, origins, strict=True):
            frames = raw.frame(state.history, key), raw.frame(real, key)
            paintings.append(painter(*frames, origin, inputs, condition))
        read = torch.cat((inputs, *(x.summary for x in paintings)), -1)
        vectors, held = state.features[:, raw.vectors], state.features[:, raw.width :]
        if self.change is not None:  # its loss would drown the cameras', so it sends them none
            seen = (x.summary.detach() for x in paintings)
            move = self._mover()
            vectors = move(vectors, self.change(torch.cat((inputs, *seen), -1)))
        features = raw.join([x.frame for x in paintings], torch.cat((vectors, held), -1))
        after = self._push(state, features, code)
        carry = real, *(x.origin for x in paintings)
        return after._replace(carry=carry), read, [x.spots for x in paintings]

    def _next(self, state: Recent, code: Tensor, draw: Draw, heads: bool) -> Trajectory:
        state, read, _ = self._advance(state, code)
        reward, alive = (
            head.predict(read).mean if heads and head is not None else None
            for head in (self.reward, self.continuation)
        )
        return Trajectory(state.features, state, reward, alive)

    def _losses(self, steps: Steps, batch: Batch, state: Recent | None, draw: Draw) -> Losses:
        """`(N, T - K)`, of a rollout from the first K steps, until a new episode starts."""
        require_transitions(steps.first)
        seen, follows = self._features(steps), self._follows(steps, batch)
        truth = self._jittered(seen, draw) if self.training and draw.get("sample", True) else seen
        if self.change is not None and learns(self.change):
            self._note_vectors(truth, follows)
        context = min(self.config.history, steps.first.shape[1] - 1)
        now, results = self._last(at_time(steps, slice(context)), truth[:, :context], state), []
        for code in steps.codes[:, context:].unbind(1):
            now, read, spots = self._advance(now, code)
            results.append((now.features, read, spots))
        guess, read, spots = stack(results, 1)

        is_step = steps.first[:, context:].cumsum(1) == 0
        counts, losses, target = is_step & follows[:, context - 1 :], {}, truth[:, context:]
        for key, place in self.raw.places.items():
            if key in self.raw.cameras:
                error = upcast(guess[..., place] - target[..., place]).square().mean(-1)
            else:
                error = self._vector_error(guess, target, key)
            losses[self.obs_space.label(key)] = error.where(counts, 0)
        if self.raw.cameras:
            misplaced = self._keypoint_loss(spots, seen[:, context - 1 :].diff(dim=1))
            losses["keypoints"] = misplaced.where(counts, 0)
        if self.reward is not None:
            reward = batch["reward"][:, context:]
            losses["reward"] = self.reward.predict(read).loss(reward).where(is_step, 0)
        if self.continuation is not None:
            goes_on = ~batch["is_terminal"][:, context:].bool()
            losses["continue"] = self.continuation.predict(read).loss(goes_on).where(is_step, 0)
        details = {"learnt": torch.cat((truth[:, :context], guess), 1)}
        return Losses(losses, {}, self._last(steps, seen, state), seen, details)

    def _keypoint_loss(self, spots: list[Tensor], change: Tensor) -> Tensor:
        """On the cameras as they were, since a shift would blur where the actions point."""
        nets = (x for x in self.painters.modules() if isinstance(x, Keypoints))
        rows = zip(self.raw.cameras, nets, spots, strict=True)
        return torch.stack([net.loss(x, self.raw.frame(change, key)) for key, net, x in rows]).sum(
            0
        )

    def _jittered(self, features: Tensor, draw: Draw) -> Tensor:
        """Each window with its own contrast for each colour, and most with their cameras moved."""
        frames, generator = [], draw.get("generator")
        for key in self.raw.cameras:
            frame = self.raw.frame(features, key)
            gain = noise_like(torch.rand, frame[:, :1, :, :1, :1], generator)
            reach = round(self.config.shift * min(frame.shape[-2:]))
            shifted = random_shift(frame.flatten(1, 2), reach, generator).view(frame.shape)
            stays = noise_like(torch.rand, gain[:, :, :1], generator) < _UNSHIFTED
            frames.append(frame.where(stays, shifted) * (1 - 2 * self.config.jitter * gain))
        return self.raw.join(frames, features[..., self.raw.vectors.start :])

    @property
    def recipe(self) -> Recipe:
        if self.config.tiny:
            return Recipe(
                optimizer="muon", lr=8e-4, warmup=20, batch_size=4, length=10, updates=2200
            )
        return Recipe(
            optimizer="muon", lr=3e-4, warmup=200, batch_size=32, length=10, updates=100_000
        )

    @property
    def search(self) -> dict[str, Any]:
        return super().search | {"candidates": 48, "elites": 6, "iterations": 3}


def suits(specs: Sequence[Spec]) -> bool:
    """Whether any is a camera, and no small grid of symbols."""
    return any(isinstance(x, Image) and x.dtype != "bool" and min(x.size) >= 16 for x in specs)
