"""LeRobot datasets, with the ways in which real ones break the rules."""

import json

import numpy as np
import pytest

from tests.data import layouts, truth
from tests.data.truth import assert_holds, expected
from tests.replay.rows import contents
from worldnets.replay import EpisodeFolder, from_episodes
from worldnets.spaces import Discrete, Schema

pytestmark = pytest.mark.filterwarnings("error::UserWarning:worldnets", "error::UserWarning:tests")


EPISODES, CAMERA = truth.make([5, 6, 4]), layouts.CAMERA
WANTED = expected(EPISODES, "reward")
TABLE = "data/chunk-000/episode_000001.parquet"
VIDEO = f"videos/chunk-000/{CAMERA}/episode_000001.mp4"
V3_VIDEO = f"videos/{CAMERA}/chunk-000/file-000.mp4"


@pytest.fixture
def v2(tmp_path):
    return layouts.lerobot(tmp_path / "v2", EPISODES, "v2.0")


@pytest.fixture
def v3(tmp_path):
    return layouts.lerobot(tmp_path / "v3", EPISODES)


def change(folder, **changes):
    info = json.loads((folder / "meta/info.json").read_text())
    info["features"] |= changes.pop("features", {})
    (folder / "meta/info.json").write_text(json.dumps(info | changes))


def rewrite(folder, **changes):
    columns = layouts.lerobot_columns(EPISODES[1], 1) | changes
    layouts.write_table(folder / TABLE, {k: x for k, x in columns.items() if x is not None})


def test_what_nvidias_sample_gets_wrong_does_not_matter(v2):
    cameras = {"observation.images.never": [800, 1280, 3], CAMERA: [3, 16, 16]}
    features = {key: {"dtype": "video", "shape": shape} for key, shape in cameras.items()}
    change(
        v2,
        features=features,
        fps=20.0,
        total_videos=2,
        total_episodes=100,
        splits={"train": "0:100"},
    )
    rewrite(v2, timestamp=np.arange(1, 7) / 20, frame_index=None)
    with pytest.raises(ValueError, match="declares 'observation.images.never'.*obs_keys="):
        EpisodeFolder(v2)
    folder = EpisodeFolder(v2, obs_keys=["observation.state", CAMERA])
    assert "observation.images.never (no files" in str(folder)
    assert_holds(folder.to_replay(), WANTED, 3)


def test_a_video_with_more_frames_than_steps_is_read_by_timestamps(v2):
    layouts.write_video(v2 / VIDEO, truth.frames(EPISODES[1].obs).repeat(2, 0))
    rewrite(v2, timestamp=np.arange(6) / 5)
    assert_holds(from_episodes(v2), WANTED, 3)


def test_tasks_are_a_choice_and_keep_their_texts_among_datasets(v2, tmp_path):
    other = layouts.lerobot(tmp_path / "w", EPISODES[:2], kind="image", tasks=["lift", "push"])
    folder = EpisodeFolder([v2, other], obs_keys=["task_index"])
    assert folder.tasks == dict(enumerate([*layouts.TASKS, "lift"]))
    assert folder.obs_space == Schema({"task_index": Discrete(3)})
    found = contents(folder.to_replay())
    assert found["obs"]["task_index"][found["is_first"]].tolist() == [0, 1, 0, 2, 0]


@pytest.mark.parametrize("use_log", [True, False])
def test_depth_comes_in_metres(tmp_path, use_log):
    folder, metres = layouts.lerobot(tmp_path, truth.make([3])), np.float32([0.5, 2, 7])
    ratios = np.log((metres + 1) / 1.1) / np.log(9 / 1.1) if use_log else (metres - 0.1) / 7.9
    codes = np.rint(4095 * ratios).astype(np.uint16)[:, None, None].repeat(32, 1).repeat(32, 2)
    options = {"x265-params": "lossless=1:log-level=none"}
    layouts.write_video(folder / V3_VIDEO, codes, "libx265", "gray12le", "gray12le", **options)
    info = {"depth_min": 0.1, "depth_max": 8, "shift": 1, "use_log": use_log}
    info = {f"video.{key}": value for key, value in info.items()} | {"is_depth_map": True}
    change(folder, features={CAMERA: {"dtype": "video", "info": info}})
    depth = contents(from_episodes(folder))["obs"][CAMERA]
    np.testing.assert_allclose(depth[:3, 9, 9, 0], metres, atol=0.003)


def test_links_as_in_hugging_faces_cache_are_followed_and_others_are_not(v2):
    (blobs := v2.parent / "blobs").mkdir()
    for number, file in enumerate([file for file in v2.rglob("*") if file.is_file()]):
        file.symlink_to(file.rename(blobs / str(number)))
    assert_holds(from_episodes(v2), WANTED, 3)
    (v2 / TABLE).unlink()
    (v2 / TABLE).symlink_to(v2.parent / "private.parquet")
    with pytest.raises(ValueError, match="episode_000001.parquet', which lies outside"):
        EpisodeFolder(v2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data_path": "../v3/data/chunk-000/file-000.parquet"}, "lies outside"),
        ({"video_path": "/{video_key}.mp4"}, "lies outside"),
        ({"data_path": "{episode_index:999999999999d}"}, "not a readable Parquet"),
        ({"data_path": "{secret}"}, "it lacks 'secret'"),
        ({"codebase_version": "v1.6"}, "info.json.*v1.6"),
        ({"features": {CAMERA: {"dtype": "video", "shape": [10**6, 10**6, 3]}}}, "limit"),
        ({"features": {CAMERA: 3}}, "info.json"),
        ({"video_path": "movies/{video_key}.mp4"}, "both name second 0"),
        ({"features": {CAMERA: {"dtype": "Video", "shape": [16, 16, 3]}}}, "is not 'video'"),
    ],
)
def test_bad_information_is_refused(v2, changes, message):
    change(v2, **changes)
    with pytest.raises(ValueError, match=message):
        EpisodeFolder(v2)


