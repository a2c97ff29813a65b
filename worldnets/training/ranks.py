"""Sums and broadcasts over processes, on `torch.distributed` or an mpi4py-style communicator."""

import importlib.util
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

_MPI_METHODS = ("Get_rank", "Get_size", "Allreduce", "Bcast")


def is_distributed() -> bool:
    """Whether `torch.distributed` has a default process group."""
    return dist.is_available() and dist.is_initialized()


class Ranks:
    """The processes of `comm`: a process group, an mpi4py-style communicator, or None.

    None means the default process group if there is one, else MPI's world if mpi4py is installed,
    else this process alone. Every rank must make the same calls in the same order.
    """

    def __init__(self, comm: Any = None) -> None:
        if comm is None and is_distributed():
            comm = dist.group.WORLD
        elif comm is None and importlib.util.find_spec("mpi4py"):
            from mpi4py import MPI

            comm = MPI.COMM_WORLD
        self.comm = comm
        self.is_torch = dist.is_available() and isinstance(comm, dist.ProcessGroup)
        if comm is None:
            self.rank, self.size = 0, 1
        elif self.is_torch:
            self.rank, self.size = dist.get_rank(comm), dist.get_world_size(comm)
        elif all(hasattr(comm, method) for method in _MPI_METHODS):
            self.rank, self.size = comm.Get_rank(), comm.Get_size()
        else:
            raise TypeError(
                "Expected a torch.distributed process group, or a communicator with "
                f"{', '.join(_MPI_METHODS)}; got {type(comm).__name__}."
            )

    def sum(self, x: Tensor) -> Tensor:
        """The sum of every rank's `x`, which is left as it was."""
        if self.comm is None:
            return x
        x = x.detach().clone(memory_format=torch.contiguous_format)
        if self.is_torch:
            dist.all_reduce(x, group=self.comm)
            return x
        local = x.cpu().numpy()
        total = np.zeros_like(local)
        self.comm.Allreduce(local, total)  # the default operation is the sum
        return torch.from_numpy(total).to(x.device)

    def first(self, x: Tensor) -> Tensor:
        """Rank 0's `x`."""
        if self.comm is None:
            return x
        x = x.detach().clone(memory_format=torch.contiguous_format)
        if self.is_torch:
            dist.broadcast(x, dist.get_global_rank(self.comm, 0), group=self.comm)
            return x
        buffer = x.cpu().numpy()
        self.comm.Bcast(buffer, root=0)
        return torch.from_numpy(buffer).to(x.device)

    def gather(self, number: int, device: torch.device) -> list[int]:
        """Every rank's `number`, in order of rank."""
        numbers = torch.zeros(self.size, dtype=torch.int64, device=device)
        numbers[self.rank] = number
        return self.sum(numbers).tolist()

    def join(self, x: Tensor) -> Tensor:
        """Every rank's 1-D `x`, end to end. Their lengths may differ."""
        counts = self.gather(len(x), x.device)
        padding = sum(counts[: self.rank]), sum(counts[self.rank + 1 :])
        return self.sum(torch.nn.functional.pad(x, padding))
