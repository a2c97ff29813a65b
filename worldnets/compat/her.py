"""The hindsight buffer of edelwace (`RPB.HER`), with its Haskell names in snake case.

Buffers are immutable: every operation returns a new one. For training, `wn.HindsightReplay`
stores each step once and relabels as it samples.

>>> states = torch.arange(4.0)[:, None]
>>> buf = push(100, target_criterion({"x": True}), empty(), states[:-1], torch.zeros(3, 1),
...            states[1:], torch.full((3, 1), 9.0), states[1:])
>>> sample_targets(Strategy.Final, 0, target_criterion({"x": True}), buf).rewards.flatten()
tensor([-1., -1., -1., -1., -1.,  0.])
"""

import dataclasses
import enum
import operator
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from worldnets.replay.goals import goal_rows
from worldnets.spaces.values import as_tensor

__all__ = [
    "Buffer",
    "ReplayBuffer",
    "Strategy",
    "as_rpb",
    "drop",
    "drop_unfinished",
    "empty",
    "env_split",
    "eps_split",
    "mk_buffer",
    "push",
    "push_buffer",
    "push_raw",
    "sample",
    "sample_targets",
    "size",
    "target_criterion",
]

Same = TypeVar("Same", bound="_Transitions")


class Strategy(enum.Enum):
    """Where `sample_targets` takes new goals from."""

    Final = "final"
    Random = "random"
    Episode = "episode"
    Future = "future"


@dataclasses.dataclass(frozen=True, eq=False)
class _Transitions:
    states: Tensor
    actions: Tensor
    rewards: Tensor
    next_states: Tensor
    dones: Tensor

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            object.__setattr__(self, name, as_tensor(value, label=f"`{name}`"))
        shapes = {name: tuple(value.shape) for name, value in vars(self).items()}
        if len({shape[:1] for shape in shapes.values()}) > 1 or not all(shapes.values()):
            raise ValueError(f"All fields must have one row per transition; got shapes {shapes}.")

    def map(self: Same, function: Callable[[Tensor], Tensor]) -> Same:
        """A buffer with `function` applied to every field."""
        return type(self)(*map(function, vars(self).values()))

    def __len__(self) -> int:
        return len(self.states)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, type(self)):
            return NotImplemented
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return len(self) == len(other) and (not len(self) or all(torch.equal(*p) for p in pairs))


@dataclasses.dataclass(frozen=True, eq=False)
class ReplayBuffer(_Transitions):
    """Transitions without separate goals, as `as_rpb` returns them."""


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer(_Transitions):
    """Transitions with the goal desired, `targets`, and the goal reached, `achieved_targets`."""

    targets: Tensor
    achieved_targets: Tensor


def _count(value: int, name: str, least: int = 0) -> int:
    if operator.index(value) < least:
        raise ValueError(f"`{name}` must be at least {least}; got {value}.")
    return value


def empty() -> Buffer:
    """A buffer with no rows, on the CPU. It takes its shapes from the first push."""
    return Buffer(*(torch.empty(0) for _ in dataclasses.fields(Buffer)))


mk_buffer = empty


def size(buf: Buffer) -> int:
    """The number of transitions."""
    return len(buf)


def target_criterion(mapping: Mapping[str, bool]) -> Tensor:
    """A mask in sorted key order: True asks for achieved >= desired, False for <=."""
    if not all(isinstance(value, bool | np.bool_) for value in mapping.values()):
        raise ValueError(f"Each criterion is True (at least) or False (at most); got {mapping}.")
    return torch.tensor([bool(mapping[key]) for key in sorted(mapping)], dtype=torch.bool)


def _outcome(criterion: object, targets: object, achieved: object) -> tuple[Tensor, Tensor]:
    """Rewards and dones, `(N, 1)` each."""
    targets, achieved = as_tensor(targets), as_tensor(achieved)
    criterion = as_tensor(criterion, targets.device, "`criterion`")
    if criterion.dtype != torch.bool:
        raise ValueError(
            f"`criterion` is a bool mask from target_criterion, not a tolerance; got {criterion}."
        )
    if (
        targets.dim() != 2
        or achieved.shape != targets.shape
        or criterion.shape != targets.shape[1:]
    ):
        raise ValueError(
            "Expected targets and achieved_targets (N, G) and a criterion (G,); got "
            f"{tuple(targets.shape)}, {tuple(achieved.shape)} and {tuple(criterion.shape)}."
        )
    dones = torch.where(criterion, achieved >= targets, achieved <= targets).all(1, keepdim=True)
    dones = dones.to(targets.dtype if targets.is_floating_point() else torch.float32)
    return dones - 1, dones


def push(
    capacity: int,
    criterion: Tensor,
    buf: Buffer,
    states: Tensor,
    actions: Tensor,
    next_states: Tensor,
    targets: Tensor,
    achieved_targets: Tensor,
) -> Buffer:
    """Append steps. One that meets the whole criterion is done and earns 0; any other earns -1."""
    rewards, dones = _outcome(criterion, targets, achieved_targets)
    new = Buffer(states, actions, rewards, next_states, dones, targets, achieved_targets)
    return push_buffer(capacity, buf, new)


