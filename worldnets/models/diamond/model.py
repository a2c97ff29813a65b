"""A denoiser for each camera, the judge, and an MLP for any other keys."""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import Unpack

from worldnets._base.states import at_time
from worldnets._base.tensors import constant
from worldnets.core.direct import Direct, Recent
from worldnets.core.model import Draw, Trajectory
from worldnets.core.parts import Losses, Parts, Steps, require_transitions
from worldnets.distributions import Bernoulli, Categorical, TwoHot
from worldnets.functional import upcast
from worldnets.layers.base import Carry, by_key, learns
from worldnets.layers.mlp import MLP
from worldnets.models.diamond.config import SIZES, Config
from worldnets.models.diamond.denoiser import Denoiser
from worldnets.models.diamond.judge import Judge
from worldnets.observations.actions import action_specs
from worldnets.observations.keys import is_unit_range
from worldnets.spaces import Discrete
from worldnets.spaces.batch import Batch
from worldnets.training.recipe import Recipe


class Diamond(Direct):
    """With `sample=False` the sampler starts from zeros. A state's carry is the judge's memory.

    Before an episode's start, frames are grey, and each discrete action is its first choice.

    >>> from worldnets.spaces import Image, Vector
    >>> model = Diamond.create(Image((24, 32, 3)), Vector(2, low=-1, high=1))
    >>> list(model(model.example_batch(2, 4)).losses)
    ['obs', 'reward', 'continue']
    """

    config: Config
    _config_class, _sizes = Config, SIZES
    _unused_in_acting = "denoisers", "change", "objectives"

    def __init__(
        self,
        obs_space: object,
        action_space: object,
        config: Config | None = None,
        **parts: Unpack[Parts],
    ) -> None:
        super().__init__(obs_space, action_space, config := config or Config(), True, **parts)
        raw, codes, cameras = self.raw, self.code_dim, self.raw.cameras.items()
        self.change = self.judge = None
        self.denoisers = by_key(
            {key: Denoiser(x.channels, codes, config, is_unit_range(x)) for key, x in cameras}
        )
        if raw.others:
            read, hidden = codes + 2 * raw.vector_dim, [config.width] * 2
            self.change = MLP(read, raw.vector_dim, hidden, activation=nn.SiLU)
        if config.reward or config.continuation:
            self.judge = Judge(raw.cameras, codes, raw.vector_dim, config)
        heads = ["reward"] * config.reward + ["continue"] * config.continuation
        names = [*map(self.obs_space.label, raw.places), *heads]
        self._finish(self.feature_dim, dict.fromkeys(names, 1.0))

    def _initial(self, *lead: int) -> Recent:
        state = super()._initial(*lead)
        memory = (state.codes.new_zeros(*lead, self.config.memory) for _ in range(2))
        return state if self.judge is None else state._replace(carry=tuple(memory))

    def _padding(self, features: Tensor, code: Tensor) -> tuple[Tensor, Tensor]:
        firsts: list[float] = []
        for spec in action_specs(self.action_space).values():
            count = math.prod(spec.shape)
            sizes = spec.n * (count // len(spec.n)) if isinstance(spec, Discrete) else ()
            firsts += [float(i == 0) for n in sizes for i in range(n)] or [0.0] * spec.width
        blank = constant((*firsts, *[0.0] * (self.code_dim - self.action_dim)), code.dtype, code)
        is_pixel = torch.arange(self.feature_dim, device=code.device) < self.raw.vectors.start
        return features.masked_fill(is_pixel, 0), blank.expand_as(code)

    def _observe(self, steps: Steps, state: Recent | None, draw: Draw) -> Trajectory:
        features = self._features(steps)
        last = self._last(steps, features, state)
        if self.judge is None:
            return Trajectory(features, last)
        return Trajectory(features, last._replace(carry=self._judged(steps, features, state)[2]))

    def _judged(
        self, steps: Steps, features: Tensor, state: Recent | None
    ) -> tuple[Tensor, Tensor, Carry]:
        """Of the transition to each step. Without a `state`, there is none to the first."""
        first = steps.first if state else F.pad(steps.first[:, 1:], (1, 0), value=True)
        state = state or self._start(features[:, 0], steps.codes[:, 0])
        return self._judge(state, features, steps.codes, first)

    def _judge(
        self, state: Recent, features: Tensor, codes: Tensor, first: Tensor
    ) -> tuple[Tensor, Tensor, Carry]:
        before = torch.cat((state.history[:, -1:], features[:, :-1]), 1)
        frame = self.raw.frame
        pairs = [torch.cat((frame(before, k), frame(features, k)), -3) for k in self.raw.cameras]
        vectors = self.scale(features[..., self.raw.vectors]).clamp(-10, 10)
        return self.get_submodule("judge")(pairs, vectors, codes, first, state.carry)

    def _others_after(self, state: Recent, code: Tensor) -> Tensor:
        """The next features of all that is no camera."""
        vectors = state.features[:, self.raw.vectors]
        if self.change is not None:
            move = self._mover()
            vectors = move(vectors, self.change(self._vector_inputs(state, code)))
        return torch.cat((vectors, state.features[:, self.raw.width :]), -1)

    def _pasts(
        self, state: Recent, code: Tensor
    ) -> list[tuple[Denoiser, str, tuple[Tensor, Tensor]]]:
        """Each camera's denoiser and key, with its past frames and the actions after them."""
        actions = torch.cat((state.codes[:, 1:], code[:, None]), 1)
        denoisers = (x for x in self.denoisers if isinstance(x, Denoiser))
        pairs = zip(denoisers, self.raw.cameras, strict=True)
        return [(x, key, (self.raw.frame(state.history, key), actions)) for x, key in pairs]

    def _next(self, state: Recent, code: Tensor, draw: Draw, heads: bool) -> Trajectory:
        frames = [denoiser.sample(*past, draw) for denoiser, _, past in self._pasts(state, code)]
        features = self.raw.join(frames, self._others_after(state, code))
        after, reward, alive = self._push(state, features, code), None, None
        if heads and self.judge is not None:
            goes_on = torch.zeros_like(code[:, :1], dtype=torch.bool)
            rewards, ends, carry = self._judge(state, features[:, None], code[:, None], goes_on)
            after, rewards = after._replace(carry=carry), upcast(rewards[:, 0])
            if self.config.reward and self.config.bins:
                reward = TwoHot(rewards, "symlog").mean
            elif self.config.reward:
                reward = rewards.softmax(-1)[:, 2] - rewards.softmax(-1)[:, 0]
            alive = upcast(ends[:, 0]).softmax(-1)[:, 0] if self.config.continuation else None
        return Trajectory(features, after, reward, alive)

    def _losses(self, steps: Steps, batch: Batch, state: Recent | None, draw: Draw) -> Losses:
        """Each key's `(N, targets)`, of the window's last steps, and the judge's `(N, T - 1)`."""
        require_transitions(steps.first)
        truth = self._features(steps)
        follows = self._follows(steps, batch)
        length = steps.first.shape[1]
        if self.change is not None and learns(self.change):
            self._note_vectors(truth, follows)
        context = max(length - self.config.targets, 1)
        now = self._last(at_time(steps, slice(context)), truth[:, :context], state)
        errors: dict[str, list[Tensor]] = {key: [] for key in self.raw.places}
        guesses = []
        for t in range(context, length):
            code, first, real, frames = steps.codes[:, t], steps.first[:, t], truth[:, t], []
            for denoiser, key, past in self._pasts(now, code):
                error, frame = denoiser.loss(self.raw.frame(real, key), *past, draw)
                errors[key].append(error)
                frames.append(frame)
            guesses.append(guess := self.raw.join(frames, self._others_after(now, code)))
            for key in self.raw.others:
                errors[key].append(self._vector_error(guess, real, key))
            now = self._push(now, torch.where(first[:, None], real, guess.detach()), code, first)
        counts = follows[:, context - 1 :]
        label = self.obs_space.label
        losses = {label(key): torch.stack(x, 1).where(counts, 0) for key, x in errors.items()}
        learnt = torch.cat((truth[:, :context], torch.stack(guesses, 1)), 1)
        last = self._last(steps, truth, state)
        if self.judge is not None:
            if "obs_missing" in batch:  # the judge sees the frame before, in place of a placeholder
                truth = torch.where(batch["obs_missing"].bool()[..., None], truth.roll(1, 1), truth)
            rewards, ends, carry = self._judged(steps, truth, state)
            judged = self._judge_losses(upcast(rewards), upcast(ends), batch)
            losses |= {name: x.where(~steps.first, 0)[:, 1:] for name, x in judged.items()}
            last = last._replace(carry=carry)
        return Losses(losses, {}, last, truth, {"learnt": learnt})

    def _judge_losses(self, rewards: Tensor, ends: Tensor, batch: Batch) -> dict[str, Tensor]:
        losses = {}
        if self.config.reward and self.config.bins:
            losses["reward"] = TwoHot(rewards, "symlog").loss(batch["reward"])
        elif self.config.reward:
            losses["reward"] = Categorical(rewards).loss(batch["reward"].sign().long() + 1)
        if self.config.continuation:
            goes_on = Bernoulli(ends[..., 0] - ends[..., 1])
            losses["continue"] = goes_on.loss(~batch["is_terminal"].bool())
        return losses

    @property
    def recipe(self) -> Recipe:
        if self.config.tiny:
            return Recipe(
                optimizer="muon", lr=1.5e-3, warmup=20, batch_size=12, length=3, updates=4000
            )
        length = 19 if self.judge else self.config.history + self.config.targets
        rule = Recipe(lr=1e-4, weight_decay=0.01, clip=1, schedule="constant")
        return replace(rule, batch_size=32, length=length, updates=400_000)

    @property
    def search(self) -> dict[str, Any]:
        return super().search | {"candidates": 32, "elites": 4, "iterations": 2}
