"""Adam on one flat gradient that is averaged over processes."""

import functools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from worldnets.functional import upcast
from worldnets.spaces.values import as_tensor
from worldnets.training.flat import assign_parameters, flatten_parameters, unflatten
from worldnets.training.parameters import Tensors, tensor_list
from worldnets.training.ranks import Ranks
from worldnets.training.rounding import is_16_bit, subtract_with_remainder

_CHECK_EVERY = 100


class FlatAdam:
    """The update of OpenAI Baselines' MpiAdam. It works alone too.

    Every rank must call `sync`, `update` and `check_synced` together; if one of them finds a
    mismatch, all ranks raise. Build it after moving the model to its device.

    Args:
        parameters: A module, or tensors.
        beta1: The decay of the momentum `m`.
        beta2: The decay of the mean square `v`.
        epsilon: Added to the root of `v` before bias correction; torch's Adam adds it after.
        scale_grad_by_procs: Average the ranks' gradients. False sums them.
        comm: A process group or an mpi4py-style communicator. None means the default process group
            if there is one, else MPI's world if mpi4py is installed, else this process alone.

    >>> weight = torch.zeros(2)
    >>> FlatAdam([weight]).update(torch.tensor([3.0, -1.0]), 0.1)
    >>> weight
    tensor([-0.1000,  0.1000])
    """

    def __init__(
        self,
        parameters: Tensors,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        scale_grad_by_procs: bool = True,
        comm: object = None,
    ) -> None:
        self.parameters = tensor_list(parameters)
        if not self.parameters:
            raise ValueError("Got no parameters. A generator can be used only once: pass a list.")
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1 and epsilon >= 0):
            raise ValueError(
                "Expected `beta1` and `beta2` in [0, 1) and `epsilon` of 0 or more, got "
                f"{beta1}, {beta2} and {epsilon}."
            )
        if comm is not None:
            Ranks(comm)
        self.beta1, self.beta2, self.epsilon = beta1, beta2, epsilon
        self.scale_grad_by_procs, self.comm = scale_grad_by_procs, comm
        self.m = torch.zeros_like(upcast(flatten_parameters(self.parameters)))
        self.v = torch.zeros_like(self.m)
        self.t = 0

    @torch.no_grad()
    def update(self, localg: object, stepsize: float) -> None:
        """One step from this rank's flat gradient. The first, and every 100th, checks the sync."""
        ranks = Ranks(self.comm)
        if self.t % _CHECK_EVERY == 0:
            self.check_synced()
        grad = as_tensor(localg, self.m.device, "The flat gradient").to(self.m.dtype)
        found, wrong = f"got {tuple(grad.shape)}", grad.shape != self.m.shape
        if ranks.size > 1:
            # A flag rides along, so that no rank is left waiting for one that has raised.
            local = torch.zeros_like(self.m) if wrong else grad
            total = ranks.sum(torch.cat((local, local.new_full((1,), wrong))))
            found = found if wrong else "another rank's differs"
            grad, wrong = total[:-1], bool(total[-1])
        if wrong:
            raise ValueError(
                f"The flat gradient must have shape {tuple(self.m.shape)}; {found}. Build it with "
                "flatten_gradients or flat_grad, from the same parameters."
            )
        if self.scale_grad_by_procs and ranks.size > 1:
            grad = grad / ranks.size
        self.t += 1
        self.m.lerp_(grad, 1 - self.beta1)
        self.v.mul_(self.beta2).addcmul_(grad, grad, value=1 - self.beta2)
        rate = float(stepsize) * math.sqrt(1 - self.beta2**self.t) / (1 - self.beta1**self.t)
        steps = unflatten(self.m / (self.v.sqrt() + self.epsilon), self.parameters)
        for weight, step in zip(self.parameters, steps, strict=True):
            step = step.to(weight.device)
            if is_16_bit(weight):
                subtract_with_remainder(weight, rate * step, self._remainders[weight])
            else:
                weight.sub_(step, alpha=rate)

    @functools.cached_property
    def _remainders(self) -> dict[Tensor, Tensor]:
        return {x: upcast(torch.zeros_like(x)) for x in self.parameters if is_16_bit(x)}

    def _own_and_first(self, ranks: Ranks) -> tuple[Tensor, Tensor]:
        own = upcast(flatten_parameters(self.parameters))
        sizes = ranks.gather(len(own), own.device)
        if len(set(sizes)) > 1:
            raise ValueError(f"The ranks hold {sizes} values. Build the same model on each.")
        return own, ranks.first(own)

    def sync(self) -> None:
        """Give every rank the parameters of rank 0."""
        ranks = Ranks(self.comm)
        if ranks.size > 1:
            assign_parameters(self.parameters, self._own_and_first(ranks)[1])

    def check_synced(self) -> None:
        """Raise AssertionError on every rank unless all hold exactly the parameters of rank 0."""
        ranks = Ranks(self.comm)
        if ranks.size == 1:
            return
        own, first = self._own_and_first(ranks)
        differs = not torch.allclose(own, first, rtol=0, atol=0, equal_nan=True)
        strays = [rank for rank, flag in enumerate(ranks.gather(differs, own.device)) if flag]
        if strays:
            raise AssertionError(
                f"The parameters of ranks {strays} differ from those of rank 0. Call sync() after "
                "building or loading the model."
            )

    def state_dict(self) -> dict[str, Tensor | int]:
        """Copies of the moments `m` and `v`, and the step count `t`."""
        return {"m": self.m.clone(), "v": self.v.clone(), "t": self.t}

    def load_state_dict(self, state_dict: Mapping[str, Tensor | int]) -> None:
        """Restore what `state_dict` gave. Call it on every rank."""
        if set(state_dict) != {"m", "v", "t"}:
            raise ValueError(f"Expected the keys 'm', 'v' and 't', got {list(state_dict)}.")
        m, v = (as_tensor(state_dict[name], label=f"State {name!r}") for name in "mv")
        steps = int(state_dict["t"])
        if m.shape != self.m.shape or v.shape != self.v.shape or steps < 0:
            raise ValueError(
                f"Expected 'm' and 'v' of shape {tuple(self.m.shape)} and 't' of 0 or more, got "
                f"{tuple(m.shape)}, {tuple(v.shape)} and {steps}. Was it saved for another model?"
            )
        self.m.copy_(m.detach())
        self.v.copy_(v.detach())
        self.t = steps