def push_buffer(capacity: int, buf: Buffer, other: Buffer) -> Buffer:
    """Append `other` to `buf`, and keep the newest `capacity` rows."""
    if not len(buf) or not len(other):
        return drop(capacity, (buf if len(buf) else other).map(torch.clone))
    fields = []
    for name, old in vars(buf).items():
        new = getattr(other, name)
        if old.shape[1:] != new.shape[1:]:
            raise ValueError(
                f"The buffer's `{name}` has rows of shape {tuple(old.shape[1:])}; the new rows "
                f"have {tuple(new.shape[1:])}."
            )
        fields.append(torch.cat([old, new]))
    return drop(capacity, Buffer(*fields))


def push_raw(
    capacity: int,
    buf: Buffer,
    states: Tensor,
    actions: Tensor,
    rewards: Tensor,
    next_states: Tensor,
    dones: Tensor,
    targets: Tensor,
    achieved_targets: Tensor,
) -> Buffer:
    """Append all seven fields as they are."""
    new = Buffer(states, actions, rewards, next_states, dones, targets, achieved_targets)
    return push_buffer(capacity, buf, new)


def _rows(buf: Buffer, rows: slice | Tensor) -> Buffer:
    return buf.map(lambda field: field[rows])


def drop(capacity: int, buf: Buffer) -> Buffer:
    """Keep the newest `capacity` rows. The number says how many stay, not how many go."""
    return _rows(buf, slice(max(len(buf) - _count(capacity, "capacity"), 0), None))


def _episode_ends(buf: Buffer) -> list[int]:
    return (buf.dones.nonzero()[:, 0].unique() + 1).tolist()


def drop_unfinished(buf: Buffer) -> Buffer:
    """Cut off the rows after the last done. A buffer without one stays whole."""
    return _rows(buf, slice(max(_episode_ends(buf), default=None)))


def env_split(num_envs: int, buf: Buffer) -> list[Buffer]:
    """Undo the interleaving of environments: buffer `e` gets rows `e`, `e + num_envs`, ..."""
    envs = range(_count(num_envs, "num_envs", 1))
    return [_rows(buf, slice(env, None, num_envs)) for env in envs]


def eps_split(buf: Buffer) -> list[Buffer]:
    """The finished episodes, each ending on its done row."""
    ends = _episode_ends(buf)
    return [_rows(buf, slice(start, end)) for start, end in zip([0, *ends], ends, strict=False)]


def sample(indices: Tensor, buf: Buffer) -> Buffer:
    """The rows at `indices`."""
    rows = as_tensor(indices, label="`indices`").reshape(-1)
    if len(rows) and (rows.is_floating_point() or rows.dtype == torch.bool):
        raise ValueError(f"`indices` must be integers; got {rows.dtype}.")
    return _rows(buf, rows.long())


def as_rpb(buf: Buffer) -> ReplayBuffer:
    """Plain transitions, with the desired goal joined to both states."""
    axis = min(1, buf.states.dim() - 1)  # a buffer that was never pushed to has no second axis
    states, next_states = (torch.cat([x, buf.targets], axis) for x in (buf.states, buf.next_states))
    return ReplayBuffer(states, buf.actions, buf.rewards, next_states, buf.dones)


def sample_targets(
    strategy: Strategy,
    k: int,
    criterion: Tensor,
    buf: Buffer,
    *,
    generator: torch.Generator | None = None,
) -> Buffer:
    """The rows of `buf`, then `k` adjacent copies of each with an achieved goal as the target.

    `buf` counts as one episode: split it first, because a relabelled done only means success.
    Final makes one copy, whatever `k` is. Future draws from the row itself onwards.
    """
    strategy = Strategy(strategy)
    copies = 1 if strategy is Strategy.Final else _count(k, "k")
    if not len(buf):
        return buf
    rows = np.arange(len(buf)).repeat(copies)
    device = generator.device if generator is not None else "cpu"
    uniform = torch.rand(len(rows), dtype=torch.float64, device=device, generator=generator)
    span = np.array(0), np.array(len(buf) - 1)
    sources = goal_rows(strategy.value, rows, *span, uniform.numpy(force=True))
    new = _rows(buf, torch.from_numpy(rows))
    targets = buf.achieved_targets[torch.from_numpy(sources)]
    rewards, dones = (
        value.to(like.dtype).reshape(like.shape)
        for value, like in zip(
            _outcome(criterion, targets, new.achieved_targets),
            (new.rewards, new.dones),
            strict=True,
        )
    )
    new = dataclasses.replace(new, rewards=rewards, dones=dones, targets=targets)
    return push_buffer(len(buf) + len(new), buf, new)
