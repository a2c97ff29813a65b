"""Write the episodes of `truth` as other programs do. Each function fills a folder."""

import io
import json
import shutil

import numpy as np

from tests.data.truth import frames, write
from tests.replay.demos import write_flat


def joined(episodes, layout):
    parts = [layout(episode) for episode in episodes]
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def padded(alignment):
    """One entry for each observation, under this alignment."""

    def layout(episode):
        def pad(values, at_start):
            return np.insert(values, 0 if at_start else len(values), 0, 0)

        if alignment == "after":
            flags = {"terminated": episode.terminated, "truncated": episode.truncated}
            return {
                "obs": episode.obs[:-1],
                "action": episode.action,
                "reward": episode.reward,
            } | flags
        return {
            "obs": episode.obs,
            "action": pad(episode.action, alignment == "before"),
            "reward": pad(episode.reward, alignment != "rlds"),
            "is_first": np.arange(len(episode.obs)) == 0,
            "is_last": pad(episode.last, True),
            "is_terminal": pad(episode.terminated, True),
        }

    return layout


def transitions(episode):
    arrays = {"observations": episode.obs[:-1], "actions": episode.action}
    return arrays | {
        "rewards": episode.reward,
        "terminals": episode.terminated,
        "timeouts": episode.truncated,
    }


def one_more_observation(folder, episodes):
    keys = "obs", "action", "reward", "terminated"
    write(folder, *(dict(zip(keys, episode, strict=True)) for episode in episodes))


def d4rl(folder, episodes):
    write_flat(folder / "d4rl.hdf5", **joined(episodes, transitions))


def d4rl_with_next(folder, episodes):
    arrays = joined(episodes, lambda e: transitions(e) | {"next_observations": e.obs[1:]})
    write_flat(
        folder / "d4rl.hdf5", **arrays, **{"infos/qpos": arrays["actions"], "metadata/a": "b"}
    )


def d3rlpy_1(folder, episodes):
    arrays = joined(episodes, transitions)
    arrays["episode_terminals"] = np.float32(arrays.pop("timeouts") | arrays["terminals"])
    write_flat(folder / "d3rlpy.h5", **arrays, discrete_action=False, version="1.0")


def d3rlpy_2(folder, episodes):
    arrays = {"columns": [b"observations", b"actions"], "num_episodes": len(episodes)}
    for n, (obs, action, reward, is_terminal) in enumerate(episodes):
        arrays |= {f"observations_{n}": obs[:-1], f"actions_{n}": action}
        arrays |= {f"rewards_{n}": reward[:, None], f"terminated_{n}": is_terminal}
    write_flat(folder / "d3rlpy.h5", **arrays, version="2.1")


def worldmodel_columns(episode):
    flags = {key: np.append(False, getattr(episode, key)) for key in ("terminated", "truncated")}
    return flags | {
        "pixels": frames(episode.obs),
        "proprio": episode.obs,
        "action": np.insert(episode.action, len(episode.action), np.nan, 0),
        "reward": np.append(np.nan, episode.reward),
        "step_idx": np.arange(len(episode.obs)),
        "id": np.full(len(episode.obs), 2**60),
    }


def stable_worldmodel(folder, episodes):
    lengths = np.int32([len(episode.obs) for episode in episodes])
    arrays = joined(episodes, worldmodel_columns)
    write_flat(folder / "a.h5", **arrays, ep_len=lengths, ep_offset=lengths.cumsum() - lengths)


def robomimic(folder, episodes):
    arrays = {}
    for n, episode in enumerate(episodes):
        demo = {"obs/joints": episode.obs[:-1], "next_obs/joints": episode.obs[1:]}
        demo |= {"actions": episode.action, "rewards": episode.reward, "dones": episode.reward > 50}
        arrays |= {
            f"data/demo_{n}/{key}": x for key, x in (demo | {"states": episode.action}).items()
        }
    write_flat(folder / "demos.hdf5", **arrays)


def libero(folder, episodes):
    """The first observation that it stores is already the result of an action."""
    import h5py

    with h5py.File(folder / "task_demo.hdf5", "w") as file:
        file.create_group("data").attrs.update(bddl_file_name="task.bddl", problem_info="{}")
        for n, (obs, action, reward, _) in enumerate(episodes):
            demo = {"obs/agentview_rgb": frames(obs), "obs/joint_states": obs, "states": obs - 1}
            demo |= {"actions": np.insert(action, 0, 0.5, 0), "robot_states": obs}
            demo |= {"rewards": np.uint8([0, *reward]), "dones": np.uint8([0] * len(reward) + [1])}
            file.create_group(f"data/demo_{n}").update(demo)


