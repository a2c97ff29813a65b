"""Dynamics that denoise each frame's latents in a few steps, trained by shortcut forcing."""

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from worldnets._tensors import noise_like
from worldnets.dreamer4.backbone import Backbone, Slots, check_latents, plain
from worldnets.dynamics.actions import action_schema, action_width, encode_leaves
from worldnets.functional import upcast
from worldnets.layers.base import Carry, Composite, as_size, placement
from worldnets.layers.linear import Linear
from worldnets.layers.space_time import SpaceTimeTransformer
from worldnets.spaces.values import as_tensor, common_lead


class ShortcutDynamics(Composite):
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
        width, backbone: Of the `SpaceTimeTransformer`.
    """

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
        **backbone: Unpack[Backbone],
    ) -> None:
        super().__init__()
        if as_size(max_steps, "max_steps", 2).bit_count() != 1 or not 0 <= context_noise <= 1:
            raise ValueError(
                "`max_steps` must be a power of 2, and `context_noise` from 0 to 1; got "
                f"{max_steps} and {context_noise}."
            )
        self.action_space = action_schema(action_space)
        self.latent_shape = as_size(latents, "latents"), as_size(latent_dim, "latent_dim")
        self.max_steps, self.context_noise = int(max_steps), float(context_noise)
        width, registers = as_size(width, "width"), as_size(registers, "registers", 0)
        self.widen = Linear(latent_dim, width)
        self.action = Linear(action_width(self.action_space), width)
        self.signals = nn.Embedding(max_steps, width // 2)
        self.steps = nn.Embedding(self.max_steps.bit_length(), width // 2)
        self.slots = Slots(latents + 2 + registers, width)
        self.transformer = SpaceTimeTransformer(width, **backbone)
        self.narrow = Linear(width, latent_dim, scale=0.1)
        if not any(self.transformer.windows):
            raise ValueError("No layer attends over time: `layers` must be at least `time_every`.")
        sizes = plain(latents=latents, latent_dim=latent_dim, width=width, registers=registers)
        sampler = {"max_steps": self.max_steps, "context_noise": self.context_noise}
        self.arguments = {**sizes, **sampler, **self.transformer._keywords}

    def forward(
        self,
        latents: Tensor,
        prev_action: object,
        is_first: object,
        *,
        context: int = 0,
        shortcut_share: float = 1.0,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """The loss `(*B, T)` on `latents` `(*B, T, latents, latent_dim)`, which are held fixed.

        Each frame draws its own step, signal level and noise. `sample=False` takes the smallest
        step, a signal level of 0.5 and a noise of 0. The defaults are the paper's; on a small
        budget, these two help:

        Args:
            context: So many first frames get the light noise of sampling's past, and a loss of 0.
            shortcut_share: The chance that a sequence draws its steps. Others take the smallest.
        """
        clean, codes, reset = self._read(latents, prev_action, is_first)
        if not 0 <= context < reset.shape[-1] or not 0 <= shortcut_share <= 1:
            raise ValueError(
                f"`context` must be from 0 to {reset.shape[-1] - 1}, to leave a frame to learn "
                f"from, and `shortcut_share` from 0 to 1; got {context} and {shortcut_share}."
            )
        smallest = clean.new_full(reset.shape, 1 / self.max_steps)
        if sample:
            noise = noise_like(torch.randn, clean, generator)
            picks = noise_like(torch.rand, clean.new_empty(3, *reset.shape), generator)
            step = 0.5 ** (picks[0] * self.steps.num_embeddings).floor()
            step = torch.where(picks[2, ..., :1] < shortcut_share, step, smallest)
            signal = (picks[1] / step).floor() * step
        else:
            noise, signal, step = torch.zeros_like(clean), torch.full_like(smallest, 0.5), smallest
        is_past = torch.arange(reset.shape[-1], device=reset.device) < context
        signal, step = signal.masked_fill(is_past, self._past_signal), smallest.where(is_past, step)
        return self._loss(clean, noise, signal, step, codes, reset).masked_fill(is_past, 0)

    @property
    def _past_signal(self) -> float:
        """Past frames get light noise, so that the model does not trust its own small errors."""
        return 1 - max(round(self.context_noise * self.max_steps), 1) / self.max_steps

    def _loss(
        self,
        clean: Tensor,
        noise: Tensor,
        signal: Tensor,
        step: Tensor,
        codes: Tensor,
        reset: Tensor,
    ) -> Tensor:
        """At the smallest step the target is z. At a larger one, two half steps give it."""

        def velocity(x: Tensor, signal: Tensor, step: Tensor) -> Tensor:
            return (self._denoise(x, signal, step, codes, reset)[0] - x) / _spread(1 - signal)

        noisy, smallest = noise.lerp(clean, _spread(signal)), step * self.max_steps == 1
        with torch.no_grad():
            half, moved = torch.where(smallest, step, step / 2), torch.where(smallest, 0, step / 2)
            first = velocity(noisy, signal, half)
            second = velocity(noisy + first * _spread(moved), signal + moved, half)
            # As a target for z, this scales the velocity's squared error by (1 - signal)^2.
            shortcut = noisy + _spread(1 - signal) * (first + second) / 2
        guess, _ = self._denoise(noisy, signal, step, codes, reset)
        error = guess - torch.where(_spread(smallest), clean, shortcut)
        return (0.9 * signal + 0.1) * error.square().mean((-2, -1))

    @torch.no_grad()
    def observe(
        self,
        latents: Tensor,
        prev_action: object,
        is_first: object,
        carry: Carry | None = None,
        *,
        generator: torch.Generator | None = None,
    ) -> Carry:
        """The cache after these frames `(*B, T, ...)`, to `imagine` from or to go on from."""
        return self._remember(*self._read(latents, prev_action, is_first), carry, generator)

    @torch.no_grad()
    def imagine(
        self,
        carry: Carry,
        actions: object,
        steps: int = 4,
        *,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, Carry]:
        """Draw the latents `(*B, H, ...)` after each of `actions`, and give the cache after them.

        Each frame takes `steps` from pure noise, a power of 2 up to `max_steps`.
        """
        if self.max_steps % as_size(steps, "steps"):
            raise ValueError(f"`steps` must divide max_steps={self.max_steps}, got {steps}.")
        codes, frames = self._encode(actions, None), []
        lead, found = tuple(carry[0].shape[:-4]), tuple(codes.shape[:-1])
        if not found or not found[-1] or found[:-1] != lead:
            raise ValueError(
                f"`actions` must have the leading dimensions of the carry, {lead}, "
                f"and then at least one step; got {found}."
            )
        for code in codes.split(1, -2):
            step = torch.full_like(upcast(code[..., 0]), 1 / steps)
            reset = torch.zeros_like(step, dtype=torch.bool)
            x = noise_like(torch.randn, step.new_empty(*step.shape, *self.latent_shape), generator)
            for done in range(steps):
                guess, _ = self._denoise(x, done * step, step, code, reset, carry)
                x = x + (guess - x) / (steps - done)
            frames.append(x)
            carry = self._remember(x, code, reset, carry, generator)
        return torch.cat(frames, -3), carry

    def _remember(
        self,
        clean: Tensor,
        codes: Tensor,
        reset: Tensor,
        carry: Carry | None,
        generator: torch.Generator | None,
    ) -> Carry:
        step = torch.full_like(clean[..., 0, 0], 1 / self.max_steps)
        signal = torch.full_like(step, self._past_signal)
        noisy = noise_like(torch.randn, clean, generator).lerp(clean, _spread(signal))
        return self._denoise(noisy, signal, step, codes, reset, carry)[1]

    def _denoise(
        self,
        noisy: Tensor,
        signal: Tensor,
        step: Tensor,
        codes: Tensor,
        reset: Tensor,
        carry: Carry | None = None,
    ) -> tuple[Tensor, Carry]:
        """The network: its guess at z, and the cache with these frames added."""
        level, halvings = (x.round().long() for x in (signal * self.max_steps, -step.log2()))
        when = torch.cat((self.signals(level), self.steps(halvings)), -1)
        given = torch.stack((self.action(codes), when), -2)
        tokens = torch.cat((self.widen(noisy.to(codes.dtype)), given), -2)
        x, carry = self.transformer(self.slots(tokens), reset, carry)
        return upcast(self.narrow(x[..., : self.latent_shape[0], :])), carry

    def _read(
        self, latents: Tensor, prev_action: object, is_first: object
    ) -> tuple[Tensor, Tensor, Tensor]:
        check_latents(self, latents, self.latent_shape)
        reset = as_tensor(is_first, latents.device, "is_first").bool()
        leads = {
            "is_first": tuple(reset.shape),
            "prev_action": self.action_space.tensors(prev_action)[1],
        }
        common_lead({"`latents`": tuple(latents.shape[:-2]), **leads})
        return upcast(latents.detach()), self._encode(prev_action, reset[..., None]), reset

    def _encode(self, actions: object, reset: Tensor | None) -> Tensor:
        device, dtype = placement(self)
        leaves, _ = self.action_space.tensors(actions, device)
        return encode_leaves(self.action_space, leaves, dtype, True, reset)

    def _example_inputs(self) -> tuple[object, ...]:
        latents = self._zeros((1, *self.latent_shape))
        return latents, self.action_space.example(1, 1, device=latents.device), latents[..., 0, 0]


def _spread(x: Tensor) -> Tensor:
    """One value per frame, for all of its latents."""
    return x[..., None, None]
