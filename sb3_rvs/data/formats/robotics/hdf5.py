"""Readers for hdf5 files with a group per demonstration: robomimic's ``data/demo_<k>`` and ManiSkill's ``traj_<k>``."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.demonstrations import Demonstration, Keys, from_demonstrations, is_low_dimensional
from sb3_rvs.data.formats.arrays import is_hdf5, open_hdf5
from sb3_rvs.data.formats.robotics.cameras import CameraReader, is_camera
from sb3_rvs.data.storage.memory import check_available_space, get_byte_count
from sb3_rvs.data.validation import add_error_context, check_row_counts, check_row_shapes

if TYPE_CHECKING:
    import h5py

# Isaac Lab and MimicGen store the action's target pose in datagen_info. ManiSkill's groups are camera calibrations.
_NON_OBSERVATION_GROUPS = {"datagen_info", "sensor_param", "camera_param"}


def is_robomimic(path: Path) -> bool:
    return _has_demonstrations(path, "data", "demo")


def is_maniskill(path: Path) -> bool:
    return _has_demonstrations(path, "/", "traj")


def read_robomimic(
    path: Path, cameras: CameraReader, observation_keys: Keys = None, mask: str | None = None
) -> OfflineDataset:
    """Read a robomimic file.

    :param mask: Name of a split in the group ``mask``, such as ``"train"``. By default, all demonstrations are read.
    """
    with open_hdf5(path) as file:
        names = _list_demonstrations(data := file["data"], "demo")
        if mask is not None:
            names = _apply_mask(file, names, mask)
        arrays = dict(sorted(_iter_numeric_arrays(data[names[0]].get("obs"))))
        if not any(arrays):
            raise ValueError(
                "It has no observations under 'obs'. Raw robomimic recordings contain only simulator states. "
                "Extract observations with robomimic's dataset_states_to_obs.py, and load its output."
            )
        keys = _select_keys(observation_keys, arrays, cameras)
        return from_demonstrations(_read_robomimic_group(name, data[name], keys, cameras) for name in names)


def _apply_mask(file: h5py.File, names: list[str], mask: str) -> list[str]:
    masks = list(file.get("mask", ()))
    if mask not in masks:
        raise ValueError(f"It has no mask {mask!r}. The available masks are: {', '.join(masks) or 'none'}.")
    listed = {name.decode() if isinstance(name, bytes) else str(name) for name in read_array(file, f"mask/{mask}")}
    if not listed:
        raise ValueError(f"The mask '{mask}' lists no demonstration.")
    if missing := listed.difference(names):
        raise ValueError(f"The mask '{mask}' lists {min(missing)}, which is not in the file.")
    return [name for name in names if name in listed]


def _read_robomimic_group(name: str, group: h5py.Group, keys: list[str], cameras: CameraReader) -> Demonstration:
    observations = {key: _read_observations(group, f"obs/{key}", key, cameras) for key in keys}
    actions, flags = read_array(group, "actions"), {"dones": read_array(group, "dones")} if "dones" in group else {}
    next_obs = {key: group.get(f"next_obs/{key}") for key in keys}
    if all(hasattr(array, "shape") for array in next_obs.values()):
        with add_error_context(name):
            reason = f"there are {len(actions)} actions"
            check_row_counts({"obs": observations, "next_obs": next_obs}, len(actions), reason)
            check_row_shapes(next_obs, {key: group[f"obs/{key}"] for key in keys}, "'obs', unlike 'next_obs',")
        for key, array in next_obs.items():
            final = cameras.resize(key, array[-1:]) if cameras.should_resize(array) else array[-1:]
            observations[key] = np.concatenate([observations[key], final])
    if "success" in group.attrs:  # Isaac Lab stores success as an attribute.
        flags["success"] = (np.arange(len(actions)) == len(actions) - 1) & bool(group.attrs["success"])
    rewards = read_array(group, "rewards") if "rewards" in group else None
    # With done_mode 1 or 2, which the file does not record, 'dones' is also set on every last step.
    return Demonstration(name, observations, actions, rewards, flags, done_key="dones", done_marks_success=True)


def read_maniskill(path: Path, cameras: CameraReader, observation_keys: Keys = None) -> OfflineDataset:
    """Read a ManiSkill file. The accompanying JSON file has only replay settings and is not required."""
    with open_hdf5(path) as file:
        names = _list_demonstrations(file, "traj")
        # The recorder stores nested keys in the order in which the environment concatenates its flat state.
        arrays = {key or "obs": array for key, array in _iter_numeric_arrays(file[names[0]].get("obs"))}
        if not arrays:
            raise ValueError(
                "It has no observations: it was recorded with obs_mode 'none', like ManiSkill's published "
                "demonstrations. Add them with 'python -m mani_skill.trajectory.replay_trajectory --traj-path FILE "
                "--obs-mode state --save-traj', and load its output."
            )
        keys = _select_keys(observation_keys, arrays, cameras)
        is_flat = hasattr(file[names[0]]["obs"], "shape")
        return from_demonstrations(
            Demonstration(
                name,
                {key: _read_observations(file[name], "obs" if is_flat else f"obs/{key}", key, cameras) for key in keys},
                read_array(file[name], "actions"),
                read_array(file[name], "rewards") if "rewards" in file[name] else None,
                {flag: read_array(file[name], flag) for flag in ("terminated", "success") if flag in file[name]},
                # ManiSkill 2 has no 'terminated' flag, and terminates only on success.
                terminated_key="terminated" if "terminated" in file[name] else "success",
            )
            for name in names
        )


def _has_demonstrations(path: Path, group_name: str, prefix: str) -> bool:
    """Return whether ``path`` is an hdf5 file whose group ``group_name`` has a member ``<prefix>_<number>``."""
    if not is_hdf5(path):
        return False
    with open_hdf5(path) as file:
        group = file.get(group_name)
        return isinstance(group, Mapping) and any(re.fullmatch(rf"{prefix}_\d+", name) for name in group)


def _list_demonstrations(group: h5py.Group, prefix: str) -> list[str]:
    """Return the members ``<prefix>_<number>`` of ``group`` in numeric order, then all others that have actions."""
    names = [name for name in group if re.fullmatch(rf"{prefix}_\d+", name)]
    others = (name for name in set(group) - set(names) if isinstance(group[name], Mapping) and "actions" in group[name])
    return [*sorted(names, key=lambda name: int(name.rpartition("_")[2])), *sorted(others)]


def _iter_numeric_arrays(node: h5py.HLObject | None, path: str = "") -> Iterator[tuple[str, h5py.Dataset]]:
    """Yield the path and the dataset of each numeric array below ``node``, in file order."""
    if isinstance(node, Mapping):
        for name, member in node.items():
            yield from _iter_numeric_arrays(member, f"{path}/{name}" if path else name)
    elif node is not None and node.dtype.kind in "biuf" and node.shape and all(node.shape[1:]):
        yield path, node


def _select_keys(requested: Keys, arrays: Mapping[str, h5py.Dataset], cameras: CameraReader) -> list[str]:
    """Return the ``requested`` keys of ``arrays``. The default ones are low-dimensional, or enabled cameras."""
    keys = [key for key, array in arrays.items() if is_low_dimensional(array.shape[1:])]
    default = [key for key in keys if _NON_OBSERVATION_GROUPS.isdisjoint(key.split("/"))]
    return cameras.select_keys(requested, arrays, default, [key for key, array in arrays.items() if is_camera(array)])


def _read_observations(group: h5py.Group, path: str, key: str, cameras: CameraReader) -> np.ndarray:
    is_resized = hasattr(array := group.get(path), "shape") and cameras.should_resize(array)
    return cameras.resize(key, array) if is_resized else read_array(group, path)


def read_array(group: h5py.Group, path: str) -> np.ndarray:
    """Read the array ``path`` of ``group``, or raise ``ValueError`` if it is missing."""
    array = group.get(path)
    if not hasattr(array, "shape"):
        raise ValueError(f"{group.name.lstrip('/')} has no array '{path}'.")
    check_available_space(get_byte_count(array) if array.shape else 0)
    return array[()]