def test_a_picture_may_be_a_path_within_the_dataset(tmp_path):
    folder = layouts.lerobot(tmp_path / "a", EPISODES, "v2.1", "image")
    for t, frame in enumerate(truth.frames(EPISODES[1].obs)):
        (folder / f"{t}.png").write_bytes(layouts.encoded(frame, "PNG"))
    rewrite(folder, **{CAMERA: [{"bytes": None, "path": f"{t}.png"} for t in range(6)]})
    assert_holds(from_episodes(folder), WANTED)
    rewrite(folder, **{CAMERA: [{"bytes": None, "path": "../0.png"}] * 6})
    with pytest.raises(ValueError, match="lies outside"):
        from_episodes(folder)


@pytest.mark.parametrize(
    "file", [TABLE, VIDEO, "meta/info.json", "meta/episodes.jsonl", "meta/tasks.jsonl"]
)
def test_a_cut_or_absent_file_is_named_before_the_replay_changes(v2, file):
    replay, whole = from_episodes(v2), (v2 / file).read_bytes()
    for size in (len(whole) // 2 + 1, len(whole) - 200 if file == VIDEO else 9):
        (v2 / file).write_bytes(whole[:size])
        with pytest.raises(ValueError, match=file):
            EpisodeFolder(v2).add_to(replay)
    if file in (TABLE, VIDEO):
        (v2 / file).unlink()
        with pytest.raises(ValueError, match=file):
            EpisodeFolder(v2).add_to(replay)
    assert replay.total_added == len(replay)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"length": 6', '"length": 5', "it has 6 steps, but meta/episodes gives it 5"),
        ('"length": 6', '"length": 1e12', "limit"),
        ('{"episode_index": 2, "tasks": ["push"], "length": 4}', "", "lists only 2 episodes"),
    ],
)
def test_the_list_of_episodes_must_fit_the_tables(v2, old, new, message):
    listing = v2 / "meta/episodes.jsonl"
    listing.write_text(listing.read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(ValueError, match=message):
        EpisodeFolder(v2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action": [[0.0, 0.0]] * 5 + [None]}, "'action' has gaps"),
        ({"action": [[0.0]] * 3 + [[0.0, 0.0, 0.0]] * 3}, "lists of several lengths"),
        ({"action": [[0.0]] * 6}, r"has shape \(1,\), not \(2,\)"),
        ({"task_index": [9] * 6}, "task_index 9 is not in meta/tasks"),
    ],
)
def test_a_bad_column_is_named(v2, changes, message):
    rewrite(v2, **changes)
    with pytest.raises(ValueError, match=f"{TABLE}.*{message}"):
        from_episodes(v2)


@pytest.mark.parametrize("text", ["", '{"task_index": 0, "task": "push"}'])
def test_a_lost_task_is_refused(v2, text):
    (v2 / "meta/tasks.jsonl").write_text(text)
    with pytest.raises(ValueError, match="is not in meta/tasks"):
        EpisodeFolder(v2)


def test_too_few_frames_are_refused(v2, v3):
    for folder, file in (v2, VIDEO), (v3, V3_VIDEO):
        layouts.write_video(folder / file, truth.frames(EPISODES[0].obs[:5]))
        with pytest.raises(ValueError, match=f"{file}.*(5 frames for 6 steps|absent)"):
            from_episodes(folder)


def test_an_episode_is_found_where_it_lies_though_the_converter_named_another_table(v3):
    import pyarrow.parquet

    listing = v3 / "meta/episodes/chunk-000/file-000.parquet"
    entries = pyarrow.parquet.read_table(listing).to_pydict()
    layouts.write_table(listing, entries | {"data/file_index": [0, 7, 0]})
    assert_holds(from_episodes(v3), WANTED, 3)
    change(v3, data_path="../{file_index}.parquet")
    with pytest.raises(ValueError, match="lies outside"):
        EpisodeFolder(v3)


def test_episodes_that_share_a_table_must_lie_where_they_are_listed(v3):
    parts = [layouts.lerobot_columns(EPISODES[n], n) for n in (1, 0)]
    layouts.write_table(v3 / "data/chunk-000/file-000.parquet", layouts.joined(parts, dict))
    with pytest.raises(ValueError, match="episode_index does not agree"):
        EpisodeFolder(v3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(v2, encoding):
    for file in (v2 / "meta").iterdir():
        file.write_bytes((file.read_text("utf-8") + "\n").replace("\n", "\r\n").encode(encoding))
    folder = EpisodeFolder(v2)
    assert (len(folder), folder.tasks) == (3, dict(enumerate(layouts.TASKS)))
