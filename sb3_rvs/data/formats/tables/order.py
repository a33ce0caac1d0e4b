"""Ordering of a log's rows by episode and time, and detection of episode boundaries and missing steps."""

from functools import reduce
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sb3_rvs.common.trees import Tree, iter_leaves, take_rows
from sb3_rvs.data.formats.tables.cells import Table
from sb3_rvs.data.formats.tables.columns import ENVIRONMENT_COLUMN, flatten_names
from sb3_rvs.data.formats.tables.times import INTERVAL_TOLERANCE, Times, find_gaps, read_times
from sb3_rvs.data.steps.boundaries import find_discontinuities

if TYPE_CHECKING:
    import pandas as pd

_MULTI_ENV_HINT = "For several environments, pass 'episode': [env column, id column if any] and 'time' in columns=."


class Log(NamedTuple):
    """The concatenated rows of all files.

    :param table: The id and time columns.
    :param steps: The arrays for ``read_steps``.
    :param file_indices: File index of each row.
    :param is_flagged: Mask of the rows with a terminal, timeout or done flag.
    :param may_sort: Whether ``columns=`` names the time column. Otherwise, that column only validates the order.
    :param is_single_run: Whether ``columns=`` has ``"episode": None``.
    """

    table: Table
    steps: dict[str, Tree]
    file_indices: np.ndarray
    is_flagged: np.ndarray
    may_sort: bool
    is_single_run: bool


def order_rows(log: Log) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Group the rows by episode, or raise ``ValueError`` if their order is ambiguous.

    :return: The sorted row indices, and masks of the sorted rows that precede a new episode and missing steps.
    """
    table = log.table
    times = read_times(table, log.may_sort) if "time" in table.columns else None
    ids, gaps = _assign_episodes(log, times)
    index_dtype = np.result_type(np.int32, np.min_scalar_type(-len(ids)))  # These arrays rival a narrow table in size.
    ids = ids.astype(index_dtype)
    order = np.argsort(ids, kind="stable").astype(index_dtype)
    cuts = np.append(np.diff(ids[order]) != 0, True)
    if times is not None:
        order, cuts = _order_by_time(log, times, ids, order, cuts)
    del ids
    is_same_episode = ~(cuts | log.is_flagged[order])[:-1]
    gaps = gaps[order] | (False if times is None else find_gaps(times, order, is_same_episode))
    for name in set(filter(ENVIRONMENT_COLUMN.fullmatch, table.frame.columns)) - set(flatten_names(table.columns)):
        if (changes := (np.diff(table.frame[name].factorize()[0][order]) != 0) & is_same_episode).any():
            row = order[changes.argmax() + 1]
            raise table.make_cell_error(row, name, f"it changes within an episode. {_MULTI_ENV_HINT}")
    return order, cuts, gaps


def _assign_episodes(log: Log, times: Times | None) -> tuple[np.ndarray, np.ndarray]:
    """Return an episode number for each row, in order of first appearance, and a mask of the rows before a gap."""
    table, files, names = log.table, log.file_indices, log.table.columns.get("episode", [])
    ids, gaps = np.zeros(len(files), dtype=int), np.zeros(len(files), dtype=bool)
    if names:
        ids = _number_groups(*(_factorize_ids(table.get_cells(name)) for name in names))
    file_ids = _number_groups(files, ids) if files.any() else ids
    if not (log.may_sort and times is not None) and (repeats := np.flatnonzero(np.diff(file_ids) < 0) + 1).size:
        raise table.make_cell_error(
            repeats[0],
            names[-1],
            f"the id '{table.frame[names[-1]].iloc[repeats[0]]}' reappears after another id. If ids are reused, "
            "make them unique. If episodes are interleaved, pass the step or time column as 'time' in columns=.",
        )
    if not files.any():
        return ids, gaps
    if names and _has_global_ids(log, times, ids, file_ids):
        return _split_reused_ids(ids, file_ids, times.values) if times and times.is_counter else ids, gaps

    # Each file numbers its own episodes, but the last one may continue in the next file.
    last_rows = np.flatnonzero(np.diff(files))
    last_rows = last_rows[(ids[last_rows] == ids[last_rows + 1]) & ~log.is_flagged[last_rows]]
    continues, has_gap = _find_continuations(log, times, ids, last_rows)
    gaps[last_rows[has_gap]] = True
    episode_numbers = np.arange(file_ids.max() + 1)
    for row in last_rows[continues]:
        episode_numbers[file_ids[row + 1]] = episode_numbers[file_ids[row]]
    return episode_numbers[file_ids], gaps


def _factorize_ids(cells: pd.Series) -> np.ndarray:
    """Return one code per id. Files may spell an id as a number or as text, and with or without a fraction of zero."""
    if cells.dtype.kind in "biuf":
        return cells.factorize()[0]
    codes, distinct = (cells if cells.dtype == "string" else cells.astype(str)).factorize()
    return distinct.str.strip().str.removesuffix(".0").factorize()[0][codes]


def _number_groups(*keys: np.ndarray) -> np.ndarray:
    """Return a number for each row's combination of the integer ``keys``, in order of first appearance."""
    import pandas as pd

    return reduce(lambda groups, key: pd.factorize(groups.astype(np.int64) * (key.max() + 1) + key)[0], keys)


