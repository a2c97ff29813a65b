import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import worldnets as wn


def test_cnn_activates_every_layer_and_flattens_nothing():
    net, x = wn.CNN(3, [4, 5], layer_args=[(3,), (2, 2)]), torch.randn(2, 3, 8, 10)
    w = net.state_dict()
    assert list(w) == [f"_model.{i}.{name}" for i in (0, 2) for name in ("weight", "bias")]
    hidden = F.conv2d(x, w["_model.0.weight"], w["_model.0.bias"]).relu()
    assert_close(net(x), F.conv2d(hidden, w["_model.2.weight"], w["_model.2.bias"], 2).relu())
    assert net.output_dim == 5 and type(net.model) is nn.Sequential


def test_decnn_ends_linearly_where_its_lists_end_in_none():
    net = wn.DeCNN(
        3, [4, 2], layer_args=(2, 2), norm_layer=[nn.LayerNorm, None], activation=[nn.ELU, None]
    )
    w, x = net.state_dict(), torch.randn(2, 3, 2, 3)
    assert list(w) == [f"_model.{i}.{name}" for i in (0, 1, 3) for name in ("weight", "bias")]
    hidden = F.conv_transpose2d(x, w["_model.0.weight"], w["_model.0.bias"], 2)
    hidden = F.elu(F.layer_norm(hidden.movedim(1, -1), (4,)).movedim(-1, 1))
    assert_close(net(x), F.conv_transpose2d(hidden, w["_model.3.weight"], w["_model.3.bias"], 2))
    assert net.output_dim == 2


@pytest.mark.parametrize("rank", [1, 3])
def test_convolutions_of_other_ranks_take_leading_dimensions(rank):
    net = wn.CNN(2, [4], getattr(nn, f"Conv{rank}d"), (3,), norm_layer=nn.LayerNorm)
    x = torch.randn(3, 2, 2, *[5] * rank)
    assert_close(net(x), torch.stack([net.model(row) for row in x]))


@given(
    st.sampled_from([wn.CNN, wn.DeCNN]),
    st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(0, 1)),
    st.tuples(st.integers(8, 12), st.integers(8, 12)),
)
def test_output_shape_is_that_of_a_real_call(kind, geometry, size):
    net = kind(2, [3, 4], layer_args=geometry, norm_layer=nn.BatchNorm2d)
    shape = net.output_shape((2, *size))
    assert net.training and net.model[1].num_batches_tracked == 0
    assert shape == net(torch.zeros(2, 2, *size)).shape[1:]


def test_output_shape_of_an_image_that_is_too_small():
    with pytest.raises(ValueError, match=r"\(3, 2, 2\) does not fit"):
        wn.CNN(3, [4], layer_args=(5,)).output_shape((3, 2, 2))


@pytest.mark.parametrize("kind", [wn.CNN, wn.DeCNN])
def test_bad_construction_and_input(kind):
    with pytest.raises(ValueError, match="hidden_channels"):
        kind(3, [])
    with pytest.raises(ValueError, match="1 entries for 3 layers"):
        kind(3, [4, 5, 6], layer_args=[(3,)])
    net = kind(3, [4], layer_args=(3,))
    with pytest.raises(ValueError, match=r"\(\.\.\., 3, H, W\), got \(8, 8, 3\)"):
        net(torch.zeros(8, 8, 3))
    with pytest.raises(ValueError, match="expects floats"):
        net(torch.zeros(3, 8, 8, dtype=torch.uint8))


def test_nature_cnn_is_dqns_network_on_unscaled_pixels():
    net, x = wn.NatureCNN(4, 16, (36, 44)), 5 * torch.rand(2, 4, 36, 44)
    w, expected = net.state_dict(), x
    for i, shape, stride in ((0, (32, 4, 8, 8), 4), (2, (64, 32, 4, 4), 2), (4, (64, 64, 3, 3), 1)):
        weight, bias = w.pop(f"_model.{i}.weight"), w.pop(f"_model.{i}.bias")
        assert weight.shape == shape
        expected = F.conv2d(expected, weight, bias, stride).relu()
    assert_close(net(x), F.linear(expected.flatten(1), w.pop("fc.weight"), w.pop("fc.bias")).relu())
    assert not w and isinstance(net, wn.CNN) and net.output_dim == 16


@pytest.mark.parametrize(("size", "width"), [(36, 64), (64, 1024), (84, 3136)])
def test_nature_cnn_without_features_gives_the_flat_convolution(size, width):
    net = wn.NatureCNN(1, None, size)
    assert net.fc is None and net.output_dim == width
    assert net(torch.zeros(1, size, size)).shape == (width,)
    assert net(torch.zeros(0, 1, size, size)).shape == (0, width)


