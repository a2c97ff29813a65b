"""The processes of one run, as `torchrun` starts them."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Value = TypeVar("Value")


class Team:
    """The ranks, or one process alone. They agree over the CPU, so that no GPU waits for it."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.rank, self.size = (0, 1) if group is None else (dist.get_rank(), dist.get_world_size())
        self.leads = self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every rank's `value`. None goes on until all have come."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether some rank has set it."""
        if self.size == 1:
            return list(flags)
        counts = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(counts, group=self.group)
        return counts.bool().tolist()


@contextmanager
def joined_team(device: str | None) -> Iterator[Team]:
    """Under `torchrun`, each rank takes its own GPU, and only the first prints."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Team()
        return
    is_cuda = torch.cuda.is_available() and (device or "cuda").startswith("cuda")
    if is_cuda:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    dist.init_process_group("nccl" if is_cuda else "gloo")
    with ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        team = Team(dist.new_group(backend="gloo"))
        if not team.leads:
            stack.enter_context(redirect_stdout(io.StringIO()))
        yield team
