import functools
import os
import pickle
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import worldnets as wn
from tests import official
from tests.models.dreamer.oracle import ACTIVATIONS, Oracle
from worldnets import load_dreamerv3
from worldnets.spaces import Discrete, Image, Vector

gym = pytest.importorskip("gymnasium")
yaml = pytest.importorskip("yaml")

NETWORKS = ("enc.simple", "dec.simple", "dyn.rssm", "rewhead", "conhead")
CONFIG = pickle.dumps(yaml.safe_load((official.LOGDIR / "config.yaml").read_text())["agent"])


def agent_options(changes):
    agent = pickle.loads(CONFIG)
    for name, value in changes.items():
        *path, last = name.split(".")
        functools.reduce(dict.get, path, agent)[last] = value
    return agent


def changed_run(folder, changes=None, arrays=None):
    logdir = official.copy_run(folder, arrays)
    (logdir / "config.yaml").write_text(yaml.safe_dump({"agent": agent_options(changes or {})}))
    return logdir


def first_obs():
    return {key: x[0, 0].numpy() for key, x in official.inputs()["obs"].items()}


def features():
    wanted = official.expected()
    return torch.cat((wanted["deter"], wanted["stoch"]), -1)


@pytest.mark.parametrize("fast", [True, False])
def test_states_values_losses_and_gradients_match_the_official_code(fast):
    official.assert_matches(wn.set_fast(official.load().world_model, fast))


def test_the_comparison_notices_a_small_change():
    model = official.load().world_model
    model.loss_weights["representation"] = 0.101
    with pytest.raises(AssertionError, match="grad/encoder"):
        official.assert_matches(model)


def test_actor_and_critic_match_the_official_code():
    run, wanted = official.load(), official.expected()
    policy = run.actor.predict(features()).parts
    found = {
        "policy/grip/logits": policy["grip"].logits,
        "policy/move/mean": policy["move"].mean,
        "policy/move/std": policy["move"].std,
        "value_mean": run.critic.predict(features()).mean,
    }
    for name, value in found.items():
        assert official.error(value, wanted[name]) < 1e-4, name
    assert torch.equal(run.critic.slow(features()), run.critic(features()))


def test_the_slow_critic_is_read_and_training_state_is_skipped(tmp_path):
    arrays = official.params()
    arrays |= {f"slow{name}": x for name, x in arrays.items() if name.startswith("val/")}
    arrays["slowval/head/logits/bias"] = arrays["val/head/logits/bias"] + 1
    for name in ("opt/step/value", "retnorm/hi/value", "slowval_count/value"):
        arrays[name] = np.int32(3)
    critic = official.load(changed_run(tmp_path, {"slowvalue.rate": 0.5}, arrays)).critic
    torch.testing.assert_close(critic.slow(features()), critic(features()) + 1)
    assert critic.slow_rate == 0.5
    assert all(p.requires_grad != ("slow" in name) for name, p in critic.named_parameters())


def test_the_oracle_reproduces_the_official_first_step():
    found, wanted = Oracle(agent_options({}), official.params())(first_obs()), official.expected()
    for name, value in {
        "deter": found["deter"],
        "prior_logits": found["prior"],
        "posterior_logits": found["posterior"],
        "decoded/image": found["images"][..., :3] * 255,
        "policy/grip/logits": found["policy"][:3],
    }.items():
        assert official.error(torch.tensor(value), wanted[name][0, 0]) < 1e-4, name


@st.composite
def architectures(draw):
    choices = {"dec.simple.bspace": [0, 2, 4], "dyn.rssm.blocks": [1, 2, 8]}
    choices |= {f"dyn.rssm.{name}layers": [0, 1, 2] for name in ("dyn", "img", "obs")}
    choices |= {f"dyn.rssm.{name}": [8, 16] for name in ("deter", "hidden", "stoch", "classes")}
    for coder in ("enc.simple", "dec.simple"):
        choices |= {f"{coder}.depth": [2, 4], f"{coder}.kernel": [1, 3, 5, 7]}
        choices[f"{coder}.mults"] = [[1, 2], [3, 1, 2], [1, 1, 2, 2]]
    for network in ("enc.simple", "dec.simple", "rewhead", "conhead", "policy", "value"):
        choices[f"{network}.units"] = [3, 7]
        choices[f"{network}.layers"] = [1, 2, 4] if network == "enc.simple" else [0, 1, 4]
    choices |= {"rewhead.bins": [5, 31], "value.bins": [7, 41]}
    changes = {name: draw(st.sampled_from(values)) for name, values in choices.items()}
    for networks in (NETWORKS, ["policy"], ["value"]):
        for option, values in (("act", list(ACTIVATIONS)), ("norm", ["rms", "none"])):
            value = draw(st.sampled_from(values))
            changes |= {f"{network}.{option}": value for network in networks}
    return changes


