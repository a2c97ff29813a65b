"""That each switch takes the path it names, and what happens where it cannot."""

import functools
import warnings

import pytest
import torch

import worldnets as wn
from tests.fast import emulation
from tests.fast.conftest import Path
from tests.fast.twins import (
    act,
    actions_for,
    assert_close,
    assert_twins,
    batch_for,
    learn,
    world_model,
)
from worldnets.kernels import graphs, native
from worldnets.kernels.compiled import Compiled


def node_names(tensor):
    seen, todo = set(), [tensor.grad_fn]
    while todo:
        node = todo.pop()
        if node is not None and node not in seen:
            seen.add(node)
            todo += [following for following, _ in node.next_functions]
    return {node.name() for node in seen}


def saved_bytes(model, batch):
    storages = {}

    def note(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        out = model(batch)
    assert out.loss.requires_grad
    return sum(storages.values())


def test_each_path_is_really_taken(path):
    model = path(world_model())
    mark = {"native": "_ScanBackward", "graphs": "_ReplayBackward", "cuda": "_ReplayBackward"}
    assert mark.get(path.name, "_CollectBackward") in node_names(model(batch_for(model)).loss)
    names = node_names(wn.set_fast(model, False)(batch_for(model)).loss)
    assert not [name for name in names if name.startswith("_")]


def test_recomputing_keeps_less():
    model = world_model(obs_space={"image": wn.spaces.Image((64, 64, 3))}, depth=9)
    batch = batch_for(model, 4, 8)
    kept = saved_bytes(model, batch)
    assert kept < saved_bytes(wn.set_fast(model, False), batch)
    assert saved_bytes(wn.set_recompute(wn.set_fast(model)), batch) < 0.5 * kept


@pytest.mark.parametrize("switch", [wn.set_fast, wn.set_recompute, wn.accelerate])
def test_a_switch_refuses_other_things(switch):
    with pytest.raises(TypeError, match="nn.Module"):
        switch({})
    with pytest.raises(TypeError, match="True or False"):
        switch(world_model(), "off")


def test_without_a_compiler_it_warns_once_and_works(monkeypatch):

    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(native, "library", functools.cache(native.library.__wrapped__))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_twins(world_model(), Path("native"), learn)
    assert ["no-such-compiler" in str(warning.message) for warning in caught] == [True]


def test_a_shape_is_captured_once_and_only_so_many(monkeypatch):
    emulation.install(monkeypatch)
    monkeypatch.setattr(graphs, "MAX_CAPTURES", 2)
    made, capture = [], graphs._Capture
    monkeypatch.setattr(graphs, "_Capture", lambda *args: made.append(1) or capture(*args))
    lengths = 2, 2, 3, 2, 4, 3
    model = assert_twins(world_model(), Path("graphs"), lambda m: [learn(m, 3, n) for n in lengths])
    assert len(made) == 2
    assert not wn.accelerate(model, False).rssm._graphs.captures


def test_a_failed_capture_warns_once_and_works(monkeypatch):
    emulation.install(monkeypatch)

    def refuse(self, work):
        raise RuntimeError("no Triton")

    monkeypatch.setattr(emulation.Recorder, "warm_up", refuse)
    with pytest.warns(RuntimeWarning, match="no Triton") as caught:
        assert_twins(world_model(), Path("graphs"), lambda m: [learn(m), learn(m, 2)])
    assert len([warning for warning in caught if "no Triton" in str(warning.message)]) == 1


def test_changing_a_weight_before_the_backward_pass_is_an_error(path):
    model = path(world_model())
    dream = model.rssm.imagine(model.rssm.initial(2), actions_for(2, 5))
    with torch.no_grad():
        model.rssm.core.cell.gates.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        dream.deter.sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["dreamer_v1", "dreamer_v3"])
def test_the_compiled_step_equals_the_plain_one_and_serves_any_length(monkeypatch, preset):
    """The step that CUDA graphs capture, here compiled for the CPU and run without a capture."""
    monkeypatch.setattr(graphs, "CudaRecorder", emulation.Recorder)
    monkeypatch.setattr(native, "library", lambda: None)

    def directly(self, tuned, plain, key, inputs, weights):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x):
            return tuned(*inputs, *weights)

    monkeypatch.setattr(graphs.Graphs, "run", directly)
    model = assert_twins(world_model(preset), Path("graphs"), learn)
    assert "CompiledFunctionBackward" in node_names(model(batch_for(model)).loss)
    with torch.compiler.set_stance("fail_on_recompile"):
        batch = batch_for(model, 3, 40)
        found = model(batch, sample=True, generator=torch.Generator().manual_seed(0))
    wanted = wn.set_fast(model, False)(batch, generator=torch.Generator().manual_seed(0))
    assert_close(found, wanted)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:wn.accelerate")
def test_the_compiled_acting_step_follows_weights_hooks_and_errors():
    def job(model):
        states = act(model)
        for parameter in model.parameters():
            parameter.data.mul_(0.5)
        with torch.compiler.set_stance("fail_on_recompile"):
            states += act(model)
        model.rssm.core.register_forward_hook(lambda module, args, y: 0.5 * y)
        return states + act(model)

    model = world_model("dreamer_v3_2023")
    assert_twins(model, Path("native"), job)
    assert wn.world_model._compiled_step._compiled is not None
    obs, action = model.obs_space.example(), model.action_space.example()
    with torch.no_grad(), pytest.raises(ValueError, match="action/grip is out of range"):
        wn.accelerate(model).step(obs, action | {"grip": 3}, False)
    with torch.no_grad(), pytest.raises(ValueError, match="state.deter"):
        model.step(obs, action, False, wn.RSSMState(torch.zeros(2), torch.zeros(2)))


def test_a_step_that_cannot_compile_warns_once_and_spares_other_models(monkeypatch):
    bad, good = torch.nn.Identity(), torch.nn.Identity()

    def compiled(model, x):
        return 1 / 0 if model is bad else "compiled"

    monkeypatch.setattr(torch, "compile", lambda function, **options: compiled)
    negate = Compiled(lambda model, x: -x)
    with pytest.warns(RuntimeWarning, match="division by zero") as caught:
        assert [negate(bad, 1), negate(bad, 2), negate(good, 3)] == [-1, -2, "compiled"]
    assert len(caught) == 1


def test_a_kernel_that_cannot_compile_warns_once_and_works(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: 1 / 0)
    negate = Compiled(lambda x: -x)
    with pytest.warns(RuntimeWarning, match="division by zero") as caught:
        assert [negate(1), negate(2)] == [-1, -2]
    assert len(caught) == 1
