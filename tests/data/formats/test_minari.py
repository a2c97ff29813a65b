"""Minari datasets."""

import json
from pathlib import Path

import gymnasium as gym
import pytest

import worldnets as wn
from tests.replay.rows import assert_same, contents
from worldnets._base import trees
from worldnets.replay import EpisodeFolder, SequenceReplay
from worldnets.run import cli

pytestmark = pytest.mark.filterwarnings("error::UserWarning:worldnets", "error::UserWarning:tests")


def with_text(env):
    space = gym.spaces.Dict(state=env.observation_space, task=gym.spaces.Text(9))
    return gym.wrappers.TransformObservation(env, lambda x: {"state": x, "task": "play"}, space)


@pytest.mark.slow  # the collector imports JAX
@pytest.mark.filterwarnings("ignore::UserWarning:minari", "ignore::UserWarning:gymnasium")
@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "text"])
def test_minaris_own_collector_gives_the_recorders_rows(name, tmp_path, monkeypatch):
    pytest.importorskip("jax")
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = gym.make("CartPole-v1" if name == "text" else name, max_episode_steps=14)
    space = {"state": env.observation_space} if name == "text" else env.observation_space
    env = minari.DataCollector(with_text(env) if name == "text" else env)
    recorder = wn.Recorder(env, recorded := SequenceReplay(space, env.action_space, 999))
    recorder.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(6):
        while not any(recorder.step(env.action_space.sample())[2:4]):
            pass
    dataset = env.create_dataset("test/play-v0")
    # The recorder has already begun a seventh episode.
    wanted = trees.map_leaves(lambda _, column: column[:-1], contents(recorded))
    data = Path(dataset.storage.data_path)
    for source in (dataset, data.parent, data / "main_data.hdf5"):
        replay = EpisodeFolder(source).to_replay()
        assert (replay.obs_space, replay.action_space) == (
            recorded.obs_space,
            recorded.action_space,
        )
        assert_same(contents(replay), wanted)
    assert len(EpisodeFolder(dataset.filter_episodes(lambda episode: episode.id > 3))) == 2
    flags = ["--updates", "2", "--length", "6", "--context", "2", "--horizon", "3"]
    assert cli.run(["fit", str(data.parent), *flags, "--logdir", str(tmp_path / "run")]) == 0
    assert wn.load(tmp_path / "run").action_space == recorded.action_space

    metadata = json.loads((data / "metadata.json").read_text())
    (data / "main_data.hdf5").write_bytes((data / "main_data.hdf5").read_bytes()[:999])
    with pytest.raises(ValueError, match="main_data.hdf5 is not a readable"):
        EpisodeFolder(data)
    del metadata["action_space"]
    (data / "metadata.json").write_text(json.dumps(metadata))
    with pytest.raises(ValueError, match="play-v0.*does not record its spaces"):
        EpisodeFolder(data)
