import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import worldnets as wn
from worldnets.init import trunc_normal_, variance_scaling_


def assert_orthogonal(weight, gain, tolerance=1e-4):
    matrix = weight.detach().float().flatten(1)
    values = torch.linalg.svdvals(matrix)
    assert_close(values, torch.full_like(values, gain), atol=tolerance, rtol=tolerance)


def test_the_normal_is_cut_at_two_deviations():
    values = trunc_normal_(torch.empty(20_000), std=0.02)
    assert 0.0395 < values.abs().max() <= 0.04
    normal = torch.distributions.Normal(0, 0.02).cdf(values.sort().values)
    tail = (1 - math.erf(math.sqrt(2))) / 2
    assert_close((normal - tail) / (1 - 2 * tail), torch.linspace(0, 1, 20_000), atol=0.01, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize(
    ("scheme", "fan", "edge"),
    [("normal_in", 10, 2.2737), ("normal_avg", 40, 2.2737), ("uniform_avg", 40, math.sqrt(3))],
)
def test_variance_scaling(scheme, fan, edge, dtype):
    values = variance_scaling_(torch.empty(50_000, dtype=dtype), 10, 70, scheme, scale=3.0).double()
    std = 3 / math.sqrt(fan)
    assert values.std().item() == pytest.approx(std, rel=0.01)
    assert values.abs().max().item() == pytest.approx(edge * std, rel=0.01)


def test_an_unknown_scheme():
    with pytest.raises(ValueError, match="normal_in.*got 'he'"):
        variance_scaling_(torch.empty(2), 1, 1, "he")


LAYERS = {
    "linear": lambda: nn.Linear(5, 3),
    "lstm": lambda: nn.LSTM(5, 3, 2, bidirectional=True),
    "gru": lambda: nn.GRU(5, 3),
    "lstm_cell": lambda: nn.LSTMCell(5, 3),
    "attention": lambda: nn.MultiheadAttention(4, 2),
    "conv": lambda: nn.Conv2d(2, 4, 3),
    "transposed": lambda: nn.ConvTranspose2d(2, 4, 3),
    "channels_last": lambda: nn.Conv2d(2, 4, 3).to(memory_format=torch.channels_last),
    "dict": lambda: nn.ModuleDict({"a": nn.ModuleList([nn.Sequential(nn.Linear(2, 3))])}),
    "mlp": lambda: wn.MLP(3, 2, [4]),
    "gru_cell": lambda: wn.LayerNormGRUCell(3, 4),
    "pooled": lambda: wn.CNN(2, [4], wn.PooledConv2d),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_orthogonal_init_reaches_every_layer(name, dtype):
    module = LAYERS[name]().to(dtype)
    before = [(p.data_ptr(), p.stride()) for p in module.parameters()]
    assert wn.per_layer_ortho_init_weights(module, gain=2.0, bias=0.5) is None
    assert before == [(p.data_ptr(), p.stride()) for p in module.parameters()]
    for parameter in module.parameters():
        if parameter.dim() == 1:
            assert (parameter == 0.5).all()
        else:
            assert_orthogonal(parameter, 2.0, 1e-4 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize(
    "build", [lambda: wn.BlockLinear(8, 12, 2), lambda: wn.EnsembleMLP(4, 6, members=2)]
)
def test_blocks_and_members_are_each_orthogonal_and_differ(build):
    module = build()
    wn.per_layer_ortho_init_weights(module, bias=0.5)
    weight, bias = module.parameters()
    for matrix in weight:
        assert_orthogonal(matrix, 1.0)
    assert not torch.allclose(*weight) and (bias == 0.5).all()


def test_norms_and_embeddings_are_left_alone():
    ensemble = wn.EnsembleMLP(4, 6, [4], members=2, layer_norm=True)
    kept = nn.ModuleList([nn.LayerNorm((2, 2)), nn.Embedding(3, 3), ensemble.layers[2]])
    before = [p.clone() for p in kept.parameters()]
    wn.per_layer_ortho_init_weights(nn.ModuleList([kept, ensemble]), bias=0.5)
    assert_close(list(kept.parameters()), before)


def test_orthogonal_init_takes_a_module():
    with pytest.raises(TypeError, match="nn.Module, got list"):
        wn.per_layer_ortho_init_weights([nn.Linear(2, 2)])


def test_orthogonal_weights_keep_a_layers_own_output_scale():
    actor, head = wn.Actor(8, wn.spaces.Discrete(3), units=8), wn.ScalarHead(8)
    wn.per_layer_ortho_init_weights(nn.ModuleList([actor, head]))
    last = actor.mlp.model[-1].weight
    assert torch.allclose(last @ last.T, 1e-4 * torch.eye(3), atol=1e-9)
    assert not head.predict(torch.randn(5, 8)).mean.any()
