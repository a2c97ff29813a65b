import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import worldnets as wn
from tests.observations.samples import scramble


def test_mlp_is_miniblocks_and_a_plain_linear_layer():
    net = wn.MLP(3, 2, [5, 4], {"bias": False}, nn.Dropout, (0.5,), nn.LayerNorm, None, nn.Tanh)
    weights, x = scramble(net).eval().state_dict(), torch.randn(7, 3)
    expected = x
    for linear, norm in ((0, 2), (4, 6)):
        expected = expected @ weights.pop(f"_model.{linear}.weight").T
        affine = (weights.pop(f"_model.{norm}.{name}") for name in ("weight", "bias"))
        expected = F.layer_norm(expected, expected.shape[-1:], *affine).tanh()
    expected = expected @ weights.pop("_model.8.weight").T + weights.pop("_model.8.bias")
    assert_close(net(x), expected)
    assert not weights
    assert (type(net.model), len(net.model)) == (nn.Sequential, 9)
    assert (net.output_dim, net.flatten_dim) == (2, None)


def test_without_output_dim_the_last_layer_is_activated():
    net = wn.MLP(3, hidden_sizes=[5, 4])
    assert net.output_dim == 4 and net(torch.randn(50, 3)).min() == 0


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_an_output_of_width_zero():
    net = wn.MLP(3, 0, [4])
    assert net.output_dim == 0 and net(torch.zeros(2, 3)).shape == (2, 0)


def test_classes_and_arguments_per_layer():
    eps = [{"eps": 0.1}, {"eps": 0.2}]
    net = wn.MLP(3, None, [5, 4], None, None, None, nn.LayerNorm, eps, (nn.Tanh, None))
    kinds = [nn.Linear, nn.LayerNorm, nn.Tanh, nn.Linear, nn.LayerNorm]
    assert [type(layer) for layer in net.model] == kinds
    assert (net.model[1].eps, net.model[4].eps) == (0.1, 0.2)


def test_numpy_sizes_become_plain_integers():
    net = wn.MLP(np.int64(3), np.int32(2), np.array([4, 5]))
    assert net(torch.zeros(3)).shape == (2,) and type(net.output_dim) is int


@pytest.mark.parametrize(("flatten_dim", "lead"), [(True, (5,)), (1, (5,)), (0, ()), (-2, (4, 5))])
def test_flattening(flatten_dim, lead):
    net, x = wn.MLP((2, 3), 4, flatten_dim=flatten_dim), torch.randn(*lead, 2, 3)
    assert net.flatten_dim == int(flatten_dim)
    assert_close(net(x), net.model(x.reshape(*lead, 6)))


def test_a_shape_without_flattening_warns():
    with pytest.warns(UserWarning, match="flatten_dim"):
        assert wn.MLP((2, 3), 4)(torch.zeros(6)).shape == (4,)


@pytest.mark.parametrize(
    "options",
    [
        {"norm_layer": nn.BatchNorm1d},
        {"norm_layer": nn.GroupNorm, "norm_args": (2,)},
        {"activation": nn.PReLU, "act_args": (4,)},
    ],
)
def test_layers_that_want_features_on_axis_one_get_them(options):
    net, x = scramble(wn.MLP(3, 2, [4], **options)), torch.randn(2, 4, 3)
    assert_close(net(x), net.model(x.flatten(0, 1)).unflatten(0, (2, 4)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "at least one layer"),
        ({"hidden_sizes": 4}, r"write \[4\]"),
        ({"hidden_sizes": [4, 0]}, r"hidden_sizes\[1\]"),
        ({"output_dim": 2.5}, "output_dim.*integer"),
        ({"hidden_sizes": [4, 5, 6], "layer_args": [{"bias": False}]}, "1 entries for 3 layers"),
        ({"hidden_sizes": [4], "layer_args": ({"bias": False},)}, "tuple of dicts"),
        ({"hidden_sizes": [4], "activation": nn.ReLU()}, "without the parentheses"),
        ({"hidden_sizes": [4], "norm_layer": nn.LayerNorm, "norm_args": [(4,)] * 2}, "norm_args"),
    ],
)
def test_bad_construction(options, message):
    with pytest.raises(ValueError, match=message):
        wn.MLP(3, **options)


def test_bad_input():
    with pytest.raises(ValueError, match=r"\(\.\.\., 3\), got \(3, 2\)"):
        wn.MLP(3, 2)(torch.zeros(3, 2))
    with pytest.raises(TypeError, match="takes a tensor"):
        wn.MLP(3, 2, flatten_dim=1)(np.zeros((2, 3)))


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("per_member", [False, True])
def test_an_ensemble_equals_its_members_run_one_by_one(per_member, layer_norm):
    net = scramble(wn.EnsembleMLP(3, 2, [6], members=4, layer_norm=layer_norm, activation=nn.Tanh))
    x = torch.randn(4, 5, 3)
    first, _, norm, _, last = net.layers
    for i, output in enumerate(net(x, per_member=per_member)):
        hidden = (x[i] if per_member else x) @ first.weight[i] + first.bias[i]
        if layer_norm:
            hidden = F.layer_norm(hidden, (6,), norm.weight[i], norm.bias[i])
        assert_close(output, hidden.tanh() @ last.weight[i] + last.bias[i])


def test_ensemble_members_start_apart_and_learn_apart():
    net = wn.EnsembleMLP(3, 2, [16], members=3, layer_norm=True)
    output = net(torch.randn(5, 3))
    assert torch.pdist(output.flatten(1)).min() > 0.1
    output[1].square().sum().backward()
    assert all(p.grad[1].any() and not p.grad[[0, 2]].any() for p in net.parameters())


def test_ensemble_dropout_acts_only_in_training():
    net, x = wn.EnsembleMLP(3, 2, [16], members=2, dropout=0.5), torch.randn(5, 3)
    assert not torch.equal(net(x), net(x))
    assert torch.equal(net.eval()(x), net(x))


def test_per_member_input_needs_the_members_first():
    with pytest.raises(ValueError, match=r"\(4, \.\.\., 3\), got \(5, 3\)"):
        wn.EnsembleMLP(3, 2, members=4)(torch.zeros(5, 3), per_member=True)


@pytest.mark.parametrize("rate", [0.01, 0.5])
def test_an_ensembles_dropout_has_its_rate_and_keeps_the_mean(rate):
    y = wn.EnsembleMLP(1, 1, [1], members=1, dropout=rate).layers[1](torch.ones(3, 333_333))
    assert (y == 0).float().mean().item() == pytest.approx(rate, rel=0.05)
    assert y.mean().item() == pytest.approx(1, abs=0.005)