@settings(max_examples=10)
@given(architectures())
def test_any_supported_architecture_matches_the_oracle(tmp_path_factory, changes):
    arrays, obs = {}, first_obs()
    wanted = Oracle(agent_options(changes), arrays)(obs)
    run = official.load(changed_run(tmp_path_factory.mktemp("run"), changes, arrays))
    model = run.world_model
    state = model.step(obs, model.action_space.example(), True, sample=False)
    decoded = model.decoder(state.features)
    found = {
        "deter": state.deter,
        "posterior": model.rssm.latent.posterior(state.deter, model.encoder(obs)),
        "prior": model.rssm.latent.prior(state.deter),
        "images": torch.cat((decoded["image"], decoded["wrist"]), -1),
        "vectors": torch.cat((decoded["proprio"], decoded["speed"][None], decoded["tool"])),
        "reward": model.reward(state.features),
        "continue": model.continuation(state.features),
        "value": run.critic(state.features),
        "policy": run.actor(state.features),
    }
    for name, value in wanted.items():
        assert official.error(found[name], torch.tensor(value)) < 1e-4, name


def test_loss_options_are_honoured(tmp_path):
    scales = {"dyn": 0.5, "rep": "1e-02", "rec": 2, "rew": 3.0, "con": 4.0}
    changes = {f"loss_scales.{name}": scale for name, scale in scales.items()}
    changes |= {"dyn.rssm.free_nats": 50.0, "horizon": 4, "policy.minstd": 0.2, "policy.maxstd": 2}
    run, batch = official.load(changed_run(tmp_path, changes)), official.inputs()
    wanted = official.expected()
    losses, p = official.group(wanted, "losses"), wanted["continue_prob"]
    total = 0.51 * 50 + 3 * losses["reward"] + 2 * sum(official.group(losses, "obs").values())
    total += 4 * torch.nn.functional.binary_cross_entropy(p, 0.75 * ~batch["is_terminal"])
    assert official.error(run.world_model(batch, sample=False).loss, total.mean()) < 1e-6
    std = run.actor.predict(features()).parts["move"].std
    assert official.error(std, 2 * wanted["policy/move/std"]) < 1e-5

    changes = {"contdisc": False, "dyn.rssm.unimix": 0.2}
    changes |= {"enc.simple.symlog": False, "dec.simple.symlog": False}
    config = official.load(changed_run(tmp_path, changes)).world_model.config
    assert (config.horizon, config.unimix, config.symlog) == (None, 0.2, False)


