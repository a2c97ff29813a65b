import re

import numpy as np
import pytest

from worldnets.spaces import Discrete, Image, Schema, Vector

spaces = pytest.importorskip("gymnasium.spaces")


def infer(space, **options):
    return Schema(space, **options).leaves[""]


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((64, 64), "HW"),
        ((8, 8), "HW"),
        ((64, 64, 3), "HWC"),
        ((210, 160, 3), "HWC"),
        ((84, 84, 1), "HWC"),
        ((7, 7, 3), "HWC"),
        ((6, 7, 2), "HWC"),
        ((8, 8, 111), "HWC"),
        ((48, 96, 12), "HWC"),
        ((3, 210, 160), "CHW"),
        ((4, 84, 84), "CHW"),
        ((111, 8, 8), "CHW"),
        ((4, 64, 64, 3), "THWC"),
        ((4, 3, 48, 64), "TCHW"),
    ],
    ids=str,
)
def test_layouts(shape, layout):
    assert infer(spaces.Box(0, 255, shape, np.uint8)) == Image(shape, layout=layout)


@pytest.mark.parametrize("shape", [(5, 5, 5), (3, 64, 3), (10, 12, 14), (2, 5, 5, 5)], ids=str)
def test_an_ambiguous_layout_is_an_error_whose_fix_works(shape):
    space = {"arm": {"grid": spaces.Box(0, 255, shape, np.uint8)}}
    with pytest.raises(ValueError, match="obs/arm/grid.*overrides={'arm/grid': wn.spaces.Image"):
        Schema(space)
    stated = Image(shape, layout="T" * (len(shape) - 3) + "CHW")
    assert Schema(space, overrides={"arm/grid": stated}).leaves == {"arm/grid": stated}


@pytest.mark.parametrize(
    ("space", "spec"),
    [
        (spaces.Box(0, 10, (32, 32)), Image((32, 32), "float32")),
        (spaces.Box(0, 9, (8, 8, 3), np.uint16), Image((8, 8, 3), "uint16")),
        (spaces.Box(0, 1, (10, 10, 4), bool), Image((10, 10, 4), bool)),
        (spaces.Box(0, 10, (7, 7, 3), np.uint8), Image((7, 7, 3), high=10)),
        (spaces.Box(-1, 2, (), np.float64), Vector((), "float64", low=-1, high=2)),
        (spaces.Box(-np.inf, np.inf, (15, 64)), Vector((15, 64))),
        (spaces.Box(0, 255, (4, 128), np.uint8), Vector((4, 128), "uint8", low=0, high=255)),
        (spaces.Box(0, 1, (3,), bool), Discrete(2, shape=(3,), dtype=bool)),
        (spaces.Discrete(4, start=2), Discrete(4, 2)),
        (spaces.MultiDiscrete([3, 4], start=[-1, 0]), Discrete([3, 4], [-1, 0])),
        (spaces.MultiBinary([2, 3]), Discrete(2, shape=(2, 3), dtype="int8")),
    ],
    ids=str,
)
def test_kinds(space, spec):
    assert infer(space) == spec


@pytest.mark.parametrize(
    ("shape", "low"),
    [((1, 6, 2), -1), ((12, 3, 1), -1), ((49, 512), 0)]
    + [(shape, -np.inf) for shape in [(16, 384), (256, 384), (256, 256), (4, 16, 384)]],
    ids=str,
)
def test_floats_that_may_be_tokens_or_joints_are_refused_until_stated(shape, low):
    space = {"x": spaces.Box(low, np.inf, shape)}
    with pytest.raises(ValueError, match="obs/x.*overrides={'x': wn.spaces.Vector") as caught:
        Schema(space)
    advised = re.findall(r"wn\.spaces\.(\w+\(\(.*?\).*?\))", str(caught.value))
    vector, image = (Schema(space, overrides={"x": eval(spec)}).leaves["x"] for spec in advised)
    assert vector == Vector(shape) and (image.shape, image.dtype) == (shape, "float32")


@pytest.mark.parametrize(
    ("shape", "low"),
    [((48, 64), 0), ((480, 640), -1), ((84, 84), -np.inf), ((3, 120, 160), -np.inf)],
    ids=str,
)
def test_depth_and_standardised_frames_are_pictures(shape, low):
    assert infer(spaces.Box(low, np.inf, shape)).size == shape[-2:]


def test_actions_are_never_images():
    assert isinstance(infer(spaces.Box(0, 1, (16, 16, 3)), images=False), Vector)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Text(5),
        spaces.Graph(spaces.Box(0, 1, (2,)), None),
        spaces.Sequence(spaces.Discrete(2)),
        spaces.OneOf([spaces.Discrete(2), spaces.Discrete(3)]),
        np.zeros(3),
    ],
    ids=lambda space: type(space).__name__,
)
def test_an_unsupported_space_names_its_key(space):
    with pytest.raises(ValueError, match=f"obs/task/mission is of type {type(space).__name__}"):
        Schema({"speed": Vector(()), "task": {"mission": space}})


def test_an_empty_box_names_its_key():
    with pytest.raises(ValueError, match="obs/objects has the empty shape"):
        Schema({"objects": spaces.Box(0, 1, (0,))})


def test_an_environment_in_place_of_its_space():
    env = pytest.importorskip("gymnasium").make("CartPole-v1")
    with pytest.raises(ValueError, match="Pass its `observation_space`"):
        Schema(env)


def test_gymnasium_containers_mix_with_plain_ones():
    inner = spaces.Dict(b=spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]))
    expected = {"a/b/0": Discrete(2), "a/b/1": Discrete(3), "c": Vector(1)}
    assert Schema({"c": Vector(1), "a": inner}).leaves == expected
