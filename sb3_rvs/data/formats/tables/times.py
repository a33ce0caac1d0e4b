"""Parsing of a table's time column, and detection of the steps that it skips."""

import re
import warnings
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sb3_rvs.data.formats.tables.cells import Table

if TYPE_CHECKING:
    import pandas as pd

_COUNTER_NAME = re.compile(r"(time_?)?step|frame(_index)?")
# A clock is regular if this fraction of its intervals lie within this relative tolerance of their median.
REGULAR_FRACTION, INTERVAL_TOLERANCE = 0.9, 0.1


class Times(NamedTuple):
    """A time column.

    :param values: One number per row, NaN where the cell is unreadable.
    :param is_exact: Whether each step must have a distinct value. This is False for dates, which may be rounded.
    :param is_counter: Whether the values are step numbers.
    """

    values: np.ndarray
    is_exact: bool
    is_counter: bool = False


def read_times(table: Table, is_required: bool) -> Times:
    """Parse the time column. If ``is_required``, raise ``ValueError`` unless each cell is a number or ISO date."""
    import pandas as pd

    (name,) = table.columns["time"]
    with suppress(ValueError):
        values = table.read_numbers(name)[:, 0]
        if not _COUNTER_NAME.fullmatch(name) and (seconds := _parse_packed_times(values)) is not None:
            return Times(seconds, is_exact=True)
        values = (values - values.min()).astype(np.float64)  # The offset keeps nanosecond timestamps distinct.
        counts_by_one = len(values) > 1 and np.median(np.diff(np.unique(values), append=values.max() + 1)) == 1
        return Times(values, True, not (values % 1).any() and bool(counts_by_one or _COUNTER_NAME.fullmatch(name)))
    cells = table.frame[name]
    if (numbers := pd.to_numeric(cells, errors="coerce").astype(float)).notna().any():  # This includes datetime dtypes.
        values = numbers.where(cells.notna()).to_numpy()
    else:
        values = _convert_to_seconds(pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce"))
    if is_required and (is_unreadable := np.isnan(values)).any():
        raise table.make_cell_error(is_unreadable.argmax(), name, "expected a number or a date like 2024-12-31 23:59.")
    if np.isnan(values).all():  # 01/02 may be in January or February, so use the most monotonic parse.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            candidates = [pd.to_datetime(cells, dayfirst=flag, utc=True, errors="coerce") for flag in (True, False)]
        values = min(
            map(_convert_to_seconds, candidates),
            key=lambda seconds: (np.isnan(seconds).sum(), (np.diff(seconds) < 0).sum(), np.nansum(seconds)),
        )
    return Times(values, is_exact=False)


def _parse_packed_times(values: np.ndarray) -> np.ndarray | None:
    """Return seconds for integers such as 20240131 or 235959, which skip values at the end of a month or a minute."""
    import pandas as pd

    for date_format, scale in (("%Y%m%d", 10**4), ("%Y%m%d%H", 10**6), ("%Y%m%d%H%M", 10**8), ("%Y%m%d%H%M%S", 10**10)):
        if values.min() > 1900 * scale and values.max() < 2100 * scale:
            with suppress(ValueError):
                return _convert_to_seconds(pd.to_datetime(pd.Series(values), format=date_format))
    if values.min() < 0 or values.max() >= 24_00_00 or max((values % 100).max(), (values // 100 % 100).max()) >= 60:
        return None
    seconds = (values // 10_000 * 3600 + values // 100 % 100 * 60 + values % 100).astype(np.float64)
    # A counter can consist of valid clock readings too, but only a clock becomes more regular.
    converted, original = (np.unique(np.diff(x), return_counts=True)[1].max(initial=0) for x in (seconds, values))
    return seconds if converted > original else None


def find_gaps(times: Times, order: np.ndarray, is_same_episode: np.ndarray) -> np.ndarray:
    """Return a mask of the ordered rows after which a step counter or a regular clock skips at least one step.

    :param is_same_episode: For each ordered row but the last, whether the next row belongs to its episode.
    """
    intervals = np.diff(times.values[order])
    episode_intervals = intervals[is_same_episode & ~np.isnan(intervals)]
    if not (episode_intervals > 0).any():
        return np.zeros(len(order), dtype=bool)
    stride = np.quantile(episode_intervals[episode_intervals > 0], 0.5, method="lower", overwrite_input=True)
    if times.is_counter:
        return np.append(is_same_episode & (intervals > stride), False)
    is_regular = np.mean(np.abs(episode_intervals - stride) <= INTERVAL_TOLERANCE * stride) >= REGULAR_FRACTION
    return np.append(is_same_episode & is_regular & (intervals >= 2 * (1 - INTERVAL_TOLERANCE) * stride), False)


def _convert_to_seconds(timestamps: pd.Series) -> np.ndarray:
    return (timestamps - timestamps.min()).dt.total_seconds().to_numpy(float, copy=True)
