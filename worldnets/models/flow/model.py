"""A model that carries each camera's pixels forward, and learns only what moves."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from worldnets._base.states import at_time, stack
from worldnets._base.tensors import dropped, noise_like
from worldnets.core.direct import Direct, Recent
from worldnets.core.model import Draw, Trajectory
from worldnets.core.parts import Losses, Parts, Steps, require_transitions
from worldnets.functional import upcast
from worldnets.layers.base import Carry, by_key, learns
from worldnets.layers.heads import ScalarHead
from worldnets.layers.mlp import MLP
from worldnets.layers.shift import random_shift
from worldnets.models.flow.config import RECIPE, SIZES, TINY_RECIPE, Config
from worldnets.models.flow.painter import Drop, Painter
from worldnets.spaces.batch import Batch
from worldnets.spaces.specs import Image, Spec
from worldnets.training.recipe import Recipe

_UNSHIFTED = 0.4  # of the windows, so that a camera which never moves is learnt precisely


class Flow(Direct):
    """It is deterministic, and trains on its own rollouts.

    A state's carry is the last real step, and for each camera the flow back to it and a memory.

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
        painters = {key: Painter(spec, read, config) for key, spec in raw.cameras.items()}
        self.painters: Any = by_key(painters)
        self.embed = MLP(read, None, [width, width], activation=nn.SiLU) if raw.cameras else None
        widths = read + seen, raw.vector_dim, [2 * width] * 2
        self.change = MLP(*widths, activation=nn.SiLU) if raw.others else None
        sizes: Any = {"input_dim": read + seen, "units": width, "layers": 2, "bins": 63}
        self.reward = ScalarHead(output="symlog_two_hot", **sizes) if config.reward else None
        self.continuation = ScalarHead(output="bernoulli", **sizes) if config.continuation else None
        label = self.obs_space.label
        weights = {label(key): 10.0 if key in raw.cameras else 1.0 for key in raw.places}
        weights |= {"keypoints": 0.1} if raw.cameras else {}
        weights |= {"reward": 0.1} if config.reward else {}
        self._finish(self.feature_dim, weights | ({"continue": 0.1} if config.continuation else {}))

    def _initial(self, *lead: int) -> Recent:
        state = super()._initial(*lead)
        return state._replace(carry=self._anchored(state.features.clone()))

    def _last(self, steps: Steps, features: Tensor, state: Recent | None) -> Recent:
        return super()._last(steps, features, state)._replace(carry=self._anchored(features[:, -1]))

    def _anchored(self, real: Tensor) -> Carry:
        channels = self.config.channels
        shapes: list[tuple[int, ...]] = []
        for spec in self.raw.cameras.values():
            bottom = (-(-side // 2 ** len(channels)) for side in spec.size)
            shapes += (2, *spec.size), (channels[-1], *bottom)
        return real, *(real.new_zeros(*real.shape[:-1], *shape) for shape in shapes)

    def _advance(
        self, state: Recent, code: Tensor, drop: Drop = lambda x: x
    ) -> tuple[Recent, Tensor, list[Tensor]]:
        """The next state, what the heads read, and each camera's keypoints."""
        raw, (real, *kept), paintings = self.raw, state.carry, []
        inputs = self._vector_inputs(state, torch.cat((code, state.codes[:, -1]), -1))
        condition = None if self.embed is None else self.embed(drop(inputs))
        for i, (key, painter) in enumerate(zip(raw.cameras, self.painters, strict=True)):
            own = raw.frame(real, key), *kept[2 * i : 2 * i + 2]
            paintings.append(painter(raw.frame(state.history, key), own, inputs, condition, drop))
        read = torch.cat((inputs, *(x.summary for x in paintings)), -1)
        vectors, held = state.features[:, raw.vectors], state.features[:, raw.width :]
        if self.change is not None:  # its loss would drown the cameras', so it sends them none
            seen = torch.cat((inputs, *(x.summary.detach() for x in paintings)), -1)
            vectors = self._mover()(vectors, self.change(seen))
        features = raw.join([x.frame for x in paintings], torch.cat((vectors, held), -1))
        carry = real, *(x for each in paintings for x in (each.origin, each.memory))
        after = self._push(state._replace(carry=carry), features, code)
        return after, read, [x.spots for x in paintings]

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
        is_noisy, generator = self.training and draw.get("sample", True), draw.get("generator")
        truth = self._jittered(seen, generator) if is_noisy else seen
        drop = partial(dropped, share=self.config.dropout * is_noisy, generator=generator)
        if self.change is not None and learns(self.change):
            self._note_vectors(truth, follows)
        context = min(self.config.history, steps.first.shape[1] - 1)
        now, results = self._last(at_time(steps, slice(context)), truth[:, :context], state), []
        for code in steps.codes[:, context:].unbind(1):
            now, read, spots = self._advance(now, code, drop)
            results.append((now.features, read, spots))
        guess, read, spots = stack(results, 1)

        is_step = steps.first[:, context:].cumsum(1) == 0
        counts, losses, target = is_step & follows[:, context - 1 :], {}, truth[:, context:]
        for key, place in self.raw.places.items():
            if key in self.raw.cameras:
                error = upcast(guess[..., place] - target[..., place]).square().mean(-1)
                error = (error + 1e-5).sqrt()  # so that no hard window drowns the others
            else:
                error = self._vector_error(guess, target, key)
            losses[self.obs_space.label(key)] = error.where(counts, 0)
        change = seen[:, context - 1 :].diff(dim=1)  # a shift would blur where the actions point
        for key, painter, x in zip(self.raw.cameras, self.painters, spots, strict=True):
            misplaced = painter.keypoints.loss(x, self.raw.frame(change, key))
            losses["keypoints"] = misplaced.where(counts, 0) + losses.get("keypoints", 0)
        if self.reward is not None:
            reward = batch["reward"][:, context:]
            losses["reward"] = self.reward.predict(read).loss(reward).where(is_step, 0)
        if self.continuation is not None:
            goes_on = ~batch["is_terminal"][:, context:].bool()
            losses["continue"] = self.continuation.predict(read).loss(goes_on).where(is_step, 0)
        details = {"learnt": torch.cat((truth[:, :context], guess), 1)}
        return Losses(losses, {}, self._last(steps, seen, state), seen, details)

    def _jittered(self, features: Tensor, generator: torch.Generator | None) -> Tensor:
        """Each window with its own contrast for each colour, and most with their cameras moved."""
        frames = []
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
        return TINY_RECIPE if self.config.tiny else RECIPE

    @property
    def search(self) -> dict[str, Any]:
        return super().search | {"candidates": 48, "elites": 6, "iterations": 3}


def suits(specs: Sequence[Spec]) -> bool:
    """Whether any is a camera, and no small grid of symbols."""
    return any(isinstance(x, Image) and x.dtype != "bool" and min(x.size) >= 16 for x in specs)
