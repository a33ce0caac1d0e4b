"""Building a dataset from a mapping with D4RL's keys and one row per step."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Literal

import numpy as np

from sb3_rvs.common.action_masks import widen_to_masks
from sb3_rvs.common.spaces import fit_to_space, infer_action_space, infer_observation_space
from sb3_rvs.common.trees import Tree, iter_leaves, nest_paths, take_rows, tree_map
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.episode_ends import classify_done_flags
from sb3_rvs.data.episodes import DECISION_INFOS
from sb3_rvs.data.steps import boundaries
from sb3_rvs.data.steps.fields import FIELD_NAMES, copy_step_array, read_fields
from sb3_rvs.data.storage.memory import copy_array, insert_rows

type SplitOn = Literal["auto", "flags", "timeouts"]

EPISODE_COLUMN_PATTERN = re.compile(r"(\b|_)(termina|trunc|done|time_?out|reset|episode|first$|last$)", re.IGNORECASE)


def read_steps(
    steps: Mapping[str, Tree],
    time_limit: int | None = None,
    split_on: SplitOn = "auto",
    reuse_arrays: bool = False,
    extra_ends: np.ndarray | None = None,
    gaps: np.ndarray | None = None,
    final_observations: tuple[np.ndarray, Tree] | None = None,
) -> OfflineDataset:
    """Split a log into episodes, keeping every row.

    :param steps: Arrays by name. A name with slashes, such as ``observations/position``, is a dict entry.
    :param time_limit: Episodes are truncated at this length without timeouts, ``extra_ends`` or next observations.
    :param split_on: End episodes at both ``"flags"`` or at ``"timeouts"`` alone; ``"auto"`` infers it from the log.
    :param reuse_arrays: Whether the arrays come from :func:`copy_array` and may be reused without another copy.
    :param extra_ends: Mask of additional rows that end an episode, such as those after which an episode id changes.
    :param gaps: Mask of the rows after which steps are missing from the log.
    :param final_observations: The indices of rows in ``extra_ends``, and the observations that follow those rows.
    """
    if split_on not in ("auto", "flags", "timeouts"):
        raise ValueError(f"split_on must be 'auto', 'flags' or 'timeouts', not {split_on!r}.")
    steps = nest_paths(steps)
    fields = read_fields(steps, require_ends=extra_ends is None)
    actions = fields["actions"]
    all_false = np.zeros(len(actions), dtype=bool)
    rewards = fields.get("rewards", np.zeros(len(actions), np.float32))
    space = infer_observation_space(fields["observations"])
    observations = fit_to_space(fields["observations"], space, "observations")
    terminals, ends = _find_flagged_ends(
        fields, observations, rewards, split_on, all_false if extra_ends is None else extra_ends
    )
    gaps = all_false if gaps is None else gaps & ~(ends & (terminals | fields.get("timeouts", False)))

    needs_time_limit = extra_ends is None and not fields.keys() & {"next_observations", "timeouts", "episode_terminals"}
    next_observations, breaks = None, all_false
    if "next_observations" in fields:
        next_observations = fit_to_space(fields["next_observations"], space, "next_observations")
        breaks = boundaries.find_breaks(observations, next_observations, ends | gaps)
        if boundaries.has_reset_observations(observations, ends, breaks):
            next_observations = None
    elif time_limit and needs_time_limit:
        ends = ends | boundaries.infer_timeouts(ends | gaps, time_limit)

    last_rows = np.append(np.flatnonzero((ends | breaks | gaps)[:-1]), len(actions) - 1)
    for name in filter(EPISODE_COLUMN_PATTERN.search, steps.keys() - FIELD_NAMES):
        if (values := copy_step_array(steps[name], len(actions))) is not None and values.size == len(actions):
            boundaries.check_unused_column(name, values.ravel(), last_rows)
    lengths = np.diff(last_rows, prepend=-1)
    # An unflagged discontinuity is a gap if both flags are recorded. Otherwise it may be the unrecorded kind of end.
    cannot_be_terminal = ("terminals" in fields) | (last_rows == len(actions) - 1)
    is_interrupted = gaps[last_rows] | (~ends[last_rows] & ("timeouts" in fields) & cannot_be_terminal)
    is_partial = is_interrupted | np.append(False, gaps[last_rows[:-1]])
    terminations, truncations = terminals.copy(), fields.get("timeouts", all_false).copy()
    if "dones" in fields:
        terminations[last_rows], is_unknown = classify_done_flags(terminals[last_rows], lengths, is_partial, time_limit)
    else:
        is_unknown = ~(is_interrupted | truncations[last_rows]) & ("terminals" not in fields)
    truncations[last_rows] |= ~terminations[last_rows]
    finals = take_rows(observations if next_observations is None else next_observations, last_rows)
    is_final_missing = np.full(len(last_rows), next_observations is None)
    if final_observations is not None:
        indices = np.searchsorted(last_rows, final_observations[0])
        tree_map(partial(_assign_rows, indices), finals, fit_to_space(final_observations[1], space, "observations"))
        is_final_missing[indices] = False
    observations = tree_map(
        lambda rows, final: insert_rows(rows, last_rows + 1, final, reuse_arrays), observations, finals
    )
    infos = dict(steps["infos"]) if isinstance(steps.get("infos"), Mapping) else {}
    action_space = infer_action_space(actions, steps.get("discrete_action", "action_masks" in fields or None))
    if "action_masks" in fields:
        action_space = widen_to_masks(action_space, fields["action_masks"].shape[1])
    dataset = OfflineDataset(
        observations=observations,
        actions=actions if reuse_arrays else copy_array(actions),
        rewards=rewards if reuse_arrays else copy_array(rewards),
        terminations=terminations,
        truncations=truncations,
        episode_lengths=lengths,
        observation_space=space,
        action_space=action_space,
        final_observation_missing=is_final_missing,
        episode_partial=is_partial,
        episode_extras=_split_infos(infos | {name: fields[name] for name in DECISION_INFOS if name in fields}, lengths),
        has_rewards="rewards" in fields,
        spaces_inferred=True,
        episode_end_unknown=is_unknown,
    )
    dataset.mark_unfinished_tail()
    dataset.needs_time_limit, dataset.action_type_inferred = needs_time_limit, "discrete_action" not in steps
    return dataset


def _assign_rows(indices: np.ndarray, array: np.ndarray, rows: np.ndarray) -> None:
    array[indices] = rows


def _find_flagged_ends(
    fields: Mapping[str, Tree], observations: Tree, rewards: np.ndarray, split_on: str, extra_ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the terminal rows and of the rows that end an episode.

    A terminal row that ends no episode marks a goal from which the recording continues.
    """
    all_false = np.zeros_like(extra_ends)
    terminals, timeouts = (
        fields.get("terminals", fields.get("dones", all_false)),
        fields.get("timeouts", all_false) | extra_ends,
    )
    if split_on == "timeouts" and "timeouts" not in fields and not extra_ends.any():
        raise ValueError("split_on='timeouts' needs 'timeouts', which the data lacks.")
    if "episode_terminals" in fields:  # In d3rlpy's files, terminal flags may start one row early.
        ends = fields["episode_terminals"] | timeouts
        return terminals & ends, ends
    if split_on == "auto":
        is_continuing = "masks" in fields or boundaries.are_goal_flags(observations, terminals, timeouts, rewards)
    else:
        is_continuing = split_on == "timeouts"
    return terminals, timeouts if is_continuing else terminals | timeouts


def _split_infos(infos: Tree, lengths: np.ndarray) -> list[dict[str, Tree]]:
    """Split the numeric arrays in ``infos`` into the extras of episodes with these ``lengths``."""
    ends, leaves = np.cumsum(lengths), iter_leaves(infos)
    arrays = nest_paths({path[1:]: x for path, v in leaves if (x := copy_step_array(v, ends[-1])) is not None})
    return [{"infos": take_rows(arrays, slice(end - n, end)) or None} for end, n in zip(ends, lengths, strict=True)]