def encoded(frame, kind, **options):
    import PIL.Image

    PIL.Image.fromarray(frame).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def aloha(folder, episodes, encode=None):
    for n, (obs, action, *_) in enumerate(episodes):
        arrays = {"observations/qpos": obs[:-1], "observations/qvel": obs[:-1], "action": action}
        camera = frames(obs[:-1])
        if encode:
            files = list(map(encode, camera))
            camera = np.array([list(file.ljust(900, b"\0")) for file in files], np.uint8)
            arrays["compress_len"] = np.float32([list(map(len, files))])
        write_flat(folder / f"episode_{n}.hdf5", **arrays, **{"observations/images/top": camera})


def aloha_jpeg(folder, episodes):
    aloha(folder, episodes, lambda frame: encoded(frame, "JPEG", quality=95))


def stable_baselines(folder, episodes):
    def layout(episode):
        arrays = {"obs": episode.obs[:-1], "actions": episode.action, "rewards": episode.reward}
        return arrays | {"episode_starts": episode.last[::-1], "episode_returns": [1.0]}

    write(folder, joined(episodes, layout))


def imitation(folder, episodes):
    arrays = joined(episodes, lambda e: {"obs": e.obs, "acts": e.action, "rews": e.reward})
    indices = np.cumsum([len(episode.action) for episode in episodes])[:-1]
    ends = {"indices": indices, "terminal": np.ones(len(episodes), bool)}
    write(folder, arrays | ends | {"infos": np.array([{}] * len(arrays["acts"]))})


def dreamer_v1(folder, episodes):
    for n, episode in enumerate(episodes):
        arrays = padded("before")(episode)
        arrays["discount"] = 1.0 - arrays["is_terminal"]
        kept = {key: value for key, value in arrays.items() if not key.startswith("is_")}
        name = f"20200101T{n:06}-{'a' * 32}-{len(episode.obs)}"
        np.savez(folder / name, **kept, image=frames(episode.obs))


def dreamer_v3(folder, episodes):
    """Chunks of three steps, with the unwritten room of 2023's, and one that was saved early."""
    arrays = joined(episodes, padded("dreamerv3"))
    arrays["id"] = np.zeros((len(arrays["obs"]), 16), np.uint8)
    for start, size in [(0, 1), *((start, 3) for start in range(0, len(arrays["obs"]), 3))]:
        chunk = {
            key: np.resize(x[start : start + size], (4, *x.shape[1:])) for key, x in arrays.items()
        }
        length, successor = len(arrays["obs"][start : start + size]), start + 3 if size > 1 else "x"
        np.savez(folder / f"20230101T000000F{999 - start}-c{start}-c{successor}-{length}", **chunk)


def zarr_columns(episodes):
    def layout(episode):
        obs = episode.obs[:-1]
        return {"img": frames(obs).astype("f"), "state": obs, "action": episode.action}

    return joined(episodes, layout), np.cumsum([len(episode.action) for episode in episodes])


def zarr_array(folder, array, chunks, codec=None, encode=None):
    """As zarr 2 writes it: every chunk, at its full size."""
    import numcodecs

    codec = codec or {"id": "blosc", "cname": "zstd", "clevel": 5, "shuffle": 2, "blocksize": 0}
    meta = {"shape": array.shape, "chunks": chunks, "dtype": array.dtype.str, "compressor": codec}
    meta |= {"filters": None, "fill_value": 0, "order": "C", "zarr_format": 2}
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / ".zarray").write_text(json.dumps(meta))
    array = np.pad(array, [(0, -n % side) for n, side in zip(array.shape, chunks, strict=True)])
    for index in np.ndindex(*np.floor_divide(array.shape, chunks)):
        chunk = array[tuple(slice(i * n, (i + 1) * n) for i, n in zip(index, chunks, strict=True))]
        data = (encode or numcodecs.get_codec(codec).encode)(chunk.copy())
        (folder / ".".join(map(str, index))).write_bytes(data)


