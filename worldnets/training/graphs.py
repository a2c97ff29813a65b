"""A whole update as one CUDA graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn

from worldnets._base.private import edits, pytree
from worldnets.training.settings import Path, Usage, changed, read_settings

Input = TypeVar("Input")
Result = TypeVar("Result")

_WARM_UP = 3  # calls that compile, tune, and make the optimiser's state


class Optimizer(Protocol):
    """A torch optimiser, or an object that holds several and lists all their groups."""

    @property
    def param_groups(self) -> list[dict[str, Any]]: ...


def capture(update: Callable[[Input], Result], *optimizers: Optimizer) -> Callable[[Input], Result]:
    """`update`, which from its fourth call on runs as one CUDA graph. On a CPU it runs as it is.

    Every call is one real update. The graph repeats the same kernels, and none of the Python in
    `update`. So when a setting of its modules or optimisers changes, such as a loss weight, it
    warms up and is captured again. Rates, and tensors that are edited in place, change for free.

    Args:
        update: From a batch of tensors to any tree of them. It holds the loss, the backward pass
            and the optimiser's step, and never reads a value on the host. Batches keep one shape.
        optimizers: Those that it steps. Torch's own need `capturable=True`.
    """
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    if not groups:
        raise ValueError("Pass the optimiser too: wn.capture(update, optimizer).")
    device = groups[0]["params"][0].device
    return _Graph(update, optimizers, device) if device.type == "cuda" else update


class _Graph(Generic[Input, Result]):
    def __init__(
        self,
        update: Callable[[Input], Result],
        optimizers: Sequence[Optimizer],
        device: torch.device,
    ) -> None:
        self.update, self.optimizers, self.device = update, optimizers, device
        self.inputs: list[Tensor] | None = None
        self.rates: list[Tensor] = []
        self.modules: list[nn.Module] | None = None
        self.generators: set[torch.Generator] = set()
        self.settings: dict[Path, object] = {}
        self.warm_ups = 0
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, batch: Input) -> Result:
        self._load(batch)
        with torch.cuda.device(self.device), self._rates_on_device():
            if self._read_settings() != self.settings:
                self.warm_ups, self.graph = 0, None
            if self.warm_ups < _WARM_UP:
                return self._warm_up()
            if self.graph is None:
                self.graph = self._record()
            self.graph.replay()
        return pytree.tree_map_only(Tensor, torch.clone, self.result)  # a replay overwrites it

    def _load(self, batch: Input) -> None:
        """Copy the batch to where the graph reads it."""
        leaves, tree = pytree.tree_flatten(pytree.tree_map(torch.as_tensor, batch))
        layout = tree, [(tuple(x.shape), x.dtype) for x in leaves]
        if self.inputs is None:
            self.layout = layout
            self.inputs = [torch.empty_like(x, device=self.device) for x in leaves]
        if layout != self.layout:
            raise ValueError(
                f"A captured update takes batches like its first, {self.layout[1]}; got "
                f"{layout[1]}, or other keys. Capture one update for each shape."
            )
        for target, x in zip(self.inputs, leaves, strict=True):
            target.copy_(x)

    @contextmanager
    def _rates_on_device(self) -> Iterator[None]:
        """A rate that is a number would be fixed in the graph for good."""
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        self.rates += [torch.zeros((), device=self.device) for _ in groups[len(self.rates) :]]
        before = [group["lr"] for group in groups]
        try:
            for group, rate in zip(groups, self.rates, strict=False):
                group["lr"] = rate.fill_(group["lr"])
            given = _rate_marks(groups)
            yield
            if _rate_marks(groups) != given:
                raise RuntimeError(
                    "The update changes a learning rate in Python, which a CUDA graph cannot "
                    "repeat. Step the scheduler between calls."
                )
        finally:
            for group, lr in zip(groups, before, strict=True):
                group["lr"] = lr

    def _read_settings(self) -> dict[Path, object]:
        return read_settings([*self.optimizers, *(self.modules or ())])

    def _run(self) -> Result:
        result = self.update(pytree.tree_unflatten(self.inputs or [], self.layout[0]))
        return pytree.tree_map_only(Tensor, Tensor.detach, result)

    def _survey(self) -> Result:
        """Run the update, and find the modules and the generators that it uses."""
        with torch.compiler.set_stance("force_eager"), Usage() as usage:
            result = self._run()
        self.modules, self.generators = usage.modules(), usage.generators
        return result

    def _warm_up(self) -> Result:
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            result = self._survey() if self.modules is None else self._run()
        torch.cuda.synchronize()
        self.warm_ups, self.settings = self.warm_ups + 1, self._read_settings()
        return result

    def _record(self) -> torch.cuda.CUDAGraph:
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        for generator in self.generators:
            graph.register_generator_state(generator)
        try:
            # A stream of its own, so that cuBLAS takes its workspace from the graph's memory.
            with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
                self.result = self._run()
        finally:
            torch.cuda.set_stream(main)  # which torch forgets when a capture fails
        before, self.settings = self.settings, self._read_settings()
        if names := changed(before, self.settings):
            raise RuntimeError(
                f"The update changes {names} in Python, which a CUDA graph cannot repeat. Change "
                "them between calls, or keep them in tensors that are edited in place."
            )
        return graph


def _rate_marks(groups: Sequence[dict[str, Tensor]]) -> list[tuple[int, int]]:
    return [(id(group["lr"]), edits(group["lr"])) for group in groups]
