import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.replay.rows import assert_same, contents
from worldnets.replay import HindsightReplay, SequenceReplay
from worldnets.replay.ring import Ring
from worldnets.spaces import Discrete, Vector

SPACE = {"achieved_goal": Vector(1), "desired_goal": Vector(1)}
EXAMPLE = str(Path(__file__).parents[2] / "examples" / "hindsight.py")


def difference(achieved, desired, info):
    return (achieved - 2 * desired)[:, 0]


def reached(achieved, desired, info):
    return (achieved == desired).all(-1)


def hindsight(capacity=50, **options):
    options = {"compute_reward": difference, "relabel_prob": 1.0, "seed": 0, **options}
    return HindsightReplay(SPACE, Discrete(2), capacity, **options)


def play(replay, states, goal=-1, terminal=False, finished=True):
    for t, state in enumerate(states):
        last = finished and t == len(states) - 1
        replay.add(
            obs={"achieved_goal": [[state]], "desired_goal": [[goal]]},
            prev_action=[t % 2],
            reward=[0.0 if t == 0 else 0.25],
            is_first=[t == 0],
            is_last=[last],
            is_terminal=[last and terminal],
        )
    return replay


def triples(batch):
    parts = batch["obs"]["achieved_goal"], *(batch["next_obs"][key] for key in SPACE)
    return {tuple(values) for values in torch.cat(parts, -1).tolist()}


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("final", {(s, s + 1, 3) for s in range(3)}),
        ("future", {(s, s + 1, g) for s in range(3) for g in range(s + 1, 4)}),
        ("episode", {(s, s + 1, g) for s in range(3) for g in range(1, 4)}),
    ],
)
def test_each_strategy_draws_exactly_its_goals(strategy, expected):
    replay = play(play(hindsight(strategy=strategy), range(4)), [10, 11])
    assert triples(replay.sample_transitions(500)) == expected | {(10, 11, 11)}


def test_random_goals_come_from_the_whole_replay():
    replay = play(play(hindsight(strategy="random"), [0, 1]), [2, 3])
    assert triples(replay.sample_transitions(300)) == {
        (s, s + 1, g) for s in (0, 2) for g in range(4)
    }


@pytest.mark.parametrize("strategy", ["future", "episode"])
def test_goals_never_come_from_overwritten_rows(strategy):
    replay = play(play(hindsight(15, strategy=strategy), range(10)), range(100, 110))
    expected = {
        (s, s + 1, g)
        for first, reachable, last in ((5, 5, 9), (100, 101, 109))
        for s in range(first, last)
        for g in range(s + 1 if strategy == "future" else reachable, last + 1)
    }
    assert triples(replay.sample_transitions(5000)) == expected


def test_an_unfinished_episode_offers_the_goals_reached_so_far():
    replay = play(hindsight(strategy="final"), range(3), finished=False)
    assert triples(replay.sample_transitions(50)) == {(0, 1, 2), (1, 2, 2)}


def test_an_interrupted_add_does_not_join_two_episodes(monkeypatch):
    replay = play(hindsight(strategy="final"), range(3), finished=False)
    row = {"prev_action": [0], "reward": [0], "is_first": [0], "is_last": [0], "is_terminal": [0]}
    with monkeypatch.context() as patch:
        patch.setattr(Ring, "commit", lambda *args: None)
        replay.add(obs=dict.fromkeys(SPACE, np.ones((1, 1))), **row)
    assert triples(play(replay, [10, 11]).sample_transitions(50)) == {
        (0, 1, 2),
        (1, 2, 2),
        (10, 11, 11),
    }


def test_a_sequence_has_one_goal_per_segment_and_rewards_in_the_right_order(tmp_path):
    replay = play(play(hindsight(strategy="final"), [0, 1, 2]), [10, 11, 12, 13], finished=False)
    batch = contents(replay)
    assert batch["obs"]["desired_goal"].flatten().tolist() == [2, 2, 2, 13, 13, 13, 13]
    assert batch["reward"].tolist() == [0, 1 - 4, 2 - 4, 0, 11 - 26, 12 - 26, 13 - 26]

    replay.sample_transitions(20)
    replay.save(tmp_path / "replay.npz")
    stored = contents(SequenceReplay.load(tmp_path / "replay.npz"))
    assert (stored["obs"]["desired_goal"] == -1).all()
    assert stored["reward"].tolist() == [0, 0.25, 0.25, 0, 0.25, 0.25, 0.25]


