"""The gate arithmetic of the recurrent cells."""

import torch
from torch import Tensor

from worldnets._base.twins import has_twin


@has_twin
def dreamer_gates(parts: Tensor, state: Tensor) -> Tensor:
    """Dreamer's update of `state` `(*B, H)`, from `parts` `(*B, 3H)`: reset, candidate, update."""
    reset, candidate, update = parts.chunk(3, -1)
    candidate = torch.tanh(torch.sigmoid(reset) * candidate)
    # The offset makes a fresh cell keep most of its state.
    return state + torch.sigmoid(update - 1) * (candidate - state)


@has_twin
def standard_gates(from_input: Tensor, from_state: Tensor, state: Tensor) -> Tensor:
    """The update of `nn.GRUCell`, from its two `(*B, 3H)` projections: reset, keep, candidate."""
    input_reset, input_keep, input_candidate = from_input.chunk(3, -1)
    state_reset, state_keep, state_candidate = from_state.chunk(3, -1)
    reset = torch.sigmoid(input_reset + state_reset)
    candidate = torch.tanh(input_candidate + reset * state_candidate)
    return candidate + torch.sigmoid(input_keep + state_keep) * (state - candidate)


@has_twin
def share_input(state: Tensor, shared: Tensor) -> Tensor:
    """Each group's slice of `state` `(*B, G, H)`, followed by all of `shared` `(*B, I)`; flat."""
    copies = shared[..., None, :].expand(*state.shape[:-1], shared.shape[-1])
    return torch.cat((state, copies), -1).flatten(-2)
