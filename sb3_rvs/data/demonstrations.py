"""Code shared by the robot formats: observation key selection and conversion of demonstrations to a dataset."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from sb3_rvs.data import validation
from sb3_rvs.data.columns import COLUMNS_KEY, make_layout
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.episodes import Episode
from sb3_rvs.data.storage.memory import gather_rows
from sb3_rvs.data.validation import add_error_context, as_column, as_flags, as_numbers, check_row_counts

type Keys = str | Sequence[str] | None

# A larger matrix is assumed to be a depth map or a point cloud, not a pose or a set of keypoints.
_MAX_MATRIX_SIZE = 256


@dataclass
class Demonstration:
    """A recording of T steps, as stored in a file.

    :param name: Name of the demonstration in error messages.
    :param observations: Selected arrays by key, in order, with T + 1 rows, or T if the final observation is missing.
    :param flags: Per-step flags by their names in the source. A name that ends in ``success`` is stored in ``infos``.
    :param terminated_key: Name of the flag whose last value distinguishes termination from truncation.
    :param done_key: Name of a flag that the format may also set at a time limit or at the end of every recording.
    :param done_marks_success: Whether ``done_key`` is set before the last step only in success states.
    """

    name: str
    observations: dict[str, np.ndarray]
    actions: np.ndarray
    rewards: np.ndarray | None = None
    flags: dict[str, np.ndarray] = field(default_factory=dict)
    partial: bool = False
    terminated_key: str = ""
    done_key: str = ""
    done_marks_success: bool = False


def is_low_dimensional(shape: Sequence[int]) -> bool:
    """Return whether a row of this ``shape`` is a scalar, a vector or a small matrix."""
    return len(shape) < 2 or (len(shape) == 2 and math.prod(shape) <= _MAX_MATRIX_SIZE)


def select_keys(requested: Keys, available: Collection[str], default: Sequence[str]) -> list[str]:
    """Return the observation keys to read, in order. A group name such as ``agent`` expands to its members."""
    listing = f"The available keys are: {', '.join(available) or 'none'}."
    if requested is None and not default:
        raise ValueError(f"It has none of the default observation keys. Pass observation_keys. {listing}")
    names = default if requested is None else [requested] if isinstance(requested, str) else requested
    if not isinstance(names, Sequence) or not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"observation_keys must be a key or a list of keys, not {requested!r}. {listing}")
    keys = []
    for name in names:
        if not (matches := [key for key in available if key == name or key.startswith(f"{name}/")]):
            raise ValueError(f"observation_keys names '{name}', which is not a readable observation. {listing}")
        keys += matches
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"observation_keys names '{repeated[0]}' more than once.")
    return keys


def get_entry_name(key: str) -> str:
    """Return the name of ``key`` in a Dict observation. Minari cannot store a name with a slash."""
    return key.replace("/", "_")


def from_demonstrations(demonstrations: Iterable[Demonstration], as_dict: bool = False) -> OfflineDataset:
    """Build a dataset with one episode per nonempty demonstration, regardless of its length and flags.

    :param as_dict: Keep the observations separate. By default, they are concatenated unless one is an image.
    """
    nonempty = (demonstration for demonstration in demonstrations if _count_steps(demonstration))
    if (first := next(nonempty, None)) is None:
        raise ValueError("The dataset is empty: no demonstration has a step.")
    last_dones: list[bool] = []

    def convert(demonstration: Demonstration) -> Episode:
        with add_error_context(demonstration.name):
            arrays = demonstration.observations | {"actions": demonstration.actions}
            validation.check_row_shapes(arrays, first.observations | {"actions": first.actions}, first.name)
            if (demonstration.rewards is None) != (first.rewards is None):
                raise ValueError(f"Of this demonstration and {first.name}, only one has rewards.")
            episode = _make_episode(demonstration, as_dict)
        dones = demonstration.flags.get(demonstration.done_key)
        last_dones.append(dones is None or bool(np.ravel(dones)[-1]))
        return episode

    episodes, has_rewards = map(convert, chain([first], nonempty)), first.rewards is not None
    dataset = OfflineDataset.from_episodes(episodes, None, None, has_rewards=has_rewards, spaces_inferred=True)
    if not isinstance(dataset.observations, dict):
        dataset.metadata[COLUMNS_KEY] = make_layout({key: rows[0].size for key, rows in first.observations.items()})
    dataset.action_type_inferred = True
    is_done, last_steps = np.array(last_dones), dataset.episode_ends - 1
    if (~is_done & ~dataset.episode_partial).any():  # This source sets the flag only in terminal states.
        dataset.terminations[last_steps[is_done]], dataset.truncations[last_steps[is_done]] = True, False
        dataset.episode_end_unknown[:] = False
    dataset.episode_end_unknown &= is_done
    return dataset


def _count_steps(demonstration: Demonstration) -> int:
    with add_error_context(demonstration.name):
        return len(as_numbers(demonstration.actions, "actions"))


def _make_episode(demonstration: Demonstration, as_dict: bool) -> Episode:
    length = len(demonstration.actions)
    reason = f"there are {length} actions"
    arrays = {key: as_numbers(rows, key) for key, rows in demonstration.observations.items()}
    has_final_observation = all(len(rows) == length + 1 for rows in arrays.values())
    if not has_final_observation:
        check_row_counts(arrays, length, f"{reason}, so all observations must have {length} or {length + 1} rows")
        indices = np.minimum(np.arange(length + 1), length - 1)
        arrays = {key: gather_rows(rows, indices) for key, rows in arrays.items()}
    rewards = np.zeros(length, np.float32) if demonstration.rewards is None else demonstration.rewards
    rewards = as_column(rewards, "rewards")
    flags = {name: as_flags(values, name) for name, values in demonstration.flags.items()}
    check_row_counts({"rewards": rewards, **flags}, length, reason)
    # Recordings continue for some steps after a success, so only the flags of the last step are used.
    is_last = np.arange(length) == length - 1
    success = next((flags[name] for name in flags if name.endswith("success")), None)
    is_explicit = demonstration.terminated_key in flags
    if is_explicit:
        is_terminated = flags[demonstration.terminated_key][-1]
    elif success is not None:
        is_terminated = success[-1]
    else:
        is_terminated = demonstration.done_marks_success and flags.get(demonstration.done_key, is_last)[-2:].sum() > 1
    terminations = is_last & is_terminated
    return Episode(
        _join_observations(arrays, as_dict),
        demonstration.actions,
        rewards,
        terminations,
        is_last & ~terminations,
        final_observation_missing=not has_final_observation,
        partial=demonstration.partial,
        infos=None if success is None else {"success": success},
        end_unknown=not (is_explicit or is_terminated),
    )


def _join_observations(arrays: dict[str, np.ndarray], as_dict: bool) -> np.ndarray | dict[str, np.ndarray]:
    if not as_dict and all(is_low_dimensional(rows.shape[1:]) for rows in arrays.values()):
        dtype = np.result_type(np.float32, *arrays.values())
        return np.concatenate([rows.reshape(len(rows), -1) for rows in arrays.values()], axis=1, dtype=dtype)
    return {get_entry_name(key): rows for key, rows in arrays.items()}
