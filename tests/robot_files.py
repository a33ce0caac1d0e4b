"""Writers of small files in the robot formats."""

import json
import shutil

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

LENGTHS = [5, 3, 4, 1, 2, 6, 2, 3, 2, 4, 7, 2]  # More than ten, so that lexicographic order is wrong.
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 4096\n"


def make_demonstration(index, length):
    """Return ``length + 1`` observations, where ``state`` is (episode, time), and integer-valued actions."""
    time = np.arange(length + 1, dtype=np.float32)
    observations = {"state": np.stack([time * 0 + index, time], 1), "grip": time + 100}
    return observations, np.stack([time[1:], time[1:] * 0 + index + 1], 1)


def make_images(count):
    return np.full((count, 36, 36, 3), 7, np.uint8)


def write_zarr(directory, lengths=LENGTHS, zarr_format=2, **changes):
    demos = [make_demonstration(*pair) for pair in enumerate(lengths)]
    arrays = {key: np.concatenate([obs[key][:-1] for obs, _ in demos]) for key in ("state", "grip")}
    arrays |= {"action": np.concatenate([actions for _, actions in demos]), "episode_ends": np.cumsum(lengths)}
    root = zarr.open_group(directory / "demos.zarr", mode="w", zarr_format=zarr_format)
    for key, rows in (arrays | changes).items():
        if rows is not None:
            name = f"{'meta' if key == 'episode_ends' else 'data'}/{key}"
            root.create_array(name, data=rows, chunks=(16, *rows.shape[1:]))
    return directory / "demos.zarr"


def write_robomimic(directory, lengths=LENGTHS):
    with h5py.File(directory / "demos.hdf5", "w") as file:
        for index, length in enumerate(lengths):
            observations, actions = make_demonstration(index, length)
            group = file.create_group(f"data/demo_{index}")
            for key, rows in observations.items():
                group[f"obs/{key}"], group[f"next_obs/{key}"] = rows[:-1], rows[1:]
            group["actions"], group["rewards"], group["states"] = actions, np.ones(length), np.zeros((length, 9))
            group["dones"] = (np.arange(length) >= length - 2).astype(int) * (index != 1)
        file["mask/valid"] = np.array(["demo_10", "demo_2"], "S")
    return directory / "demos.hdf5"


def write_maniskill(directory, lengths=LENGTHS, flat=False):
    with h5py.File(directory / "trajectory.h5", "w") as file:
        for index, length in enumerate(lengths):
            observations, actions = make_demonstration(index, length)
            group = file.create_group(f"traj_{index}", track_order=True)
            if flat:
                group["obs"] = observations["state"]
            else:
                agent = group.create_group("obs", track_order=True).create_group("agent", track_order=True)
                agent.update(observations)
                group.create_group("obs/extra")
            group["actions"], group["rewards"] = actions, np.ones(length)
            group["success"] = group["terminated"] = (np.arange(length) >= length - 2) & (index != 1)
            group["truncated"] = np.arange(length) >= 2
    return directory / "trajectory.h5"


def write_lerobot(directory, lengths=LENGTHS, version="v3.0", edit=lambda rows: rows):
    """Write a LeRobot dataset. In version 3, the rows are shuffled, so each episode spans several files."""
    rows = []
    for index, length in enumerate(lengths):
        observations, actions = make_demonstration(index, length)
        for time in range(length):
            row = {f"observation.{key}": values[time].tolist() for key, values in observations.items()}
            row |= {"action": actions[time].tolist(), "episode_index": index, "frame_index": time}
            rows.append(row | {"next.reward": 1.0, "next.done": time >= length - 2 and index != 1})
    features = {key: {"dtype": "float32", "shape": [np.size(value)]} for key, value in rows[0].items()}
    features["observation.image"] = {"dtype": "video", "shape": [96, 96, 3]}
    features["task_index"] = {"dtype": "int64", "shape": [1]}
    rows, root = edit(rows), directory / "lerobot"
    if version == "v3.0":
        rows = [rows[i] for i in np.random.default_rng(0).permutation(len(rows))]
        files = {f"file-00{i}": rows[i::3] for i in range(3)}
    else:
        files = {f"episode_{i:06}": [row for row in rows if row["episode_index"] == i] for i in range(len(lengths))}
    (root / "data/chunk-000").mkdir(parents=True)
    for name, part in files.items():
        pq.write_table(pa.Table.from_pylist(part), root / f"data/chunk-000/{name}.parquet")
    (root / "meta").mkdir()
    info = {"codebase_version": version, "total_episodes": 99, "total_frames": 9999, "features": features}
    (root / "meta/info.json").write_text(json.dumps(info, indent=2))
    return root


def zip_directory(path, base_directory="."):
    return shutil.make_archive(str(path), "zip", path if base_directory == "." else path.parent, base_directory)


def edit_hdf5(path, changes):
    with h5py.File(path, "a") as file:
        for name, values in changes.items():
            file.pop(name, None)
            if values is not None:
                file[name] = values
    return path


def each(pattern, values=lambda length: None):
    return {pattern.format(index): values(length) for index, length in enumerate(LENGTHS)}
