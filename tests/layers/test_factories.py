import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import worldnets as wn


def test_arguments_are_none_positional_or_keywords():
    assert wn.create_layer_with_args(nn.Dropout, None).p == 0.5
    assert wn.create_layer_with_args(nn.Dropout, (0.1,)).p == 0.1
    assert wn.create_layer_with_args(nn.Dropout, {"p": 0.2}).p == 0.2


@pytest.mark.parametrize("args", [0.1, [0.1], "p", ({"p": 0.1},)])
def test_other_kinds_of_arguments_are_refused(args):
    with pytest.raises(ValueError, match="layer_args"):
        wn.create_layer_with_args(nn.Dropout, args)


@pytest.mark.parametrize("layer", [None, nn.ReLU(), "relu"])
def test_a_layer_must_be_a_class(layer):
    with pytest.raises(ValueError, match="layer_type.*module class"):
        wn.create_layer_with_args(layer, None)


def test_a_constructor_that_fails_names_the_layer_and_its_arguments():
    with pytest.raises(TypeError, match="Conv2d from layer_args=None.*kernel_size"):
        wn.miniblock(3, 4, nn.Conv2d)


@pytest.mark.parametrize(
    ("types", "args", "expected"),
    [
        (nn.ELU, None, ([nn.ELU] * 2, [None] * 2)),
        (nn.ELU, (0.5,), ([nn.ELU] * 2, [(0.5,)] * 2)),
        (nn.ELU, [(0.5,), None], ([nn.ELU] * 2, [(0.5,), None])),
        ([nn.ELU, None], {"alpha": 1}, ([nn.ELU, None], [{"alpha": 1}] * 2)),
        ((nn.ELU, nn.ReLU), [(1,), None], ([nn.ELU, nn.ReLU], [(1,), None])),
        (None, "ignored", ([None] * 2, [None] * 2)),
    ],
)
def test_create_layers_gives_one_entry_per_layer(types, args, expected):
    assert wn.create_layers(types, args, 2) == expected


@pytest.mark.parametrize(
    ("types", "args"), [([nn.ELU], None), (nn.ELU, [None] * 3), ([nn.ELU] * 2, [None])]
)
def test_create_layers_refuses_lists_of_another_length(types, args):
    with pytest.raises(ValueError, match="entries for 2 layers"):
        wn.create_layers(types, args, 2)


def test_miniblock_orders_layer_dropout_norm_activation():
    block = wn.miniblock(
        3, 4, nn.Linear, (False,), nn.Dropout, (0.2,), nn.LayerNorm, (4, 0.1), nn.ELU, {"alpha": 2}
    )
    assert [type(layer) for layer in block] == [nn.Linear, nn.Dropout, nn.LayerNorm, nn.ELU]
    assert block[0].weight.shape == (4, 3) and block[0].bias is None
    assert (block[1].p, block[2].eps, block[3].alpha) == (0.2, 0.1, 2)


def test_arguments_of_an_absent_layer_are_ignored():
    block = wn.miniblock(3, 4, dropout_args=1, norm_args="bad", act_args=[2])
    assert isinstance(block, list) and [type(layer) for layer in block] == [nn.Linear]


@pytest.mark.parametrize(
    ("norm", "args"),
    [
        *[(kind, None) for kind in (nn.LayerNorm, nn.RMSNorm, wn.LayerNorm, wn.RMSNorm)],
        (nn.BatchNorm1d, {"momentum": 0.5}),
        (nn.GroupNorm, (2,)),
        (nn.GroupNorm, {"num_groups": 2}),
        (functools.partial(nn.GroupNorm, 2), None),
        (functools.partial(nn.LayerNorm, eps=0.1), None),
    ],
)
def test_a_norm_without_a_size_gets_the_layers_width(norm, args):
    assert wn.miniblock(3, 6, norm_layer=norm, norm_args=args)[1].weight.shape == (6,)


def test_the_callers_norm_arguments_are_not_changed():
    args = {"eps": 0.1}
    assert wn.miniblock(3, 6, norm_layer=nn.LayerNorm, norm_args=args)[1].eps == 0.1
    assert args == {"eps": 0.1}


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("norm", [nn.LayerNorm, wn.LayerNorm, nn.RMSNorm, wn.RMSNorm])
def test_after_a_convolution_it_runs_over_the_channels(norm, rank):
    conv = getattr(nn, f"Conv{rank}d")
    built = wn.miniblock(3, 4, conv, (1,), norm_layer=norm)[1]
    x = torch.randn(2, 4, *[4] * rank)  # every side fits, so a wrong axis would not raise
    assert_close(built(x), norm(4)(x.movedim(1, -1)).movedim(-1, 1))


def test_a_norm_with_a_size_is_built_as_given():
    norm = wn.miniblock(3, 4, nn.Conv2d, (1,), norm_layer=nn.LayerNorm, norm_args=([4, 5, 5],))[1]
    assert type(norm) is nn.LayerNorm and norm.normalized_shape == (4, 5, 5)


@pytest.mark.parametrize("name", ["norm_args", "dropout_args"])
def test_arguments_without_their_class_give_a_warning(name):
    for build in (wn.miniblock, lambda *sizes, **args: wn.MLP(*sizes, [4], **args)):
        with pytest.warns(UserWarning, match=f"`{name}` is ignored"):
            build(3, 4, **{name: {"p": 0.1}})


@pytest.mark.parametrize("norm", [wn.LayerNorm, nn.LayerNorm, wn.RMSNorm, wn.LayerNormChannelLast])
def test_a_norm_over_one_channel_gives_a_warning_and_is_refused_on_the_output(norm):
    with pytest.warns(UserWarning, match="over one channel"):
        wn.DeCNN(4, [1, 2], kernel_size=3, norm_layer=norm)
        with pytest.raises(ValueError, match="would erase it"):
            wn.DeCNN(4, [2, 1], kernel_size=3, norm_layer=norm)
    gray = wn.DeCNN(4, [2, 1], kernel_size=3, norm_layer=[norm, None], activation=None)
    assert gray(torch.randn(4, 3, 3)).std() > 0.01
