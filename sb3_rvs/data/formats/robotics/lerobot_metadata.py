"""The files in a LeRobot dataset's ``meta`` directory."""

import json
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from sb3_rvs.common.extras import import_optional
from sb3_rvs.data.demonstrations import is_low_dimensional
from sb3_rvs.data.validation import wrap_read_errors

INFO_FILES = ("meta/info.json", "meta_data/info.json")  # The second identifies version 1, which raises ValueError.
# The latest known minor version of each supported major version.
_MINOR_VERSIONS = {2: 1, 3: 0}


@dataclass(frozen=True)
class Metadata:
    """A dataset's description.

    :param info: The content of ``info.json``.
    :param vectors: The sorted names of the low-dimensional numeric features.
    :param cameras: The dtype of each camera, ``"video"`` or ``"image"``, sorted by name. Depth maps are excluded.
    :param episodes: The row of each episode index in ``meta/episodes``.
    """

    directory: Path
    info: dict[str, Any]
    vectors: list[str]
    cameras: dict[str, str]
    episodes: dict[int, dict[str, Any]]


def import_parquet() -> ModuleType:
    return import_optional("pyarrow.parquet", "arrow", "Reading a LeRobot dataset")


def read_metadata(directory: Path) -> Metadata:
    if not (info_path := next((directory / name for name in INFO_FILES if (directory / name).exists()), None)):
        raise ValueError(f"Cannot read {directory} as a LeRobot dataset: it has no {INFO_FILES[0]}.")
    with wrap_read_errors(info_path):
        info = json.loads(info_path.read_bytes())
        _check_version(info.get("codebase_version") if isinstance(info, dict) else None)
        try:
            features = sorted(info["features"].items())
            vectors = [name for name, feature in features if _is_vector(feature)]
            cameras = {name: feature["dtype"] for name, feature in features if _is_camera(name, feature)}
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError("'features' must give each feature's 'dtype' and 'shape'.") from error
    with wrap_read_errors(directory):
        rows = _read_rows(directory, "episodes.jsonl", "episodes/**/[!.]*.parquet")
        return Metadata(directory, info, vectors, cameras, {row["episode_index"]: row for row in rows})


def read_tasks(directory: Path) -> dict[int, str]:
    """Return the instruction of each task index."""
    rows = _read_rows(directory, "tasks.jsonl", "tasks.parquet")
    return {row["task_index"]: str(row.get("task", row.get("__index_level_0__", ""))) for row in rows}


def _check_version(version: object) -> None:
    match = re.fullmatch(r"v(\d+)\.(\d+)(\.\d+)?", str(version))
    if not match or int(match[1]) not in _MINOR_VERSIONS:
        raise ValueError(f"Its codebase_version is {version!r}, but the supported versions are v2.x and v3.x.")
    if int(match[2]) > (minor := _MINOR_VERSIONS[int(match[1])]):
        warnings.warn(f"The LeRobot format {version} is read as v{match[1]}.{minor}, the latest known.", stacklevel=2)


def _is_vector(feature: dict[str, Any]) -> bool:
    return feature["dtype"].startswith(("bool", "float", "int", "uint")) and is_low_dimensional(feature["shape"])


def _is_camera(name: str, feature: dict[str, Any]) -> bool:
    details = feature.get("info") or feature.get("video_info") or {}
    is_depth_map = details.get("video.is_depth_map") or details.get("is_depth_map")
    return feature["dtype"] in ("image", "video") and not (is_depth_map or ("depth" in name and 1 in feature["shape"]))


def _read_rows(directory: Path, jsonl_name: str, parquet_pattern: str) -> list[dict[str, Any]]:
    """Return the rows of a table, which version 2 stores as JSON lines and version 3 as Parquet files."""
    path = directory / "meta" / jsonl_name
    rows = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()] if path.exists() else []
    for path in sorted((directory / "meta").glob(parquet_pattern)):
        with import_parquet().ParquetFile(path) as file:
            columns = [name for name in file.schema_arrow.names if not name.startswith("stats")]
            rows += file.read(columns, use_threads=False).to_pylist()
    return rows
