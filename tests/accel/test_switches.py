"""That each switch takes the path it names, and what happens where it cannot."""

import functools
import warnings

import pytest
import torch

import worldnets as wn
from tests.accel.conftest import NEEDS_GPU, Path
from tests.accel.twins import (
    act,
    actions_for,
    assert_twins,
    batch_for,
    learn,
    weighted,
    world_model,
)
from worldnets.accel import gate, native, spectral
from worldnets.accel.compiled import Compiled
from worldnets.models.dreamer.fast import acting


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
    mark = "_TapeBackward" if path.name == "native" else "_CollectBackward"
    assert mark in node_names(model(batch_for(model)).loss)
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
            assert_twins(world_model(), Path("native"), learn, word="default")
    assert ["no-such-compiler" in str(warning.message) for warning in caught] == [True]


def test_changing_a_weight_before_the_backward_pass_is_an_error(path):
    model = path(world_model())
    dream = model.rssm.imagine(model.rssm.initial(2), actions_for(2, 5))
    with torch.no_grad():
        model.rssm.core.cell.gates.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        dream.deter.sum().backward()


@pytest.mark.slow
@pytest.mark.filterwarnings("error:wn.accelerate")
@pytest.mark.parametrize("preset", ["dreamer_v1", "dreamer_v3"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def test_the_compiled_path_equals_the_plain_one_and_serves_any_length(monkeypatch, device, preset):
    """This is what `wn.accelerate` does on CUDA. A CPU traces the same graphs."""
    path, choose = Path("cuda-compiled" if device == "cuda" else "compiled"), gate.choose_engine
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if device == "cpu":
        compile = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
        monkeypatch.setattr(
            torch, "compile", lambda function, **options: compile(function, dynamic=False)
        )
        monkeypatch.setattr(
            gate, "choose_engine", lambda *args: choose(*args)._replace(path="compiled")
        )
        monkeypatch.setattr(spectral, "pays", lambda *args: False)

    def job(model):
        out = learn(model, 16, 4)
        dream = model.rssm.imagine(out.last.detach(), actions_for(16, 3))
        weighted(dream.features).backward()
        with torch.compiler.set_stance("fail_on_recompile"):
            return out, dream, model.rssm.imagine(out.last.detach(), actions_for(16, 40))

    assert_twins(world_model(preset), path, job, ran=("layers", "filtering", "imagining"))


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
    assert_twins(model, Path("native"), job, ran=["acting"], word="compiled")
    assert acting._compiled_step._compiled is not None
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
        assert [negate(bad, bad, 1), negate(bad, bad, 2), negate(good, good, 3)] == [
            -1,
            -2,
            "compiled",
        ]
    assert len(caught) == 1


@pytest.mark.parametrize("size, path", [("tiny", "plain"), ("12m", "default")])
def test_only_a_large_rssm_is_traced_by_default(size, path, monkeypatch):
    monkeypatch.undo()
    model = wn.create_model("dreamer_v3", wn.spaces.Vector(2), wn.spaces.Discrete(2), size)
    with gate.watching() as choices:
        model(model.example_batch(1, 4))
    assert [x.path for x in choices if x.job == "filtering"] == [path]
