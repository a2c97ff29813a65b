import numpy as np
import pytest
import torch

from worldnets.spaces import Discrete, Image, Schema, Vector


@pytest.mark.parametrize(
    ("shape", "layout", "found", "channels"),
    [
        ((6, 7), None, "HW", 1),
        ((6, 7, 3), None, "HWC", 3),
        ((3, 6, 7), "CHW", "CHW", 3),
        ((4, 6, 7, 3), None, "THWC", 12),
        ((4, 3, 6, 7), "TCHW", "TCHW", 12),
    ],
)
def test_an_images_layout_gives_its_size_and_channels(shape, layout, found, channels):
    spec = Image(shape, layout=layout)
    assert (spec.dtype, spec.layout, spec.size, spec.channels) == ("uint8", found, (6, 7), channels)


@pytest.mark.parametrize(
    ("shape", "layout", "channels"),
    [((3, 64, 64), "CHW", 3), ((4, 1, 48, 64), "TCHW", 4), ((2, 8, 3), "HWC", 3)],
)
def test_few_channels_are_found_at_either_end(shape, layout, channels):
    assert (Image(shape).layout, Image(shape).channels) == (layout, channels)


def test_many_leading_channels_need_a_layout_and_a_stated_one_is_believed():
    with pytest.raises(ValueError, match="12 channels or 64. Pass layout='CHW'"):
        Image((12, 64, 64))
    stored = Schema(Image((3, 64, 64), layout="HWC")).to_json()
    assert Schema.from_json(stored).leaves[""].channels == 64


def test_specs_compare_by_value_however_they_are_spelt():
    spellings = [
        Vector(2, low=-1),
        Vector([np.int64(2)], torch.float32, low=[-1, -1]),
        Vector(torch.Size([2]), np.float32, low=np.full(2, -1.0)),
    ]
    assert len(set(spellings)) == 1
    assert Discrete([3, 3]) == Discrete(3, shape=(2,)) != Discrete(3)


@pytest.mark.parametrize(
    ("spec", "width"),
    [
        (Vector(()), 1),
        (Vector((2, 3)), 6),
        (Discrete(17), 17),
        (Discrete([[2, 3], [4, 5]]), 14),
        (Discrete(2, shape=(5,), dtype=bool), 10),
    ],
)
def test_widths(spec, width):
    assert spec.width == width


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Image((64,)), "2 to 4 axes"),
        (lambda: Image((8, 8), layout="CHW"), "layout"),
        (lambda: Image((8, 8), high=256), "high"),
        (lambda: Image((8, 8), "CHW"), "dtype"),
        (lambda: Image((8, 8), "float32", symlog="no"), "symlog"),
        (lambda: Vector((0,)), "at least 1"),
        (lambda: Vector((2.0,)), "tuple of integers"),
        (lambda: Vector(2, bool), "float or integer"),
        (lambda: Vector(2, low=1, high=0), "must not exceed"),
        (lambda: Vector(2, low=[0, 0, 0]), "fit the shape"),
        (lambda: Vector(2, symlog=1), "symlog"),
        (lambda: Discrete(0), "n >= 1"),
        (lambda: Discrete(2.5), "integers"),
        (lambda: Discrete(3, dtype="float32"), "integer or bool"),
        (lambda: Discrete(3, dtype=bool), "only 0 and 1"),
    ],
)
def test_bad_specs(build, message):
    with pytest.raises(ValueError, match=message):
        build()