@pytest.mark.parametrize(
    "name, value",
    [
        *[(f"{c}.simple.{flag}", True) for c in ("enc", "dec") for flag in ("outer", "strided")],
        *[("dyn.rssm.absolute", True), ("dyn.rssm.act", "gelu"), ("dyn.rssm.norm", "layer")],
        *[("rewhead.act", "relu"), ("dec.simple.norm", "none"), ("enc.simple.symlog", False)],
        *[("enc.simple.kernel", 4), ("rewhead.bins", 254), ("rewhead.output", "mse")],
        *[("dyn.typ", "transformer"), ("reward_grad", False), ("valnorm.impl", "meanstd")],
        *[("policy_dist_cont", "normal_logstd"), ("policy_dist_disc", "onehot")],
        *[("conhead.bias", False), ("loss_scales.contrastive", 1.0), ("slowvalue.every", 2)],
        *[("dyn.rssm.deter", "wide"), ("horizon", "long"), ("enc.simple.mults", 4)],
        *[("value.layers", 10**9), ("dyn.rssm.blocks", None), ("policy", [1])],
    ],
)
def test_an_unsupported_option_is_refused_by_name(tmp_path, name, value):
    with pytest.raises(ValueError, match=rf"config.yaml.* agent.{name}\b"):
        official.load(changed_run(tmp_path, {name: value}))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"dyn.rssm.hidden": 10**8}, r"agent.pkl.*dyn/dynin0/kernel of shape \(32, 100000000\)"),
        ({"dyn.rssm.imglayers": 3}, "agent.pkl.*dyn/prior2/kernel, which was not saved"),
        ({"dyn.rssm.imglayers": 1}, "agent.pkl.*do not account for.*dyn/prior1/bias"),
        ({"dyn.rssm.blocks": 5}, "config.yaml.*blocks=5"),
    ],
)
def test_a_config_from_another_run_is_refused(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        official.load(changed_run(tmp_path, changes))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"proprio": Vector((6,))}, "obs/proprio is 5 real numbers"),
        ({"proprio": Vector((5,), symlog=False)}, "obs/proprio has symlog=False"),
        ({"proprio": Discrete(5)}, "obs/proprio is 5 real numbers"),
        ({"tool": Vector((4,))}, "obs/tool is discrete, with 4 classes"),
        ({"tool": Discrete([1, 3])}, "obs/tool has choices of unequal sizes"),
        ({"tool": gym.spaces.Box(0, 9, (), np.int32)}, "obs/tool is discrete"),
        ({"speed": None}, r"the run has the obs keys \['proprio', 'speed', 'tool'\]"),
        ({"depth": Vector(())}, "the space has.*'depth'"),
        ({"wrist": None}, "The run has 4 image channels"),
        ({"wrist": Image((64, 64, 1))}, "cameras all have one size"),
        ({"wrist": Image((48, 64, 1), "float32")}, "obs/wrist must be uint8"),
        ({"image": Image((44, 64, 3)), "wrist": Image((44, 64, 1))}, "multiples of 16"),
        ({"image": Image((64, 64, 3)), "wrist": Image((64, 64, 1))}, "Check the image size"),
    ],
)
def test_observations_that_do_not_fit_are_refused(change, message):
    space = {key: spec for key, spec in (official.OBS_SPACE | change).items() if spec is not None}
    with pytest.raises(ValueError, match=message):
        official.load(obs_space=space)


def test_actions_that_do_not_fit_are_refused_even_at_the_same_width():
    with pytest.raises(ValueError, match="action/grip is discrete, with 3 classes"):
        official.load(action_space={"grip": Discrete(2), "move": Vector((3,))})
    with pytest.raises(ValueError, match=r"action keys \['grip', 'move'\].*a bare space"):
        official.load(action_space=Vector((5,)))


@pytest.mark.parametrize("top", [3, 4])
def test_an_environments_own_spaces_are_treated_the_official_way(top):
    box, flag = gym.spaces.Box, gym.spaces.Box(0, 1, (), bool)
    obs_space = {
        "image": box(0, 255, (48, 64, 3), np.uint8),
        "wrist": box(0, 100, (48, 64, 1), np.uint8),  # divided by 255 all the same
        "proprio": box(-np.inf, np.inf, (5,), np.float64),
        "speed": box(0, 9, ()),
        "tool": box(0, top, (), np.int32),
        "reward": box(-1, 1, ()),
        **dict.fromkeys(["is_first", "is_last", "is_terminal", "log/alive"], flag),
    }
    actions = {"grip": gym.spaces.Discrete(3), "move": box(-1, 1, (2,)), "reset": flag}
    run = official.load(official.LOGDIR, gym.spaces.Dict(obs_space), gym.spaces.Dict(actions))
    official.assert_matches(run.world_model)


def test_cameras_are_decoded_in_the_environments_order(tmp_path):
    arrays = official.params()
    for name in ("dec/imgout/kernel", "dec/imgout/bias"):
        arrays[name] = arrays[name][..., [3, 0, 1, 2]]
    logdir = official.copy_run(tmp_path, arrays)
    official.assert_matches(official.load(logdir, camera_order=["wrist", "image"]).world_model)
    with pytest.raises(ValueError, match=r"Pass camera_order=\['image', 'wrist'\], rearranged"):
        load_dreamerv3(logdir, official.OBS_SPACE, official.ACTION_SPACE)
    with pytest.raises(ValueError, match=r"must list each of \['image', 'wrist'\] once"):
        official.load(camera_order=["image", "image"])


