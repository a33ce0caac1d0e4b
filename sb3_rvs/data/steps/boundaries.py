"""Detection of episode boundaries in a log with one row per step."""

import numpy as np

from sb3_rvs.common.trees import Tree, iter_leaves
from sb3_rvs.data.storage.memory import iter_row_slices

# Floats that differ by less than this fraction of their column's range are equal up to rounding.
RELATIVE_TOLERANCE = 1e-3


def are_goal_flags(observations: Tree, terminals: np.ndarray, timeouts: np.ndarray, rewards: np.ndarray) -> bool:
    """Return whether ``terminals`` marks goal steps inside episodes that continue, as in D4RL's AntMaze.

    Such flags equal the sparse reward, and the timeouts stay evenly spaced across them, which a reset would prevent.
    In addition, either the flags come in long runs or the observation does not jump after them.
    """
    is_goal, unflagged = (terminals & ~timeouts)[:-1], ~(terminals | timeouts)[:-1]
    if not (timeouts.any() and is_goal.any() and unflagged.any() and np.all(terminals == (rewards > rewards.min()))):
        return False
    intervals = np.diff(np.flatnonzero(timeouts), prepend=-1)
    run_count = np.count_nonzero(np.diff(terminals.astype(np.int8), prepend=0) == 1)
    is_evenly_spaced = len(intervals) > 1 and np.ptp(intervals) == 0 and is_goal[: intervals.sum()].any()
    jumps = _compute_median_change(observations, is_goal) > 3 * _compute_median_change(observations, unflagged)
    return bool(is_evenly_spaced and (not jumps.any() or terminals.sum() >= 5 * run_count))


def infer_timeouts(ends: np.ndarray, limit: int) -> np.ndarray:
    """Return a mask of every ``limit``-th row after each of the ``ends``, for logs that do not record timeouts."""
    timeouts, last_rows = np.zeros_like(ends), np.append(np.flatnonzero(ends), len(ends))
    first_rows = np.append(0, last_rows[:-1] + 1)
    for first, last in np.stack([first_rows, last_rows], axis=1)[last_rows - first_rows >= limit]:
        timeouts[first + limit - 1 : last : limit] = True
    return timeouts


def find_discontinuities(observations: Tree, next_observations: Tree) -> np.ndarray:
    """Return a mask of the rows whose next observation is not the observation of the following row."""
    breaks = np.zeros(len(next(iter_leaves(observations))[1]), dtype=bool)
    for (_, current), (_, successors) in zip(iter_leaves(observations), iter_leaves(next_observations), strict=True):
        is_float = "f" in (current.dtype.kind, successors.dtype.kind)
        tolerance = RELATIVE_TOLERANCE * (current.max(0).astype(np.float64) - current.min(0)) if is_float else None
        for rows in iter_row_slices(successors[:-1]):
            breaks[rows] |= _find_different_rows(successors[rows], current[1:][rows], tolerance)
    return breaks


def find_breaks(observations: Tree, next_observations: Tree, ends: np.ndarray) -> np.ndarray:
    """Call :func:`find_discontinuities`, and raise ``ValueError`` if most rows outside ``ends`` have one."""
    breaks = find_discontinuities(observations, next_observations)
    unflagged = breaks[:-1][~ends[:-1]]
    if len(unflagged) >= 10 and unflagged.mean() > 0.75:
        raise ValueError(
            f"In {unflagged.sum()} of {len(unflagged)} rows, 'next_observations' is not the next row's observation. "
            "If rows are shuffled or interleaved, sort them by episode and time. If the two arrays were scaled "
            "differently, omit 'next_observations'. If rows are separate transitions, set 'timeouts' to all ones."
        )
    return breaks


def _find_different_rows(first: np.ndarray, second: np.ndarray, tolerance: np.ndarray | None) -> np.ndarray:
    """Return a mask of the rows that differ by more than ``tolerance`` and float32 rounding."""
    differs = first != second
    columns = tuple(range(1, differs.ndim))
    if tolerance is not None:
        rows = np.flatnonzero(differs.any(axis=columns))
        differences = first[rows].astype(np.float64) - second[rows]
        differs[rows] = np.abs(differences) > tolerance
        differs[rows] &= first[rows].astype(np.float32) != second[rows].astype(np.float32)
    return differs.any(axis=columns)


def has_reset_observations(observations: Tree, ends: np.ndarray, breaks: np.ndarray) -> bool:
    """Return whether the last next observation of each episode is the reset observation of the next episode.

    Logs of vectorized environments have this defect. The observations then have no discontinuity, but they change much
    more at episode ends than at other steps.
    """
    ends = ends[:-1]
    if not ends.any() or ends.all() or breaks[:-1][ends].any():
        return False
    at_ends, elsewhere = _compute_median_change(observations, ends), _compute_median_change(observations, ~ends)
    return bool(np.any((elsewhere > 0) & (at_ends > 3 * elsewhere)))


def _compute_median_change(observations: Tree, mask: np.ndarray) -> np.ndarray:
    """Return the median absolute change of each column from the rows in ``mask`` to their next rows."""
    rows = np.flatnonzero(mask)
    rows = rows[:: 1 + len(rows) // 1000]
    changes = (np.abs(leaf[rows + 1].astype(np.float64) - leaf[rows]) for _, leaf in iter_leaves(observations))
    return np.concatenate([np.median(change, axis=0).ravel() for change in changes])


def check_unused_column(name: str, values: np.ndarray, last_rows: np.ndarray) -> None:
    """Raise ``ValueError`` if the column ``name`` appears to mark episode boundaries other than ``last_rows``."""
    is_binary, flagged_rows = np.isin(values, (0, 1)).all(), np.flatnonzero(values)
    if is_binary and any(np.isin(flagged_rows, rows).all() for rows in (last_rows, [0, *(last_rows + 1)])):
        return
    if "episode" in name.lower():  # The column is an episode id or a step counter.
        changes = np.flatnonzero(values[1:] != values[:-1])
        if len(changes) > len(values) / 2 or np.isin(changes, last_rows).all():
            return
    elif not is_binary:
        return
    raise ValueError(
        f"'{name}' seems to mark episodes, but that name is not read, and the other arrays end episodes elsewhere. "
        "Give it a role, such as 'terminals', 'timeouts' or 'episode', with keys= or, in a table, with columns=."
    )
