"""Recurrent layers that are linear in their state, and so train in parallel over time."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldnets.functional import at_least_float32, upcast
from worldnets.layers.base import Carry, FastModule, as_size, check_carry, check_sequence, placement
from worldnets.layers.linear import Linear
from worldnets.layers.norm import LayerNorm
from worldnets.layers.scan import Product, complex_product, scan


def _fading(trained: Tensor | None) -> Tensor | float:
    """A further decay at each step, which leaves 5% of an input after the trained length."""
    return 1.0 if trained is None else torch.exp(-3 / trained)


class _LinearRecurrence(FastModule):
    """A sequence layer, called as `Attention` is, whose carry is one vector.

    The carry is at least float32, since 16 bits would round away a slow state's small steps.
    """

    input_dim: int
    _state_dim: int

    def initial(self, *lead: int) -> Carry:
        """The carry before an episode's first step."""
        device, dtype = placement(self)
        return (torch.zeros(*lead, self._state_dim, device=device, dtype=at_least_float32(dtype)),)

    def _scan(
        self,
        times: Product,
        a: Tensor,
        b: Tensor,
        is_first: Tensor | None,
        carry: Carry | None,
        every_step: bool,
    ) -> tuple[Tensor, Carry]:
        """The states, in at least float32, and the next carry."""
        if carry is not None:
            check_carry(self, carry, [(*b.shape[:-2], self._state_dim)])
        before = None if carry is None else upcast(carry[0])
        states = scan(times, a, b, is_first, before, self.fast)
        return states, (states if every_step else states[..., -1, :],)

    def _example_inputs(self) -> tuple[object, ...]:
        return (self._zeros((1, self.input_dim)),)


class MinGRU(_LinearRecurrence):
    """A GRU whose gate and candidate read the input alone (Feng et al. 2024).

    Shape: `(*B, T, input_dim)` to `(*B, T, hidden_dim)` and a carry. See `Attention.forward`.

    >>> states, carry = MinGRU(4, 8)(torch.zeros(2, 50, 4))
    >>> states.shape, carry[0].shape
    (torch.Size([2, 50, 8]), torch.Size([2, 8]))
    """

    def __init__(self, input_dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.input_dim = as_size(input_dim, "input_dim")
        self.output_dim = self._state_dim = as_size(hidden_dim, "hidden_dim")
        self.linear = Linear(input_dim, 2 * hidden_dim)

    def forward(
        self,
        x: Tensor,
        is_first: Tensor | None = None,
        carry: Carry | None = None,
        *,
        every_step: bool = False,
        trained: Tensor | None = None,
    ) -> tuple[Tensor, Carry]:
        check_sequence(self, x, self.input_dim)
        gate, raw = upcast(self.linear(x)).chunk(2, -1)
        update, candidate = gate.sigmoid(), torch.where(raw >= 0, raw + 0.5, raw.sigmoid())
        kept = (1 - update) * _fading(trained)
        terms = kept, (1 - kept) * candidate
        states, carry = self._scan(torch.mul, *terms, is_first, carry, every_step)
        return states.to(x.dtype), carry


class StateSpaceLayer(_LinearRecurrence):
    """R2I's diagonal state-space block (Samsami et al. 2024), after S5 (Smith et al. 2023).

        x[t] = a x[t - 1] + b B u[t], with a and b the bilinear steps of dx/dt = eigenvalues x
        g = GELU(Re(C x) + D u)
        y = LayerNorm(u + GLU(g))

    The state is complex, and kept as real tensors: all real parts, then all imaginary ones.

    Args:
        width: Of the input u and the output y.
        state_size: The number of complex states.
        retentive: Start with b B of one scale in all states, and with a tenth of the frequencies.
            By R2I's start, a slow state barely hears its input, and a short run forgets early.

    Shape: `(*B, T, width)` to the same, and a carry. See `Attention.forward`.
    """

    retentive = False

    def __init__(self, width: int, state_size: int = 128, *, retentive: bool = False) -> None:
        super().__init__()
        self.retentive = retentive
        self.input_dim = self.output_dim = width = as_size(width, "width")
        self._state_dim = 2 * as_size(state_size, "state_size")
        self.eigenvalues = nn.Parameter(torch.empty(self._state_dim))
        self.log_step = nn.Parameter(torch.empty(state_size))
        self.skip = nn.Parameter(torch.empty(width))
        self.to_state = Linear(width, self._state_dim, bias=False)
        self.from_state = Linear(self._state_dim, width, bias=False)
        self.gate, self.norm = Linear(width, 2 * width), LayerNorm(width)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        size, like = len(self.log_step), self.log_step
        if like.is_meta:  # loading a file must not cost an eigendecomposition of any claimed size
            return
        frequencies, basis = _hippo(size)
        real, imag = like.new_tensor(basis.real), like.new_tensor(basis.imag)
        self.eigenvalues.copy_(like.new_tensor(np.concatenate((np.full(size, -0.5), frequencies))))
        self.log_step.uniform_(math.log(0.001), math.log(0.1))
        self.skip.normal_()
        # Real LeCun-normal B and C, rotated into the eigenbasis.
        b, c = self.to_state.weight[:size], math.sqrt(2) * self.from_state.weight[:, :size]
        self.to_state.weight.copy_(torch.cat((real.T @ b, -imag.T @ b)))
        self.from_state.weight.copy_(torch.cat((c @ real, -c @ imag), 1))
        if self.retentive:
            self.to_state.weight.div_(self.log_step.exp().repeat(2)[:, None])
            self.eigenvalues[size:] /= 10

    def forward(
        self,
        x: Tensor,
        is_first: Tensor | None = None,
        carry: Carry | None = None,
        *,
        every_step: bool = False,
        trained: Tensor | None = None,
    ) -> tuple[Tensor, Carry]:
        check_sequence(self, x, self.input_dim)
        decay, gain = self._discretized()
        decay = decay * _fading(trained)
        drive = complex_product(gain, upcast(self.to_state(x)))
        states, carry = self._scan(complex_product, decay, drive, is_first, carry, every_step)
        read = F.gelu(self.from_state(states.to(x.dtype)) + self.skip * x)
        return self.norm(x + F.glu(self.gate(read))), carry

    def _discretized(self) -> tuple[Tensor, Tensor]:
        """With h = step * eigenvalues / 2: a = (1 + h) / (1 - h), and b = step / (1 - h)."""
        (real, imag), step = upcast(self.eigenvalues).chunk(2), upcast(self.log_step).exp()
        real, imag = step / 2 * real.clamp(max=-1e-4), step / 2 * imag  # so that |a| < 1
        inverse = torch.stack((1 - real, imag)) / ((1 - real).square() + imag.square())
        decay = complex_product(torch.cat((1 + real, imag)), inverse.flatten())
        return decay, (step * inverse).flatten()


def _hippo(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Frequencies and eigenvectors of up to eight copies of HiPPO's skew-symmetric matrix."""
    copies = math.gcd(size, 8)
    scales = np.sqrt(np.arange(size // copies) + 0.5)
    products = np.outer(scales, scales)
    frequencies, vectors = np.linalg.eigh(-1j * (np.triu(products, 1) - np.tril(products, -1)))
    return np.tile(frequencies, copies), np.kron(np.eye(copies), vectors)
