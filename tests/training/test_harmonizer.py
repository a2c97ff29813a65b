import copy
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from tests.training.tiny import tiny_batch, tiny_model
from worldnets.training import Harmonizer


def at(s, dtype=torch.float32):
    harmonizer = Harmonizer().to(dtype)
    nn.init.constant_(harmonizer.get_harmony(), s)
    return harmonizer


@given(st.floats(-10, 10))
def test_a_loss_is_weighted_elementwise(s):
    harmonizer, loss = at(s, torch.float64), torch.rand(2, 3, dtype=torch.float64)
    assert_close(harmonizer(loss), loss / math.exp(s) + math.log(1 + math.exp(s)))
    assert_close(harmonizer(loss, regularize=False), loss / math.exp(s))


@pytest.mark.parametrize("loss", [0.01, 1.0, 500.0])
def test_the_gradient_vanishes_at_the_known_optimum(loss):
    harmonizer = at(math.log((loss + math.sqrt(loss**2 + 4 * loss)) / 2))
    harmonizer(torch.tensor(loss)).backward()
    assert harmonizer.harmony_s.grad.item() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("s", "dtype"), [(89, torch.float32), (12, torch.float16), (-50, torch.float32)]
)
def test_extreme_scales_stay_finite(s, dtype):
    harmonizer = at(s, dtype)
    loss = harmonizer(torch.ones((), dtype=dtype))
    loss.backward()
    assert loss.item() == pytest.approx(math.exp(-s) + math.log1p(math.exp(s)))
    slope = 1 / (1 + math.exp(-s)) - math.exp(-s)
    assert harmonizer.harmony_s.grad.item() == pytest.approx(slope, rel=1e-3)


@pytest.mark.parametrize("names", [None, ["a"]])
def test_a_negative_loss_gets_the_scale_of_its_magnitude(names):
    harmonizer, loss = Harmonizer(names=names), torch.tensor(-1.0, requires_grad=True)
    optimizer = torch.optim.SGD([{"params": harmonizer.parameters()}], 0.5)
    for _ in range(40):
        loss.grad = harmonizer.harmony_s.grad = None
        total = harmonizer({"a": loss} if names else loss)
        total.backward()
        optimizer.step()
    scale = (1 + math.sqrt(5)) / 2
    assert total.item() == pytest.approx(-1 / scale + math.log(1 + scale), abs=1e-4)
    assert loss.grad.item() == pytest.approx(1 / scale, abs=1e-4)


def test_it_weights_a_world_models_losses():
    model = tiny_model()
    model.loss_weights["continue"] = 0
    harmonizer = Harmonizer(names=model.loss_weights)
    out = model(tiny_batch())
    assert_close(harmonizer(out.losses, regularize=False), out.loss)
    harmonizer(out.losses).backward()
    weights = sorted(model.loss_weights.items())
    slopes = [0.5 - w * out.losses[name].mean().item() if w else 0 for name, w in weights]
    assert harmonizer.get_harmony().grad.tolist() == pytest.approx(slopes, abs=1e-4)
    assert all(weight.grad is not None for weight in model.parameters())


def test_other_names_are_refused():
    with pytest.raises(ValueError, match=r"\['a', 'cam.left'\], got \['a'\]"):
        Harmonizer(names=["cam.left", "a"])({"a": torch.ones(1)})
    with pytest.raises(TypeError, match="names="):
        Harmonizer()({"a": torch.ones(1)})


@pytest.mark.parametrize(("names", "shape"), [(None, ()), (["a", "b"], (2,))])
def test_it_survives_meta_casts_and_copies(names, shape):
    harmonizer = Harmonizer("meta", names=names).to_empty(device="cpu")
    nn.init.ones_(harmonizer.harmony_s)
    harmonizer.reset_parameters()
    assert harmonizer.get_harmony() is harmonizer.harmony_s
    owner = nn.Sequential(harmonizer).double()
    for twin in (copy.deepcopy(owner), pickle.loads(pickle.dumps(owner))):
        assert_close(dict(twin.state_dict()), {"0.harmony_s": torch.zeros(shape).double()})
