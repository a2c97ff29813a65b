"""One update, for both loops."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from worldnets._base.states import map_tensors, select
from worldnets.spaces.batch import Batch

Learn = Callable[[Batch], tuple[dict[str, Tensor], dict[str, Tensor]]]


def learner(
    module: nn.Module, optimizer: torch.optim.Optimizer, bfloat16: bool = False, accumulate: int = 1
) -> Learn:
    """From a batch to its metrics, and the states for the replay to keep.

    Args:
        module: A model or an agent, which may be wrapped in DistributedDataParallel.
        accumulate: The batch passes in so many parts, to save memory. Losses and statistics over
            a whole batch, such as SIGReg, a batch norm or the scale of returns, then see one part.
    """

    def learn(batch: Batch) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        optimizer.zero_grad()
        count, results = len(batch["is_first"]), []
        if count % accumulate:
            raise ValueError(f"A batch of {count} does not split into {accumulate} equal parts.")
        for stop in range(size := count // accumulate, count + 1, size):
            part = batch if accumulate == 1 else select(batch, slice(stop - size, stop))
            waits: Any = getattr(module, "no_sync", nullcontext) if stop < count else nullcontext
            with waits():
                with torch.autocast(batch["is_first"].device.type, torch.bfloat16, bfloat16):
                    out = module(part)
                (out.loss / accumulate).backward()
            losses = {
                f"loss/{k}": x for k, x in out.losses.items() if f"loss/{k}" not in out.metrics
            }
            means = {name: x.detach().mean() for name, x in losses.items()}
            results.append(
                ({"loss": out.loss.detach()} | means | out.metrics, out.details.get("stored", {}))
            )
        optimizer.step()
        metrics, stored = results[0]
        if accumulate > 1:
            metrics = map_tensors(lambda *xs: torch.stack(xs).mean(0), *(x for x, _ in results))
            stored = map_tensors(lambda *xs: torch.cat(xs), *(x for _, x in results))
        skipped = {"skipped_updates": optimizer.skipped} if hasattr(optimizer, "skipped") else {}
        return metrics | skipped, stored

    return learn
