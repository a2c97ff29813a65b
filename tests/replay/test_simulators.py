import re

import numpy as np
import pytest
import torch

pytest.importorskip("gymnasium")

import worldnets as wn
from tests.replay.rows import contents
from tests.replay.simulators import IsaacLab, ManiSkill, ManiSkillVectorEnv, gym
from tests.replay.test_recorder import Mode, cartpole, replay_for, stored_rows
from worldnets.replay import Recorder, SequenceReplay
from worldnets.spaces import Image, Schema, Vector

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
made = gym.wrappers.OrderEnforcing  # which gym.make adds, and which hides `num_envs`

# Episode, step, action and reward, is_first, is_last, is_terminal; after actions 1 to 4.
ROWS = [
    ["000F", "011", "022LT", "100F", "113", "124LT", "200F"],
    ["000F", "011", "022", "033L", "100F", "114"],
]


def record(env, **options):
    inner = env.unwrapped
    spaces = inner.single_observation_space, inner.single_action_space
    recorder = Recorder(env, replay := SequenceReplay(*spaces, 99, inner.num_envs), **options)
    recorder.reset(seed=0)
    for action in range(1, 5):
        recorder.step(np.full((inner.num_envs, 1), action))
    batch, found = replay.sample(500, 1), [{} for _ in range(inner.num_envs)]
    assert torch.equal(batch["reward"], batch["prev_action"][..., 0])
    (obs,) = replay.obs_space.flatten(batch["obs"]).values()
    for i, (env, episode, step) in enumerate(obs[:, 0].long().tolist()):
        names = {"F": "is_first", "L": "is_last", "T": "is_terminal", "M": "obs_missing"}
        flags = "".join(letter for letter, key in names.items() if key in batch and batch[key][i])
        found[env][int(batch["index"][i])] = f"{episode}{step}{int(batch['reward'][i])}{flags}"
    return [[rows[index] for index in sorted(rows)] for rows in found]


class Observed(gym.ObservationWrapper):
    def observation(self, obs):
        return obs


SIMULATORS = {
    "ManiSkill": lambda: made(ManiSkill()),
    "a batch of one": lambda: made(ManiSkill(1)),
    "ManiSkillVectorEnv": lambda: ManiSkillVectorEnv(made(ManiSkill())),
    "bare observations": lambda: ManiSkillVectorEnv(made(ManiSkill(key=None))),
    "a wrapper inside": lambda: ManiSkillVectorEnv(Observed(ManiSkill())),
    "auto_reset off": lambda: ManiSkillVectorEnv(made(ManiSkill()), auto_reset=False),
    "Isaac Lab": IsaacLab,
    "Isaac Lab through gym.make": lambda: made(IsaacLab()),
}


@pytest.mark.parametrize("make", SIMULATORS.values(), ids=SIMULATORS)
def test_batched_simulators_that_speak_in_tensors_are_recorded(make):
    env = make()
    assert record(env) == ROWS[: env.unwrapped.num_envs]


@pytest.mark.parametrize("wrap", [made, lambda env: env], ids=["wrapped", "bare"])
def test_a_mode_that_is_not_declared_must_be_stated(wrap):
    with pytest.raises(ValueError, match="does not say.*autoreset_mode="):
        Recorder(wrap(IsaacLab(declares=False)))
    for mode in ("SameStep", Mode.SAME_STEP):
        assert record(wrap(IsaacLab(declares=False)), autoreset_mode=mode) == ROWS
    for mode in ("NextStep", "Disabled"):
        with pytest.raises(ValueError, match="Pass autoreset_mode='SameStep'"):
            record(wrap(IsaacLab()), autoreset_mode=mode)
    with pytest.raises(ValueError, match="`autoreset_mode` must be"):
        Recorder(wrap(IsaacLab()), autoreset_mode="always")


@pytest.mark.parametrize(
    "make",
    [lambda: IsaacLab(compute_final_obs=False), lambda: Observed(IsaacLab())],
    ids=["absent", "not seen by a wrapper"],
)
def test_without_final_observations_the_last_steps_are_kept_with_placeholders(make):
    assert record(make()) == [
        ["000F", "011", "012LTM", "100F", "113", "114LTM", "200F"],
        ["000F", "011", "022", "023LM", "100F", "114"],
    ]


@pytest.mark.parametrize("lane", [0, 1])
def test_a_final_observation_must_be_finite_where_it_is_used(lane):
    class Diverging(IsaacLab):
        def step(self, action):
            result = super().step(action)
            if action[0] == 2:  # when environment 0 ends
                self.extras["final_obs"]["policy"][lane] = torch.inf
            return result

    if lane:
        assert record(Diverging()) == ROWS
    else:
        with pytest.raises(ValueError, match="obs/policy must hold numbers that are finite"):
            record(Diverging())


