"""DreamerV3's optimiser."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT, StateDict

from worldnets._base.private import each
from worldnets._base.tensors import is_on_host
from worldnets.functional import upcast
from worldnets.training.rounding import is_16_bit, subtract_with_remainder

_MOMENTS = ("exp_avg", "exp_avg_sq")


class LaProp(torch.optim.Optimizer):
    """Adaptive gradient clipping, then LaProp, with a linear warm-up. Defaults are DreamerV3's.

    LaProp divides the gradient by its running RMS *before* it applies momentum; Adam does so
    after. `.grad` is left as it was, and the moments are at least float32. Steps too small
    for a 16-bit weight add up until they move it.

    If any gradient is NaN or infinite, or its square overflows, the whole step is skipped. That is
    decided on the device, so the step never makes the host wait, and a CUDA graph can capture it.

    Args:
        params: Parameters, or groups of them, as for any torch optimiser.
        lr: The rate after the warm-up. A scheduler may change it: the two factors multiply.
        betas: The decays of the momentum and of the mean square.
        eps: Added to the RMS.
        clip: Each gradient's norm is limited to `clip * max(min_norm, its weight's norm)`.
            None turns this off.
        min_norm: Lets a weight that starts at zero move.
        warmup: The rate rises over this many steps from exactly 0, so the first moves nothing.
        heads_of: A model or an agent. Its actors and vector decoders hold several output heads in
            one layer; each of those is then clipped on its own, as in the official code.

    Attributes:
        skipped: A tensor that counts the skipped steps, and is in the `state_dict`. On a CPU,
            each also gives a warning.

    >>> weight = torch.nn.Parameter(torch.ones(2))
    >>> weight.grad = torch.tensor([5.0, -0.01])
    >>> _ = LaProp([weight], lr=0.1, warmup=0).step()
    >>> weight.detach()
    tensor([0.9000, 1.1000])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 4e-5,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-20,
        *,
        clip: float | None = 0.3,
        min_norm: float = 1e-3,
        warmup: int = 1000,
        heads_of: nn.Module | None = None,
    ) -> None:
        clipping = {"clip": clip, "min_norm": min_norm}
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, **clipping, "warmup": warmup}
        )
        self.skipped = torch.zeros((), dtype=torch.int64)
        self._head_widths: dict[Tensor, list[int]] = {}
        for module in () if heads_of is None else heads_of.modules():
            layer, widths = getattr(module, "_fused_heads", (nn.Module(), []))
            self._head_widths.update(dict.fromkeys(layer.parameters(), widths))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Check the group's options, then add it."""
        options = {**self.defaults, **param_group}
        for name in ("lr", "warmup"):
            if not 0 <= options[name] < math.inf:
                raise ValueError(f"`{name}` must be finite and 0 or more, got {options[name]}.")
        for name in ("eps", "min_norm"):
            if not options[name] > 0:
                raise ValueError(f"`{name}` must be positive, got {options[name]}.")
        if options["clip"] is not None and not options["clip"] > 0:
            raise ValueError(f"`clip` must be positive, or None for none; got {options['clip']}.")
        if len(options["betas"]) != 2 or not all(0 <= beta < 1 for beta in options["betas"]):
            raise ValueError(f"`betas` must be two numbers in [0, 1), got {options['betas']}.")
        super().add_param_group({**param_group, "betas": tuple(options["betas"])})

    def state_dict(self) -> StateDict:
        """As torch's, with the count of skipped steps."""
        return {**super().state_dict(), "skipped": self.skipped.clone()}

    def load_state_dict(self, state_dict: StateDict) -> None:
        """As torch's, but it copies the moments, and keeps them float32 for 16-bit weights."""
        super().load_state_dict(state_dict)
        self.skipped = torch.tensor(int(state_dict.get("skipped", 0)))
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for key, weight in zip(saved["params"], group["params"], strict=True):
                own = state_dict["state"].get(key, {})
                for name in own.keys() & {*_MOMENTS, "remainder"}:
                    self.state[weight][name] = _new_moment(weight).copy_(own[name])

    def __getstate__(self) -> StateDict:
        own = {"skipped": self.skipped, "_head_widths": self._head_widths}
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: StateDict) -> None:
        super().__setstate__(state)
        vars(self).setdefault("skipped", torch.zeros((), dtype=torch.int64))
        vars(self).setdefault("_head_widths", {})
        for weight, own in self.state.items():
            if own:  # the first release counted steps in Python
                own["step"] = torch.tensor(int(own["step"]), device=weight.device)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient; return the closure's loss, if any."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        batches = self._batches()
        if not batches:
            return loss
        lengths = [self._lengths(weights, grads) for _, weights, grads in batches]
        device = lengths[0].device
        finite = torch.stack([x.square().isfinite().all().to(device) for x in lengths]).all()
        for batch, grad_lengths in zip(batches, lengths, strict=True):
            self._update(*batch, grad_lengths, finite.to(grad_lengths.device))
        if self.skipped.device != device:
            self.skipped = self.skipped.to(device)
        self.skipped.add_(~finite)
        if is_on_host(finite) and not finite.numpy():
            warnings.warn(
                f"LaProp skipped a step ({int(self.skipped)} so far): a gradient is NaN, infinite "
                "or too large to square. Check the batch for such values, or lower the rate.",
                RuntimeWarning,
                stacklevel=4,
            )
        return loss

    def _batches(self) -> list[tuple[int, list[Tensor], list[Tensor]]]:
        """A group's index, with its weights of one device and dtype and their gradients."""
        found = defaultdict(list)
        for index, group in enumerate(self.param_groups):
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if weight.grad.is_sparse or weight.is_complex():
                    raise ValueError(
                        "LaProp needs dense, real gradients, but the parameter of shape "
                        f"{tuple(weight.shape)} has a {weight.grad.layout} {weight.dtype} one. "
                        "Give that parameter to another optimiser."
                    )
                found[index, weight.device, weight.dtype].append(weight)
        return [(key[0], weights, [x.grad for x in weights]) for key, weights in found.items()]

    def _heads(self, weights: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
        """`tensors`, which are shaped like `weights`, cut into the pieces that are clipped."""
        pieces: list[Tensor] = []
        for weight, x in zip(weights, tensors, strict=True):
            pieces += x.split(self._head_widths[weight]) if weight in self._head_widths else [x]
        return pieces

    def _lengths(self, weights: list[Tensor], tensors: list[Tensor]) -> Tensor:
        return torch.stack(each("norm", self._heads(weights, [upcast(x) for x in tensors])))

    def _update(
        self, index: int, weights: list[Tensor], raw: list[Tensor], lengths: Tensor, finite: Tensor
    ) -> None:
        """Unless `finite`, gradients and rate count as 0 and the decays as 1: nothing changes."""
        group, states = self.param_groups[index], [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), dtype=torch.int64, device=weight.device)
                state.update({name: _new_moment(weight) for name in _MOMENTS})
            if is_16_bit(weight) and "remainder" not in state:
                state["remainder"] = _new_moment(weight)
        counts = [state["step"] for state in states]
        done = torch.stack(counts).to(lengths.dtype)
        steps, scales = self._steps(group, weights, raw, lengths, done, finite)
        risen = (done / group["warmup"]).clamp(max=1) if group["warmup"] else 1
        _scale(steps, torch.where(finite, group["lr"] * risen * scales, 0))
        if is_16_bit(weights[0]):
            for weight, step, state in zip(weights, steps, states, strict=True):
                subtract_with_remainder(weight, step, state["remainder"])
        else:
            each("sub_", weights, steps)
        each("add_", counts, [finite.long()] * len(counts))

    def _steps(
        self,
        group: dict[str, Any],
        weights: list[Tensor],
        raw: list[Tensor],
        lengths: Tensor,
        done: Tensor,
        finite: Tensor,
    ) -> tuple[list[Tensor], Tensor]:
        """Update the moments. Gives each weight's direction, and its factor at a rate of 1."""
        momenta, squares = ([self.state[weight][name] for weight in weights] for name in _MOMENTS)
        (beta1, beta2), one = group["betas"], torch.ones_like(lengths[0])

        factors = torch.ones_like(lengths)
        if group["clip"] is not None:
            limits = group["clip"] * self._lengths(weights, weights).clamp(min=group["min_norm"])
            factors = (limits / lengths).clamp(max=1)
        grads = [upcast(grad).nan_to_num() for grad in raw]
        _scale(self._heads(weights, grads), torch.where(finite, factors, 0))

        each("mul_", squares, torch.where(finite, beta2, one))
        each("addcmul_", squares, grads, grads, value=1 - beta2)
        rms = each("sqrt", squares)
        _scale(rms, _debiasing(beta2, done + 1).rsqrt())
        # A gradient so small that its square may be flushed to 0 stands in for its own RMS.
        small = each("abs", grads)
        each("clamp_max_", small, math.sqrt(2 * torch.finfo(one.dtype).tiny / (1 - beta2)))
        each("clamp_min_", rms, small)
        each("add_", rms, group["eps"])

        each("mul_", momenta, torch.where(finite, beta1, one))
        each("addcdiv_", momenta, grads, rms, value=1 - beta1)
        each("copy_", grads, momenta)
        return grads, 1 / _debiasing(beta1, done + 1)


def _new_moment(weight: Tensor) -> Tensor:
    return upcast(torch.zeros_like(weight))


def _debiasing(beta: float, steps: Tensor) -> Tensor:
    """1 - beta ** steps, without cancellation."""
    return -torch.expm1(steps * math.log(max(beta, 1e-30)))


def _scale(tensors: list[Tensor], factors: Tensor) -> None:
    """Multiply each tensor by its entry of `factors`, in place."""
    spread = list(factors.unbind())
    if not factors.is_cpu and not torch.compiler.is_compiling():
        # A GPU handles the lists in a few kernels only if they agree in shape.
        sizes = [x.numel() for x in tensors]
        flat = torch.cat([factor.expand(n) for factor, n in zip(spread, sizes, strict=True)])
        spread = [part.view_as(x) for part, x in zip(flat.split(sizes), tensors, strict=True)]
    each("mul_", tensors, spread)
