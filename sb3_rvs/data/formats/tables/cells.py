"""Conversion of table cells to numbers, with errors that name the row, the column and the value."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from sb3_rvs.common.text import BOOLEAN_WORDS, MISSING_WORDS, normalize_column_name, parse_number
from sb3_rvs.common.trees import Tree
from sb3_rvs.data.columns.values import Value, as_value
from sb3_rvs.data.formats.tables.categories import get_sample, is_text
from sb3_rvs.data.formats.tables.columns import Header

if TYPE_CHECKING:
    import pandas as pd

MIN_DECIMAL_VOTES, MAX_COMMA_VOTES = 2, 100
# Cells that need Python to parse them become an array after this many rows.
PARSED_ROW_COUNT = 4096


def drop_empty_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Return ``frame`` without the rows whose cells are all missing or whitespace."""
    return frame.drop(frame.index[rows]) if len(rows := find_empty_rows(frame)) else frame


def find_empty_rows(frame: pd.DataFrame) -> np.ndarray:
    """Return the indices of the rows whose cells are all missing or whitespace."""
    rows = np.arange(len(frame))
    # Each column reduces the number of candidate rows, and columns of numbers are the fastest to check.
    for index in np.argsort([dtype.kind == "O" for dtype in frame.dtypes], kind="stable"):
        cells = frame.iloc[:, index]
        is_empty = cells.isna().to_numpy()[rows]
        if cells.dtype.kind == "O" and not _has_arrow_lists(cells):
            is_empty |= np.array([isinstance(cell, str) and not cell.strip() for cell in cells.iloc[rows]], bool)
        if not len(rows := rows[is_empty]):
            break
    return rows


def _has_arrow_lists(cells: pd.Series) -> bool:
    return hasattr(getattr(cells.dtype, "pyarrow_dtype", None), "value_field")


def _stack_arrow_lists(cells: pd.Series) -> np.ndarray | None:
    """Return one row per cell, or None unless the cells are Arrow lists of numbers that all have the same shape."""
    if not _has_arrow_lists(cells):
        return None
    import pyarrow as pa
    import pyarrow.compute as pc

    values = pa.chunked_array(cells.array.__arrow_array__())
    while hasattr(values.type, "value_field"):
        if len(pc.unique(pc.list_value_length(values))) != 1:
            return None
        values = pc.list_flatten(values)
    numbers = (values.chunk(0) if values.num_chunks == 1 else values).to_numpy(zero_copy_only=False)  # One is a view.
    return numbers.reshape(len(cells), -1) if numbers.dtype.kind in "biuf" else None


def detect_decimal_mark(cells: Iterable[tuple[int, str]], separator: str) -> str | None:
    """Return the decimal mark of ``cells``, which are pairs of column index and text, or None if none shows it.

    Raise ``ValueError`` if a cell such as 1.234 stays ambiguous. A single other cell never resolves it, because that
    may be a typo. A point is a thousands separator only in a column that also has decimal commas.
    """
    votes: Counter[str] = Counter()
    commas_by_column: Counter[int] = Counter()
    ambiguous: dict[tuple[int, bool], str] = {}
    for column, cell in cells:
        if commas_by_column[column] > MAX_COMMA_VOTES or ("." not in cell and "," not in cell):
            continue
        point_value, comma_value = parse_number(cell, "."), parse_number(cell, ",")
        if (point_value is None) != (comma_value is None):
            votes["," if point_value is None else "."] += 1
            commas_by_column[column] += point_value is None
            if votes["."] >= MIN_DECIMAL_VOTES and votes["."] > votes[","]:
                return "."
        elif point_value != comma_value:
            ambiguous.setdefault((column, "." in cell), f"'{cell}' may be {point_value} or {comma_value}")
    mark = max(votes, key=votes.__getitem__, default=None)
    for (column, has_point), cause in ambiguous.items():
        if mark == ",":
            is_resolved = (commas_by_column[column] if has_point else votes[","]) >= MIN_DECIMAL_VOTES
        else:
            is_resolved = has_point and separator != ";"
        if not is_resolved:
            raise ValueError(f"{cause}. Specify the decimal mark with decimal='.' or decimal=','.")
    return mark


