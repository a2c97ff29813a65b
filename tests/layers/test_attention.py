import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import worldnets as wn
from tests.observations.samples import scramble


def rms(x, norm):
    return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


def rotary(x):
    """`(T, D)`. Value i and value i + D/2 are one complex number, which turns as time passes."""
    length, half = len(x), x.shape[-1] // 2
    rates = torch.tensor([10_000 ** (-i / half) for i in range(half)], dtype=x.dtype)
    turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * torch.arange(length)[:, None] * rates)
    return torch.cat((turned.real, turned.imag), -1)


def by_formula(layer, x, sees):
    """One sequence `(T, width)`, head by head, on the whole `(T, T)` matrix."""
    size, heads, groups = layer.head_dim, layer.heads, layer.kv_heads
    columns, results = (x @ layer.qkv.weight.T).split(size, -1), []
    for head in range(heads):
        group = heads + head // (heads // groups)
        query, key = rms(columns[head], layer.query_norm), rms(columns[group], layer.key_norm)
        logits = rotary(query) @ rotary(key).T / math.sqrt(size)
        if layer.soft_cap:
            logits = layer.soft_cap * torch.tanh(logits / layer.soft_cap)
        results.append(logits.masked_fill(~sees, -math.inf).softmax(-1) @ columns[group + groups])
    return torch.cat(results, -1) @ layer.out.weight.T


GROUPS, CAPS = st.sampled_from([1, 2, 4]), st.sampled_from([None, 0.7])


@given(GROUPS, CAPS, st.integers(2, 5), st.lists(st.booleans(), min_size=1, max_size=13))
def test_a_step_attends_to_its_window_within_its_episode(kv_heads, soft_cap, window, flags):
    layer = wn.Attention(16, 4, kv_heads=kv_heads, window=window, soft_cap=soft_cap)
    layer, steps = scramble(layer).double(), range(len(flags))
    x = torch.randn(2, len(flags), 16).double()
    is_first = torch.tensor([flags, [False] * len(flags)])
    for row, first, found in zip(x, is_first.tolist(), layer(x, is_first)[0], strict=True):
        sees = [
            [0 <= t - s < window and not any(first[s + 1 : t + 1]) for s in steps] for t in steps
        ]
        assert_close(found, by_formula(layer, row, torch.tensor(sees)))


@pytest.mark.parametrize("trained, reach", [(1, 1), (2, 2), (3, 2), (7, 3), (8, 8), (99, 8)])
def test_short_training_sequences_shrink_the_window(trained, reach):
    layer, x = scramble(wn.Attention(16, 4, window=8)).double(), torch.randn(20, 16).double()
    age = torch.arange(20)[:, None] - torch.arange(20)
    found, _ = layer(x, trained=torch.tensor(trained))
    assert_close(found, by_formula(layer, x, (age >= 0) & (age < reach)))


@given(GROUPS, CAPS, st.booleans())
def test_without_a_window_a_token_attends_to_all_that_the_mask_allows(kv_heads, soft_cap, masked):
    layer = scramble(wn.Attention(16, 4, kv_heads=kv_heads, soft_cap=soft_cap)).double()
    x, sees = torch.randn(5, 16).double(), (torch.rand(5, 5) < 0.5) | torch.eye(5).bool()
    found, carry = layer(x, mask=sees if masked else None)
    assert_close(found, by_formula(layer, x, sees if masked else torch.ones(5, 5).bool()))
    assert carry == ()


@pytest.mark.parametrize("soft_cap", [None, 5.0])
def test_a_token_that_sees_nothing_gets_zeros(soft_cap):
    layer, x = wn.Attention(8, 2, soft_cap=soft_cap), torch.randn(3, 8, requires_grad=True)
    y, _ = layer(x, mask=torch.ones(3, 3).bool().tril(-1))
    y.sum().backward()
    assert not y[0].any() and y[1:].all() and x.grad.isfinite().all()


def test_without_norms_and_positions_it_is_torchs_multi_head_attention(monkeypatch):
    monkeypatch.setattr("worldnets.layers.attention._turned", lambda x, cos, sin: x)
    ours, theirs = wn.Attention(12, 3, window=9), nn.MultiheadAttention(12, 3, bias=False)
    ours.query_norm = ours.key_norm = nn.Identity()
    theirs.in_proj_weight, theirs.out_proj.weight = ours.qkv.weight, ours.out.weight
    x, later = torch.randn(7, 12), torch.ones(7, 7).bool().triu(1)
    assert_close(ours(x)[0], theirs(x, x, x, attn_mask=later)[0])


@torch.no_grad()
def test_a_late_step_is_as_exact_as_an_early_one():
    layer, x = wn.Attention(8, 2, window=4), torch.randn(4, 8)
    y, cache = layer(x.repeat(5000, 1))
    assert_close(y[-1], layer(x)[0][-1], atol=1e-6, rtol=0)
    assert [part.shape for part in cache] == [(3, 2, 4), (3, 2, 4), (3,)]


def test_work_grows_in_proportion_to_the_length():
    layer, work = wn.Attention(8, 2, window=16, soft_cap=50.0), []
    for length in (64, 1024):
        with FlopCounterMode(display=False) as counter:
            layer(torch.zeros(length, 8))
        work.append(counter.get_total_flops())
    assert work[1] == 16 * work[0]


def test_swiglu_follows_its_formula():
    layer, x = wn.SwiGLU(4, 5), torch.randn(3, 4)
    a, b = x @ layer.gates.weight[:5].T, x @ layer.gates.weight[5:].T
    assert_close(layer(x), (a * a.sigmoid() * b) @ layer.out.weight.T)
    assert sum(p.numel() for p in wn.SwiGLU(96).parameters()) == 2 * 96 * (4 * 96)


def test_a_block_normalises_before_each_of_its_two_branches():
    block, x = scramble(wn.TransformerBlock(8, 2, kv_heads=1, window=9)), torch.randn(6, 8)
    earlier = torch.ones(6, 6).bool().tril()
    mixed = x + by_formula(block.attention, rms(x, block.attention_norm), earlier)
    assert_close(block(x)[0], mixed + block.mlp(rms(mixed, block.mlp_norm)))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"heads": 4}, "multiple of 2 \\* `heads`"),
        ({"heads": 3, "kv_heads": 2}, "`heads` one of `kv_heads`"),
        ({"heads": 2, "window": 1}, "`window` must be at least 2"),
        ({"heads": 2, "soft_cap": 0}, "`soft_cap` must be positive"),
        ({"heads": 2, "soft_cap": math.inf}, "`soft_cap` must be positive"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        wn.Attention(12, **options)


@pytest.mark.parametrize(
    "window, keywords, message",
    [
        (None, {"is_first": torch.zeros(3)}, "needs a `window`"),
        (2, {"mask": torch.ones(3, 3).bool()}, "`mask` needs none"),
        (None, {"mask": torch.ones(3, 3)}, r"`mask` must be bools of shape \(3, 3\)"),
        (None, {"mask": torch.ones(3).bool()}, r"`mask` must be bools of shape \(3, 3\)"),
    ],
)
def test_bad_arguments_are_named(window, keywords, message):
    with pytest.raises(ValueError, match=message):
        wn.Attention(4, 2, window=window)(torch.zeros(3, 4), **keywords)
