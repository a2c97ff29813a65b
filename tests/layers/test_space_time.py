import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import worldnets as wn
from tests.observations.samples import scramble

SIDES = st.integers(1, 20)


@given(st.lists(st.integers(0, 2), max_size=2), st.integers(1, 3), SIDES, SIDES, st.integers(1, 9))
def test_patches_of_any_size_are_torchs_and_come_back(lead, channels, height, width, patch):
    images = torch.randint(256, (*lead, channels, height, width)).byte()
    patches = wn.patchify(images, patch)
    assert_close(wn.unpatchify(patches, patch, (height, width)), images)
    roomy = F.pad(images.float(), (0, patch - 1, 0, patch - 1))  # `unfold` drops what is left over
    wanted = F.unfold(roomy.reshape(-1, *roomy.shape[-3:]), patch, stride=patch).mT.byte()
    assert_close(patches, wanted.reshape(*lead, *wanted.shape[1:]))


def test_patches_that_do_not_fit_are_named():
    with pytest.raises(ValueError, match=r"\(..., C, H, W\)"):
        wn.patchify(torch.zeros(8, 8), 4)
    with pytest.raises(ValueError, match="`patch` must be at least 1"):
        wn.patchify(torch.zeros(3, 8, 8), 0)
    with pytest.raises(ValueError, match=r"have patches \(..., 6, C \* 16\)"):
        wn.unpatchify(torch.zeros(4, 48), 4, (8, 9))


def build(layers=4, time_every=2, window=3):
    options = {"heads": 2, "kv_heads": 1, "time_every": time_every, "window": window}
    return scramble(wn.SpaceTimeTransformer(8, layers, **options)).double()


def frames(*lead):
    return torch.randn(*lead, 3, 8).double()


def test_every_fourth_block_runs_over_time_on_each_slot_and_the_others_on_each_frame():
    net, x = scramble(wn.SpaceTimeTransformer(8, 8, heads=2)).double(), frames(5)
    is_first, mask, y = torch.arange(5) == 2, torch.ones(3, 3).bool().triu(), x
    for i, block in enumerate(net.blocks):
        if i in (3, 7):
            y = torch.stack([block(slot, is_first)[0] for slot in y.unbind(1)], 1)
        else:
            y = torch.stack([block(frame, mask=mask)[0] for frame in y])
    assert_close(net(x, is_first, mask=mask)[0], net.norm(y))


def test_a_frame_reads_neither_later_ones_nor_earlier_episodes_nor_beyond_its_windows():
    net, x, is_first = build(), frames(10).requires_grad_(), torch.arange(10) == 3
    for t, y in enumerate(net(x, is_first)[0]):
        (gradient,) = torch.autograd.grad(y[0].sum(), x, retain_graph=True)
        oldest = max(t - 2 * 2, 3 if t >= 3 else 0)  # two time blocks, each two frames back
        assert gradient.any(-1).tolist() == [[oldest <= s <= t] * 3 for s in range(10)]


@pytest.mark.parametrize("size", [1, 4])
def test_the_cache_equals_the_full_pass_and_stops_nan_at_a_reset(size):
    net, x, is_first = build(), frames(2, 9), torch.arange(18).view(2, 9) == 4
    x[0, 2, 1] = math.nan
    (wanted, last), pieces, carry = net(x, is_first), [], None
    for chunk, flags in zip(x.split(size, 1), is_first.split(size, 1), strict=True):
        y, carry = net(chunk, flags, carry)
        pieces.append(y)
    assert_close((torch.cat(pieces, 1), carry), (wanted, last), equal_nan=True)
    assert wanted.isnan().flatten(2).any(-1).nonzero().tolist() == [[0, 2], [0, 3]]


def test_inputs_that_do_not_fit_are_named():
    net, x = build(), frames(2, 4)
    with pytest.raises(ValueError, match="T, tokens, width"):
        net(x[0, 0])
    with pytest.raises(ValueError, match="T, tokens, width"):
        net(x[:, :, :0])
    with pytest.raises(ValueError, match=r"one flag per step, \(2, 4\)"):
        net(x, torch.zeros(2, 4, 3))
    for layers in (2, 6):
        with pytest.raises(ValueError, match="`carry` must"):
            net(x, carry=build(layers)(x)[1])


def test_a_paired_frame_sees_itself_and_the_first_halfs_past():
    net = wn.SpaceTimeTransformer(8, 2, heads=2, time_every=2, window=3).double()
    (x, other), is_first = torch.randn(2, 2, 8, 3, 8).double(), torch.arange(16).view(2, 8) == 5
    y, carry = net(torch.cat((x, other), 1), is_first.tile(2), paired=True)
    assert_close((y[:, :8], carry), net(x, is_first))
    for t in range(8):
        mixed = torch.cat((x[:, :t], other[:, [t]]), 1)
        assert_close(y[:, 8 + t], net(mixed, is_first[:, : t + 1])[0][:, t])


def test_a_large_batch_is_recomputed_to_the_same_gradients(monkeypatch):
    net, x, calls = (
        wn.SpaceTimeTransformer(8, 2, heads=2, time_every=2),
        torch.randn(2, 4, 3, 8),
        [],
    )
    wanted = torch.autograd.grad(net(x)[0].sin().sum(), list(net.parameters()))
    monkeypatch.setattr("worldnets.layers.space_time._LARGE", 1)
    net.blocks[1].register_forward_pre_hook(lambda *_: calls.append(None))
    assert_close(torch.autograd.grad(net(x)[0].sin().sum(), list(net.parameters())), wanted)
    assert len(calls) == 2