def test_nature_cnn_checks_the_size():
    for size in (35, (64, 35)):
        with pytest.raises(ValueError, match="at least 36"):
            wn.NatureCNN(3, 8, size)
    with pytest.raises(ValueError, match="screen_size"):
        wn.NatureCNN(3, 8)(torch.zeros(3, 84, 84))


@pytest.mark.parametrize("lead", [(), (2,), (2, 3), (0,), (2, 0, 3)])
@pytest.mark.parametrize(
    ("output_dim", "item"), [(-1, (20,)), ((-1,), (20,)), (20, (20,)), ([5, -1], (5, 4))]
)
def test_cnn_forward_folds_any_leading_dimensions(lead, output_dim, item):
    conv, x = nn.Conv2d(3, 5, 3), torch.randn(*lead, 3, 4, 4)
    expected = conv(x.reshape(-1, 3, 4, 4)).reshape(*lead, *item)
    assert_close(wn.cnn_forward(conv, x, (3, 4, 4), output_dim), expected)


def test_cnn_forward_takes_vectors_and_transposed_input():
    x = torch.randn(2, 3, 4).transpose(0, 1)
    assert_close(wn.cnn_forward(torch.neg, x, 4, (2, 2)), -x.reshape(3, 2, 2, 2))


@pytest.mark.parametrize("shape", [(2, 4, 4, 3), (2, 3, 8, 8), (4, 4)])
def test_cnn_forward_refuses_input_that_merely_reshapes(shape):
    with pytest.raises(ValueError, match=r"\(\.\.\., 3, 4, 4\)"):
        wn.cnn_forward(nn.Identity(), torch.zeros(shape), (3, 4, 4), -1)


@pytest.mark.parametrize("output_dim", [7, (5, -1), (-1, -1)])
def test_cnn_forward_refuses_an_output_that_does_not_fit(output_dim):
    with pytest.raises(ValueError, match="output_dim"):
        wn.cnn_forward(nn.Identity(), torch.zeros(2, 3, 4, 4), (3, 4, 4), output_dim)


def test_geometry_is_given_directly_for_all_layers_or_for_each():
    net = wn.CNN(
        1, [2, 3], layer_args={"bias": False}, kernel_size=[5, (1, 3)], stride=2, padding=1
    )
    settings = [(m.kernel_size, m.stride, m.padding, m.bias) for m in net.model[::2]]
    assert settings == [((5, 5), (2, 2), (1, 1), None), ((1, 3), (2, 2), (1, 1), None)]
    with pytest.raises(ValueError, match="other keywords"):
        wn.DeCNN(1, [2], layer_args={"stride": 1}, kernel_size=3, stride=2)


@given(
    st.sampled_from(
        [
            {"kernel_size": 4, "stride": 2, "padding": 1},
            {"kernel_size": [(5, 2), 3], "stride": [3, (1, 2)]},
            {"kernel_size": 1, "stride": 2, "padding": 2},
            {"kernel_size": 4, "padding": "same"},
            {"kernel_size": 3, "layer_args": {"dilation": 2}},
            {"kernel_size": 3, "cnn_layer": wn.PooledConv2d},
        ]
    ),
    st.integers(12, 25),
    st.integers(12, 25),
)
def test_a_mirror_returns_to_the_exact_input_size(options, height, width):
    cnn = wn.CNN(3, [4, 5], norm_layer=wn.LayerNorm, activation=nn.SiLU, **options)
    decnn, x = wn.DeCNN.mirror(cnn, (3, height, width)), torch.randn(2, 3, height, width)
    assert decnn(cnn(x)).shape == x.shape
    assert [type(m) for m in decnn.model[1:-1]] == [type(m) for m in cnn.model[1:3]]
    assert not set(decnn.parameters()) & set(cnn.parameters())


@pytest.mark.parametrize("features, size", [(32, 84), (None, 64), (8, (50, 37))])
def test_the_mirror_of_a_nature_cnn_reaches_every_pixel(features, size):
    cnn = wn.NatureCNN(2, features, size)
    x = torch.randn(3, 2, *cnn.input_dim)
    y = wn.DeCNN.mirror(cnn)(cnn(x))
    assert y.shape == x.shape and y.std((0, 1)).min() > 0
    with pytest.raises(ValueError, match="shape of one input"):
        wn.DeCNN.mirror(wn.CNN(1, [2], kernel_size=3))


@pytest.mark.parametrize("kind", [wn.CNN, wn.DeCNN])
@pytest.mark.parametrize("options", [{}, {"stride": 2}, {"layer_args": [(3,), {"bias": False}]}])
def test_a_missing_kernel_size_is_named(kind, options):
    with pytest.raises(TypeError, match="Pass kernel_size=3") as caught:
        kind(3, [16, 32], **options)
    assert "layer_args" not in str(caught.value)
    assert kind(3, [16, 32], wn.PooledConv2d).output_shape((3, 8, 8)) == (32, 2, 2)
