"""Reader for LeRobot datasets, which are Parquet tables with one row per frame, and their videos."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import spaces

from sb3_rvs.common.trees import concatenate, take_rows
from sb3_rvs.data.columns.tasks import TASK_INDEX, TASKS_KEY
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.demonstrations import Demonstration, Keys, from_demonstrations
from sb3_rvs.data.formats.robotics.cameras import CameraReader
from sb3_rvs.data.formats.robotics.episode_selection import check_episodes_exist
from sb3_rvs.data.formats.robotics.lerobot_frames import FrameReader, Table
from sb3_rvs.data.formats.robotics.lerobot_metadata import (
    INFO_FILES,
    Metadata,
    import_parquet,
    read_metadata,
    read_tasks,
)
from sb3_rvs.data.validation import as_column, check_row_shapes, wrap_read_errors

if TYPE_CHECKING:
    import pyarrow as pa

_ID_COLUMNS = ("episode_index", "frame_index")
_FLAG_COLUMNS = ("next.success", "next.done")
_OPTIONAL_COLUMNS = ["next.reward", TASK_INDEX, *_FLAG_COLUMNS]


def is_lerobot(directory: Path) -> bool:
    return any((directory / name).exists() for name in INFO_FILES) or any(directory.glob("data/chunk-*"))


def read_lerobot(
    directory: Path, cameras: CameraReader, observation_keys: Keys = None, episodes: list[int] | None = None
) -> OfflineDataset:
    """Read the Parquet rows in ``directory``, ignoring the totals in ``info.json``.

    :param episodes: The values of ``episode_index`` to read. By default, all are read.
    """
    metadata = read_metadata(directory)
    with wrap_read_errors(directory):
        if (action := "action" if "action" in metadata.vectors else "actions") not in metadata.vectors:
            raise ValueError(f"It has no feature 'action'. It has: {', '.join(metadata.vectors)}.")
        vectors = [x for x in metadata.vectors if x not in (action, *_ID_COLUMNS) and not x.startswith("next.")]
        default = [name for name in vectors if name.partition(".")[0] in ("observation", "state")]
        camera_names = list(metadata.cameras)
        keys = cameras.select_keys(observation_keys, [*vectors, *camera_names], default, camera_names)
    has_videos = any(metadata.cameras.get(key) == "video" for key in keys)
    optional = [*_OPTIONAL_COLUMNS, "timestamp"] if has_videos else _OPTIONAL_COLUMNS
    table, file_rows = _read_tables(directory, [action, *(key for key in keys if key in vectors)], optional, episodes)
    with wrap_read_errors(directory):
        task_count = len(np.unique(table.get(TASK_INDEX, 0)))
        if observation_keys is None and TASK_INDEX not in keys and task_count > 1:
            if cameras.space is not None:
                raise ValueError(
                    f"It has {task_count} tasks, which a policy cannot distinguish without '{TASK_INDEX}', but the "
                    f"observation space has no such entry. Add it, select one task's rows with episodes=, or pass "
                    f"observation_keys={keys} to learn them as one task."
                )
            keys.append(TASK_INDEX)
        # The entry stays in a Dict, unless the space requires one vector.
        is_categorical = TASK_INDEX in keys and not isinstance(cameras.space, spaces.Box)
        runs = _find_runs(table)
        frames = FrameReader(metadata, table, file_rows, keys, cameras)

        def read_observations(rows: np.ndarray) -> Table:
            return {key: frames.read(key, rows) if key in camera_names else table[key][rows] for key in keys}

        demonstrations = _iter_demonstrations(table, runs, action, metadata, read_observations)
        dataset = from_demonstrations(demonstrations, as_dict=is_categorical)
        dataset = _declare_tasks(dataset, directory, table[TASK_INDEX]) if TASK_INDEX in keys else dataset
    has_frames = "image" in metadata.cameras.values() or any(directory.glob("videos/*"))
    cameras.report_omitted(dataset, observation_keys, keys, camera_names, has_frames)
    return dataset


def _declare_tasks(dataset: OfflineDataset, directory: Path, indices: np.ndarray) -> OfflineDataset:
    """List all tasks in ``meta``, and make a Dict's entry Discrete over them, so that all subsets have one space."""
    tasks = read_tasks(directory)
    task_count = max(int(indices.max()), *tasks, 0) + 1
    if isinstance(space := dataset.observation_space, spaces.Dict):
        space = spaces.Dict(dict(space) | {TASK_INDEX: spaces.Discrete(task_count)})
    metadata = dataset.metadata | {TASKS_KEY: [tasks.get(index, "") for index in range(task_count)]}
    result = replace(dataset, observation_space=space, metadata=metadata)
    result.action_type_inferred = dataset.action_type_inferred
    return result


