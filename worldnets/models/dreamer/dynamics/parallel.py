"""Dynamics that train in parallel over time, on attention or on a linear recurrence."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from worldnets._base.private import has_hooks
from worldnets._base.states import stack
from worldnets.core.model import Draw
from worldnets.layers.attention import Attention
from worldnets.layers.base import Carry, Composite, as_size, required
from worldnets.layers.branches import Branches
from worldnets.layers.linear_recurrent import MinGRU, StateSpaceLayer
from worldnets.layers.mlp import DreamerMLP, Style
from worldnets.layers.norm import RMSNorm
from worldnets.layers.reach import TrainedLength
from worldnets.layers.transformer import TransformerBlock
from worldnets.models.dreamer.dynamics.latents import Latent
from worldnets.models.dreamer.dynamics.recurrent import RecurrentDynamics
from worldnets.models.dreamer.dynamics.rssm import Whole, like
from worldnets.models.dreamer.dynamics.state import CarriedState, RSSMState

_FADING = 1.4  # more forgets a cue within a window
_CUT_FADING = {False: 3.0, True: 6.0}  # by `retentive`; less drifts in a long episode
_LIMITED = Attention, TransformerBlock, StateSpaceLayer, MinGRU


class SequenceCore(Composite):
    """An MLP on [stoch, action], then sequence layers, then an RMSNorm, which gives deter.

    Args:
        stoch_dim, action_dim: The widths of the inputs.
        layers: `TransformerBlock`s with a window, `StateSpaceLayer`s, `MinGRU`s, or a mixture. One
            of your own needs their `input_dim`, `output_dim`, `initial` and `forward`.
        hidden: Of the MLP.
        style: Its `norm`, `activation` and `init`.

    Shape: `(*B, T, stoch_dim)` and `(*B, T, action_dim)` to `(*B, T, deter_dim)`, and a carry.
    """

    def __init__(
        self,
        stoch_dim: int,
        action_dim: int,
        layers: Sequence[nn.Module],
        hidden: int = 256,
        **style: Unpack[Style],
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self._carried = [len(required(layer, "layers", "initial")(0)) for layer in layers]
        if not self._carried or not all(self._carried):
            raise ValueError(
                "`layers` must hold at least one layer, and each must carry its past. Give "
                "attention a `window`."
            )
        self.stoch_dim, self.action_dim = stoch_dim, action_dim
        self.deter_dim = required(layers[-1], "layers", "output_dim")
        widths = stoch_dim + action_dim, required(layers[0], "layers", "input_dim")
        self.stem = DreamerMLP(*widths, [as_size(hidden, "hidden")], **style)
        cuts = [_CUT_FADING[x.retentive] for x in layers if isinstance(x, StateSpaceLayer)]
        self.norm = RMSNorm(self.deter_dim)
        self.trained_length = TrainedLength(_FADING, max(cuts)) if cuts else TrainedLength()
        # A key-value cache for every row would outweigh a replay's observations.
        self.stores_carry = not any(isinstance(part, Attention) for part in self.modules())

    def initial(self, *lead: int) -> Carry:
        """The layers' first carries, end to end."""
        return tuple(
            x for layer in self.layers for x in required(layer, "layers", "initial")(*lead)
        )

    def forward(
        self,
        stoch: Tensor,
        action: Tensor,
        is_first: Tensor | None = None,
        carry: Carry | None = None,
        *,
        every_step: bool = False,
    ) -> tuple[Tensor, Carry]:
        """The arguments after the first two are those of `Attention.forward`."""
        if carry is not None and len(carry) != sum(self._carried):
            raise ValueError(
                f"`carry` must be the {sum(self._carried)} tensors that this core gave, got "
                f"{len(carry)}. Go on from a state of the same model."
            )
        x = self.stem(torch.cat((stoch, action), -1))
        after: Carry = ()
        for layer, count in zip(self.layers, self._carried, strict=True):
            before = None if carry is None else carry[len(after) : len(after) + count]
            reach = (
                self.trained_length.for_recurrence
                if isinstance(layer, StateSpaceLayer)
                else self.trained_length
            )
            limit = {"trained": reach()} if isinstance(layer, _LIMITED) else {}
            x, own = layer(x, is_first, before, every_step=every_step, **limit)
            after += own
        return self.norm(x), after

    def branches(self, carry: Carry) -> Callable[[Tensor, Tensor], Tensor] | None:
        """The core's next steps on `(B, N, ...)`, if its layers can share a `carry` `(B, ...)`."""
        blocks = [x for x in self.layers if type(x) is TransformerBlock]
        is_usual = all(x.attention.soft_cap is None and not x.attention.plain for x in blocks)
        if len(blocks) < len(self.layers) or not is_usual or any(map(has_hooks, self.modules())):
            return None
        steps = [
            Branches(x, carry[3 * i : 3 * i + 3], self.trained_length())
            for i, x in enumerate(blocks)
        ]

        def advance(stoch: Tensor, action: Tensor) -> Tensor:
            x = self.stem(torch.cat((stoch, action), -1))
            for step in steps:
                x = step(x)
            return self.norm(x)

        return advance

    def _example_inputs(self) -> tuple[object, ...]:
        return self._zeros((1, self.stoch_dim)), self._zeros((1, self.action_dim))


