import json

import numpy as np
import pytest
import torch

from worldnets.spaces import Discrete, Image, Schema, Vector
from worldnets.spaces.values import as_tensor

SPACE = {
    "tool": Discrete([3, 4], start=[2, -1]),
    "arm": {"joints": Vector(2, low=[0, -np.inf], high=1), 7: Vector(())},
    "eyes": (Image((8, 8)), Image((2, 8, 8), "float32", "CHW", symlog=False)),
}
KEYS = ["arm/7", "arm/joints", "eyes/0", "eyes/1", "tool"]


def test_leaves_are_sorted_and_nest_back():
    schema, flat = Schema(SPACE), {key: i for i, key in enumerate(KEYS)}
    nested = {"arm": {7: 0, "joints": 1}, "eyes": (2, 3), "tool": 4}
    assert list(schema.leaves) == KEYS
    assert schema.unflatten(flat) == nested
    assert schema.flatten(nested | {"extra": 5}) == flat
    assert Schema(dict(reversed(SPACE.items()))) == schema == Schema(schema)


def test_absent_leaves_leave_no_empty_dict_behind():
    schema = Schema(SPACE)
    assert schema.unflatten({"eyes/1": 3}) == {"eyes": (None, 3)}
    assert schema.flatten({"eyes": (None, 3)}, partial=True) == {"eyes/1": 3}


def test_all_missing_keys_are_listed():
    with pytest.raises(ValueError, match=r"Missing \['obs/arm/7', 'obs/arm/joints', 'obs/tool'\]"):
        Schema(SPACE).flatten({"eyes": (1, 2)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arm": torch.zeros(3)}, "obs/arm must be a dict"),
        ({"eyes": (torch.zeros(3, 8, 8),)}, "obs/eyes must be a tuple of 2 items"),
        ({"tool": torch.zeros(3, 7).long()}, r"obs/tool must have shape \(\.\.\., 2\)"),
        ({"tool": torch.zeros(3, 2)}, "obs/tool must hold integer indices"),
        ({"tool": torch.zeros(4, 2).long()}, r"obs/tool has leading dimensions \(4,\)"),
    ],
)
def test_a_value_that_does_not_fit_names_its_key(change, message):
    schema = Schema(SPACE)
    with pytest.raises(ValueError, match=message):
        schema.tensors(schema.example(3) | change)


@pytest.mark.parametrize("lead", [(), (0,), (2, 3)])
def test_examples_are_valid(lead):
    schema = Schema(SPACE)
    leaves, found = schema.tensors(schema.example(*lead))
    assert found == lead and (leaves["tool"] == torch.tensor([2, -1])).all()


@pytest.mark.parametrize("space", [SPACE, Vector(()), (Discrete(2),)])
def test_strict_json_round_trip(space):
    schema = Schema(space)
    assert Schema.from_json(json.loads(json.dumps(schema.to_json(), allow_nan=False))) == schema


@pytest.mark.parametrize("data", [None, {}, {"kind": "Text"}, {"kind": "Vector"}, [1]])
def test_other_json_is_refused(data):
    with pytest.raises(ValueError, match="Not a description of the obs space"):
        Schema.from_json(data)


@pytest.mark.parametrize(
    ("space", "overrides", "message"),
    [
        ({}, None, "is empty"),
        ({"": Vector(1)}, None, "non-empty strings"),
        ({"a/b": Vector(1), "a": {"b": Vector(1)}}, None, "both called obs/a/b"),
        ({"a": Vector(1)}, {"b": Vector(1)}, r"`overrides` names \['b'\].*keys are \['a'\]"),
        ({"a": Vector(1)}, {"a": Vector(2)}, r"override of obs/a.*shape \(1,\)"),
        ({"a": Vector(1)}, {"a": "image"}, "override of obs/a"),
    ],
)
def test_bad_spaces_and_overrides(space, overrides, message):
    with pytest.raises(ValueError, match=message):
        Schema(space, overrides=overrides)


def test_spaces_beyond_the_limits_are_refused():
    deep, wide, described = Vector(1), (), Schema(Vector(1)).to_json()
    for _ in range(64):
        deep = {"a": deep}
    assert Schema.from_json(Schema(deep).to_json()) == Schema(deep)
    for _ in range(5000):
        described = {"kind": "Tuple", "items": [described]}
    for build in (lambda: Schema([deep]), lambda: Schema.from_json(described)):
        with pytest.raises(ValueError, match="more than 64 levels"):
            build()
    for _ in range(60):
        wide = (wide, wide)
    with pytest.raises(ValueError, match="more than 100,000 entries"):
        Schema(wide)
    assert Vector((10**12, 2), low=[0, 0]).low == (0,)
    with pytest.raises(ValueError, match="`low` differs.*over the limit"):
        Vector((10**12, 2), low=[0, 1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "array",
    [
        np.arange(6.0).reshape(2, 3)[::-1, ::-1],
        np.broadcast_to(np.arange(3), (2, 3)),
        np.arange(3, dtype=">i4"),
        np.array([(1, 2.0), (3, 4.0)], "u1, f4")["f1"],
        np.float64(0.1),
    ],
    ids=["flipped", "read-only", "big-endian", "field", "scalar"],
)
def test_every_kind_of_array_converts(array):
    assert as_tensor(array).tolist() == array.tolist()


def test_plain_arrays_share_their_memory():
    array = np.zeros(3)
    assert np.shares_memory(as_tensor(array).numpy(), array)


@pytest.mark.parametrize("value", ["north", [[1], [1, 2]], {"a": 1}])
def test_other_values_name_their_key(value):
    with pytest.raises(TypeError, match="obs/a must be a tensor, array or number"):
        Schema({"a": Vector(1)}).tensors({"a": value})
