"""Reader for ExORL directories, which contain one npz file per episode."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from gymnasium import spaces

from sb3_rvs.common.spaces import check_in_bounds, fit_to_space, infer_observation_space
from sb3_rvs.common.trees import Tree
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.episode_arrays import UNKNOWN_TASK
from sb3_rvs.data.episodes import Episode
from sb3_rvs.data.formats.arrays import is_npz, open_npz
from sb3_rvs.data.steps.names import ArrayKeys, check_keys
from sb3_rvs.data.storage.memory import check_available_space
from sb3_rvs.data.validation import as_column, as_numbers, check_row_counts

# The arrays of an episode file have T + 1 rows. Row 0 is the reset, with a dummy action, reward and discount.
_ARRAY_NAMES = {"observations": "observation", "actions": "action", "rewards": "reward"}
_FILE_NAME = re.compile(r".*_(?P<index>\d+)_(?P<length>\d+)\.npz")


def _find_episode_files(path: Path) -> list[Path]:
    """Return the file ``path``, or the npz files in ``path/buffer`` or else in ``path``."""
    if is_npz(path):
        return [path]
    return sorted((path / "buffer").glob("[!.]*.npz")) or sorted(path.glob("[!.]*.npz"))


def is_exorl(path: Path) -> bool:
    if not (files := _find_episode_files(path)):
        return False
    with open_npz(files[0]) as arrays:
        return is_exorl_episode(files[0], arrays)


def is_exorl_episode(path: Path, names: Collection[str]) -> bool:
    """Return whether the file ``path`` with these array ``names`` has a dummy row, which other readers would keep."""
    if not _FILE_NAME.fullmatch(path.name):
        return "actions" not in names and "action" in names and "discount" in names
    return "actions" not in names and ("discount" in names or ("action" in names and "observation" in names))


def read_exorl(path: Path, keys: ArrayKeys = None) -> OfflineDataset:
    """Read one episode file or a directory of them, sorted by index. The files do not name their rewards' task."""
    names = _ARRAY_NAMES | check_keys(keys, list(_ARRAY_NAMES), list_roles=())
    files = sorted(_find_episode_files(path), key=_parse_file_name)
    with open_npz(files[0]) as arrays:
        if names["rewards"] is None or ("rewards" not in (keys or ()) and names["rewards"] not in arrays):
            del names["rewards"]
        first = _read_episode(files[0], arrays, names)
    observation_space = infer_observation_space(first.observations)
    action_space = spaces.Box(-1, 1, first.actions.shape[1:] or (1,), np.float32)

    def read_and_check(file: Path) -> Episode:
        with open_npz(file) as arrays:
            episode = _read_episode(file, arrays, names)
            if (episode.infos is None) != (first.infos is None):
                raise ValueError(f"Of this file and {files[0].name}, only one has 'physics'.")
            fit_to_space(episode.observations, observation_space, "observation")
            check_in_bounds(fit_to_space(episode.actions, action_space, "action"), action_space, "action")
        return episode

    check_available_space(sum(_parse_file_name(file)[1] for file in files) * first.observations[0].nbytes)
    dataset = OfflineDataset.from_episodes(map(read_and_check, files), observation_space, action_space)
    return dataset.with_rewards(dataset.rewards, UNKNOWN_TASK) if "rewards" in names else dataset.without_rewards()


def _parse_file_name(file: Path) -> tuple[int, int]:
    if not (name := _FILE_NAME.fullmatch(file.name)):
        raise ValueError(f"Cannot read {file} as an ExORL episode: it is not named <prefix>_<index>_<length>.npz.")
    return int(name["index"]), int(name["length"])


def _read_episode(path: Path, stored: Mapping[str, Tree], names: Mapping[str, str]) -> Episode:
    """Read the open file ``path``. ``names`` has the array of each role, among which rewards are optional."""
    length = _parse_file_name(path)[1]
    required = [*names.values(), "discount"]
    if missing := [name for name in required if name not in stored]:
        raise ValueError(f"An ExORL episode needs '{missing[0]}', but this file has: {', '.join(stored)}.")
    arrays = {name: as_numbers(stored[name], name) for name in (*required, "physics") if name in stored}
    check_row_counts(arrays, length + 1, f"the {length} steps in the file name require {length + 1}")
    terminations = as_column(arrays["discount"], "discount")[1:] == 0
    if terminations[:-1].any():
        raise ValueError(f"'discount' is 0 at row {terminations.argmax() + 1}, before the end of the episode.")
    truncations = (np.arange(length) == length - 1) & ~terminations
    rewards = as_column(arrays[name], name)[1:] if (name := names.get("rewards")) else np.zeros(length, np.float32)
    infos = {"physics": arrays["physics"]} if "physics" in arrays else None
    observations, actions = arrays[names["observations"]], arrays[names["actions"]][1:]
    return Episode(observations, actions, rewards, terminations, truncations, infos=infos)
