"""The boundary in front of the C++ kernels, and the cache of their build."""

import concurrent.futures
import subprocess

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from worldnets._base import private
from worldnets.accel import kernels, native, products
from worldnets.accel.native import build

pytestmark = pytest.mark.skipif(native.library() is None, reason="needs a C++ compiler")
X, V = torch.zeros(4, 6), torch.zeros(6)


@pytest.mark.parametrize(
    "arrays",
    [
        (X, V[:1], V, V, X),
        (X, V, V, V, X[:3]),
        (X.half(), V, V, V, X),
        (X, V.double(), V, V, X),
        (X.bfloat16(), V, V, V, X),
        (torch.zeros(6, 4).T, V, V, V, X),
        (X, V[:1].expand(6), V, V, X),
        (X, None, V, V, X),
        (X.to("meta"), V, V, V, X),
        (X[None].expand(2, 4, 6), V, V, V, X),
    ],
)
def test_an_array_that_does_not_fit_never_reaches_a_kernel(arrays):
    with pytest.raises(RuntimeError, match="cannot take"):
        native.call("norm_act", *arrays, options=(0, 0, 0))


def test_steps_options_and_panels_are_checked_too():
    with pytest.raises(RuntimeError, match="no step 2"):
        native.bind("move", 2, X.expand(2, 4, 6), X.clone(), options=(0,))(2)
    with pytest.raises(RuntimeError, match="other arguments"):
        native.call("move", X, X.clone())
    packed = products.pack(torch.zeros(1, 6, 3))
    with pytest.raises(RuntimeError, match="not packed for it"):
        native.call("matmul_packed", X[None], packed, torch.zeros(1, 4, 99), None, None)


sides = st.sampled_from([1, 7, 33, 255, 300, 1024])


@given(st.integers(1, 2), sides, sides, sides, st.booleans(), st.booleans())
def test_the_product_equals_torchs(groups, m, k, n, flip_a, flip_b):
    a = torch.randn(groups, k, m).mT if flip_a else torch.randn(groups, m, k)
    b = torch.randn(groups, n, k).mT if flip_b else torch.randn(groups, k, n)
    torch.testing.assert_close(products.bmm(a, b, True), a @ b, atol=2e-4, rtol=1e-4)


def as_read(x, rounds=True):
    """What the product makes of a side. A CPU without the instructions does not round."""
    return x.bfloat16().float() if rounds and native.multiplies_bfloat16() else x


@given(st.integers(1, 2), sides, sides, sides, st.integers(0, 2), st.integers(0, 2))
def test_the_rounding_product_equals_torchs_on_rounded_sides(groups, m, k, n, layout_a, layout_b):
    def side(rows, cols, layout):
        x = torch.randn(groups, rows, 2 * cols)[..., ::2]
        return (x, x.contiguous(), x.mT.contiguous().mT)[layout]

    a, b, bias = side(m, k, layout_a), side(k, n, layout_b), torch.randn(groups, n)
    wanted = as_read(a) @ as_read(b) + bias[:, None]
    torch.testing.assert_close(products.native_bmm(a, b, bias, True), wanted, atol=2e-4, rtol=1e-4)


@given(st.integers(1, 2), sides, sides, sides, st.booleans(), st.sampled_from(["AMD", "Intel"]))
def test_a_weights_gradient_equals_autograds(groups, rows, k, n, flip, cpu):
    x, grad = torch.randn(rows, groups * k), torch.randn(rows, groups * n)
    weight = (torch.zeros(groups, n, k).mT if flip else torch.zeros(groups, k, n)).requires_grad_()
    (products.grouped(x, groups) @ weight).backward(products.grouped(grad, groups))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(private, "_cpu_name", lambda: cpu)
        found = products.weight_gradient(x, grad, weight, natively=True)
    torch.testing.assert_close(found, weight.grad, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16])