def test_success_ends_the_episode_even_in_the_middle_of_a_segment():
    replay = hindsight(strategy="final", compute_terminated=reached)
    batch = contents(play(replay, [5, 1, 5, 5, 5, 2, 5]))
    assert (batch["obs"]["desired_goal"] == 5).all()
    assert batch["is_first"].tolist() == [1, 0, 0, 1, 0, 1, 0]
    assert batch["is_terminal"].tolist() == batch["is_last"].tolist() == [0, 0, 1, 0, 1, 0, 1]
    assert batch["reward"].tolist() == [0, -9, -5, 0, -5, 0, -5]


@pytest.mark.parametrize(("goal", "still_terminal"), [(2, False), (-1, True)])
def test_only_an_end_that_the_old_goal_caused_is_undone(goal, still_terminal):
    replay = hindsight(strategy="episode", compute_terminated=reached)
    batch = play(replay, range(3), goal, terminal=True).sample_transitions(100)
    achieved, desired = (batch["next_obs"][key][:, 0] for key in SPACE)
    assert_same(batch["is_terminal"], (achieved == desired) | (achieved == 2) & still_terminal)
    assert batch["is_last"][achieved == 2].all()


def test_the_share_of_new_goals_is_as_asked():
    batch = play(hindsight(relabel_prob=0.8), range(10)).sample_transitions(5000)
    assert batch["is_relabeled"].float().mean() == pytest.approx(0.8, abs=0.02)
    assert_same(batch["is_relabeled"], batch["obs"]["desired_goal"][:, 0] != -1)


def test_extras_reach_the_reward_function_as_info():
    replay = hindsight(compute_reward=lambda a, d, info: -info["cost"], extras={"cost": Vector(())})
    play(replay, range(3)).update([1, 2], {"cost": [3, 4]})
    assert contents(replay)["reward"].tolist() == [0, -3, -4]


def test_a_load_keeps_the_settings_and_the_draws(tmp_path):
    replay = hindsight(6, strategy="episode", relabel_prob=0.5, compute_terminated=reached)
    play(play(replay, range(5)), range(10, 13), finished=False).save(path := tmp_path / "save")
    with pytest.raises(ValueError, match="`compute_terminated`; pass it again"):
        HindsightReplay.load(path, compute_reward=difference)
    loaded = HindsightReplay.load(path, compute_reward=difference, compute_terminated=reached)
    assert_same(loaded.sample(9, 3), replay.sample(9, 3))
    assert_same(loaded.sample_transitions(9), replay.sample_transitions(9))
    assert loaded.nbytes == HindsightReplay.required_bytes(SPACE, Discrete(2), 6)


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match="'achieved_goal' and 'desired_goal'"):
        HindsightReplay(Vector(2), Discrete(2), 9, compute_reward=difference)
    with pytest.raises(ValueError, match="`strategy` must be one of"):
        hindsight(strategy="last")
    with pytest.raises(ValueError, match="`relabel_prob`"):
        hindsight(relabel_prob=4)
    with pytest.raises(ValueError, match="Vectorise it"):
        play(hindsight(compute_reward=lambda a, d, _: np.linalg.norm(a - d)), range(3)).sample(2, 3)


def test_the_example_learns_a_few_bits_with_hindsight():
    pytest.importorskip("gymnasium")
    example = runpy.run_path(EXAMPLE)
    network = example["train"](bits=4, updates=300, relabel_prob=0.8, seed=0)
    assert example["success_rate"](network, 4, episodes=50) >= 0.9


@pytest.mark.slow
@pytest.mark.lengthy
def test_the_example_solves_15_bits_only_with_hindsight(monkeypatch, capsys):
    pytest.importorskip("gymnasium")
    monkeypatch.setattr(sys, "argv", [EXAMPLE])
    runpy.run_path(EXAMPLE, run_name="__main__")
    lines = capsys.readouterr().out.splitlines()[1:]
    with_hindsight, without = (float(line.split("success ")[1].split()[0]) for line in lines)
    assert with_hindsight >= 0.9 and without < 0.2
