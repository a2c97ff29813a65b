import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.training import two_ranks

ROOT = Path(__file__).parents[2]
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
ENV = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.distributed.is_available(), reason="needs gloo"),
]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What each of two real processes computed."""
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", two_ranks.__name__, str(folder)]
    workers = [subprocess.Popen([*command, rank], cwd=ROOT, env=ENV) for rank in "01"]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in "01"]


@pytest.mark.parametrize(
    "job",
    ["flat_adam", "world_models", "other_presets", "batch_statistics", "dreamer", "normalizers"],
)
def test_two_processes_equal_one_on_the_joined_batch(ranks, job):
    assert_close(ranks[0][job], ranks[1][job], atol=0, rtol=0)
    assert_close(ranks[0][job], getattr(two_ranks, job)(None), atol=1e-9, rtol=1e-9)


def test_the_agents_return_normaliser_was_in_use(ranks):
    state = ranks[0]["dreamer"]
    assert state["return_norm.high"] - state["return_norm.low"] > 1e-2


def test_an_accelerated_model_under_ddp_equals_the_plain_one_alone(ranks):
    assert_close(ranks[0]["accelerated"], ranks[1]["accelerated"], atol=0, rtol=0)
    for preset, wanted in two_ranks.accelerated(None).items():
        assert (ranks[0]["accelerated"][preset] - wanted).norm() < 1e-4 * wanted.norm()


def test_gradients_are_averaged_or_summed_and_a_missing_one_counts_as_zero(ranks):
    assert [rank["unequal_gradients"] for rank in ranks] == [[[2, 4], [4, 8]]] * 2


@pytest.mark.parametrize(
    ("case", "start"),
    [
        ("check", "AssertionError: The parameters of ranks [1] differ"),
        ("first update", "AssertionError: The parameters of ranks [1] differ"),
        ("gradient", "ValueError: The flat gradient must have shape (2,)"),
        ("model", "ValueError: The ranks hold [2, 3] values"),
    ],
)
def test_a_mismatch_raises_on_every_rank(ranks, case, start):
    assert all(rank["failures"][case].startswith(start) for rank in ranks)


def test_a_process_group_keeps_to_its_own_ranks(ranks):
    assert [rank["subgroups"] for rank in ranks] == pytest.approx([0.5, -0.5])


def test_the_example_learns_under_torchrun():
    pytest.importorskip("gymnasium")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += [f"--master-port={port}", "examples/train_distributed.py", "--steps=30"]
    printed = subprocess.check_output(command, cwd=ROOT, env=ENV, text=True, timeout=600)
    losses = [float(loss) for loss in re.findall(r"ranks 2  loss (\S+)", printed)]
    assert len(losses) == 3 and losses[-1] < 0.7 * losses[0]
