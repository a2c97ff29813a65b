"""`wn.capture`: for real on a GPU, and on a CPU against an imitation of CUDA graphs."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import worldnets as wn
from tests.accel.conftest import NEEDS_GPU
from tests.accel.twins import ACTIONS, batch_for, world_model
from worldnets.training import graphs


class ImitatedGraph(TorchDispatchMode):
    """Like CUDA's, it keeps operators with their memory and their numbers, and none of Python."""

    def __init__(self):
        super().__init__()
        self.operators, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), keywords=None):
        keywords = keywords or {}
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("A capture cannot read a value.")
        if operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags:
            self.overwritten += [(x, x.clone()) for x in tree_leaves(args[0])]
        result = operator(*args, **keywords)
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self.operators.append((operator, *tree_map(_alias, (args, keywords, result))))
        return result

    @torch.no_grad()
    def __exit__(self, *error):
        super().__exit__(*error)
        for x, before in reversed(self.overwritten):  # capturing computes nothing
            x.data.copy_(before)

    @torch.no_grad()
    def replay(self):
        for operator, args, keywords, result in self.operators:
            fresh = operator(*args, **keywords)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)


def _alias(x):
    return x.detach() if isinstance(x, torch.Tensor) else x


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if request.param == "cpu":
        nothing = mock.MagicMock(return_value=contextlib.nullcontext())
        imitations = {"CUDAGraph": ImitatedGraph, "graph": lambda graph, stream: graph}
        imitations |= {"Stream": mock.Mock(), "set_stream": mock.Mock(), "stream": nothing}
        imitations |= {"current_stream": mock.Mock(), "synchronize": nothing, "device": nothing}
        for name, imitation in imitations.items():
            monkeypatch.setattr(torch.cuda, name, imitation)
    return torch.device(request.param)


def captured(update, optimizer, device):
    if device.type == "cuda":
        return wn.capture(update, optimizer)
    return graphs._Graph(update, optimizer.param_groups, device)


def learner(agent):
    optimizer, calls = wn.LaProp(agent.parameters(), 1e-3, eps=1e-4, warmup=6), []

    def update(batch):
        calls.append(1)
        out = agent(batch, sample=False)
        optimizer.zero_grad()
        out.loss.backward()
        optimizer.step()
        agent.update_slow()
        return out.metrics

    return update, optimizer, calls


def test_replayed_updates_equal_ordinary_ones(device):
    model = world_model(obs_space={"joints": wn.spaces.Vector((5,))})
    parts = wn.Actor.from_preset(model.config, ACTIONS), wn.Critic.from_preset(model.config)
    batches = [batch_for(model, 2, 3) for _ in range(8)]
    plain = wn.Dreamer(model, *parts, horizon=2).to(device)
    agent = copy.deepcopy(plain)
    (update, optimizer, calls), (ordinary, other, _) = learner(agent), learner(plain)
    update, found, wanted = captured(update, optimizer, device), [], []
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = other.param_groups[0]["lr"] = 1e-3 * (step + 1)
        found.append(update(batch))
        wanted.append(ordinary(batch))
    assert len(calls) == 4
    assert_close(found, wanted, rtol=1e-3, atol=1e-4)
    assert_close(agent.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)


def test_another_shape_is_refused(device):
    optimizer = wn.LaProp([torch.ones(1, device=device)])
    update = captured(torch.sum, optimizer, device)
    assert update(torch.ones(3)) == 3
    with pytest.raises(ValueError, match="one update for each shape"):
        update(torch.ones(4))


def test_a_failed_capture_gives_back_the_stream_and_the_rate(device):
    optimizer = wn.LaProp([torch.ones(1, device=device)], 0.5)
    update = captured(lambda x: x * x.item(), optimizer, device)
    stream = torch.cuda.current_stream()
    assert [update(torch.tensor(2.0)) for _ in range(3)] == [4] * 3
    with pytest.raises(RuntimeError):
        update(torch.tensor(2.0))
    assert optimizer.param_groups[0]["lr"] == 0.5
    if device.type == "cuda":
        assert torch.cuda.current_stream() == stream
    else:
        torch.cuda.set_stream.assert_called_once_with(stream)


def test_on_a_cpu_the_update_runs_as_it_is():
    assert wn.capture(torch.sum, wn.LaProp([torch.ones(1)])) is torch.sum
    with pytest.raises(ValueError, match="Pass the optimiser too"):
        wn.capture(torch.sum)
