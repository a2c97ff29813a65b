"""The exported rollout and goal cost, against the eager ones."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import worldnets as wn
from tests.observations.samples import scramble
from tests.test_parts import steered
from worldnets._base.states import add_time_axis, at_time
from worldnets.testing import random_batch

QUICK = "lewm", "pets"


@torch.no_grad()
def prepared(name):
    model = scramble(steered(name), 0.1).eval()
    batch = random_batch(model)
    state = model.observe(batch["obs"], batch["prev_action"], batch["is_first"], sample=False).last
    goal = {key: x[:, 0] for key, x in batch["obs"].items() if key != "task"}
    ahead = model.imagine(state, actions := at_time(batch["prev_action"], slice(2)), sample=False)
    wanted = {"features": ahead.features, "reward": ahead.reward, "alive": ahead.alive}
    wanted["cost"] = model.goal_cost(ahead.features, add_time_axis(model.encode_goal(goal)))
    return (
        model,
        (actions, goal, *tree_leaves(state)),
        {k: x for k, x in wanted.items() if x is not None},
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.lengthy] * (x not in QUICK)) for x in wn.list_models()],
)
def test_onnxruntime_gives_the_eager_rollout(name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, inputs, wanted = prepared(name)
    wn.export_rollout(model, 2, tmp_path / "rollout.onnx")
    runtime = onnxruntime.InferenceSession(tmp_path / "rollout.onnx")
    feed = {
        x.name: value.numpy()
        for x, value in zip(runtime.get_inputs(), tree_leaves(inputs), strict=True)
    }
    assert [*feed][:3] == ["actions", "goal/arm", "goal/eye"]
    found = dict(zip(wanted, map(torch.tensor, runtime.run(list(wanted), feed)), strict=True))
    assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_a_pt2_file_gives_it_too(tmp_path):
    model, inputs, wanted = prepared("pets")
    wn.export_rollout(model, 2, tmp_path / "rollout.pt2")
    assert_close(torch.export.load(tmp_path / "rollout.pt2").module()(*inputs), wanted)
