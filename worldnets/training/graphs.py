"""A whole update as one CUDA graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from worldnets._private import pytree

Input = TypeVar("Input")
Result = TypeVar("Result")

_WARM_UP = 3  # calls that compile, tune, and make the optimiser's state


def capture(update: Callable[[Input], Result], *optimizers: Optimizer) -> Callable[[Input], Result]:
    """`update`, which from its fourth call on runs as one CUDA graph. On a CPU it runs as it is.

    Every call is one real update. The graph repeats the same kernels, so Python's side of `update`
    no longer runs: change a setting or load a state before the first call, or capture anew.

    Args:
        update: From a batch of tensors to any tree of them. It holds the loss, the backward pass
            and the optimiser's step, and never reads a value on the host. Batches keep one shape.
        optimizers: Those that it steps. Their rates may change between calls. Torch's own need
            `capturable=True`.
    """
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    if not groups:
        raise ValueError("Pass the optimiser too: wn.capture(update, optimizer).")
    device = groups[0]["params"][0].device
    return _Graph(update, groups, device) if device.type == "cuda" else update


class _Graph(Generic[Input, Result]):
    def __init__(
        self,
        update: Callable[[Input], Result],
        groups: Sequence[dict[str, float | Tensor]],
        device: torch.device,
    ) -> None:
        self.update, self.groups, self.device = update, groups, device
        self.rates = [torch.zeros((), device=device) for _ in groups]
        self.calls = 0
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, batch: Input) -> Result:
        self._load(batch)
        self.calls += 1
        with torch.cuda.device(self.device):
            if self.calls <= _WARM_UP:
                return self._warm_up()
            if self.graph is None:
                self.graph = self._record()
            self.graph.replay()
        return pytree.tree_map_only(Tensor, torch.clone, self.result)  # a replay overwrites it

    def _load(self, batch: Input) -> None:
        """Copy the batch and the rates to where the graph reads them."""
        leaves, tree = pytree.tree_flatten(pytree.tree_map(torch.as_tensor, batch))
        layout = tree, [(tuple(x.shape), x.dtype) for x in leaves]
        if not self.calls:
            self.layout = layout
            self.inputs = [torch.empty_like(x, device=self.device) for x in leaves]
        if layout != self.layout:
            raise ValueError(
                f"A captured update takes batches like its first, {self.layout[1]}; got "
                f"{layout[1]}, or other keys. Capture one update for each shape."
            )
        for target, x in zip(self.inputs, leaves, strict=True):
            target.copy_(x)
        for rate, group in zip(self.rates, self.groups, strict=True):
            rate.fill_(group["lr"])

    def _run(self) -> Result:
        with _rates_from(self.groups, self.rates):
            result = self.update(pytree.tree_unflatten(self.inputs, self.layout[0]))
        return pytree.tree_map_only(Tensor, Tensor.detach, result)

    def _warm_up(self) -> Result:
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            result = self._run()
        torch.cuda.synchronize()
        return result

    def _record(self) -> torch.cuda.CUDAGraph:
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            # A stream of its own, so that cuBLAS takes its workspace from the graph's memory.
            with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
                self.result = self._run()
        finally:
            torch.cuda.set_stream(main)  # which torch forgets when a capture fails
        return graph


@contextmanager
def _rates_from(
    groups: Sequence[dict[str, float | Tensor]], rates: Sequence[Tensor]
) -> Iterator[None]:
    """A rate that is a number would be fixed in the graph for good."""
    before = [group["lr"] for group in groups]
    try:
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        yield
    finally:
        for group, lr in zip(groups, before, strict=True):
            group["lr"] = lr