def test_gates_read_bfloat16_and_give_a_float32_state(state_dtype):
    parts, state = torch.randn(5, 126).bfloat16(), torch.randn(5, 42).to(state_dtype)
    inputs, grad = (parts.requires_grad_(), state.requires_grad_()), torch.randn(5, 42)
    gates = kernels.Gates(blocks=2)
    found, wanted = gates(True, parts, state), gates.plain(parts.float(), state.float())
    assert found.grad_fn.saved_tensors[0].dtype == torch.bfloat16
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, grad) for y in (found, wanted)))


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """The commands that compiled a library, here of one short file."""
    (tmp_path / "one.cpp").write_text('extern "C" int one() { return 1; }')
    monkeypatch.setattr(build, "_HERE", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    commands, run = [], subprocess.run

    def noted(command, **options):
        commands.extend([command] * ("-shared" in command))
        return run(command, **options)

    monkeypatch.setattr(subprocess, "run", noted)
    return commands


def test_a_build_is_reused_until_the_source_or_the_compiler_changes(builds, tmp_path, monkeypatch):
    load = build.library.__wrapped__
    assert (load().one(), load().one(), len(builds)) == (1, 1, 1)
    (tmp_path / "one.cpp").write_text('extern "C" int one() { return 2; }')
    assert (load().one(), len(builds)) == (2, 2)
    monkeypatch.setenv("CXX", "c++ -DOTHER")
    assert (load().one(), len(builds)) == (2, 3)


def test_builds_that_start_together_and_a_cut_file_do_no_harm(builds, tmp_path):
    load = build.library.__wrapped__
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: load().one(), range(3))) == [1, 1, 1]
    for path in list(tmp_path.glob("cache/worldnets/*")):
        content = path.read_bytes()
        path.unlink()
        path.write_bytes(content[:2000])
    before = len(builds)
    assert (load().one(), len(builds)) == (1, before + 1)


@pytest.mark.filterwarnings("error")
def test_a_good_build_is_kept_where_nothing_can_be_cached_or_deleted(builds, tmp_path, monkeypatch):
    def refuse(*args, **options):
        raise OSError("Device or resource busy")

    (tmp_path / "cache").write_text("a file, not a folder")
    monkeypatch.setattr(build.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(build.os, "unlink", refuse)
    assert build.library.__wrapped__().one() == 1


def test_private_operators_have_fallbacks(monkeypatch):
    net = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    fast = set(private.modules(net)), set(private.tensors(net)), private.first_parameter(net)
    monkeypatch.setattr(private, "_MODULE_TABLES", False)
    assert fast[:2] == (set(private.modules(net)), set(private.tensors(net)))
    assert fast[2] is private.first_parameter(net) and private.has_hooks(net)

    x = torch.randn(1, 2, 4, 4, requires_grad=True)
    y, indices = torch.nn.functional.max_pool2d(x, 2, return_indices=True)
    wanted = torch.autograd.grad(y, x, y)[0]
    monkeypatch.setattr(torch.ops, "aten", object())
    torch.testing.assert_close(private.max_pool_backward(y, x, indices), wanted)


@given(st.sampled_from([1, 4, 16, 32]), sides, st.floats(0, 1), st.booleans())
def test_the_product_skips_the_zeros_of_one_hot_rows(classes, n, dense_share, rounds):
    codes = torch.eye(classes)[torch.randint(classes, (1, 700, 512 // classes))].flatten(2)
    codes = torch.where(torch.rand(1, 700, 1) < dense_share, torch.randn_like(codes), 3 * codes)
    a = torch.cat((torch.randn(1, 700, 512), codes), 2)
    a[0, 6, -1] = torch.nan
    b, bias = torch.randn(1, n, 1024).mT, torch.randn(1, n)
    wanted = as_read(a, rounds) @ as_read(b, rounds) + bias
    found = products.native_bmm(a, b, bias, rounds)
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", [(8, 0), (511, 299)])
@pytest.mark.parametrize("rounds", [False, True])
def test_a_bad_weight_that_only_meets_zeros_spoils_its_column(bad, place, rounds):
    rows = 100 * torch.get_num_threads() + 300
    codes, weight = torch.eye(512)[torch.arange(rows) % 8][None], torch.randn(1, 300, 512).mT
    weight[0][place] = bad
    wanted = as_read(weight, rounds)[:, torch.arange(rows) % 8]
    wanted[..., place[1]] = torch.nan
    found = products.native_bmm(codes, weight, rounds=rounds)
    torch.testing.assert_close(found, wanted, equal_nan=True)


def test_a_compilers_path_keeps_its_backslashes(monkeypatch):
    monkeypatch.setattr(build, "_load", lambda command: command)
    monkeypatch.setenv("CXX", r'C:\tools\ccache.exe "C:\Program Files\g++.exe" -g')
    wanted = [r"C:\tools\ccache.exe", r"C:\Program Files\g++.exe", "-g"]
    assert build.library.__wrapped__()[:3] == wanted
