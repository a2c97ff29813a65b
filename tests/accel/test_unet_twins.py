"""Winograd's convolution and the fused FiLM, alone and within the U-Nets."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import worldnets as wn
from tests.accel.conftest import Path
from tests.accel.twins import assert_close, assert_twins, kernels_of, on_threads, weighted
from tests.io.tiny import scrambled
from worldnets.accel import kernels, native, unet, winograd

pytestmark = pytest.mark.skipif(native.library() is None, reason="needs a C++ compiler")
NATIVE, JOBS = Path("native"), ["convolution", "block"]
sides, widths = st.integers(1, 14), st.sampled_from([16, 17, 40, 67])


@pytest.fixture(autouse=True)
def small_frames_have_twins(monkeypatch):
    monkeypatch.setattr(winograd, "LEAST_WORK", 0)
    monkeypatch.setattr(unet, "LEAST_VALUES", 0)


def with_gradients(function, inputs, grad):
    y = function(*inputs)
    return y, torch.autograd.grad(y, inputs, grad)


@given(st.integers(1, 3), sides, sides, widths, widths, st.booleans())
@example(5, 45, 38, 16, 17, False)  # several chunks of tiles, which cross frames
def test_the_convolution_equals_torchs_in_float64(frames, rows, cols, inputs, outputs, last):
    layout = torch.channels_last if last else torch.contiguous_format
    x, grad = (torch.randn(frames, rows, cols, n) for n in (inputs, outputs))
    weight = torch.randn(outputs, inputs, 3, 3).contiguous(memory_format=layout)
    given = [t.requires_grad_() for t in (x, weight, torch.randn(outputs))]

    def exact(x, weight, bias):
        y = F.conv2d(x.movedim(3, 1).double(), weight.double(), bias.double(), padding=1)
        return y.movedim(1, 3).float()

    wanted = with_gradients(exact, given, grad)
    for threads in 1, 3:
        with on_threads(threads):
            assert_close(with_gradients(winograd.convolve, given, grad), wanted, 1e-5)


@given(st.integers(1, 3), st.integers(2, 90), st.integers(0, 3), st.sampled_from(["silu", "gelu"]))
@example(1, 900, 2, "silu")  # one frame, which the threads share
def test_film_equals_its_formula_far_from_zero(frames, pixels, groups, activation):
    x, grad = torch.randn(2, frames, pixels, 18)
    given = (x + 30).flatten(1).requires_grad_(), torch.randn(frames, 36, requires_grad=True)

    def exact(x, steer):
        x, (scale, shift) = x.view(frames, pixels, 18).double(), steer[:, None].chunk(2, -1)
        x = F.group_norm(x.mT, groups).mT if groups else x
        return getattr(F, activation)(x * (1 + scale) + shift).flatten(1).float()

    film = kernels.Film(18, groups, activation)
    with on_threads(2):
        found = with_gradients(lambda *inputs: film(True, *inputs), given, grad.flatten(1))
    assert_close(found, with_gradients(exact, given, grad.flatten(1)))


def small(kind, **options):
    torch.manual_seed(0)
    net = scrambled(kind(17, 5, [18, 64], **options))
    net.load_state_dict(
        {key: x / 4 for key, x in net.state_dict().items()}
    )  # or the values explode
    return net


def learn(net, twice=False):
    inputs = [torch.randn(2, 3, *shape, requires_grad=True) for shape in ((17, 13, 18), (5,))]
    loss = weighted(y := net(*inputs))
    if twice:
        loss = weighted(torch.autograd.grad(loss, inputs[0], create_graph=True)[0])
    loss.backward()
    with torch.no_grad():
        return y, [x.grad for x in inputs], net(*inputs)


@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize("kind", [wn.UNet, wn.Hourglass])
def test_a_unet_and_its_second_derivative(kind, twice):
    net = small(kind, **{"depths": 1, "middle": 0} if kind is wn.UNet else {})
    launched = kernels_of(lambda: assert_twins(net, NATIVE, lambda x: learn(x, twice), 3e-4, JOBS))
    assert {"winograd", "winograd_backward", "film", "film_backward"} <= launched


def test_a_hooked_norm_another_activation_and_an_edited_convolution_run_as_they_are():
    net = small(wn.UNet, depths=1, middle=1, middle_attention=False)
    net.middle[0].norm1.register_forward_hook(lambda _, inputs, y: -y)
    net.descent[0][0].activation = nn.ELU(0.3)
    net.stem.padding_mode = "circular"
    assert_twins(net, NATIVE, learn, 3e-4, JOBS)


def test_a_condition_of_the_wrong_width_gets_the_plain_error():
    with pytest.raises(ValueError, match="condition"):
        wn.accelerate(small(wn.UNet))(torch.zeros(2, 17, 8, 8), torch.zeros(2, 6))


def test_a_decoders_folded_kernels_take_winograds_route():
    args = {"kernel_size": 5}
    net = scrambled(wn.DeCNN(20, [16, 5], wn.UpsampleConv2d, args, activation=nn.SiLU))

    def job(net):
        weighted(y := net(x := torch.randn(4, 20, 5, 7, requires_grad=True))).backward()
        return y, x.grad

    assert "winograd" in kernels_of(lambda: assert_twins(net, NATIVE, job, ran=["layers"]))