def _read_tables(
    directory: Path, required: list[str], optional: list[str], episodes: list[int] | None
) -> tuple[Table, dict[Path, np.ndarray]]:
    """Return the rows of ``episodes`` from all files, and their indices in each file."""
    if not (files := sorted(directory.glob("data/**/[!.]*.parquet"))):
        raise ValueError(f"Cannot read {directory}: It has no parquet files under 'data'.")
    tables: dict[Path, Table] = {}
    file_rows, available = {}, set()
    for file in files:
        with wrap_read_errors(file):
            if not len(stored := _read_columns(file, [*_ID_COLUMNS, *required], optional)):
                continue
            indices = as_column(
                _convert_to_array(stored["episode_index"].combine_chunks(), "episode_index"), "episode_index"
            )
            available.update(np.unique(indices).astype(np.int64).tolist())
            if (rows := np.flatnonzero(np.isin(indices, episodes or indices))).size:
                stored = stored.take(rows) if len(rows) < len(stored) else stored
                tables[file] = {x: _convert_to_array(stored[x].combine_chunks(), x) for x in stored.column_names}
                file_rows[file], first_file = rows, next(iter(tables))
                check_row_shapes(tables[file], tables[first_file], first_file.name)
    with wrap_read_errors(directory):
        check_episodes_exist(episodes, available)
        if not tables:
            raise ValueError("The dataset is empty: no demonstration has a step.")
        table = concatenate(list(tables.values()))
        return table | {name: as_column(table[name], name).astype(np.int64) for name in _ID_COLUMNS}, file_rows


def _read_columns(path: Path, required: list[str], optional: list[str]) -> pa.Table:
    """Read the ``required`` columns, and the ``optional`` ones that the file has."""
    with import_parquet().ParquetFile(path) as file:
        column_names = file.schema_arrow.names
        if missing := [name for name in required if name not in column_names]:
            raise ValueError(f"It has no column '{missing[0]}'. It has: {', '.join(column_names)}.")
        return file.read(
            [name for name in dict.fromkeys(required + optional) if name in column_names], use_threads=False
        )


def _convert_to_array(column: pa.Array, name: str) -> np.ndarray:
    """Convert a column of numbers or nested lists to an array of shape ``(row_count, width)``."""
    row_count = len(column)
    column = getattr(column, "storage", column)
    while not column.null_count and hasattr(column.type, "value_type") and hasattr(column, "flatten"):
        if np.ptp(column.value_lengths().to_numpy()):
            raise ValueError(f"'{name}' has rows of different lengths.")
        column = column.flatten()
    if column.null_count:
        raise ValueError(f"'{name}' has empty cells. Repair or remove those rows.")
    return column.to_numpy(zero_copy_only=False).reshape(row_count, -1)


def _find_runs(table: Table) -> list[np.ndarray]:
    """Return the row indices of each run of consecutive frames of an episode."""
    order = np.lexsort((table["frame_index"], table["episode_index"]))
    episodes, frames = table["episode_index"][order], table["frame_index"][order]
    is_same_episode, strides = np.diff(episodes) == 0, np.diff(frames)
    if (repeats := np.flatnonzero(is_same_episode & (strides == 0))).size:
        raise ValueError(
            f"Episode {episodes[repeats[0]]} has frame {frames[repeats[0]]} more than once. Remove the duplicate rows "
            "or files under 'data', or give each recording a unique episode_index."
        )
    return np.split(order, np.flatnonzero(~is_same_episode | (strides != 1)) + 1)


def _iter_demonstrations(
    table: Table,
    runs: list[np.ndarray],
    action: str,
    metadata: Metadata,
    read_observations: Callable[[np.ndarray], Table],
) -> Iterator[Demonstration]:
    """Yield one demonstration per run."""
    episodes, frames = table["episode_index"], table["frame_index"]
    last_frames = {int(episodes[run[-1]]): int(frames[run[-1]]) for run in runs}
    lengths = {index: row.get("length") or 0 for index, row in metadata.episodes.items()}
    last_frames = {index: max(last, lengths.get(index, 0) - 1) for index, last in last_frames.items()}
    frame_counts = dict(zip(*np.unique(episodes, return_counts=True), strict=True))
    if incomplete := {index for index, last in last_frames.items() if frame_counts[index] <= last}:
        warnings.warn(
            f"{len(incomplete)} episode(s) lack frames, first episode {min(incomplete)}. Each run of consecutive "
            "frames becomes a separate partial episode.",
            stacklevel=2,
        )
    for run in runs:
        rows, episode = take_rows(table, run), int(episodes[run[0]])
        flags = {name: rows[name] for name in _FLAG_COLUMNS if name in rows}
        if frames[run[-1]] < last_frames[episode]:
            flags["next.done"] = np.zeros(len(run))  # The episode continues in the missing frames.
        name, rewards, is_partial = f"episode {episode}", rows.get("next.reward"), episode in incomplete
        yield Demonstration(
            name, read_observations(run), rows[action], rewards, flags, is_partial, done_key="next.done"
        )