def _split_reused_ids(ids: np.ndarray, file_ids: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """If the counter ``steps`` runs through one episode after another, start an episode at each change of id."""
    order = np.argsort(steps)
    is_sequential = (np.diff(steps[order]) > 0).all() and np.count_nonzero(np.diff(file_ids[order])) == file_ids.max()
    if not is_sequential or file_ids.max() + 1 == len(ids):  # With one row per id and file, each file is a time step.
        return ids
    episodes = np.empty_like(ids)
    episodes[order] = np.append(0, np.cumsum(np.diff(ids[order]) != 0))
    return _number_groups(np.zeros_like(ids), episodes)


def _has_global_ids(log: Log, times: Times | None, ids: np.ndarray, file_ids: np.ndarray) -> bool:
    """Return whether an id identifies the same episode in every file."""
    if times is not None and (log.may_sort or times.is_counter):
        return _has_unique_times(ids, times)
    # Otherwise, only a layout with one file per time step has global ids.
    return bool(file_ids.max() + 1 == len(ids) and np.bincount(log.file_indices).min() > 1)


def _has_unique_times(ids: np.ndarray, times: Times) -> bool:
    order = np.lexsort((times.values, ids))
    values = np.nan_to_num(times.values[order], nan=-1)
    return bool((np.diff(ids[order]).astype(bool) | np.diff(values).astype(bool)).all())


def _find_continuations(
    log: Log, times: Times | None, ids: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For ``rows`` that end a file, return masks of those that the next file continues, and of those before a gap."""
    is_file_end, has_ids = np.append(np.diff(log.file_indices) != 0, True), bool(ids.any())
    is_same_episode = ~(is_file_end | log.is_flagged)[:-1] & (np.diff(ids) == 0)
    # Without further evidence, a file that contains no episode boundary is one episode.
    has_boundaries = has_ids or bool((log.is_flagged & ~is_file_end).any())
    no_gaps = np.zeros(len(rows), dtype=bool)
    if times is not None and times.is_counter:
        differences = np.diff(times.values)
        counts_episode_steps = has_boundaries or log.is_single_run or (differences < 0).any()
        starts_mid_episode = (differences[rows] <= 0) & (times.values[rows + 1] > 0) & has_boundaries
        return (differences[rows] > 0) & counts_episode_steps, starts_mid_episode
    if "next_observations" in log.steps:
        return ~find_discontinuities(log.steps["observations"], log.steps["next_observations"])[rows], no_gaps
    if not has_boundaries:
        return no_gaps, no_gaps
    jumps = _find_jumps(log.steps["observations"], is_same_episode, rows)
    if times is not None:
        jumps |= np.diff(times.values)[rows] < 0
    return ~jumps, jumps


def _find_jumps(observations: Tree, is_same_episode: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return whether a column changes after each of ``rows`` by over twice its largest change within an episode."""
    jumps = np.zeros(len(rows), dtype=bool)
    columns = (column for _, array in iter_leaves(observations) for column in array.T)
    for column in columns if is_same_episode.any() else ():
        changes = np.abs(np.diff(column.astype(np.float64)))
        jumps |= changes[rows] > 2 * changes[is_same_episode].max()
    return jumps


def _order_by_time(
    log: Log, times: Times, ids: np.ndarray, order: np.ndarray, cuts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    (name,), values, is_exact = log.table.columns["time"], times.values, times.is_exact
    is_same_episode = ~(cuts | log.is_flagged[order])[:-1]
    if (is_decreasing := (np.diff(values[order]) < 0) & is_same_episode).any():
        restarts = _are_restarts(log, values[order], order, is_decreasing)
        if restarts and not (log.may_sort and _has_unique_times(ids, times)):
            cuts = cuts | np.append(is_decreasing, False)
        elif log.may_sort:
            order, is_same_episode, is_exact = np.lexsort((values, ids)), ~cuts[:-1], True
        else:
            cause = "time decreases within an episode. In columns=, pass it as 'time' to sort by it, or 'time': None."
            raise log.table.make_cell_error(order[is_decreasing.argmax() + 1], name, cause)
    if is_exact and (is_duplicate := (np.diff(values[order]) == 0) & is_same_episode).any():
        cause = f"the episode has this time twice. {_MULTI_ENV_HINT} If the rows are in order, pass 'time': None."
        raise log.table.make_cell_error(order[is_duplicate.argmax() + 1], name, cause)
    return order, cuts


def _are_restarts(log: Log, values: np.ndarray, order: np.ndarray, is_decreasing: np.ndarray) -> bool:
    """Return whether each decrease of the ordered times ``values`` starts an episode, as opposed to a misplaced row.

    Either the time returns to its initial value, or the observations are discontinuous there and not in adjacent rows.
    """
    tolerance = INTERVAL_TOLERANCE * np.median(np.abs(np.diff(values)))
    if (values[np.append(True, is_decreasing)] - values.min() <= tolerance).all():
        return True
    if "next_observations" not in log.steps:
        return False
    breaks = find_discontinuities(*(take_rows(log.steps[key], order) for key in ("observations", "next_observations")))
    rows = np.flatnonzero(is_decreasing)
    return bool(breaks[rows].all() and not (breaks[rows - 1] | breaks[rows + 1]).any())
