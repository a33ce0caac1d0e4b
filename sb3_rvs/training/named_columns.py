"""Conversion of pandas inputs to arrays by column name. This module does not import pandas."""

import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_rvs.common.text import MISSING_WORDS, normalize_column_name, parse_number
from sb3_rvs.common.trees import Tree
from sb3_rvs.data.columns import Layout, get_column_order


def is_pandas(value: object) -> bool:
    """Return whether ``value`` is a DataFrame or a Series."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def get_column_names(table: Any) -> list[str]:
    """Return the normalized labels of a DataFrame's columns or of a Series' index."""
    return [normalize_column_name(label) for label in table.axes[-1]]


def match_columns(value: Tree, layouts: Any, space: spaces.Space, indices: Sequence[int] | None = None) -> Tree:
    """Convert a DataFrame to a batch of ``space``, and a Series to one value. Other inputs are returned unchanged.

    :param layouts: The layout of the columns or, for a Dict space, one per key. None means that they have no names.
    :param indices: The subset of the layout's indices that ``space`` consists of. None means all.
    """
    if not layouts:
        return value
    if not isinstance(space, spaces.Dict):
        return _read_columns(value, layouts, space.shape or (), indices) if is_pandas(value) else value
    if is_pandas(value):
        value = dict.fromkeys(layouts.keys() & space.keys(), value)
    if not isinstance(value, Mapping):
        return value
    matched = {key: match_columns(value[key], layouts.get(key), space[key]) for key in space.keys() & value.keys()}
    return {**value, **matched}


def _read_columns(table: Any, layout: Layout, shape: tuple[int, ...], indices: Sequence[int] | None) -> np.ndarray:
    width = max(stop for _, stop in layout.values())
    selected = np.arange(width)[slice(None) if indices is None else list(indices)]
    spans = {name: layout[name] for name in get_column_order(layout) if np.isin(selected, range(*layout[name])).any()}
    cells, batch_shape = select_cells(table, list(spans), is_only_column=len(layout) == 1)
    rows = np.zeros((math.prod(batch_shape), width))
    for name, (start, stop) in spans.items():
        rows[:, start:stop] = parse_numbers(cells[name], name, stop - start)
        if np.isnan(rows[:, start:stop]).any():
            raise ValueError(
                f"The column '{name}' has an empty cell or NaN, but the model's data had none. Fill it in."
            )
    return rows[:, selected].reshape(*batch_shape, *shape)


def select_cells(table: Any, names: list[str], is_only_column: bool) -> tuple[dict[str, list], tuple[int, ...]]:
    """Return the cells of the columns ``names``, with None for missing ones, and the shape of the batch.

    :param table: A DataFrame, or a Series, which is one row.
    :param is_only_column: Whether the model has one column, so that a Series with its name is that column.
    """
    if table.ndim == 1 and is_only_column and normalize_column_name(table.name) == normalize_column_name(names[0]):
        table = table.to_frame()
    present = get_column_names(table)
    if not set(present) >= set(names):  # A zip of format 2 stores the name a_-1 as a_1.
        present = [name if name in names else name.replace("_-", "_") for name in present]
    if missing := [name for name in names if normalize_column_name(name) not in present]:
        raise ValueError(
            f"The {type(table).__name__} lacks the columns {missing}. Add them, or pass a NumPy array with the "
            f"columns in the order of training. The model reads {names}."
        )
    cells = {}
    for name in names:
        if present.count(normalized := normalize_column_name(name)) > 1:
            raise ValueError(f"More than one column is named '{name}', apart from case and spacing. Remove one.")
        index = present.index(normalized)
        column = table.iloc[:, index] if table.ndim == 2 else table.iloc[[index]]
        cells[name] = column.astype(object).where(column.notna(), None).tolist() if column.hasnans else column.tolist()
    return cells, table.shape[:-1]


def parse_numbers(cells: Sequence[object], name: str, width: int) -> np.ndarray:
    """Return ``cells`` with shape ``(row_count, width)``. Words such as yes and N/A are read as in a table."""

    def parse_cell(cell: object) -> object:
        if cell is None or (isinstance(cell, str) and cell.strip().casefold() in MISSING_WORDS):
            return np.full(width, np.nan)
        number = parse_number(cell, None) if isinstance(cell, str) else None
        return np.ravel(np.array(cell if number is None else number, dtype=np.float64))

    with suppress(TypeError, ValueError):
        return np.array(cells, dtype=np.float64).reshape(len(cells), width)
    try:
        return np.array(list(map(parse_cell, cells))).reshape(len(cells), width)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Each cell of column '{name}' must hold {width} number(s): {error}") from error
