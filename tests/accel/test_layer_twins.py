"""The fast paths of the zoo's networks against the plain ones, on random architectures."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import worldnets as wn
from tests.accel import twins
from tests.accel.conftest import Path
from tests.accel.twins import assert_close, weighted
from tests.io.tiny import scrambled
from worldnets.accel import cnn, native, products, spectral

assert_twins = functools.partial(twins.assert_twins, ran=["layers"])
paths = st.sampled_from(["default", "recompute", "native"]).map(Path)
norms = st.sampled_from([None, wn.LayerNorm, wn.RMSNorm, nn.BatchNorm2d])
activations = st.sampled_from([None, nn.ReLU, nn.SiLU, nn.ELU, nn.Tanh, nn.Mish, nn.GELU])
channels = st.lists(st.integers(3, 20), min_size=1, max_size=2)
LAYERS = [
    (wn.CNN, nn.Conv2d, {"kernel_size": 3, "padding": 1}),
    (wn.CNN, nn.Conv2d, {"kernel_size": (2, 3), "stride": (2, 1), "bias": False}),
    (wn.CNN, nn.Conv2d, {"kernel_size": 3, "padding": 2, "dilation": 2}),
    (wn.CNN, nn.Conv2d, {"kernel_size": 3, "padding": 1, "padding_mode": "circular"}),
    (wn.CNN, wn.PooledConv2d, {"kernel_size": 5}),
    (wn.DeCNN, nn.ConvTranspose2d, {"kernel_size": 4, "stride": 2, "output_padding": 1}),
    *((wn.DeCNN, wn.UpsampleConv2d, {"kernel_size": size}) for size in (1, 3, 5, 7)),
]


def both_ways(shape, channels_last=False):
    def job(net):
        x = torch.randn(shape).to(next(net.parameters()))
        x = x.movedim(-3, -1).contiguous().movedim(-1, -3) if channels_last else x
        y = net(x.requires_grad_())
        weighted(y).backward()
        return y, x.grad

    return job


@settings(max_examples=60)
@given(
    paths,
    st.sampled_from(LAYERS),
    channels,
    norms,
    activations,
    st.tuples(st.integers(2, 11), st.integers(1, 5), st.integers(5, 12), st.integers(5, 12)),
    st.booleans(),
    st.booleans(),
)
def test_convolutions(path, layer, widths, norm, activation, shape, fourier, channels_last):
    torch.manual_seed(0)
    kind, conv, args = layer
    if norm is nn.BatchNorm2d:  # it cancels a bias, whose gradient is then mere rounding
        args = args | {"bias": False}
    net = scrambled(kind(shape[1], widths, conv, args, norm_layer=norm, activation=activation))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cnn, "CPU_TILE", 1)  # several tiles, the last one short
        patch.setattr(spectral, "pays", lambda *args: fourier)
        has_twin = norm is not nn.BatchNorm2d and "padding_mode" not in args
        assert_twins(net, path, both_ways(shape, channels_last), 2e-4, ran=["layers"] * has_twin)


@pytest.mark.parametrize(
    "change",
    [{}, {"padding": 1}, {"output_padding": 1}, {"dilation": 2}, {"groups": 2}, {"bias": False}],
)
def test_a_decoder_that_starts_from_one_pixel(path, monkeypatch, change):
    monkeypatch.setattr(cnn, "CPU_TILE", 1)
    args = {"kernel_size": (5, 4), "stride": 2} | change
    net = scrambled(wn.DeCNN(6, [4, 2], nn.ConvTranspose2d, args, activation=nn.ELU))
    assert_twins(net, path, both_ways((7, 6, 1, 1)))


@given(
    channels,
    st.sampled_from([None, wn.LayerNorm, nn.LayerNorm, wn.RMSNorm, nn.BatchNorm1d]),
    activations,
    st.integers(1, 40),
    st.sampled_from([1, 64, 131, 700]),
)
def test_mlps(widths, norm, activation, inputs, rows):
    torch.manual_seed(0)
    net = scrambled(wn.MLP(inputs, 33, widths, norm_layer=norm, activation=activation)).eval()
    has_twin = rows > 1 and norm is not nn.BatchNorm1d
    assert_twins(net, Path("native"), both_ways((rows, inputs)), 2e-4, ran=["layers"] * has_twin)


def test_nature_cnn(path):
    assert_twins(wn.NatureCNN(4, 16, 44), path, both_ways((2, 3, 4, 44, 44)))


@pytest.mark.parametrize(
    "kind, conv, side", [(wn.CNN, wn.PooledConv2d, 16), (wn.DeCNN, wn.UpsampleConv2d, 8)]
)
def test_a_shape_that_takes_the_fourier_route_by_itself(path, monkeypatch, kind, conv, side):
    made, convolve = [], spectral.convolve
    monkeypatch.setattr(spectral, "convolve", lambda *args: made.append(1) or convolve(*args))
    net = kind(48, [48], conv, {"kernel_size": 5}, norm_layer=wn.RMSNorm, activation=nn.SiLU)
    assert_twins(net, path, both_ways((48, 48, side, side)))
    is_winograds = path.name == "native" and kind is wn.DeCNN  # folded, its kernel is 3x3
    assert bool(made) == (path.device == "cpu" and not is_winograds)


def test_a_nan_stays_in_its_own_frame(path, monkeypatch):
    monkeypatch.setattr(spectral, "pays", lambda *args: True)
    net = path(wn.CNN(2, [4], wn.PooledConv2d, {"kernel_size": 3}, norm_layer=wn.RMSNorm))
    x = torch.randn(3, 2, 6, 6, device=path.device)
    x[1, 0, 2, 2] = torch.nan
    assert net(x).isnan().flatten(1).any(1).tolist() == [False, True, False]


def test_torch_func_transforms(path):
    net = wn.CNN(2, [4], wn.PooledConv2d, {"kernel_size": 3}, norm_layer=wn.RMSNorm)

    def job(net):
        x = torch.randn(2, 3, 2, 4, 4).to(path.device)
        per_item = torch.func.vmap(torch.func.grad(lambda x: net(x).sum()))(x)
        return per_item, torch.autograd.functional.jacobian(net, x[0], vectorize=True)

    assert_twins(net, path, job)


def test_half_precision_stays_near_float32(path):
    net = wn.DeCNN(4, [8, 3], wn.UpsampleConv2d, {"kernel_size": 5}, norm_layer=wn.RMSNorm)
    x = torch.randn(5, 4, 4, 4).to(path.device)
    wanted = path(net)(x)
    assert_close(net.bfloat16()(x.bfloat16()).float(), wanted, 0.05)


@settings(max_examples=25)
@given(st.sampled_from([3, 5]), channels, st.integers(1, 13), st.integers(2, 19), st.booleans())
def test_only_the_winners_of_pooling_pass_gradients_on(kernel, widths, inputs, frames, twice):
    torch.manual_seed(0)
    net = scrambled(wn.CNN(inputs, widths, wn.PooledConv2d, {"kernel_size": kernel}))

    def job(net):
        x = torch.randn(frames, inputs, 8, 12, requires_grad=frames % 2 == 0 or twice)
        loss = weighted(net(x))
        if twice:
            loss = loss + weighted(*torch.autograd.grad(loss, x, create_graph=True))
        loss.backward()
        return loss, x.grad

    with pytest.MonkeyPatch.context() as patch:
        launched, call = [], native.call
        patch.setattr(native, "call", lambda name, *x: launched.append(name) or call(name, *x))
        patch.setattr(spectral, "pays", lambda *args: False)
        assert_twins(net, Path("native"), job, 2e-4)
    assert launched.count("pooled_conv_backward") >= len(widths)


def test_the_native_product_on_rows_that_share_cache_sets():
    a, b = torch.randn(1, 100, 2048), torch.randn(1, 2048, 70)
    assert_close(products.native_bmm(a, b), a @ b, 1e-5)
