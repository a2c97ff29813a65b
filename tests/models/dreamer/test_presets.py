import dataclasses
import json
import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn

import worldnets as wn
from tests.observations.samples import PRESETS
from worldnets.models.dreamer.presets import (
    Config,
    dreamer_v1,
    dreamer_v2,
    dreamer_v3,
    dreamer_v3_2023,
)
from worldnets.spaces import Image, Vector

PIXELS = Image((64, 64, 3))


def ghost(obs_space, config):
    with torch.device("meta"):
        return wn.WorldModel(obs_space, Vector((6,)), config)


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def dense(*widths, norm=False):
    """Parameters of consecutive layers, each with a bias, or with LayerNorm in its place."""
    return sum((a + 1 + norm) * b for a, b in pairwise(widths))


def convs(kernels, *channels, norm=False):
    layers = zip(kernels, channels, channels[1:], strict=False)
    return sum(dense(kernel**2 * a, b, norm=norm) for kernel, a, b in layers)


@pytest.mark.parametrize(
    ("obs_space", "size", "official"),
    [(PIXELS, "12m", 8_849_603), (Vector((24,)), "12m", 8_093_464), (Vector((24,)), "1m", 524_440)],
)
def test_dreamer_v3_has_the_official_number_of_parameters(obs_space, size, official):
    assert count(ghost(obs_space, dreamer_v3(size))) == official


@pytest.mark.parametrize(
    ("size", "deter", "units", "classes"),
    [
        ("1m", 512, 64, 4),
        ("12m", 2048, 256, 16),
        ("25m", 3072, 384, 24),
        ("50m", 4096, 512, 32),
        ("100m", 6144, 768, 48),
        ("200m", 8192, 1024, 64),
        ("400m", 12288, 1536, 96),
    ],
)
def test_the_sizes_of_dreamer_v3(size, deter, units, classes):
    config = dreamer_v3(size)
    assert config == Config(deter=deter, hidden=units, units=units, classes=classes, depth=classes)
    model = ghost(PIXELS, config)
    assert model.feature_dim == config.feature_dim == deter + 32 * classes
    assert model.encoder.output_dim == 4 * 4 * 4 * classes


@pytest.mark.parametrize(
    ("size", "deter", "units", "depth", "layers"),
    [
        ("XS", 256, 256, 24, 1),
        ("S", 512, 512, 32, 2),
        ("M", 1024, 640, 48, 3),
        ("L", 2048, 768, 64, 4),
        ("XL", 4096, 1024, 96, 5),
    ],
)
def test_the_2023_dreamer_v3_has_the_layers_of_the_official_code(size, deter, units, depth, layers):
    model = ghost({"image": PIXELS, "state": Vector((24,))}, dreamer_v3_2023(size))
    features, grid, channels = deter + 1024, 128 * depth, [depth * 2**i for i in range(4)]

    def mlp(width, hidden, output):
        return dense(width, *hidden, norm=True) + dense(hidden[-1], output)

    expected = {
        "encoder.cnn_encoder": convs([4] * 4, 3, *channels, norm=True),
        "encoder.mlp_encoder": dense(24, *[1024] * 5, norm=True),
        "dynamics.core": dense(1030, units, norm=True) + dense(deter + units, 3 * deter, norm=True),
        "dynamics.latent": mlp(deter, [units], 1024) + mlp(deter + grid + 1024, [units], 1024),
        "decoder.cnn_decoder": dense(features, grid)
        + convs([4] * 3, *channels[::-1], norm=True)
        + convs([4], depth, 3),
        "decoder.mlp_decoder": mlp(features, [1024] * 5, 24),
        "reward": mlp(features, [units] * layers, 255),
        "continuation": mlp(features, [units] * layers, 1),
    }
    assert {name: count(model.get_submodule(name)) for name in expected} == expected
    assert count(model) == sum(expected.values()) + deter  # the learned initial state
    assert list(model.loss_weights.values()) == [0.5, 0.1, 1, 1, 1, 1]


def test_dreamer_v2_has_the_layers_and_loss_of_the_official_atari_agent():
    model = ghost(PIXELS, dreamer_v2())
    assert {name: count(part) for name, part in model.named_children()} == {
        "encoder": convs([4] * 4, 3, 48, 96, 192, 384),
        "dynamics": dense(1030, 600)
        + (dense(1200, 1800) + 2 * 1800)
        + dense(600, 600, 1024)
        + dense(600 + 1536, 600, 1024),
        "decoder": dense(1624, 1536) + convs([5, 5, 6, 6], 1536, 192, 96, 48, 3),
        "reward": dense(1624, 400, 400, 400, 400, 1),
        "continuation": dense(1624, 400, 400, 400, 400, 1),
    }
    assert list(model.loss_weights.values()) == pytest.approx([0.1 * 0.8, 0.1 * 0.2, 1, 5, 1])
    assert (model.config.free_nats, 1 - 1 / model.config.horizon) == (0, 0.999)