class ParallelDynamics(RecurrentDynamics):
    """Latent dynamics whose training has no loop over time, as in STORM and R2I.

        stoch[t] ~ posterior(embed[t]), or in imagination prior(deter[t])
        deter = core(the stoch before each row, the action that led to it)

    The posterior reads the embedding alone, so all of the core's inputs are known beforehand.
    Acting and imagination go step by step, with the core's carry.

    Args:
        core: A `SequenceCore`, or a module with its `initial` and `forward`.
        latent: One with `posterior_reads_deter=False`.
        action_space, clipping: As for `RSSM`.
    """

    def __init__(
        self, core: nn.Module, latent: Latent, action_space: object, **clipping: bool
    ) -> None:
        super().__init__(core, latent, action_space, learn_initial=False, **clipping)
        if latent.posterior_reads_deter:
            raise ValueError(
                "A posterior that reads deter needs a loop over time; build the latent with "
                "posterior_reads_deter=False."
            )

    def _search(self, state: object, codes: Tensor, draw: Draw) -> RSSMState | None:
        """The states after `codes` `(N, candidates, H, A)`, if the core lets them share a past."""
        start, dtype = self._whole(state), codes.dtype
        if not self.fast or type(self.core) is not SequenceCore or start.stoch.dtype != dtype:
            return None
        if (advance := self.core.branches(start.carry)) is None:
            return None
        rows, candidates, horizon = codes.shape[:3]
        noise = self._noise(horizon, rows * candidates, **draw)
        stoch, states = start.stoch[:, None].expand(-1, candidates, -1), []
        for t, code in enumerate(codes.unbind(2)):
            deter = advance(stoch, code).to(dtype)
            draws = None if noise is None else noise[t].unflatten(0, (rows, candidates))
            stoch = self.latent.draw(self.latent.prior(deter), draws).to(dtype)
            states.append(RSSMState(deter, stoch))
        return stack(states, 2)

    def _advance(self, state: Whole, action: Tensor) -> CarriedState:
        before = self._whole(state).carry
        deter, carry = self.core(state.stoch[:, None], action[:, None], None, before)
        return CarriedState(like(state.deter, deter[:, 0], "The core"), state.stoch, carry)

    def _observe(
        self,
        state: Whole,
        initial: Whole,
        actions: Tensor,
        embeds: Tensor,
        resets: Tensor,
        noise: Tensor | None,
    ) -> tuple[RSSMState, Whole, Tensor]:
        posterior = self.latent.posterior(embeds[..., :0], embeds)
        stoch = self.latent.draw(posterior, None if noise is None else noise.transpose(0, 1))
        stoch = stoch.to(state.stoch.dtype)
        deter, carry = self._run_core(self._whole(state), stoch, actions, resets, False)
        deter = like(state.deter[:, None].expand(-1, stoch.shape[1], -1), deter, "The core")
        return RSSMState(deter, stoch), CarriedState(deter[:, -1], stoch[:, -1], carry), posterior

    def _carries(
        self, state: CarriedState, seen: RSSMState, actions: Tensor, resets: Tensor
    ) -> Carry:
        return self._run_core(state, seen.stoch, actions, resets, True)[1]

    def _run_core(
        self, state: CarriedState, stoch: Tensor, actions: Tensor, resets: Tensor, every_step: bool
    ) -> tuple[Tensor, Carry]:
        before = torch.where(resets, 0, torch.cat((state.stoch[:, None], stoch[:, :-1]), 1))
        return self.core(before, actions, resets[..., 0], state.carry, every_step=every_step)
