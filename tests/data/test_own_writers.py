"""Files that the other projects' own libraries wrote, now or before."""

from pathlib import Path

import numpy as np
import pytest

from tests.data import own_writers
from tests.data.layouts import TASKS
from tests.data.own_writers import EPISODES
from tests.data.truth import assert_holds, expected
from tests.replay.rows import contents
from worldnets.replay import EpisodeFolder

WRITTEN = Path(__file__).parent / "written"  # each folder is named by its library and version
KEEPS = {
    "lerobot": "reward",
    "d3rlpy": "reward terminal",
    "stable_worldmodel": "final reward terminal",
    "zarr": "",
}


def check(library, folder):
    replay = EpisodeFolder(folder).to_replay()
    assert_holds(replay, expected(EPISODES, KEEPS[library]), 3 if library == "lerobot" else 0)


@pytest.mark.parametrize("folder", sorted(WRITTEN.iterdir()), ids=lambda folder: folder.name)
def test_what_a_library_wrote_before(folder):
    check(folder.name.partition("-")[0], folder)


@pytest.mark.slow
@pytest.mark.parametrize("library", KEEPS)
def test_what_a_library_writes_now(library, tmp_path):
    pytest.importorskip(library)
    getattr(own_writers, library)(tmp_path / "new")
    check(library, tmp_path / "new")


@pytest.mark.parametrize("version", ["0.3.3", "0.4.4"])
def test_lerobots_tasks_text_and_matrices(version):
    folder = EpisodeFolder(WRITTEN / f"lerobot-{version}")
    assert folder.tasks == dict(enumerate(TASKS)) and "language (text)" in str(folder)
    assert len(folder.obs_space.leaves) == 4
    tasks = contents(folder.to_replay())["obs"]["task_index"]
    assert tasks.tolist() == [0] * 5 + [1] * 7 + [0] * 4
    chosen = EpisodeFolder(WRITTEN / f"lerobot-{version}", obs_keys=["joints"]).to_replay()
    wanted = expected(EPISODES, "reward")["obs"][:, None]
    np.testing.assert_array_equal(contents(chosen)["obs"]["joints"], wanted)
