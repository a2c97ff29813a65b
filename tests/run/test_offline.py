"""Choosing, caching, fine-tuning, evaluating, the page, the hub, and several processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import worldnets as wn
from tests.run.test_fit import BRIEFLY, episodes, no_pictures  # noqa: F401
from worldnets.run import cache, sources
from worldnets.run.learner import learner
from worldnets.testing import random_batch

pytestmark = pytest.mark.usefixtures("episodes")


@pytest.mark.parametrize(
    "flags, name", [("", "flow"), ("--keys obs/arm", "pets"), ("--set deter=8", None)]
)
def test_fit_chooses_a_model_and_says_why(command, no_pictures, flags, name):  # noqa: F811
    out = command(f"fit data {BRIEFLY} {flags}")[1]
    assert (f"The model is {name}, since" in out) == bool(name)
    assert json.loads(Path("run/run.json").read_text())["model"] == (name or "dreamer_v3")


def test_lerobots_task_is_a_condition(command, no_pictures):  # noqa: F811
    from tests.data import layouts, truth

    layouts.lerobot(Path("robot"), truth.make([8] * 5), kind="image")
    assert command(f"fit robot {BRIEFLY}")[0] == 0
    assert wn.load("run").conditions == ("task_index",)


def test_a_source_is_decoded_once_for_each_of_its_states(command, no_pictures, monkeypatch):  # noqa: F811
    builds, decode = [], sources._decoded
    monkeypatch.setattr(sources, "_decoded", lambda *x, **k: builds.append(1) or decode(*x, **k))
    for folder, flags in ("first", ""), ("second", ""), ("uncached", "--no-cache"):
        assert command(f"fit data {BRIEFLY} --model pets --logdir {folder} {flags}")[0] == 0
        assert_close(wn.load(folder).state_dict(), wn.load("first").state_dict(), atol=0, rtol=0)
    assert len(builds) == 2
    before = Path("data/0.npz").stat()
    Path("data/0.npz").write_bytes(Path("data/1.npz").read_bytes())
    os.utime("data/0.npz", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert command(f"fit data {BRIEFLY} --model pets")[0] == 0 and len(builds) == 3


def test_a_build_that_dies_leaves_no_entry(tmp_path, monkeypatch):
    def die(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    monkeypatch.setenv("WORLDNETS_DATA_CACHE", str(tmp_path / "cache"))
    with pytest.raises(KeyboardInterrupt):
        cache.cached(Path("data"), {}, die)
    assert [x.name for x in (tmp_path / "cache").glob("*/*")] == [".lock"]


def test_a_frozen_encoders_features_are_shared(tmp_path):
    replay, calls = wn.replay.from_episodes("data", seed=0), []

    def encode(obs):
        calls.append(len(obs["arm"]))
        return obs["arm"]

    wn.replay.Precomputing(replay, encode, tmp_path / "kept").sample(200, 2)
    batch = wn.replay.Precomputing(replay, encode, tmp_path / "kept").sample(8, 2)
    assert_close(batch["precomputed"], batch["obs"]["arm"].half())
    assert sum(calls) == len(replay) + 1  # the second reader asks only for the shape


def test_fine_tuning_adapts_and_spares_frozen_parts(command, no_pictures):  # noqa: F811
    space = {"arm": wn.spaces.Vector(2, "float64"), "eye": wn.spaces.Image((16, 16, 3))}
    wn.save(start := wn.create_model("lewm", space, wn.spaces.Discrete(4)), "start.safetensors")
    status, out, errors = command(f"fit data {BRIEFLY} --init start.safetensors --freeze encoders")
    assert status == 0 and "new: predictor.action.0" in out, errors
    assert_close(wn.load("run").encoders.state_dict(), start.encoders.state_dict(), atol=0, rtol=0)
    assert not wn.load("run").predictor.positions.equal(start.predictor.positions)
    assert "parts are encoders" in command("fit data --init start.safetensors --freeze eye")[2]


def test_evaluate_spares_the_training_episodes_and_its_page_keeps_text_as_text(command):
    for file in Path("data").iterdir():
        arrays = np.load(file)
        np.savez(file, **{"obs/<script>x": arrays["obs/arm"], "action": arrays["action"]})
    assert command(f"fit data {BRIEFLY}")[0] == 0
    assert (
        "Scored held-out episodes"
        in command("evaluate run data --context 2 --horizon 2 --logdir own")[1]
    )
    assert Path("own/report.json").read_text() == Path("run/report.json").read_text()
    assert "Scored all episodes" in command("evaluate run data/0.npz --logdir other")[1]
    for folder in "run", "other":
        page = Path(folder, "report.html").read_text()
        assert "&lt;script&gt;x" in page and "<script" not in page and str(Path.cwd()) not in page
        assert page.count('src="data:image/gif') == 1 and page.count("src=") == page.count(
            'src="data:'
        )
    assert "holds a run" in command("evaluate run data --logdir run")[2]


def test_the_hub_is_read_through_its_client(command, no_pictures, monkeypatch):  # noqa: F811
    hub, asked = pytest.importorskip("huggingface_hub"), []

    def download(name, **options):
        asked.append((name, options["repo_type"], options["revision"]))
        return Path.cwd() / ("data" if options["repo_type"] == "dataset" else "run")

    monkeypatch.setattr(hub, "snapshot_download", download)
    assert command(f"fit hf://lab/arm@v1 {BRIEFLY} --model pets")[0] == 0
    assert type(wn.load("hf://lab/model")).__name__ == "PETS"
    assert asked == [("lab/arm", "dataset", "v1"), ("lab/model", "model", None)]
    assert "write hf://lerobot/pusht" in command("fit lerobot/pusht")[2]


def test_accumulating_gives_the_whole_batchs_gradient():
    model = wn.create_model("tdmpc2", wn.spaces.Vector(3), wn.spaces.Discrete(2))
    batch, found = random_batch(model), []
    for parts in 1, 2:
        metrics, _ = learner(model, torch.optim.SGD(model.parameters(), 0), accumulate=parts)(batch)
        found.append((metrics, [x.grad.clone() for x in model.parameters()]))
    assert_close(*found)


def two_ranks(*arguments):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node",
        "2",
    ]
    script = Path(__file__).with_name("two_ranks.py")
    result = subprocess.run(
        [*launch, script, *arguments], capture_output=True, text=True, timeout=280
    )
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.slow
def test_two_ranks_stay_equal_and_resume_exactly_or_as_one(command, no_pictures):  # noqa: F811
    two_ranks(BRIEFLY)
    for name in wn.list_models():
        assert_close(*(torch.load(f"{name}.{rank}.pt") for rank in range(2)), atol=0, rtol=0)
    assert not torch.load("pets.0.windows").equal(torch.load("pets.1.windows"))
    assert_close(
        wn.load("resumed").state_dict(), wn.load("dreamer_v3").state_dict(), atol=0, rtol=0
    )
    assert_close(*(torch.load(f"agent.{rank}.pt") for rank in range(2)), atol=0, rtol=0)
    assert command("fit --resume --logdir resumed --updates 5")[0] == 0
    assert command("train --resume --logdir agent --steps 200")[0] == 0
    assert sorted(x.name for x in Path("agent").glob("saves/*/replay*")) == ["replay", "replay.1"]
