"""Location of the header among the first rows of a text file or a sheet, which may start with titles."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from sb3_rvs.common.text import parse_number
from sb3_rvs.data.formats.tables.columns import ColumnSpec, Header, has_column_indices, resolve_columns

MAX_HEADER_SEARCH_ROWS = 100

type Rows = Sequence[Sequence[str]]


class HeaderMatch(NamedTuple):
    """The start of a table.

    :param key: The key of the rows that contain it, which is a separator or the name of a sheet.
    :param header: The column names or, in a table without a header, the column indices.
    :param skipped_row_count: The number of rows above the first step.
    """

    key: str
    header: Header
    skipped_row_count: int


def find_header(candidates: Mapping[str, Rows], requested: ColumnSpec) -> HeaderMatch:
    """Return the row with the most names among those that have the ``requested`` columns, or else among all rows.

    :param candidates: The first rows of a table, for each way to split them into cells.
    """
    if not any(candidates.values()):
        raise ValueError("It is empty, or it is not a table.")
    if has_column_indices(requested):
        matches = [_find_first_step(key, rows, requested) for key, rows in candidates.items() if rows]
    else:
        matches = [HeaderMatch(key, row, i + 1) for key, rows in candidates.items() for i, row in enumerate(rows)]
        matches.sort(key=_count_names, reverse=True)
    return next((match for match in matches if has_columns(match.header, requested)), matches[0])


def has_columns(header: Header, requested: ColumnSpec) -> bool:
    with suppress(ValueError):
        return bool(resolve_columns(header, requested))
    return False


def _count_names(match: HeaderMatch) -> int:
    return sum(any(map(str.isalpha, str(cell))) for cell in match.header)


def _find_first_step(key: str, rows: Rows, requested: ColumnSpec) -> HeaderMatch:
    """Start at the first row with a number, or below it if it is pandas' default header 0, 1, 2 and so on."""
    for index, row in enumerate(rows):
        if any(parse_number(cell, mark) is not None for cell in row for mark in ".,"):
            names = list(row[1:] if row[0] == "" else row)
            if names == list(map(str, range(len(names)))) and len(names) > 1:
                return HeaderMatch(key, row, index + 1)
            if all(map(str.isdecimal, names)) and has_columns(names, requested):
                raise ValueError(
                    f"Row {index + 1} may be a header, because it has every number in columns=, or it may be a step. "
                    "Give the columns names that contain a letter, or pass a DataFrame."
                )
            return HeaderMatch(key, range(len(row)), index)
    return HeaderMatch(key, (), 0)
