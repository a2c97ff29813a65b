import pytest
import torch
from torch.testing import assert_close

import worldnets as wn
from tests.own_models import Mine, Recurrent
from worldnets.core import registry
from worldnets.spaces import Discrete, Image, Vector

SPACES = Vector(2), Discrete(3)
PRESETS = "dreamer_v1 dreamer_v2 dreamer_v3_2023 dreamer_v3 transformer state_space r2dreamer"


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "BUILDERS", dict(registry.BUILDERS))


def test_the_names_come_in_the_order_of_the_families():
    assert wn.list_models()[:8] == [*PRESETS.split(), "dreamer4"]


@pytest.mark.parametrize("name", PRESETS.split())
def test_a_name_gives_its_preset_and_keywords_go_to_the_model_or_the_config(name):
    space = {"eye": Image((8, 8, 3)), "arm": Vector(2)}
    model = wn.create_model(name, space, Discrete(3), deter=32, reward=False, encode_only=["eye"])
    assert model.config == getattr(wn.presets, name)("tiny", deter=32)
    assert (model.reward, model.encode_only) == (None, ("eye",))


@pytest.mark.parametrize(
    "name, size, millions",
    [("dreamer_v3", "12M", 8.85), ("dreamer4", "10m", 10), ("dreamer4", "2b", 2000)],
)
def test_a_published_size_has_about_its_number_of_parameters(name, size, millions):
    with torch.device("meta"):
        model = wn.create_model(name, Image((64, 64, 3)), Vector(6), size)
    assert wn.training.numel(model) == pytest.approx(1e6 * millions, rel=0.15)


def test_a_class_of_ones_own_gets_the_changes_and_a_function_the_size_too():
    def build(obs_space, action_space, size, noise=0.0):
        return Recurrent(obs_space, action_space, {"tiny": 4, "large": 16}[size], noise=noise)

    wn.register_model("mine", Recurrent)
    wn.register_model("sized", build)
    assert wn.list_models()[-2:] == ["mine", "sized"]
    assert wn.create_model("mine", *SPACES, width=5).feature_dim == 5
    assert [wn.create_model("sized", *SPACES, x).feature_dim for x in ("tiny", "large")] == [4, 16]
    with pytest.raises(ValueError, match="has one size, so leave out size='large'"):
        wn.create_model("mine", *SPACES, "large")


def test_a_name_is_taken_once_but_a_notebooks_cell_may_run_twice():
    for _ in range(2):

        class Cell(Mine): ...

        wn.register_model("cell", Cell)
    assert type(wn.create_model("cell", *SPACES)) is Cell
    elsewhere = type("Cell", (Mine,), {"__module__": "other", "__qualname__": Cell.__qualname__})
    for name, build in ("cell", Mine), ("cell", elsewhere), ("dreamer_v3", Cell):
        with pytest.raises(ValueError, match=f"registered as '{name}' already"):
            wn.register_model(name, build)


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match="no model 'dreamerv3'. Did you mean `dreamer_v3`"):
        wn.create_model("dreamerv3", *SPACES)
    with pytest.raises(ValueError, match="Choose from dreamer_v1, "):
        wn.create_model("genie", *SPACES)
    with pytest.raises(ValueError, match=r"one of \['tiny', '10m', '2b'\], got '12m'"):
        wn.create_model("dreamer4", *SPACES, "12m")
    with pytest.raises(TypeError, match="a name and a class or function"):
        wn.register_model(Mine, "mine")
    wn.register_model("layer", lambda *spaces: wn.MLP(2, 2))
    with pytest.raises(TypeError, match="must give a wn.Model, got MLP"):
        wn.create_model("layer", *SPACES)


@pytest.mark.parametrize(
    "name, size, kind, lr",
    [
        ("dreamer_v1", "published", wn.training.Adam, 6e-4),
        ("dreamer_v2", "published", wn.training.Adam, 2e-4),
        ("dreamer_v3_2023", "XS", wn.training.Adam, 1e-4),
        ("dreamer_v3", "1m", wn.LaProp, 4e-5),
    ],
)
def test_a_published_size_has_its_papers_optimiser(name, size, kind, lr):
    model = wn.create_model(name, *SPACES, size, units=8, deter=8, hidden=8)
    optimizer, faster = model.make_optimizer(), model.make_optimizer(0.1)
    assert (type(optimizer), optimizer.defaults["lr"], faster.defaults["lr"]) == (kind, lr, 0.1)
    assert_close(optimizer.param_groups[0]["params"], list(model.parameters()))
