import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import worldnets as wn
from tests.observations.samples import PRESETS, small
from worldnets.spaces import Discrete, Image, Vector

torchinfo = pytest.importorskip("torchinfo")

OBS = {"image": Image((16, 16, 3)), "arm": (Vector((2,)), Discrete(3, start=2))}


def ancestors(row):
    return [row.parent_info.module, *ancestors(row.parent_info)] if row.parent_info else []


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("preset", PRESETS)
def test_dynamics_over_many_steps_have_the_rows_and_total_of_one_step(preset, fast):
    module = wn.set_fast(wn.WorldModel(Vector(2), Discrete(3), small(preset)), fast).dynamics
    inputs = torch.zeros(2, 9, 8), torch.zeros(2, 9).long(), torch.zeros(2, 9)
    short, long = wn.summary(module), wn.summary(module, *inputs)
    assert short.total_params == long.total_params == count(module)
    assert len(str(long).splitlines()) == len(str(short).splitlines())
    assert sorted(id(row.module) for row in long.summary_list) == sorted(map(id, module.modules()))
    for row, following in zip(long.summary_list, long.summary_list[1:], strict=False):
        assert following.parent_info.module in (*ancestors(row), row.module)
    shown = re.findall(r"\(\w+\)  .*  ([\d,]+)$", str(long), re.MULTILINE)
    assert sum(int(number.replace(",", "")) for number in shown) == count(module)
    assert "(recursive)" not in str(long)
    assert torchinfo.summary(module, input_data=inputs, verbose=0).total_params == count(module)


def test_a_world_models_table_has_its_parts_and_their_shapes():
    model = wn.WorldModel(OBS, Discrete(3), small("v3"))
    rows = {row.var_name: row for row in wn.summary(model).summary_list if row.depth == 1}
    assert set(rows) == {"encoder", "dynamics", "decoder", "reward", "continuation"}
    assert rows["encoder"].output_size == [1, 16, model.encoder.output_dim]
    assert rows["reward"].output_size == [1, 16, 255]


def test_a_loss_over_several_steps_is_summarised():
    class FiveStepsAhead(nn.Sequential):
        def forward(self, context):
            windows = context.embed.unfold(1, 6, 1)
            return (super().forward(windows[..., 0]) - windows[..., 5]).square().mean()

    objectives = {"ahead": FiveStepsAhead(nn.Linear(8, 8))}
    model = wn.WorldModel(Vector(2), Discrete(3), small("v3"), objectives=objectives)
    assert wn.summary(model).total_params == count(model)


def test_mult_adds_of_dreamers_convolutions_on_both_paths():
    layers = (
        wn.CNN(2, [4], wn.PooledConv2d, (3, False)),
        wn.DeCNN(4, [2], wn.UpsampleConv2d, (3, False)),
    )
    net = nn.Sequential(*layers)
    for fast in (False, True):
        table = wn.summary(wn.set_fast(net, fast), torch.zeros(1, 2, 8, 8))
        assert table.total_mult_adds == 2 * (8 * 8 * 2 * 4 * 9)


def test_a_summary_prints_nothing_and_changes_nothing(capsys):
    model = wn.WorldModel(OBS, Discrete(3), small("v3"))
    model.reward.eval()
    modes, random = [m.training for m in model.modules()], torch.get_rng_state()
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    wn.summary(model)
    assert modes == [m.training for m in model.modules()]
    assert torch.equal(random, torch.get_rng_state()) and not capsys.readouterr().out
    assert_close(model.state_dict(), weights)
    assert model(model.example_batch(2, 3)).states.deter.shape == (2, 3, 16)  # no hook is left


def test_inputs_may_be_arrays_and_named_tuples():
    model = wn.WorldModel(Vector(2), Discrete(3), small("v3"))
    assert wn.summary(model.encoder, np.zeros((5, 2))).summary_list[0].output_size == [5, 8]
    inputs = torch.zeros(2, 3, 8), np.zeros((2, 3), int), np.zeros((2, 3)), model.rssm.initial(2)
    assert wn.summary(model.rssm, *inputs).total_params == count(model.rssm)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: wn.MLP((2, 3), 4, flatten_dim=-2), [1, 4]),
        (lambda: wn.MLP(3, 4, [5], norm_layer=nn.BatchNorm1d).double(), [1, 4]),
        (lambda: wn.NatureCNN(1, 4, 36), [1, 4]),
        (lambda: wn.LayerNormGRUCell(3, 4), [1, 4]),
        (lambda: wn.BlockGRUCell(3, 8), [1, 8]),
        (lambda: wn.BlockLinear(4, 6, 2), [1, 6]),
        (lambda: wn.CNN(3, [4], layer_args=(3,)), []),  # it cannot know its image's size
    ],
)
def test_example_inputs_are_made_where_the_shape_is_known(build, shape):
    assert wn.summary(build()).summary_list[0].output_size == shape


def test_options_reach_torchinfo():
    assert "Mult-Adds" in str(wn.summary(wn.MLP(3, 2), col_names=["mult_adds"]))


def test_only_modules_are_summarised():
    with pytest.raises(TypeError, match="nn.Module, got Config"):
        wn.summary(wn.presets.dreamer_v3())


@pytest.mark.parametrize(
    "layer, size, output",
    [
        (wn.MLP(4, 2), (7, 4), [7, 2]),
        (wn.CNN(3, [5], kernel_size=3).double(), (2, 3, 8, 8), [2, 5, 6, 6]),
        (wn.BlockGRUCell(3, 8, 2), [(2, 3), (2, 8)], [2, 8]),
    ],
)
def test_an_input_size_stands_in_for_inputs(layer, size, output):
    assert wn.summary(layer, input_size=size).summary_list[0].output_size == output
