"""Reader for ALOHA's and ACT's recordings, which are one hdf5 file per episode."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.demonstrations import Demonstration, Keys, from_demonstrations
from sb3_rvs.data.formats.arrays import is_hdf5, open_hdf5
from sb3_rvs.data.formats.robotics.cameras import CameraReader, is_camera
from sb3_rvs.data.formats.robotics.episode_selection import check_episodes_exist, describe_omission, format_episodes
from sb3_rvs.data.formats.robotics.hdf5 import read_array
from sb3_rvs.data.storage.frames import decode_image
from sb3_rvs.data.validation import check_row_counts, wrap_read_errors

if TYPE_CHECKING:
    import h5py

_EPISODE_NAME = re.compile(r"episode_?(\d+)")
# A file with one of these holds flat arrays of several episodes.
_BOUNDARY_ARRAYS = {"terminals", "timeouts", "terminations", "truncations", "dones"}


def is_aloha(path: Path) -> bool:
    """Return whether the first readable episode file has ALOHA's arrays, or a directory has only unreadable ones."""
    for file_path in (files := _list_files(path)).values():
        with suppress(ValueError), open_hdf5(file_path) as file:
            return "action" in file and "observations/qpos" in file and _BOUNDARY_ARRAYS.isdisjoint(file)
    return bool(files) and path.is_dir()


def read_aloha(
    path: Path, cameras: CameraReader, observation_keys: Keys = None, episodes: list[int] | None = None
) -> OfflineDataset:
    """Read one episode file, or the files ``episode_<number>.hdf5`` of a directory in numeric order."""
    files = _list_files(path)
    with wrap_read_errors(path):
        check_episodes_exist(episodes, files)
    numbers = episodes or sorted(files)
    _check_readable({number: files[number] for number in numbers})
    with open_hdf5(files[numbers[0]]) as file:
        arrays = {name: array for name, array in file["observations"].items() if hasattr(array, "shape")}
        names = [f"images/{name}" for name in file.get("observations/images", ())]
        names = [name for name in names if _is_encoded(array := file["observations"][name]) or is_camera(array)]
        keys = cameras.select_keys(observation_keys, [*arrays, *names], ["qpos"], names)

    def read_episode(number: int) -> Demonstration:
        with open_hdf5(files[number]) as file:
            # Mobile ALOHA stores the velocities of its base separately.
            parts = {name: read_array(file, name) for name in ("action", "base_action") if name in file}
            actions = read_array(file, "action")
            check_row_counts(parts, len(actions), f"there are {len(actions)} actions")
            observations = {key: read_array(file, f"observations/{key}") for key in keys if key not in names}
            for key in (key for key in keys if key in names):
                try:
                    observations[key] = _read_camera(file, key, len(actions), cameras)
                except (OSError, ValueError) as error:
                    remedy = describe_omission([(number, key)], numbers, keys, names)
                    raise ValueError(f"In episode {number}, camera '{key}': {error} {remedy}") from error
            rewards = next((read_array(file, name) for name in ("rewards", "reward") if name in file), None)
            observations = {key: observations[key] for key in keys}
            return Demonstration(files[number].name, observations, np.column_stack(list(parts.values())), rewards)

    dataset = from_demonstrations(map(read_episode, numbers))
    cameras.report_omitted(dataset, observation_keys, keys, names)
    return dataset


def _check_readable(files: dict[int, Path]) -> None:
    """Raise ``ValueError`` if a file cannot be opened, as after an interrupted recording."""
    errors = {}
    for number, path in files.items():
        try:
            with open_hdf5(path):
                pass
        except ValueError as error:
            errors[number] = error
    if errors:
        others = files.keys() - errors.keys()
        remedy = f" To omit what is unreadable, call load_dataset with episodes={format_episodes(others)}."
        raise ValueError(f"In episode {min(errors)}: {errors[min(errors)]}{remedy if others else ''}")


def _list_files(path: Path) -> dict[int, Path]:
    """Return the file of each episode number. A single file without a number is episode 0."""
    if is_hdf5(path):
        return {int(match[1]) if (match := _EPISODE_NAME.fullmatch(path.stem)) else 0: path}
    files: dict[int, Path] = {}
    for file in sorted(filter(is_hdf5, path.glob("episode*"))):
        if not (match := _EPISODE_NAME.fullmatch(file.stem)):
            continue
        if (other := files.setdefault(int(match[1]), file)) != file:
            raise ValueError(f"{other} and {file} have the same episode number. Rename one of them.")
    return files


def _is_encoded(array: h5py.Dataset) -> bool:
    """Return whether each row of ``array`` holds the bytes of an image file."""
    return (array.ndim == 2 and array.dtype == np.uint8) or (array.ndim == 1 and array.dtype.kind in "OSV")


def _read_camera(file: h5py.File, key: str, row_count: int, cameras: CameraReader) -> np.ndarray:
    array = file.get(f"observations/{key}")
    if not hasattr(array, "shape") or not (_is_encoded(array) or is_camera(array)):
        raise ValueError("The file has no frames of this camera.")
    if len(array) < row_count:
        raise ValueError(f"It is truncated: it has {len(array)} frames, but there are {row_count} actions.")
    return cameras.stack(key, _iter_decoded_frames(array)) if _is_encoded(array) else cameras.resize(key, array)


def _iter_decoded_frames(array: h5py.Dataset) -> Iterator[np.ndarray]:
    for index, row in enumerate(array):
        # ALOHA passes RGB frames to OpenCV's encoder, which takes them as BGR. Decoders ignore the zero padding.
        yield decode_image(bytes(row), f"of frame {index}")[..., ::-1]
