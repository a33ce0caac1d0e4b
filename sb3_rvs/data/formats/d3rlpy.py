"""Reader for the hdf5 files of d3rlpy 2's ``ReplayBuffer.dump``, which have one array per field and episode."""

from itertools import count, takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sb3_rvs.common.trees import Tree
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.formats.arrays import is_hdf5, open_hdf5
from sb3_rvs.data.steps.layouts import read_episodes
from sb3_rvs.data.storage.memory import check_available_space, get_byte_count

if TYPE_CHECKING:
    import h5py


def is_d3rlpy_dump(path: Path) -> bool:
    if not is_hdf5(path):
        return False
    with open_hdf5(path) as file:
        return "num_episodes" in file and "columns" in file and "actions" not in file


def read_d3rlpy_dump(path: Path, time_limit: int | None) -> OfflineDataset:
    """Read every episode. As in d3rlpy, an episode that is not terminated is truncated."""
    with open_hdf5(path) as file:
        episodes = ((f"episode {index}", _read_episode(file, index)) for index in range(int(file["num_episodes"][()])))
        return read_episodes(episodes, time_limit, "flags")


def _read_episode(file: h5py.File, index: int) -> dict[str, Tree]:
    arrays = {name: _read_field(file, f"{name}_{index}") for name in ("observations", "actions", "rewards")}
    is_terminated = _read_field(file, f"terminated_{index}")
    return arrays | {"terminals": is_terminated, "timeouts": np.logical_not(is_terminated)}


def _read_field(file: h5py.File, name: str) -> Tree:
    """Return the array ``name``. A tuple, which is stored as ``<name>_<index>``, becomes a dict keyed by index."""
    if (array := file.get(name)) is not None:
        check_available_space(get_byte_count(array))
        return array[()]
    if not (indices := list(takewhile(lambda index: f"{name}_{index}" in file, count()))):
        raise ValueError(f"It has the layout of d3rlpy 2, but no array '{name}'.")
    return {str(index): _read_field(file, f"{name}_{index}") for index in indices}
