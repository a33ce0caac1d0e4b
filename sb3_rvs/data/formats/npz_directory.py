"""Reader for a directory with one npz file per episode."""

from pathlib import Path

import numpy as np

from sb3_rvs.common.trees import Tree, iter_leaves, nest_paths
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.formats.arrays import is_npz, open_npz
from sb3_rvs.data.formats.exorl import is_exorl_episode
from sb3_rvs.data.formats.tables.files import is_table_file, list_files
from sb3_rvs.data.steps import SplitOn
from sb3_rvs.data.steps.fields import FIELD_NAMES
from sb3_rvs.data.steps.layouts import is_episode_array, read_episodes
from sb3_rvs.data.steps.names import ArrayKeys, check_keys, rename_arrays


def is_npz_directory(path: Path) -> bool:
    """Return whether ``path`` has more npz files than tables."""
    files = list_files(path)
    return sum(map(is_npz, files)) > sum(map(is_table_file, files))


def read_npz_directory(
    directory: Path, time_limit: int | None, split_on: SplitOn = "auto", keys: ArrayKeys = None
) -> OfflineDataset:
    """Read the npz files in and below ``directory``, in the order of their names. Each file ends an episode."""
    check_keys(keys)
    episodes = ((str(path), _read_file(path, keys)) for path in list_files(directory) if is_npz(path))
    return read_episodes(episodes, time_limit, split_on)


def _read_file(path: Path, keys: ArrayKeys) -> dict[str, Tree]:
    """Load the arrays of one episode. Optional ones are skipped unless they are numeric."""
    with open_npz(path) as stored:
        if is_exorl_episode(path, stored):
            raise ValueError(f"It is one of ExORL's episodes. Pass a directory of only those, such as {path.parent}.")
        arrays = {}
        for name, tree in rename_arrays(stored, keys).items():
            for key, array in iter_leaves(tree, name):
                if name in FIELD_NAMES or (is_episode_array(name) and array.dtype.kind in "biuf"):
                    arrays[key] = np.asarray(array)
        return nest_paths(arrays)