def test_a_vector_run_opens_with_bare_spaces_and_ignores_image_options(tmp_path):
    unused = ("enc/cnn", "dec/conv", "dec/sp", "dec/img", "dec/vec/s", "dec/vec/t", "pol/head/g")
    arrays = {name: x for name, x in official.params().items() if not name.startswith(unused)}
    for name, rows in {"enc/mlp0": 5, "dyn/obs0": 42, "dyn/dynin2": 2}.items():
        arrays[f"{name}/kernel"] = arrays[f"{name}/kernel"][:rows]
    logdir = changed_run(tmp_path, {"enc.simple.strided": True}, arrays)
    run = load_dreamerv3(logdir, Vector((5,)), Vector((2,), low=0, high=10))
    wanted = official.expected()
    decoded = run.world_model.decoder.predict(features()).mode
    assert official.error(decoded, wanted["decoded/proprio"]) < 1e-4
    action = run.actor.predict(features()).mode
    assert official.error(action, 5 + 5 * wanted["policy/move/mean"]) < 1e-4


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_pickles_of_any_protocol_and_memory_order_are_read(tmp_path, protocol):
    arrays = {name: np.asfortranarray(x) for name, x in official.params().items()}
    arrays["dyn/obs0/kernel"] = arrays["dyn/obs0/kernel"].astype(">f8")
    logdir = official.copy_run(tmp_path)
    official.checkpoint_of(logdir).write_bytes(pickle.dumps({"params": arrays}, protocol))
    found, wanted = (official.load(path).world_model for path in (logdir, official.LOGDIR))
    torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=0, atol=0)
    assert all(p.is_contiguous() and p.requires_grad for p in found.parameters())


def test_a_pickle_that_holds_more_than_arrays_is_refused_and_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for value, message in ((MakesAFolder(), "mkdir"), (np.array([{}]), "not of plain numbers")):
        with pytest.raises(ValueError, match=f"agent.pkl.*{message}"):
            official.load(official.copy_run(tmp_path, official.params() | {"opt/x": value}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["agent.pkl", "config.yaml", "latest"])
def test_a_cut_foreign_or_missing_file_is_named(tmp_path, name):
    logdir = official.copy_run(tmp_path)
    path = next(logdir.rglob(name))
    whole = path.read_bytes()
    cuts = [] if name == "latest" else [whole[: len(whole) // n] for n in (3, 9, 50)]
    for content in (b"", b"../elsewhere", b"\xff\x00\x01", pickle.dumps([1]), *cuts):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=name):
            official.load(logdir)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=name):
        official.load(logdir)


DOUBLINGS = b"a0: &a0 {k: 1}\n" + b"".join(
    b"a%d: &a%d {<<: [*a%d, *a%d]}\n" % (i + 1, i + 1, i, i) for i in range(25)
)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.yaml", b"#" * (2**20 + 1)),
        ("config.yaml", b"[" * 100_000),
        ("config.yaml", DOUBLINGS),
        ("latest", b"a" * (2**20 + 1)),
        ("agent.pkl", b"})" + pickle.TUPLE1 * 500_000 + b"Ns."),  # a deep tuple as a key
        ("agent.pkl", b"})" + (pickle.DUP + pickle.TUPLE2) * 60 + b"Ns."),  # a vast one
        ("agent.pkl", b"}" + pickle.LONG_BINPUT + b"\xff\xff\xff\x7f."),
    ],
    ids=lambda value: len(value) if isinstance(value, bytes) else value,
)
def test_a_file_beyond_the_limits_is_refused(tmp_path, name, content):
    logdir = official.copy_run(tmp_path)
    next(logdir.rglob(name)).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*over the limit"):
        official.load(logdir)


def test_diverged_weights_are_named(tmp_path):
    arrays = official.params() | {"dyn/obs0/bias": np.full(12, np.nan, np.float32)}
    with pytest.raises(ValueError, match="agent.pkl: dyn/obs0/bias is damaged"):
        official.load(official.copy_run(tmp_path, arrays))


def test_text_files_saved_on_windows_are_read(tmp_path):
    logdir = official.copy_run(tmp_path)
    for path in (logdir / "config.yaml", logdir / "ckpt" / "latest"):
        path.write_bytes((path.read_text() + "\n").replace("\n", "\r\n").encode("utf-8-sig"))
    assert official.load(logdir).world_model.config == official.load().world_model.config


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    with pytest.raises(ImportError, match=r"worldnets\[dreamerv3\]"):
        official.load()
