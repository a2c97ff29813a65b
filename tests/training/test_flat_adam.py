import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from worldnets.training import FlatAdam, ReturnNorm


def test_without_epsilon_it_is_torchs_adam_even_in_float64():
    ours = torch.randn(2, 3, dtype=torch.float64)
    theirs = nn.Parameter(ours.clone())
    optimizer = FlatAdam(iter([ours]), 0.8, 0.9, 0)
    adam = torch.optim.Adam([theirs], 0.1, (0.8, 0.9), 0)
    for grad in torch.randn(5, 2, 3, dtype=torch.float64):
        theirs.grad = grad
        adam.step()
        optimizer.update(grad.flatten().numpy(), 0.1)
    assert_close(ours, theirs.data, atol=1e-14, rtol=0)


def test_epsilon_comes_before_the_bias_correction():
    weight = torch.zeros(1)
    FlatAdam([weight]).update(torch.tensor([1e-8]), 0.1)
    assert weight.item() == pytest.approx(-0.00307, abs=5e-6)


def test_saved_state_continues_exactly():
    weight, grads = torch.zeros(3), torch.randn(2, 3)
    first = FlatAdam([weight])
    first.update(grads[0], 0.1)
    twin, saved = weight.clone(), first.state_dict()
    first.update(grads[1], 0.1)
    second = FlatAdam([twin])
    second.load_state_dict(saved)
    second.update(grads[1], 0.1)
    assert torch.equal(twin, weight) and second.t == 2
    with pytest.raises(ValueError, match="another model"):
        FlatAdam([torch.zeros(6)]).load_state_dict(saved)


def test_a_short_gradient_is_refused_before_anything_changes():
    optimizer = FlatAdam([weight := torch.zeros(3)])
    with pytest.raises(ValueError, match=r"shape \(3,\); got \(1,\)"):
        optimizer.update(torch.ones(1), 0.1)
    assert optimizer.t == 0 and not weight.any()


class ThreadComm:
    """mpi4py's buffer interface, between two threads."""

    def __init__(self, rank, slots, barrier):
        self.rank, self.slots, self.barrier = rank, slots, barrier

    def Get_rank(self):
        return self.rank

    def Get_size(self):
        return 2

    def exchange(self, array):
        self.slots[self.rank] = array.copy()
        self.barrier.wait()
        arrays = list(self.slots)
        self.barrier.wait()
        return arrays

    def Allreduce(self, send, receive):
        receive[...] = sum(self.exchange(send))

    def Bcast(self, buffer, root):
        buffer[...] = self.exchange(buffer)[root]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_mpi_style_communicator_syncs_averages_checks_and_pools(dtype):
    slots, barrier = [None, None], threading.Barrier(2, timeout=60)

    def work(rank):
        comm, weight = ThreadComm(rank, slots, barrier), torch.full((1,), 5.0 + rank, dtype=dtype)
        optimizer = FlatAdam([weight], beta1=0, comm=comm)
        optimizer.sync()
        optimizer.update(torch.tensor([1.0 + 2 * rank]), 1.0)
        result = weight.item(), optimizer.m.item()
        weight += rank
        with pytest.raises(AssertionError, match="differ"):
            while optimizer.t < 200:
                optimizer.update(torch.zeros(1), 0)
        norm = ReturnNorm(1, (0, 100))
        norm.update(torch.tensor([7.0 * rank]), pool=comm)
        return *result, optimizer.t, norm.scale.item()

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(work, (0, 1))) == [pytest.approx((4, 2, 100, 7))] * 2


def test_steps_too_small_for_16_bits_add_up():
    weight = torch.ones(1, dtype=torch.bfloat16)
    optimizer = FlatAdam([weight])
    for _ in range(64):
        optimizer.update(torch.ones(1), 2**-13)
    assert weight.item() == 1 - 64 * 2**-13
