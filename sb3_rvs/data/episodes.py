"""The ``Episode`` class, and concatenation of episodes into flat arrays."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sb3_rvs.common.trees import Tree, iter_leaves, tree_map
from sb3_rvs.data.storage.memory import GrowableArray
from sb3_rvs.data.validation import as_array, check_row_counts

STEP_FIELDS = ("actions", "rewards", "terminations", "truncations")
#: The entries of ``Episode.infos`` that describe the logging policy's decision at each step.
DECISION_INFOS = ("action_masks", "propensities")
_EPISODE_FIELDS = ("episode_lengths", "final_observation_missing", "episode_partial", "episode_end_unknown")


@dataclass(frozen=True)
class Episode:
    """One episode of T steps, with Minari's field names. ``observations`` has T + 1 rows.

    :param final_observation_missing: Whether the source lacked the final observation, so the previous one is repeated.
    :param partial: Whether the log contains only part of the episode, which makes its return unreliable.
    :param infos: Additional logged arrays. They are stored unchanged, as are ``seed`` and ``options``. The entries
        ``action_masks`` and ``propensities`` are the source of the dataset's attributes with these names.
    :param end_unknown: Whether the source leaves open if the episode was terminated or truncated, so that the flags of
        its last step are provisional. See ``episode_end`` of :func:`load_dataset`.
    """

    observations: Tree
    actions: np.ndarray
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    final_observation_missing: bool = False
    partial: bool = False
    infos: dict[str, Any] | None = None
    seed: int | None = None
    options: dict[str, Any] | None = None
    end_unknown: bool = False

    def __len__(self) -> int:
        return len(self.actions)

    def __getitem__(self, name: str) -> Tree:
        return vars(self)[name]

    def replace(self, **changes: Tree) -> Episode:
        """Return a copy of the episode in which the fields in ``changes`` are replaced."""
        return replace(self, **changes)


def get_episode_fields(index: int, episode: Episode) -> dict[str, Tree]:
    """Validate the row counts of ``episode``, and return the fields of a dataset that contains only it."""
    reason = f"episode {index} has {len(episode)} actions"
    check_row_counts(steps := {name: episode[name] for name in STEP_FIELDS}, len(episode), reason)
    check_row_counts({"observations": episode.observations}, len(episode) + 1, f"{reason} and needs one more")
    values = [len(episode)], [episode.final_observation_missing], [episode.partial], [episode.end_unknown]
    extras = [{name: episode[name] for name in ("infos", "seed", "options")}]
    fields: dict[str, Tree] = dict(zip(_EPISODE_FIELDS, values, strict=True))
    return fields | steps | {"observations": episode.observations, "episode_extras": extras}


def concatenate_infos(
    extras: Sequence[Mapping[str, Tree]], lengths: np.ndarray, name: str, default: bool | None = None
) -> np.ndarray | None:
    """Return ``infos[name]`` of all episodes with one row per step, or None if no episode has it.

    :param default: The value for the episodes that lack the entry. If None, the result is None if any episode does.
    """
    parts = [(entry.get("infos") or {}).get(name) for entry in extras]
    present = [part for part in parts if part is not None]
    if not present or (default is None and len(present) < len(parts)):
        return None
    arrays, shape = [], np.shape(present[0])[1:]
    for index, (part, length) in enumerate(zip(parts, lengths.tolist(), strict=True)):
        array = np.full((length, *shape), default) if part is None else as_array(part, name)
        if array.shape not in ((length, *shape), (length + 1, *shape)):  # Minari also records the final state's info.
            raise ValueError(f"'{name}' of episode {index} has shape {array.shape}, but needs {(length, *shape)}.")
        arrays.append(array[:length])
    return np.concatenate(arrays)


def concatenate_fields(parts: Iterable[Mapping[str, Tree]], expected_rows: int) -> dict[str, Tree]:
    """Concatenate the array fields and the extras of several datasets. Only one part is referenced at a time."""
    arrays: dict[str, Tree] = {}
    lists: dict[str, list] = {name: [] for name in (*_EPISODE_FIELDS, "episode_extras")}
    for part in parts:
        for name in ("observations", *STEP_FIELDS):
            rows = tree_map(lambda values, name=name: as_array(values, name), part[name])
            if name not in arrays:
                arrays[name] = tree_map(lambda first: GrowableArray(first, expected_rows), rows)
            expected, actual = dict(iter_leaves(arrays[name], name)), dict(iter_leaves(rows, name))
            if expected.keys() != actual.keys():
                raise ValueError(f"'{name}' differs in keys between episodes: {list(expected)} and {list(actual)}.")
            for path, array in expected.items():
                array.append(actual[path], path)
        for name, values in lists.items():
            values.append(part[name])
    if not arrays:
        raise ValueError("The dataset is empty: it has no episode with a step.")
    fields = tree_map(GrowableArray.finish, arrays) | {name: np.concatenate(lists[name]) for name in _EPISODE_FIELDS}
    return fields | {"episode_extras": [entry for extras in lists["episode_extras"] for entry in extras]}
