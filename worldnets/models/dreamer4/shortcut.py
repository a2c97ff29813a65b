"""Dynamics that denoise each frame's latents in a few steps, trained by shortcut forcing."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from worldnets._base.states import add_time_axis, select
from worldnets._base.tensors import noise_like
from worldnets.core.saveable import Description, Saveable
from worldnets.functional import upcast
from worldnets.layers.base import Carry, as_size, placement
from worldnets.layers.linear import Linear
from worldnets.layers.reach import TrainedLength
from worldnets.layers.space_time import SpaceTimeTransformer
from worldnets.models.dreamer4.backbone import Backbone, Slots, check_latents, plain
from worldnets.observations.actions import (
    Clip,
    action_schema,
    action_width,
    encode_leaves,
    with_old_clipping,
)
from worldnets.spaces.values import as_tensor, common_lead


class Frames(NamedTuple):
    """What the network reads of each frame, `(*B, T, ...)`."""

    latents: Tensor
    codes: Tensor  # of the action that led to it
    reset: Tensor


class Noisy(NamedTuple):
    """`Frames` on their way from noise, with the share of signal and the sampler's next step."""

    latents: Tensor
    codes: Tensor
    reset: Tensor
    signal: Tensor
    step: Tensor


class ShortcutDynamics(Saveable):
    """Dreamer 4's dynamics, for any action space, on a tokenizer's latents z.

    From x = signal * z + (1 - signal) * noise, the network predicts z. It is also told the size of
    the step that the sampler will take. A frame's tokens are x, the action that led to it, the
    signal level with the step, and registers.

    Args:
        action_space: As `WorldModel` takes it.
        latents, latent_dim: The tokenizer's `latent_shape`.
        registers: Spare tokens of each frame.
        max_steps: A power of 2, from 2. The smallest step is its inverse.
        context_noise: The share of noise in past frames while sampling, rounded to a trained level.
        context_scale: From 0 to 1, a factor on that noise.
        clip_unbounded: As for `RSSM`.
        width, backbone: Of the `SpaceTimeTransformer`.
    """

    _editable = "context_noise", "context_scale"
    _training_settings = *_editable, "clip_unbounded"
    context_scale = 1.0

    def __init__(
        self,
        action_space: object,
        latents: int = 16,
        latent_dim: int = 16,
        *,
        width: int = 256,
        registers: int = 4,
        max_steps: int = 8,
        context_noise: float = 0.1,
        context_scale: float = 1.0,
        clip_unbounded: bool = False,
        **backbone: Unpack[Backbone],
    ) -> None:
        super().__init__()
        if as_size(max_steps, "max_steps", 2).bit_count() != 1 or not 0 <= context_noise <= 1:
            raise ValueError(
                "`max_steps` must be a power of 2, and `context_noise` from 0 to 1; got "
                f"{max_steps} and {context_noise}."
            )
        if not 0 <= context_scale <= 1:
            raise ValueError(f"`context_scale` must be from 0 to 1, got {context_scale}.")
        self.action_space = action_schema(action_space)
        self.latent_shape = as_size(latents, "latents"), as_size(latent_dim, "latent_dim")
        self.max_steps, self.context_noise = int(max_steps), float(context_noise)
        self.context_scale = float(context_scale)
        width, registers = as_size(width, "width"), as_size(registers, "registers", 0)
        self.widen = Linear(latent_dim, width)
        self.action = Linear(action_width(self.action_space), width)
        self.signals = nn.Embedding(max_steps, width // 2)
        self.steps = nn.Embedding(self.max_steps.bit_length(), width // 2)
        self.slots = Slots(latents + 2 + registers, width)
        self.transformer = SpaceTimeTransformer(width, **backbone)
        self.narrow = Linear(width, latent_dim, scale=0.1)
        self.trained_length = TrainedLength()
        if not any(self.transformer.windows):
            raise ValueError("No layer attends over time: `layers` must be at least `time_every`.")
        sizes = plain(latents=latents, latent_dim=latent_dim, width=width, registers=registers)
        sampler = {"max_steps": self.max_steps, "context_noise": self.context_noise}
        self.arguments = {
            **sizes,
            **sampler,
            "context_scale": self.context_scale,
            "clip_unbounded": clip_unbounded,
            **self.transformer._keywords,
        }

    @classmethod
    def upgraded(cls, description: Description) -> Description:
        config = {"context_scale": 1.0} | description["config"]
        return with_old_clipping(description | {"config": config})

    def adopt(self, description: Description) -> None:
        self.arguments["clip_unbounded"] = description["config"]["clip_unbounded"]
        self.context_scale = description["config"]["context_scale"]

    def forward(
        self,
        latents: Tensor,
        prev_action: object,
        is_first: object,
        *,
        context: int = 0,
        shortcut_share: float = 0.25,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """The loss `(*B, T)` on `latents` `(*B, T, latents, latent_dim)`, which are held fixed.

        Every frame is denoised from the lightly noised past that sampling would give it.
        `sample=False` takes the smallest step, a signal level of 0 and a noise of 0.

        Args:
            context: So many first frames have a loss of 0.
            shortcut_share: The fraction of frames that learn a larger step from two half steps.
                The others take the smallest, whose target is the true latents.
        """
        frames = self.read(latents, prev_action, is_first)
        length = frames.reset.shape[-1]
        if not 0 <= context < length or not 0 <= shortcut_share <= 1:
            raise ValueError(
                f"`context` must be from 0 to {length - 1}, to leave a frame to learn "
                f"from, and `shortcut_share` from 0 to 1; got {context} and {shortcut_share}."
            )
        losses, _, _ = self.learn(frames, shortcut_share, sample, generator)
        return losses.masked_fill(torch.arange(length, device=losses.device) < context, 0)

    def learn(
        self,
        frames: Frames,
        share: float,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, Tensor, Carry]:
        """Each frame's loss, summary and cache, `(*B, T, ...)`."""
        past = self._lightly_noised(frames, sample, generator)
        noisy, rows = (
            self._noised(frames, share, generator) if sample else (self._blank(frames), None)
        )
        guess, summary, caches = self._denoise_after(past, noisy)
        target = frames.latents
        if rows is not None and len(rows):
            ends = self._two_halves(*_apart(noisy, caches, rows))[:, 0]
            target = target.flatten(0, -3).index_copy(0, rows, ends).view_as(target)
        losses = (guess - target).square().mean((-2, -1))
        return self.trained_length.note(losses, frames.reset.shape[-1], self), summary, caches

    def fill(self, frames: Frames, missing: Tensor) -> Frames:
        """`frames`, with the network's guess in place of the latents under `missing` `(*B, T)`."""
        guess, _, _ = self._denoise_after(self._lightly_noised(frames, False), self._blank(frames))
        return frames._replace(latents=torch.where(_spread(missing), guess, frames.latents))

    def _blank(self, frames: Frames) -> Noisy:
        """Frames without signal or noise, for which the network guesses the mean."""
        zero = torch.zeros_like(frames.latents[..., 0, 0])
        return Noisy(torch.zeros_like(frames.latents), *frames[1:], zero, zero + 1 / self.max_steps)

    def _lightly_noised(
        self, frames: Frames, sample: bool, generator: torch.Generator | None = None
    ) -> Noisy:
        """Light noise on the past makes the model doubt its own errors."""
        blank = self._blank(frames)
        signal = 1 - max(round(self.context_noise * self.max_steps), 1) * blank.step
        noise = noise_like(torch.randn, frames.latents, generator) if sample else blank.latents
        latents = (self.context_scale * noise).lerp(frames.latents, _spread(signal))
        return blank._replace(latents=latents, signal=signal)

    def _noised(
        self, frames: Frames, share: float, generator: torch.Generator | None
    ) -> tuple[Noisy, Tensor]:
        """Frames to learn from, and the flat indices of those with more than the smallest step."""
        step = torch.full_like(frames.latents[..., 0, 0], 1 / self.max_steps).flatten()
        order, size, level = noise_like(torch.rand, step.expand(3, -1), generator)
        rows = order.argsort()[: round(share * len(step))]
        step[rows] = 0.5 ** (size[rows] * math.log2(self.max_steps)).floor()
        # Half of the frames are pure noise, where all must come from the past and the action.
        signal = ((2 * level - 1).clamp(min=0) / step).floor() * step
        signal, step = signal.view(frames.reset.shape), step.view(frames.reset.shape)
        noise = noise_like(torch.randn, frames.latents, generator)
        return Noisy(noise.lerp(frames.latents, _spread(signal)), *frames[1:], signal, step), rows

    @torch.no_grad()
    def _two_halves(self, noisy: Noisy, carry: Carry) -> Tensor:
        """The z toward which one whole step must head, to land where two half steps do."""
        landed = self._move(self._move(noisy._replace(step=noisy.step / 2), carry), carry)
        return noisy.latents.lerp(landed.latents, _spread((1 - noisy.signal) / noisy.step))

    def _move(self, noisy: Noisy, carry: Carry) -> Noisy:
        """One step of sampling."""
        guess, _, _ = self._denoise(noisy, carry)
        latents = noisy.latents.lerp(guess, _spread(noisy.step / (1 - noisy.signal)))
        return noisy._replace(latents=latents, signal=noisy.signal + noisy.step)

    @torch.no_grad()
    def observe(
        self,
        latents: Tensor,
        prev_action: object,
        is_first: object,
        carry: Carry | None = None,
        *,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> Carry:
        """The cache after these frames `(*B, T, ...)`, to `imagine` from or to go on from."""
        frames = self.read(latents, prev_action, is_first)
        return self.remember(frames, carry, sample, generator)[1]

    @torch.no_grad()
    def imagine(
        self,
        carry: Carry,
        actions: object,
        steps: int = 4,
        *,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, Carry]:
        """Draw the latents `(*B, H, ...)` after each of `actions`, and give the cache after them.

        Each frame takes `steps` from pure noise, a power of 2 up to `max_steps`. With
        `sample=False` it is the network's first guess, the mean given the past.
        """
        codes = self._encode(actions, None)
        lead, found = tuple(carry[0].shape[:-4]), tuple(codes.shape[:-1])
        if not found or not found[-1] or found[:-1] != lead:
            raise ValueError(
                f"`actions` must have the leading dimensions of the carry, {lead}, "
                f"and then at least one step; got {found}."
            )
        latents, _, carry = self.predict(carry, codes, steps, sample, generator)
        return latents, carry

    def predict(
        self,
        carry: Carry,
        codes: Tensor,
        steps: int,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, Tensor, Carry]:
        """`imagine` on action codes, with gradients, and with each frame's summary."""
        if self.max_steps % as_size(steps, "steps"):
            raise ValueError(f"`steps` must divide max_steps={self.max_steps}, got {steps}.")
        latents, summaries = [], []
        for code in codes.split(1, -2):
            zero = torch.zeros_like(upcast(code[..., 0]))
            frame = Frames(zero.new_zeros(*zero.shape, *self.latent_shape), code, zero.bool())
            noisy = self._blank(frame)
            if sample:
                noise = noise_like(torch.randn, frame.latents, generator)
                noisy = noisy._replace(latents=noise, step=zero + 1 / steps)
                for _ in range(steps):
                    noisy = self._move(noisy, carry)
            frame = frame._replace(
                latents=noisy.latents if sample else self._denoise(noisy, carry)[0]
            )
            summary, carry = self.remember(frame, carry, sample, generator)
            latents.append(frame.latents)
            summaries.append(summary)
        return torch.cat(latents, -3), torch.cat(summaries, -2), carry

    def remember(
        self,
        frames: Frames,
        carry: Carry | None,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, Carry]:
        """Each frame's summary, and the cache after the last."""
        return self._denoise(self._lightly_noised(frames, sample, generator), carry)[1:]

    def _denoise_after(self, past: Noisy, noisy: Noisy) -> tuple[Tensor, Tensor, Carry]:
        """In one pass: the guess for each noisy frame, and the past's summaries and caches."""
        time = past.reset.dim() - 1
        both = Noisy(*(torch.cat(pair, time) for pair in zip(past, noisy, strict=True)))
        guess, summary, caches = self._denoise(both, None, paired=True)
        length = past.reset.shape[-1]
        return guess[..., length:, :, :], summary[..., :length, :], caches

    def _denoise(
        self, noisy: Noisy, carry: Carry | None, paired: bool = False
    ) -> tuple[Tensor, Tensor, Carry]:
        """The network: its guess at z, the action token's output as a summary, and the cache."""
        level, halvings = (
            x.round().long() for x in (noisy.signal * self.max_steps, -noisy.step.log2())
        )
        when = torch.cat((self.signals(level), self.steps(halvings)), -1)
        given = torch.stack((self.action(noisy.codes), when), -2)
        tokens = torch.cat((self.widen(noisy.latents.to(noisy.codes.dtype)), given), -2)
        x, carry = self.transformer(
            self.slots(tokens),
            noisy.reset,
            carry,
            every_step=paired,
            paired=paired,
            trained=self.trained_length(),
        )
        count = self.latent_shape[0]
        return upcast(self.narrow(x[..., :count, :])), x[..., count, :], carry

    def read(self, latents: Tensor, prev_action: object, is_first: object) -> Frames:
        """The inputs, checked and coded."""
        check_latents(self, latents, self.latent_shape)
        reset = as_tensor(is_first, latents.device, "is_first").bool()
        leads = {
            "is_first": tuple(reset.shape),
            "prev_action": self.action_space.tensors(prev_action)[1],
        }
        common_lead({"`latents`": tuple(latents.shape[:-2]), **leads})
        return Frames(upcast(latents.detach()), self._encode(prev_action, reset), reset)

    def _encode(self, actions: object, reset: Tensor | None) -> Tensor:
        device, dtype = placement(self)
        leaves, _ = self.action_space.tensors(actions, device)
        return encode_leaves(self.action_space, leaves, dtype, self.clip, reset)

    @property
    def clip(self) -> Clip:
        """Which action codes are clipped."""
        return "all" if self.arguments["clip_unbounded"] else "bounded"

    def _example_inputs(self) -> tuple[object, ...]:
        latents = self._zeros((1, *self.latent_shape))
        return latents, self.action_space.example(1, 1, device=latents.device), latents[..., 0, 0]


def _apart(noisy: Noisy, caches: Carry, rows: Tensor) -> tuple[Noisy, Carry]:
    """The frames at flat indices as sequences `(N, 1)`, each with the cache of the frame before."""
    *lead, time = torch.unravel_index(rows, noisy.reset.shape)
    chosen = select(noisy, *lead, time)
    chosen = chosen._replace(reset=chosen.reset | (time == 0))
    return add_time_axis(chosen), tuple(x.detach()[(*lead, time - 1)] for x in caches)


def _spread(x: Tensor) -> Tensor:
    """One value per frame, for all of its latents."""
    return x[..., None, None]
