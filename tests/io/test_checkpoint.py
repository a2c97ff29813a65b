import copy
import json
import os
import tracemalloc

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from torch import nn

import worldnets as wn
from tests import official
from tests.io import tiny
from tests.observations.samples import random_batch
from worldnets.io import load, save
from worldnets.spaces import Discrete, Image, Vector


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def assert_identical(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def rewrite(path, edit, source=tiny.FIXTURES / "dreamer_v3.safetensors"):
    """Copy a file to `path` without a checksum, after `edit(description, tensors)`."""
    with safe_open(source, "pt") as file:
        description = json.loads(file.metadata()["worldnets"])
    tensors = safetensors.torch.load(source.read_bytes())
    edit(description, tensors)
    safetensors.torch.save_file(tensors, path, {"worldnets": json.dumps(description)})


@pytest.mark.parametrize("name", ["dreamer_v3", "actor", "critic"])
def test_a_model_comes_back_from_the_file_alone(path, name):
    model = tiny.build(name)
    save(model, path)
    random_state = torch.get_rng_state()
    loaded = load(str(path))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert type(loaded) is type(model) and repr(loaded) == repr(model)
    assert_identical(tiny.outputs(loaded), tiny.outputs(model))
    for found, wanted in zip(loaded.parameters(), model.parameters(), strict=True):
        assert found.requires_grad == wanted.requires_grad
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", tiny.NAMES)
def test_checkpoints_of_the_first_release_open_and_compute_the_same(name):
    wanted = safetensors.torch.load_file(tiny.FIXTURES / f"{name}.outputs.safetensors")
    found = tiny.outputs(load(tiny.FIXTURES / f"{name}.safetensors"))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


def test_an_official_run_can_be_saved(path):
    save(official.load().world_model, path)
    official.assert_matches(load(path))


def test_every_option_of_a_world_model_is_kept(path):
    gym = pytest.importorskip("gymnasium")
    box = gym.spaces.Box(0, 255, (5, 5, 5), np.uint8)
    space = {"cam.left": box, 7: (Vector((2,), low=0), gym.spaces.MultiBinary(2))}
    options = {"overrides": {"cam.left": Image((5, 5, 5), layout="CHW")}, "encode_only": ["7/1"]}
    model = tiny.build("dreamer_v3", space, Discrete(2), reward=False, **options)
    model.continuation = None
    del model.loss_weights["continue"]
    model.loss_weights |= {"dynamics": 0, "obs/7/0": np.float32(2.5)}
    save(model, path)
    loaded, batch = load(path), model.example_batch(2, 3)
    for name in ("config", "obs_space", "action_space", "encode_only", "loss_weights"):
        assert getattr(loaded, name) == getattr(model, name)
    assert loaded.reward is None and loaded.continuation is None
    assert_identical(loaded(batch, sample=False), model(batch, sample=False))


def test_a_whole_agent_comes_back_from_one_file(path):
    model = tiny.build(obs_space={"legal": Discrete(2, shape=(3,))}, action_space=Discrete(3))
    critic = wn.Critic.from_preset(model, slow_rate=0.5)
    agent = tiny.scrambled(wn.Dreamer(model, critic=critic, horizon=2, mask="legal"))
    batch = random_batch(model, 2, 3)
    agent(batch)  # moves the return normaliser
    agent.entropy_weight, agent.actor.min_std, model.loss_weights["reward"] = 0.5, 0.2, 3.0
    save(agent, path)
    loaded = load(path)
    assert (loaded.actor.min_std, loaded.critic.slow_rate) == (0.2, 0.5)
    assert not any(weight.requires_grad for weight in loaded.critic.slow.parameters())
    assert_identical(loaded(batch, sample=False), agent(batch, sample=False))


def test_an_agent_of_ones_own_opens_only_into_its_like(path):
    class Doubled(wn.Dreamer):
        def reward(self, dream):
            return 2 * super().reward(dream)

    save(agent := Doubled(tiny.build()), path)
    with pytest.raises(ValueError, match="is a Doubled.*into=model"):
        load(path)
    with pytest.raises(ValueError, match="its `core` is 'layer_norm_gru'"):
        load(path, into=Doubled(tiny.build("dreamer_v2")))
    assert_identical(
        load(path, into=Doubled(tiny.build(), lam=0.5)).state_dict(), agent.state_dict()
    )


@pytest.mark.parametrize("name", ["dreamer_v3", "dreamer4"])
@pytest.mark.parametrize("fills", [False, True])
def test_a_model_that_was_stored_clipping_unbounded_actions_goes_on_doing_so(path, name, fills):
    def tells_2_from_9(model):
        state = model.step(torch.zeros(2, 1), [[2.0], [9.0]], [False] * 2, sample=False)
        return not torch.allclose(*state.features)

    def as_in_format_1(description, _):
        del description["config"]["clip_unbounded"]
        description["format"] = 1

    save(model := wn.create_model(name, Vector(1), Vector(1)), path)
    assert tells_2_from_9(model) and tells_2_from_9(load(path))
    rewrite(path, as_in_format_1, source=path)
    stored = load(path, into=model if fills else None)
    save(stored, path)
    assert not tells_2_from_9(stored) and not tells_2_from_9(load(path))


def test_annealed_settings_are_kept(path):
    for name, attribute in (("actor", "min_std"), ("critic", "slow_rate")):
        model = tiny.build(name)
        setattr(model, attribute, 0.25)
        save(model, path)
        assert getattr(load(path), attribute) == 0.25


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_dtype_is_kept_and_the_layout_made_contiguous(path, dtype):
    model = tiny.build().to(dtype, memory_format=torch.channels_last)
    save(model, path)
    loaded = load(path)
    assert_identical(loaded.state_dict(), model.state_dict())
    assert all(p.is_contiguous() for p in loaded.parameters())


@pytest.mark.parametrize("device", ["meta", "cuda"])
def test_it_loads_on_the_given_device(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    model = load(tiny.FIXTURES / "dreamer_v3.safetensors", device)
    assert {p.device.type for p in model.parameters()} == {device}


def test_saving_after_compiling_gives_the_same_keys(path):
    model = tiny.build()
    wanted, results = model.state_dict(), tiny.outputs(model)
    model.reward.compile(backend="eager")
    model.encoder = torch.compile(model.encoder, backend="eager")
    save(nn.DataParallel(torch.compile(model, backend="eager")), path)
    assert_identical(safetensors.torch.load_file(path), dict(wanted))
    assert_identical(tiny.outputs(load(path)), results)


def test_weights_that_are_views_of_one_buffer_are_saved(path):
    model = tiny.build("actor")
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(model.parameters()), model.parameters()
    )
    save(model, path)
    assert_identical(load(path).state_dict(), model.state_dict())


def test_a_loaded_model_does_not_depend_on_its_file(path):
    model = tiny.build("actor")
    save(model, path)
    loaded = load(path)
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_identical(loaded.state_dict(), model.state_dict())


class Subclass(wn.WorldModel):
    pass


def changed(edit):
    model = tiny.build()
    edit(model)
    return model


def same_shapes_other_unimix():
    embed_dim = tiny.build().encoder.output_dim
    return tiny.build(
        latent=wn.dynamics.CategoricalLatent(8, embed_dim, 2, 3, unimix=0.5, hidden=4)
    )


def tie(model):
    next(model.reward.mlp.children())[0].weight = next(model.continuation.parameters())


@pytest.mark.parametrize(
    "make, reason",
    [
        (lambda: tiny.build(core=wn.dynamics.GRUCore(8, 6, 7, 4)), "`dynamics.core` is a GRUCore"),
        (same_shapes_other_unimix, r"`dynamics.latent.unimix` is 0.5, not 0.01"),
        (lambda: changed(lambda m: m.add_module("probe", nn.Linear(1, 1))), "`probe` was added"),
        (lambda: changed(lambda m: m.register_buffer("n", torch.ones(1))), "`n` is"),
        (lambda: changed(lambda m: m.add_module("reward", wn.ScalarHead(14))), "`reward.mlp"),
        (lambda: changed(tie), "tied"),
        (lambda: Subclass(Vector((2,)), Discrete(2), tiny.config()), "is a Subclass"),
        (
            lambda: tiny.build("actor", activation=nn.Softsign),
            "`activation` is an object of your own",
        ),
    ],
)
def test_a_model_with_own_parts_opens_only_into_its_like(path, make, reason):
    model = tiny.scrambled(make())
    save(model, path)
    with pytest.raises(ValueError, match=f"{reason}.*into=model"):
        load(path)
    torch.testing.assert_close(
        load(path, into=make()).state_dict(), model.state_dict(), atol=0, rtol=0
    )


@pytest.mark.parametrize("limit", ["MAX_TENSORS", "MAX_DESCRIPTION"])
def test_a_file_beyond_the_limits_is_refused(path, monkeypatch, limit):
    save(tiny.build("critic"), path)
    monkeypatch.setattr(wn.io.checkpoint, limit, 5)
    with pytest.raises(ValueError, match="beyond a checkpoint's limits"):
        load(path)


def test_what_cannot_be_saved_is_refused(path):
    with pytest.raises(TypeError, match="got Linear.*state_dict"):
        save(nn.Linear(1, 1), path)
    with pytest.raises(ValueError, match="meta device"):
        save(tiny.build().to("meta"), path)
    with pytest.raises(ValueError, match="`loss_weights` must give"):
        save(changed(lambda model: model.loss_weights.update(typo=1)), path)
    with pytest.raises(FileNotFoundError, match="create the folder"):
        save(tiny.build(), path / "model.safetensors")


def test_an_interrupted_save_leaves_the_old_file(path, monkeypatch):
    def interrupted(tensors, temporary, metadata):
        temporary.write_bytes(b"half")
        raise KeyboardInterrupt

    path.write_bytes(b"old")
    monkeypatch.setattr(safetensors.torch, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save(tiny.build("actor"), path)
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]


def test_the_file_has_the_permissions_of_any_other(path):
    save(tiny.build("actor"), path)
    path.with_name("other").touch()
    assert path.stat().st_mode == path.with_name("other").stat().st_mode


@given(share=st.floats(0, 0.9999))
def test_a_cut_file_is_named(tmp_path_factory, share):
    whole = (tiny.FIXTURES / "dreamer_v3.safetensors").read_bytes()
    path = tmp_path_factory.mktemp("cut") / "cut.safetensors"
    path.write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(ValueError, match="cut.safetensors is cut short"):
        load(path)


@pytest.mark.slow
def test_no_flipped_bit_loads_as_a_different_model(path):
    """Half of the 1,000 are in the description and the table of tensors; half, in weights."""
    save(model := tiny.build(), path)
    whole, wanted = path.read_bytes(), (model.describe(), dict(model.state_dict()))
    header, rng = 8 * (8 + int.from_bytes(whole[:8], "little")), np.random.default_rng(0)
    bits = [
        *rng.choice(header, 500, False),
        *header + rng.choice(8 * len(whole) - header, 500, False),
    ]
    refused = 0
    for bit in bits:
        flipped = bytearray(whole)
        flipped[bit // 8] ^= 1 << bit % 8
        path.write_bytes(flipped)
        try:
            loaded = load(path)
        except ValueError as error:
            assert path.name in str(error)
            refused += 1
        else:
            assert loaded.describe() == wanted[0]
            assert_identical(dict(loaded.state_dict()), wanted[1])
    print(f"{refused} of {len(bits)} were refused")


def test_a_damaged_file_leaves_the_model_that_it_would_fill_as_it_was(path):
    save(tiny.build("critic"), path)
    whole, critic = path.read_bytes(), tiny.build("critic")
    path.write_bytes(whole[:-4] + bytes([whole[-4] ^ 1]) + whole[-3:])
    before = copy.deepcopy(critic.state_dict())
    with pytest.raises(ValueError, match="model.safetensors is damaged.*Restore it from a copy"):
        load(path, into=critic)
    assert_identical(critic.state_dict(), before)


def test_a_foreign_file_is_named(path):
    torch.save(tiny.build().state_dict(), path)
    with pytest.raises(ValueError, match="model.safetensors.*torch.load"):
        load(path)
    for metadata in (None, {"format": "pt"}, {"worldnets": "{"}, {"worldnets": "[" * 10**5}):
        safetensors.torch.save_file({"weight": torch.ones(1)}, path, metadata)
        with pytest.raises(ValueError, match="model.safetensors.*not one from wn.save"):
            load(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        load(path.with_name("absent"))
    with pytest.raises(IsADirectoryError if os.name == "posix" else OSError):
        load(path.parent.parent)


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda d, t: d.update(format=3, version="9.0"), "format 3, from worldnets 9.0.*Upgrade"),
        (lambda d, t: d.update(format=2), "does not match its checksum"),
        (lambda d, t: d["config"].update(experts=4), "newer worldnets.*experts"),
        (lambda d, t: d["config"].update(norm="batch"), "`norm` must be"),
        (lambda d, t: d.update(kind="Planner"), "'Planner' is unknown"),
        (lambda d, t: d.update(obs_space=3), "damaged"),
        (lambda d, t: d.pop("loss_weights"), "lacks 'loss_weights'"),
        (lambda d, t: t.pop("rssm.core.cell.gates.bias"), "gates.bias` is absent"),
        (lambda d, t: t.update(extra=torch.ones(1)), "`extra`.*should be absent"),
        (lambda d, t: t.update({k: x.long() for k, x in t.items()}), "is torch.int64"),
    ],
)
def test_a_newer_or_inconsistent_file_is_named(path, edit, message):
    rewrite(path, edit)
    with pytest.raises(ValueError, match=f"model.safetensors.*{message}"):
        load(path)


HUGE_VECTOR = {"kind": "Vector", "shape": [10**8, 2], "low": [0, 1], "high": [2, 3]}


@pytest.mark.parametrize(
    "edit",
    [
        lambda d, t: d["config"].update(deter=2**24),
        lambda d, t: d["config"].update(units=10**30),
        lambda d, t: d["config"].update(prior_layers=10**9),
        lambda d, t: d["config"].update(mults=[1] * 10**4),
        lambda d, t: d.update(action_space=HUGE_VECTOR),
        lambda d, t: d["obs_space"]["items"][1][1].update(shape=[10**9, 10**9, 3]),
    ],
)
def test_a_header_that_claims_a_huge_model_allocates_nothing(path, edit):
    rewrite(path, edit)
    load(tiny.FIXTURES / "dreamer_v3.safetensors")  # so that torch's lazy imports are not counted
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="model.safetensors is damaged") as raised:
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()
    assert "allocate" not in str(raised.value)