@dataclass
class Table:
    """A DataFrame with normalized column names, whose index has the row numbers of its source.

    If the table spans several files, each index label is ``(file_name, row_number)``.

    :param columns: Column names for each role.
    :param decimal: Decimal mark of the numbers that are stored as text.
    :param header: Column names as spelled in the source.
    :param is_decimal_assumed: Whether a point was read as the decimal mark although no cell confirms that.
    """

    frame: pd.DataFrame
    columns: dict[str, Tree]
    decimal: str | None
    header: Header
    is_decimal_assumed: bool = False

    @cached_property
    def _labels(self) -> dict[str, str]:
        return {normalize_column_name(cell): str(cell).strip() for cell in self.header}

    def get_label(self, name: str) -> str:
        """Return the normalized column ``name`` as the source spells it."""
        return self._labels.get(name, name)

    def make_cell_error(self, index: int | np.integer, name: str, cause: str) -> ValueError:
        label = self.frame.index[index]
        row = f"{label[1]} of {label[0]}" if isinstance(label, tuple) else label
        return ValueError(f"Row {row}, column '{self.get_label(name)}': {cause}")

    def get_cells(self, name: str) -> pd.Series:
        """Return the column ``name``, or raise ``ValueError`` if it has an empty cell."""
        if (is_empty := self.frame[name].isna().to_numpy()).any():
            cause = f"the cell is empty ({is_empty.sum()} in this column). Fill it in, or remove the row."
            raise self.make_cell_error(is_empty.argmax(), name, cause)
        return self.frame[name]

    def read_numbers(self, name: str) -> np.ndarray:
        """Return the column ``name`` with shape ``(row_count, width)``. Its cells may be lists."""
        cells = self.get_cells(name)
        if cells.dtype.kind in "biuf":
            values = cells.to_numpy(getattr(cells.dtype, "numpy_dtype", None))[:, None]
        elif (values := _stack_arrow_lists(cells)) is None:
            rows = self._iter_parsed_cells(cells, name)
            values = np.concatenate([np.array(batch) for batch in batched(rows, PARSED_ROW_COUNT, strict=False)])
        if not (is_finite := np.isfinite(values).all(axis=1)).all():
            first = is_finite.argmin()
            raise self.make_cell_error(first, name, f"{cells.iloc[first]} is not a finite number.")
        return values

    def _iter_parsed_cells(self, cells: pd.Series, name: str) -> Iterator[np.ndarray | list[float]]:
        width = len(self._parse_cell(cells.iloc[0], 0, name))
        for index, cell in enumerate(cells):
            if len(row := self._parse_cell(cell, index, name)) != width:
                raise self.make_cell_error(index, name, f"it has {len(row)} numbers, but the first row has {width}.")
            yield row

    def read_optional_numbers(self, name: str) -> np.ndarray:
        """Call :meth:`read_numbers`, but return NaN for the cells that are empty or contain a word such as N/A."""
        cells = self.frame[name]
        is_missing = cells.isna().to_numpy()
        if cells.dtype.kind == "O" and not _has_arrow_lists(cells):
            is_missing = is_missing | [isinstance(x, str) and x.strip().casefold() in MISSING_WORDS for x in cells]
        if not is_missing.any():
            return self.read_numbers(name)
        if is_missing.all():
            return np.full((len(cells), 1), np.nan, np.float32)
        present = replace(self, frame=cells[~is_missing].to_frame()).read_numbers(name)
        values = np.full((len(cells), present.shape[1]), np.nan, np.result_type(present, np.float32))
        values[~is_missing] = present
        return values

    def sample_text(self, name: str) -> list[str]:
        """Return evenly spaced cells of the column ``name`` as text. It is empty for a dtype that is not text."""
        cells = self.frame[name]
        if cells.dtype.kind != "O" or _has_arrow_lists(cells):
            return []
        sample = cells.iloc[get_sample(np.flatnonzero(cells.notna()))]
        return ["[]" if isinstance(cell, list | np.ndarray) else str(cell) for cell in sample]  # Lists print slowly.

    def has_categories(self, name: str) -> bool:
        """Return whether the column ``name`` contains words."""
        return is_text(self.sample_text(name))

    def read_categories(self, name: str) -> np.ndarray:
        """Return the column ``name`` as objects of shape ``(row_count, 1)``, with None for an empty cell."""
        try:
            codes, distinct = self.frame[name].factorize()
        except (TypeError, NotImplementedError) as error:
            raise self.make_cell_error(0, name, "a category must be one value, not a list.") from error
        values = list(map(as_value, distinct))
        numbers = [self._parse_category(value) for value in values]
        if numbers.count(None) == values.count(None):
            values = numbers
        return np.array([*values, None], object)[codes, None]

    def _parse_category(self, value: Value) -> Value:
        """Return the number that ``value`` spells, or None for other text, including codes such as 007."""
        if not isinstance(value, str):
            return value
        is_code = re.match(r"0\d|\d{19}", value) or value.casefold() in BOOLEAN_WORDS
        return None if is_code else as_value(parse_number(value.replace(self.decimal or ".", "."), None))

    def _parse_cell(self, cell: ArrayLike, index: int, name: str) -> np.ndarray | list[float]:
        cause = "is not a number. Correct it. An observation or action may be listed under 'categories'."
        if not isinstance(cell, str):
            if (values := np.ravel(cell)).dtype.kind in "biuf":
                return values
        elif cell.lstrip().startswith("["):  # This is a list as printed by Python or NumPy.
            with suppress(ValueError):
                return list(map(float, re.sub(r"[][]", " ", cell).split("," if "," in cell else None)))
        elif (number := parse_number(cell, self.decimal)) is not None:
            return [number]
        elif any(parse_number(cell, mark) is not None for mark in ".,"):
            cause = f"lacks the decimal mark '{self.decimal or '.'}'. Use one mark, and pass it as decimal=."
        raise self.make_cell_error(index, name, f"{cell!r} {cause}")

    def read_flags(self, name: str) -> np.ndarray:
        """Return the column ``name`` as a boolean mask. Raise ``ValueError`` for values other than 0 and 1."""
        return self.read_flag_columns(name).any(axis=1)

    def read_flag_columns(self, name: str) -> np.ndarray:
        """Return the column ``name``, whose cells may be lists, as booleans of shape ``(row_count, width)``."""
        values = self.read_numbers(name)
        if (invalid := np.flatnonzero(~np.isin(values, (0, 1)).all(axis=1))).size:
            raise self.make_cell_error(invalid[0], name, f"a flag must be 0 or 1, not {values[invalid[0]].squeeze()}.")
        return values > 0
