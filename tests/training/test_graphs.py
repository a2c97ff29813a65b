"""`wn.capture`: for real on a GPU, and on a CPU against an imitation of CUDA graphs."""

import contextlib
import copy
import subprocess
import sys
from types import SimpleNamespace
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
        self.operators, self.overwritten, self.generators = [], [], {}

    def register_generator_state(self, generator):
        self.generators[generator] = generator.get_state()

    def __torch_dispatch__(self, operator, types, args=(), keywords=None):
        keywords = keywords or {}
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("A capture cannot read a value.")
        if keywords.get("generator") and not self.generators:
            raise RuntimeError("A capture cannot draw from a generator that is not registered.")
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
        for generator, state in self.generators.items():
            generator.set_state(state)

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
    return graphs._Graph(update, [optimizer], device)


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


class Weighted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.loss_weights = torch.nn.Linear(2, 1), {"size": 1.0}
        self.options = SimpleNamespace(power=2)

    def loss(self, x):
        return self.loss_weights["size"] * self.net(x).pow(self.options.power).mean()


def weighted_learner(device):
    """A model and a teacher, with their optimiser inside a holder."""
    torch.manual_seed(0)
    model, teacher = Weighted().to(device), Weighted().to(device)
    inner = wn.LaProp(model.parameters(), 0.01, warmup=0)
    run = SimpleNamespace(model=model, teacher=teacher, inner=inner, calls=0)

    def update(x):
        run.calls += 1
        loss = model.loss(x) + teacher.loss(x).detach()
        inner.zero_grad()
        loss.backward()
        inner.step()
        return loss

    return run, update


class Holder:
    def __init__(self, *optimizers):
        self.optimizers = optimizers

    @property
    def param_groups(self):
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]


CHANGES = {
    "weight": lambda run: run.model.loss_weights.update(size=5.0),
    "option": lambda run: setattr(run.model.options, "power", 4),
    "teacher": lambda run: run.teacher.loss_weights.update(size=5.0),
    "frozen": lambda run: run.model.net.bias.requires_grad_(False),
    "betas": lambda run: run.inner.param_groups[0].update(betas=(0.0, 0.5)),
    "state": lambda run: run.inner.load_state_dict(run.inner.state_dict() | {"state": {}}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_setting_that_changes_after_the_capture_takes_effect(change, device):
    (run, update), (plain, ordinary) = weighted_learner(device), weighted_learner(device)
    update = captured(update, Holder(run.inner), device)
    for step, x in enumerate(torch.randn(12, 3, 2, device=device)):
        if step == 5:
            CHANGES[change](run), CHANGES[change](plain)
        assert_close(update(x), ordinary(x).detach())
    assert run.calls == 8  # it was captured twice, and replayed after each


def test_an_update_that_changes_a_setting_itself_is_refused(device):
    run, learn = weighted_learner(device)

    def anneal(x):
        run.model.loss_weights["size"] *= 0.5
        return learn(x)

    update, x = captured(anneal, run.inner, device), torch.ones(3, 2)
    for _ in range(3):
        update(x)
    with pytest.raises(RuntimeError, match=r"changes \['Weighted.loss_weights.size'\]"):
        update(x)
    decay = lambda x: wn.training.update_linear_decay(run.inner, 1, 10, 0.01, 0)  # noqa: E731
    with pytest.raises(RuntimeError, match="Step the scheduler between calls"):
        captured(decay, run.inner, device)(x)


def test_a_generator_of_the_users_goes_on_drawing(device):
    own, twin = (torch.Generator(device).manual_seed(1) for _ in range(2))
    optimizer = wn.LaProp([torch.ones(1, device=device)])
    update = captured(lambda x: x + torch.rand(4, generator=own, device=device), optimizer, device)
    for _ in range(6):
        assert_close(update(torch.zeros(4)), torch.rand(4, generator=twin, device=device))


def test_another_shape_is_refused(device):
    optimizer = wn.LaProp([torch.ones(1, device=device)])
    update = captured(torch.sum, optimizer, device)
    assert update(torch.ones(3)) == 3
    with pytest.raises(ValueError, match="one update for each shape"):
        update(torch.ones(4))


def fail_a_capture(device):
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


def test_a_failed_capture_gives_back_the_stream_and_the_rate(device, request):
    if device.type == "cpu":
        fail_a_capture(device)
    else:  # in a process of its own, since it can leave CUDA's generator unusable
        program = "from tests.training.test_graphs import *; fail_a_capture(torch.device('cuda'))"
        subprocess.run([sys.executable, "-c", program], check=True, cwd=request.config.rootpath)


def test_on_a_cpu_the_update_runs_as_it_is():
    assert wn.capture(torch.sum, wn.LaProp([torch.ones(1)])) is torch.sum
    with pytest.raises(ValueError, match="Pass the optimiser too"):
        wn.capture(torch.sum)
