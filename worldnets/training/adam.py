"""AdamW with the clipping and the guard that a training loop would put around it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT, StateDict

from worldnets._base.private import each


class Adam(torch.optim.AdamW):
    """Torch's fused AdamW, which a CUDA graph can capture. It skips a step that is not finite.

    Args:
        params, lr, eps, weight_decay: As for torch's.
        clip: Limits the norm of the whole gradient, in place. Groups that differ in an entry
            "clip_set" are limited apart.

    Attributes:
        skipped: A tensor that counts the skipped steps.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        *,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        clip: float | None = None,
    ) -> None:
        if clip is not None and not clip > 0:
            raise ValueError(f"`clip` must be positive, or None for none; got {clip}.")
        super().__init__(params, lr, eps=eps, weight_decay=weight_decay, fused=True)
        self._step_supports_amp_scaling = False  # so a GradScaler unscales before the clipping
        for group in self.param_groups:
            weights = group["params"]
            group.update(clip=group.get("clip", clip), capturable=any(x.is_cuda for x in weights))
            if any(x.requires_grad and x.element_size() < 4 for x in weights):
                raise ValueError(
                    "16-bit weights would round Adam's small steps away. Keep them in float32, "
                    "and use torch.autocast."
                )
        self.skipped = torch.zeros((), dtype=torch.int64)

    def state_dict(self) -> StateDict:
        """As torch's, with the count of skipped steps."""
        return {**super().state_dict(), "skipped": self.skipped.clone()}

    def load_state_dict(self, state_dict: StateDict) -> None:
        """As torch's."""
        super().load_state_dict(state_dict)
        self.skipped = torch.tensor(int(state_dict.get("skipped", 0)))

    def __getstate__(self) -> StateDict:
        return {**super().__getstate__(), "skipped": self.skipped}

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Update every parameter that has a gradient; return the closure's loss, if any."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        sets, norms = defaultdict(list), []
        for group in self.param_groups:
            for weight in (x for x in group["params"] if x.grad is not None):
                sets[group.get("clip_set"), group.get("clip")].append(weight.grad)
        for (_, clip), grads in sets.items():
            norms.append(torch.nn.utils.get_total_norm(grads, foreach=True))
            if clip is not None:
                each("mul_", grads, (clip / (norms[-1] + 1e-6)).clamp(max=1))
        if norms:
            failed = ~torch.stack(norms).isfinite().all()
            self.skipped = self.skipped.to(failed.device).add_(failed)
            self.found_inf = failed.float()  # as a GradScaler tells the fused kernel to skip
            super().step()
        return loss