def test_dreamer_v1_has_the_layers_and_loss_of_the_official_code():
    model = ghost(PIXELS, dreamer_v1())
    assert {name: count(part) for name, part in model.named_children()} == {
        "encoder": convs([4] * 4, 3, 32, 64, 128, 256),
        "dynamics": dense(36, 200)
        + 2 * dense(200, 600)
        + dense(200, 200, 60)
        + dense(1224, 200, 60),
        "decoder": dense(230, 1024) + convs([5, 5, 6, 6], 1024, 128, 64, 32, 3),
        "reward": dense(230, 400, 400, 1),
        "continuation": dense(230, 400, 400, 400, 1),
    }
    assert list(model.loss_weights.values()) == [1, 1, 1, 10, 1]
    assert (model.config.free_nats, 1 - 1 / model.config.horizon) == (3, 0.99)


@pytest.mark.parametrize(
    ("preset", "hidden", "last"),
    [
        ("v3", 2.2737 / math.sqrt(96), 2.2737 / math.sqrt(96)),
        ("v3_2023", 2.2737 / math.sqrt(96), math.sqrt(3 / 80)),
        ("v2", math.sqrt(3 / 96), math.sqrt(3 / 80)),
    ],
)
def test_weights_start_within_the_official_bounds(preset, hidden, last):
    config = PRESETS[preset](deter=96, hidden=96, stoch=8, classes=8, units=8)
    prior = wn.WorldModel(Vector(2), Vector(1), config).rssm.latent.prior_net
    first, *_, output = (layer for layer in prior.model if isinstance(layer, nn.Linear))
    assert first.weight.abs().max().item() == pytest.approx(hidden, rel=0.01)
    assert output.weight.abs().max().item() == pytest.approx(last, rel=0.01)
    assert not output.bias.any()


@pytest.mark.parametrize("size", ["1m", "12m", "400m"])
@pytest.mark.parametrize("preset", ["transformer", "state_space"])
def test_the_parallel_presets_have_about_as_many_parameters_as_dreamer_v3(preset, size):
    ours, theirs = (count(ghost(PIXELS, PRESETS[name](size))) for name in (preset, "v3"))
    assert ours == pytest.approx(theirs, rel=0.1)


def test_r2dreamer_has_one_projection_in_place_of_the_decoder():
    ours, theirs = (ghost(PIXELS, PRESETS[name]("12m")) for name in ("r2dreamer", "v3"))
    assert count(ours) == count(theirs) - count(theirs.decoder) + (2048 + 512) * 1024


def test_units_also_narrows_the_vector_networks_of_2023():
    assert ghost(Vector(3), dreamer_v3_2023(units=8)).encoder.output_dim == 8
    assert ghost(Vector(3), dreamer_v3_2023(units=8, encoder_units=5)).encoder.output_dim == 5


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_are_frozen_hashable_and_survive_json(preset):
    config = PRESETS[preset](deter=np.int64(64), mults=[np.int32(1), 2], free_nats=np.float32(0.5))
    again = Config(**json.loads(json.dumps(dataclasses.asdict(config))))
    assert again == config and hash(again) == hash(config)
    assert (again.deter, again.mults, again.free_nats) == (64, (1, 2), 0.5)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.deter = 1


def test_sizes_ignore_case_and_unknown_ones_list_the_choices():
    assert dreamer_v3("12M") == dreamer_v3() and dreamer_v3_2023("s") == dreamer_v3_2023()
    with pytest.raises(ValueError, match="'400m'.*got 'XL'"):
        dreamer_v3("XL")
    with pytest.raises(ValueError, match="'XL'.*got '12m'"):
        dreamer_v3_2023("12m")


@pytest.mark.parametrize(
    "change",
    [
        {"deter": 0},
        {"deter": 64.0},
        {"blocks": True},
        {"reward_layers": -1},
        {"decoder_units": 0},
        {"core": "lstm"},
        {"image_activation": "swish"},
        {"mults": ()},
        {"mults": (1, 0)},
        {"symlog": 1},
        {"unimix": 1.5},
        {"free_nats": math.nan},
        {"horizon": 0.99},
    ],
    ids=str,
)
def test_bad_values_name_their_field(change):
    with pytest.raises(ValueError, match=f"`{next(iter(change))}`"):
        dreamer_v3(**change)


@pytest.mark.parametrize(
    "preset, change, reason",
    [
        ("v3", {"window": 3}, "core='block_gru'"),
        ("transformer", {"state_size": 3}, "core='transformer'"),
        ("transformer", {"window": 3, "core": "min_gru"}, "core='min_gru'"),
        ("v1", {"classes": 3}, "latent='gaussian'"),
        ("v2", {"bins": 3}, "reward_output='gaussian'"),
        ("v3_2023", {"kernel": 3}, "image_net='strided'"),
    ],
)
def test_a_field_that_means_nothing_to_a_preset_is_refused(preset, change, reason):
    with pytest.raises(ValueError, match=f"`{next(iter(change))}` means nothing .* {reason}"):
        PRESETS[preset](**change)


def test_a_field_may_be_given_with_the_change_that_gives_it_a_meaning():
    assert dreamer_v3("tiny", core="transformer", window=3).window == 3


@pytest.mark.parametrize("make", [dreamer_v3, Config])
def test_a_misspelt_field_is_told_the_nearest_name(make):
    with pytest.raises(TypeError, match="no field `free_nat`. Did you mean `free_nats`"):
        make(free_nat=0.5)
