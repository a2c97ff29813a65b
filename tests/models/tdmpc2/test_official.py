"""TD-MPC2 against a run of its authors' code, and their checkpoints in each layout."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import worldnets as wn
from worldnets.spaces import Discrete, Image, Vector

FOLDER = Path(__file__).parents[2] / "fixtures" / "tdmpc2"
RUN = {name: torch.as_tensor(x) for name, x in np.load(FOLDER / "run.npz").items()}
OBS, ACTIONS = Vector(5), Vector(2, low=-1, high=1)
BATCH = {
    "obs": RUN["obs"],
    "prev_action": F.pad(RUN["action"], (0, 0, 1, 0)),
    "reward": F.pad(RUN["reward"], (1, 0)),
    "is_terminal": F.pad(RUN["terminated"], (1, 0)).bool(),
    "is_first": torch.zeros(6, 4, dtype=torch.bool),
}


def same(found, wanted):
    assert_close(
        found, RUN[wanted].float() if isinstance(wanted, str) else wanted, atol=1e-4, rtol=1e-4
    )


def authors():
    return torch.load(FOLDER / "checkpoint.pt")["model"]


def opened(state, folder, obs=OBS, actions=ACTIONS):
    torch.save({"model": state}, folder / "edited.pt")
    return wn.load_tdmpc2(folder / "edited.pt", obs, actions).eval()


@pytest.fixture(params=["plain", "default", "accelerated"])
def agent(request):
    agent = wn.load_tdmpc2(FOLDER / "checkpoint.pt", OBS, ACTIONS, discount=0.99).eval()
    return wn.accelerate(
        wn.set_fast(agent, request.param != "plain"), request.param == "accelerated"
    )


def test_latents_rollouts_and_heads(agent):
    model = agent.model
    seen = model.observe(BATCH["obs"], BATCH["prev_action"], BATCH["is_first"])
    ahead = model.imagine(
        model.step(RUN["obs"][:, 0], RUN["action"][:, 0], [True] * 6), RUN["action"]
    )
    same(seen.features, "latent")
    same(ahead.features, "dream")
    same(ahead.reward, "dream_reward")
    same(1 - ahead.alive, "termination")
    same(model.scalar(agent.q(model(BATCH).joints)).mean, "dream_q")
    agent.plan = False
    same(
        agent.act(BATCH["obs"], BATCH["prev_action"], BATCH["is_first"], sample=False)[0],
        "policy_mode",
    )


def test_losses_and_gradient_norms(agent):
    out, model = agent(BATCH, sample=False), agent.model
    same(out.td_target, "td_target")
    same(out.metrics["entropy/policy"], "policy_entropy")
    for name, loss in out.losses.items():
        same(loss.mean(), f"loss/{name}")
    same(out.loss - out.losses["policy"].mean(), "loss/total")
    out.loss.backward()
    parts = dict(model.named_children()) | {"q": agent.q, "policy": agent.policy}
    for name, part in parts.items():
        same(wn.training.flatten_gradients(part).norm(), f"grad/{name}")
    assert agent.scale == 1
    agent.train().q.eval()
    agent(BATCH, sample=False)
    same(agent.scale, "policy_scale")


def test_the_old_layout_gives_the_same_agent(tmp_path):
    old = {k: x for k, x in authors().items() if "Qs" not in k and not k.startswith("log_std")}
    items = "weight", "bias", "ln.weight", "ln.bias"
    for new, name in ("_Qs.params", "_Qs.params"), ("_target_Qs_params", "_target_Qs.params"):
        old |= {f"{name}.{n}": authors()[f"{new}.{n // 4}.{items[n % 4]}"] for n in range(10)}
    assert_close(opened(old, tmp_path).state_dict(), opened(authors(), tmp_path).state_dict())


def test_more_heads_and_no_termination(tmp_path):
    state = {k: x for k, x in authors().items() if not k.startswith("_termination")}
    state |= {k: torch.cat((x, x)) for k, x in state.items() if "Qs" in k and torch.is_tensor(x)}
    agent = opened(state, tmp_path)
    losses = agent(BATCH, sample=False).losses
    assert agent.q.members == 4 and list(losses) == ["consistency", "reward", "value", "policy"]
    same(losses["value"].mean(), "loss/value")


@pytest.mark.parametrize(
    "space", [Image((9, 64, 64), layout="CHW"), Image((3, 3, 64, 64), layout="TCHW")]
)
def test_pixels_by_the_formula(space, tmp_path):
    state = {k: x for k, x in authors().items() if not k.startswith("_encoder")}
    frames = torch.randint(256, (2, 9, 64, 64), dtype=torch.uint8)
    x = frames / 255 - 0.5
    for i, (inputs, kernel, stride) in enumerate([(9, 7, 2), (1, 5, 2), (1, 3, 2), (1, 3, 1)]):
        weight, bias = torch.randn(1, inputs, kernel, kernel) / kernel, torch.rand(1)
        state |= {
            f"_encoder.rgb.{2 * i + 2}.weight": weight,
            f"_encoder.rgb.{2 * i + 2}.bias": bias,
        }
        x = F.conv2d(x.relu() if i else x, weight, bias, stride)
    found = opened(state, tmp_path, space).model.encode(frames.view(2, *space.shape), sample=False)
    same(found, x.view(2, 2, 8).softmax(-1).flatten(1))


def test_several_tasks_by_the_formula(tmp_path):
    state, embedding = authors(), torch.tensor([[0.3], [-4.0]])  # the second is cut to a norm of 1
    for name, x in authors().items():
        if re.search(r"\.0\.weight", name):  # the embedding follows the observation or the latent
            split = 5 if name.startswith("_encoder") else 16
            state[name] = torch.cat(
                (x[..., :split], torch.ones_like(x[..., :1]), x[..., split:]), -1
            )
    state |= {"_task_emb.weight": embedding, "_action_masks": torch.tensor([[1.0, 1], [1, 0]])}
    agent = opened(state, tmp_path, {"state": OBS, "task": Discrete(2)})
    obs, action = {"state": RUN["obs"][:2, 0], "task": torch.arange(2)}, RUN["action"][:2, :1]

    def network(name, x, blocks):
        for i in range(blocks):
            weight, bias, *norm = (
                state[f"{name}.{i}.{k}"] for k in ("weight", "bias", "ln.weight", "ln.bias")
            )
            x = F.layer_norm(F.linear(F.mish(x) if i else x, weight, bias), bias.shape, *norm)
        return x.view(2, 2, 8).softmax(-1).flatten(1)

    task = torch.tensor([[0.3], [-1.0]])
    latent = network("_encoder.state", torch.cat((obs["state"], task), -1), 2)
    wanted = network(
        "_dynamics", torch.cat((latent, task, action[:, 0] * state["_action_masks"]), -1), 3
    )
    ahead = agent.model.imagine(agent.model.step(obs, action[:, 0], [True, True]), action)
    same(agent.model.latent(ahead.features)[:, 0], wanted)
    for agent.plan in True, False:
        chosen, _ = agent.act(obs, action[:, 0], [True, True])
        assert chosen[1, 1] == 0 and chosen[0].all()


@pytest.mark.parametrize(
    "edit, obs, message",
    [
        (
            {"_dynamics.0.0.weight": torch.zeros(32, 18)},
            OBS,
            "unknown layout: `_dynamics.0.0.weight`",
        ),
        ({"_reward.1.weight": torch.zeros(32)}, OBS, "unknown layout: `_reward.1.weight`"),
        ({"log_std_min": torch.tensor(-5)}, OBS, "log_std_min"),
        ({"_Qs.params.2.bias": None}, OBS, "no whole checkpoint"),
        ({"extra": Path("code")}, OBS, "more than a `state_dict`"),
        ({}, Vector(6), r"is \(20, 5\), but should be \(20, 6\)"),
    ],
)
def test_other_files_are_refused_by_name(edit, obs, message, tmp_path):
    with pytest.raises(ValueError, match=f"edited.pt.*{message}"):
        opened(authors() | edit, tmp_path, obs)


@pytest.mark.parametrize(
    "size, millions", [("1m", 1), (5, 5), ("19m", 19), ("48m", 48), ("317m", 317)]
)
def test_published_sizes(size, millions):
    with torch.device("meta"):
        agent = wn.TDMPC2(wn.create_model("tdmpc2", Vector(24), Vector(6, low=-1, high=1), size))
    count = sum(x.numel() for x in agent.parameters() if x.requires_grad)
    assert (
        count == 4_960_618
        if millions == 5
        else count == pytest.approx(millions * 1e6, rel=0.1, abs=3e5)
    )