@pytest.mark.parametrize("mode", Mode)
@pytest.mark.parametrize("takes_tensors", [False, True])
def test_gymnasiums_own_environments_behind_tensors(mode, takes_tensors):
    class Tensors(gym.vector.VectorWrapper):
        def reset(self, *, seed=None, options=None):
            options = options and {"reset_mask": np.asarray(options["reset_mask"])}
            obs, info = self.env.reset(seed=seed, options=options)
            return torch.as_tensor(obs), info

        def step(self, actions):
            assert torch.is_tensor(actions) == takes_tensors
            *results, info = self.env.step(np.asarray(actions))
            return *map(torch.as_tensor, results), info

    env = Tensors(gym.vector.SyncVectorEnv([cartpole] * 2, autoreset_mode=mode))
    if takes_tensors:
        env.device = "cpu"
    recorder = Recorder(env, replay := replay_for(env))
    recorder.reset(seed=0)
    for _ in range(20):
        recorder.step([0, 1])
    assert stored_rows(replay) == [diary.rows for diary in env.unwrapped.envs]


@pytest.mark.parametrize(
    "reset",
    [lambda: np.zeros(2), lambda **_: np.zeros(2), lambda **_: (np.zeros(2), {})],
    ids=["keywords", "no info", "four values"],
)
def test_the_old_gym_interface_is_named(reset):
    methods = {"reset": staticmethod(reset), "step": lambda self, a: (np.zeros(2), 0, False, {})}
    recorder = Recorder(type("Old", (), methods)(), obs_space=Vector(2), action_space=Vector(()))
    with pytest.raises(ValueError, match="old Gym interface"):
        recorder.reset()
        recorder.step(0.0)


def test_a_list_of_infos_is_named_where_it_hides_the_final_observation():
    def listed(mode):
        env = gym.vector.SyncVectorEnv([cartpole], autoreset_mode=mode)
        return Recorder(gym.wrappers.vector.DictInfoToList(env))

    assert listed(Mode.NEXT_STEP).reset()[1] == [{}]
    with pytest.raises(ValueError, match="Remove the DictInfoToList wrapper"):
        listed(Mode.SAME_STEP).reset()


def test_minigrid_is_recorded_without_its_text_and_its_codes_are_noticed():
    pytest.importorskip("minigrid")
    env = gym.make("MiniGrid-Empty-5x5-v0")
    with pytest.raises(ValueError, match="obs/mission.*`obs_space=`"):
        Recorder(env)
    space = {key: env.observation_space[key] for key in ("image", "direction")}
    recorder = Recorder(env, obs_space=space)
    obs, _ = recorder.reset(seed=0)
    assert list(recorder.obs) == ["direction", "image"]

    with pytest.raises(ValueError, match="obs/image looks like codes") as caught:
        Recorder(env, SequenceReplay(space, env.action_space, 9)).reset(seed=0)
    advice = eval(re.search("overrides=({.*})", str(caught.value))[1], {"wn": wn})
    replay = SequenceReplay(Schema(space, overrides=advice), env.action_space, 9)
    recorder = Recorder(env, replay)
    recorder.reset(seed=0)
    seen = [obs["image"], *(recorder.step(action)[0]["image"] for action in (2, 2, 1, 2, 2))]
    rows = contents(replay)
    np.testing.assert_array_equal(rows["obs"]["image"][:6], seen)
    assert rows["is_terminal"].tolist() == [0, 0, 0, 0, 0, 1, 0]  # those steps reach the goal
    with pytest.raises(ValueError, match="with a replay, its own are recorded"):
        Recorder(env, replay, obs_space=space)


@pytest.mark.slow  # it imports seaborn
def test_minatars_cube_is_recorded_once_its_layout_is_stated():
    env = pytest.importorskip("minatar.gym").BaseEnv("seaquest")
    with pytest.raises(ValueError, match=r"pass wn.spaces.Image\(\(10, 10, 10\), 'bool'"):
        replay_for(env)
    space = Image((10, 10, 10), bool, "HWC")
    for replay in (None, SequenceReplay(space, env.action_space, 9)):
        recorder = Recorder(env, replay, obs_space=space)
        seen = [recorder.reset(seed=0)[0], recorder.step(4)[0]]
        np.testing.assert_array_equal(recorder.obs, seen[1:])
    np.testing.assert_array_equal(contents(replay)["obs"], seen)


@pytest.mark.slow
def test_dm_control_through_shimmy(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    suite, shimmy = pytest.importorskip("dm_control.suite"), pytest.importorskip("shimmy")
    env = shimmy.DmControlCompatibilityV0(suite.load("walker", "stand", {"time_limit": 0.1}))
    recorder = Recorder(env, replay := replay_for(env))
    seen = [recorder.reset(seed=0)[0], *(recorder.step(np.ones(6))[0] for _ in range(4))]
    rows = contents(replay)
    assert rows["obs"]["height"][:5].tolist() == [obs["height"] for obs in seen]
    assert rows["is_last"].tolist() == [0, 0, 0, 0, 1, 0] and not rows["is_terminal"].any()