def zarr(folder, episodes):
    (arrays, ends), store = zarr_columns(episodes), folder / "replay.zarr"
    for key, array in arrays.items():
        zarr_array(store / "data" / key, array, (3, *array.shape[1:]))
    zarr_array(store / "meta/episode_ends", ends, (2,))
    (store / ".zgroup").write_text('{"zarr_format": 2}')
    return store


def zarr_zip(folder, episodes):
    store = zarr(folder, episodes)
    shutil.make_archive(str(store), "zip", store)
    shutil.rmtree(store)


def write_video(path, pictures, codec="libx264", pixels="yuv420p", source="rgb24", **options):
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, 10, options={"crf": "4", "g": "4"} | options)
        stream.height, stream.width, stream.pix_fmt = *pictures.shape[1:3], pixels
        for picture in pictures:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, source)))
        file.mux(stream.encode())


def write_table(path, columns):
    import pyarrow.parquet

    path.parent.mkdir(parents=True, exist_ok=True)
    lists = {key: x.tolist() if isinstance(x, np.ndarray) else x for key, x in columns.items()}
    pyarrow.parquet.write_table(pyarrow.table(lists), path, row_group_size=5)


def lerobot_columns(episode, number):
    t = np.arange(len(episode.action))
    indices = {"timestamp": t / 10, "frame_index": t, "episode_index": t * 0 + number}
    return indices | {
        "observation.state": episode.obs[:-1],
        "action": episode.action,
        "next.reward": episode.reward,
        "next.done": t >= len(t) - 2,  # as PushT's converter has it
        "task_index": t * 0 + number % 2,
    }


CAMERA, TASKS = "observation.images.top", ["push", "pull \u2028 é"]


def lerobot(folder, episodes, version="v3.0", kind="video", tasks=TASKS):
    """In v3.0, a table holds two episodes and a video three. In v2, a chunk holds two."""
    is_v3, entries, tables, videos = version == "v3.0", [], {}, {}
    name = (
        "chunk-{chunk_index:03d}/file-{file_index:03d}" if is_v3 else "episode_{episode_index:06d}"
    )
    data_path = (
        f"data/{name}.parquet" if is_v3 else f"data/chunk-{{episode_chunk:03d}}/{name}.parquet"
    )
    video_path = f"videos/{'' if is_v3 else 'chunk-{episode_chunk:03d}/'}{{video_key}}/{name}.mp4"
    for n, episode in enumerate(episodes):
        columns, pictures = lerobot_columns(episode, n), list(frames(episode.obs[:-1]))
        entries.append({"episode_index": n, "tasks": [tasks[n % 2]], "length": len(pictures)})
        fields = {
            "episode_index": n,
            "episode_chunk": n // 2,
            "chunk_index": 0,
            "video_key": CAMERA,
        }
        tables.setdefault(data_path.format(**fields, file_index=n // 2), []).append(columns)
        places = {"data/chunk_index": 0, "data/file_index": n // 2}
        if kind == "image":
            columns[CAMERA] = [{"bytes": encoded(x, "PNG"), "path": "a.png"} for x in pictures]
        else:
            video = videos.setdefault(video_path.format(**fields, file_index=n // 3), [])
            own = {"chunk_index": 0, "file_index": n // 3, "from_timestamp": len(video) / 10}
            video += pictures
            own["to_timestamp"] = len(video) / 10
            places |= {f"videos/{CAMERA}/{key}": value for key, value in own.items()}
        entries[-1] |= places if is_v3 else {}
    for file, parts in tables.items():
        write_table(folder / file, joined(parts, dict))
    for file, pictures in videos.items():
        write_video(folder / file, np.array(pictures))
    if is_v3:
        index = {key: [entry[key] for entry in entries] for key in entries[0]}
        write_table(folder / "meta/episodes/chunk-000/file-000.parquet", index)
        write_table(
            folder / "meta/tasks.parquet", {"task_index": [0, 1], "__index_level_0__": tasks}
        )
    else:
        texts = [{"task_index": n, "task": task} for n, task in enumerate(tasks)]
        (folder / "meta").mkdir()
        for file, lines in ("episodes", entries), ("tasks", texts):
            text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
            (folder / f"meta/{file}.jsonl").write_text(text, "utf-8")
    info = {
        "codebase_version": version,
        "fps": 10,
        "chunks_size": 2,
        "total_episodes": len(episodes),
    }
    info |= {"data_path": data_path, "video_path": video_path if videos else None}
    info["features"] = {CAMERA: {"dtype": kind, "shape": [16, 16, 3]}}
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder
