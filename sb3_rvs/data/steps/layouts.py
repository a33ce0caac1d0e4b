"""Logs that delimit their episodes by start flags, by split indices, or by storing each one separately."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise

import numpy as np

from sb3_rvs.common.trees import Tree, iter_leaves, nest_paths, stack, take_rows
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.steps import EPISODE_COLUMN_PATTERN, SplitOn, read_steps
from sb3_rvs.data.steps.fields import FIELD_NAMES, FLAG_FIELDS, copy_step_array
from sb3_rvs.data.storage.memory import GrowableArray
from sb3_rvs.data.validation import (
    add_error_context,
    as_array,
    as_flags,
    as_numbers,
    check_row_counts,
    check_row_shapes,
)

# An array named masks or valids may be unrelated to OGBench's, so it is optional.
_CHECKED_NAMES = FIELD_NAMES - {"masks", "valids"}


def read_log(
    steps: Mapping[str, Tree], time_limit: int | None, split_on: SplitOn, reuse_arrays: bool = False
) -> OfflineDataset:
    """Call :func:`read_steps`, after converting imitation's ``indices`` or stable-baselines' ``episode_starts``."""
    if _is_imitation(steps):
        is_complete = as_flags(steps["terminal"], "terminal")
        dataset = read_episodes(_split_imitation(steps, is_complete), time_limit, split_on)
        dataset.episode_partial = ~is_complete
        return dataset
    if (is_start := _get_start_flags(steps)) is None:
        return read_steps(steps, time_limit, split_on, reuse_arrays)
    dataset = read_steps(steps, time_limit, split_on, reuse_arrays, extra_ends=np.append(is_start[1:], True))
    dataset.episode_partial[0] |= not is_start[0]
    return dataset


def read_episodes(
    episodes: Iterable[tuple[str, Mapping[str, Tree]]], time_limit: int | None, split_on: SplitOn
) -> OfflineDataset:
    """Concatenate separately stored episodes, skipping empty ones. Flags may split them further.

    :param episodes: Each episode's name for error messages, and its arrays with standard names. The observations may
        have one more row than the actions, and a flag may be a single value that describes the last step.
    """
    arrays: dict[str, GrowableArray] = {}
    lengths: list[int] = []
    finals: list[Tree] = []
    for name, stored in episodes:
        with add_error_context(name):
            if not (length := len(as_array(stored["actions"], "actions"))):
                continue
            rows, final = _read_episode(stored, length)
            if not lengths:
                first_name, first_rows, has_finals = name, rows, final is not None
            check_row_shapes(rows, first_rows, first_name)
            if has_finals != (final is not None):
                raise ValueError(f"Of this one and {first_name}, only one has more observations than actions.")
            for path, array in iter_leaves(rows | _read_optional_arrays(stored, length)):
                if path not in arrays:
                    arrays[path] = GrowableArray(array)
                arrays[path].append(array, path[1:])
        lengths.append(length)
        finals.append(final)
    if not lengths:
        raise ValueError("The dataset is empty: it has no episode with a step.")
    steps = {path[1:]: array.finish() for path, array in arrays.items()}
    last_rows, is_end = np.cumsum(lengths) - 1, np.zeros(sum(lengths), dtype=bool)
    is_end[last_rows] = True
    if (is_start := _get_start_flags(steps)) is not None:
        is_end[:-1] |= is_start[1:]
    final_observations = (last_rows, stack(finals)) if has_finals else None
    return read_steps(steps, time_limit, split_on, extra_ends=is_end, final_observations=final_observations)


def is_single_episode(steps: Mapping[str, Tree]) -> bool:
    """Return whether ``steps`` has one more observation than actions, and no flag before the last step."""
    expected = tuple(count + 1 for count in np.shape(steps["actions"])[:1])
    if _is_imitation(steps) or any(np.shape(x)[:1] != expected for _, x in iter_leaves(steps["observations"])):
        return False
    return not any(np.ravel(steps[name])[:-1].any() for name in steps.keys() & FLAG_FIELDS)


def is_episode_array(name: str) -> bool:
    """Return whether :func:`read_episodes` reads the array ``name``."""
    return name in FIELD_NAMES or name == "infos" or bool(EPISODE_COLUMN_PATTERN.search(name))


def _get_start_flags(steps: Mapping[str, Tree]) -> np.ndarray | None:
    """Return ``episode_starts`` if it has one value per step."""
    if "episode_starts" not in steps or not (row_count := len(as_array(steps["actions"], "actions"))):
        return None
    values = copy_step_array(steps["episode_starts"], row_count)
    return as_flags(values, "episode_starts") if values is not None and values.size == row_count else None


def _read_episode(stored: Mapping[str, Tree], length: int) -> tuple[dict[str, Tree], Tree]:
    """Return the validated arrays with one row per step, and the final observation or None."""
    rows, final = {}, None
    for name in filter(_CHECKED_NAMES.__contains__, stored):
        if name in FLAG_FIELDS and np.size(flag := np.asarray(stored[name])) == 1:
            rows[name] = (np.arange(length) == length - 1) & as_flags(flag.reshape(1), name)
        else:
            rows[name] = as_numbers(stored[name], name)
    if "next_observations" not in rows and all(len(x) == length + 1 for _, x in iter_leaves(rows["observations"])):
        final = take_rows(take_rows(rows["observations"], [length]), 0)  # A view would keep the episode in memory.
        rows["observations"] = take_rows(rows["observations"], slice(length))
    check_row_counts(rows, length, f"'actions' has {length}")
    return rows, final


def _read_optional_arrays(stored: Mapping[str, Tree], length: int) -> dict[str, Tree]:
    """Return the infos and the arrays that may mark episodes, if they are numeric and have ``length`` rows."""
    names = filter(is_episode_array, stored.keys() - _CHECKED_NAMES)
    leaves = (leaf for name in names for leaf in iter_leaves(stored[name], name))
    return nest_paths({path: x for path, values in leaves if (x := copy_step_array(values, length)) is not None})


def _is_imitation(steps: Mapping[str, Tree]) -> bool:
    """Return whether ``terminal`` has one flag for each episode that ``indices`` delimits."""
    if not steps.keys() >= {"indices", "terminal"}:
        return False
    return len(shape := np.shape(steps["indices"])) == 1 and np.shape(steps["terminal"]) == (shape[0] + 1,)


def _split_imitation(steps: Mapping[str, Tree], is_complete: np.ndarray) -> Iterator[tuple[str, dict[str, Tree]]]:
    """Yield the episodes of imitation's layout, whose ``terminal`` is also set at a time limit."""
    arrays = {name: as_numbers(steps[name], name) for name in ("actions", "rewards") if name in steps}
    observations, row_count = as_numbers(steps["observations"], "observations"), len(arrays["actions"])
    bounds = [0, *as_array(steps["indices"], "indices").astype(np.int64).tolist(), row_count]
    if (np.diff(bounds) <= 0).any():
        raise ValueError(f"'indices' must increase strictly, from above 0 to below the {row_count} actions.")
    check_row_counts(arrays, row_count, f"'actions' has {row_count}")
    reason = f"there are {row_count} actions, and each of the {len(is_complete)} episodes needs one more"
    check_row_counts({"observations": observations}, row_count + len(is_complete), reason)
    for index, (start, end) in enumerate(pairwise(bounds)):
        episode = take_rows(arrays, slice(start, end)) | {"dones": is_complete[index]}
        episode["observations"] = take_rows(observations, slice(start + index, end + index + 1))
        yield f"episode {index}", episode
