"""Lambda returns."""

import torch
from torch import Tensor

from worldnets._base.tensors import Array, check_range
from worldnets.functional import upcast
from worldnets.spaces.values import as_tensor


def lambda_returns(
    reward: Array,
    value: Array,
    *,
    discount: float,
    lam: float = 0.95,
    is_terminal: Array | None = None,
    is_last: Array | None = None,
    continuation: Array | None = None,
) -> Tensor:
    """The returns `(*B, T - 1)` of rows 0 to T - 2, from inputs that are all `(*B, T)`.

    Row t holds a state's value, with the reward that *led to* it, as a replayed batch does; so
    column 0 of every input is unused. The result is at least float32, and gradients reach `reward`,
    `value` and `continuation`. An episode's last row has no future: leave its return out of a loss.

    Args:
        reward: Received on entering each row.
        value: Each row's estimated value.
        discount: Use 1 with a DreamerV3 continuation head, which has learnt the discount.
        lam: 0 gives one-step targets, and 1 whole returns.
        is_terminal: Flags of true ends, whose value counts as 0.
        is_last: Flags of all ends. At a time limit the row's value stands in for the rest.
        continuation: In imagination, the probability that each row is not terminal.

    >>> reward, value = torch.tensor([0.0, 1.0]), torch.tensor([0.0, 10.0])
    >>> lambda_returns(reward, value, discount=0.9, is_last=[False, True])
    tensor([10.])
    >>> lambda_returns(reward, value, discount=0.9, is_terminal=[False, True])
    tensor([1.])
    """
    for name, number in (("discount", discount), ("lam", lam)):
        if not 0 <= number <= 1:
            raise ValueError(f"`{name}` must be from 0 to 1, got {number}.")
    values = upcast(as_tensor(value, label="`value`"))
    if not values.dim() or not values.shape[-1]:
        raise ValueError(
            f"`value` must be (..., T) with T of 1 or more, got {tuple(values.shape)}."
        )

    def following(name: str, given: Array) -> Tensor:
        x = as_tensor(given, values.device, f"`{name}`")
        if x.shape != values.shape:
            raise ValueError(
                f"`{name}` must have the shape of `value`, {tuple(values.shape)}, with time last; "
                f"got {tuple(x.shape)}. Include row 0, and drop any trailing axis of size 1."
            )
        return x[..., 1:]

    def flags(name: str, given: Array | None) -> Tensor:
        if given is None:
            return torch.zeros_like(values[..., 1:], dtype=torch.bool)
        x = following(name, given)
        if x.is_floating_point():
            flag = x.ne(0).long() + (x.ne(0) & x.ne(1))
            check_range(flag, 2, f"`{name}`", "0 or 1 (probabilities go in `continuation`)")
        return x.bool()

    rewards = upcast(following("reward", reward))
    terminal, last = flags("is_terminal", is_terminal), flags("is_last", is_last)
    weight = torch.full_like(rewards, discount)
    if continuation is not None:
        weight = weight * following("continuation", continuation)
    if values.shape[-1] == 1:
        return rewards

    # Selecting, where a product with 0 would do, keeps even a NaN from crossing an episode's end.
    ahead = torch.where(terminal, 0, values[..., 1:])
    stops = terminal | last
    direct = rewards + weight * torch.where(stops, ahead, (1 - lam) * ahead)
    returns = [values[..., -1]]
    rows = zip(direct.unbind(-1), (weight * lam).unbind(-1), stops.unbind(-1), strict=True)
    for base, carried, stop in reversed(list(rows)):
        returns.append(torch.addcmul(base, carried, torch.where(stop, 0, returns[-1])))
    return torch.stack(returns[:0:-1], -1)
