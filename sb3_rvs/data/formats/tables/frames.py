"""Conversion of DataFrames, Parquet files and workbooks to tables."""

import datetime
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_rvs.common.extras import import_optional
from sb3_rvs.data.formats.tables.cells import Table, drop_empty_rows, find_empty_rows
from sb3_rvs.data.formats.tables.columns import Header, ReadOptions, flatten_names, resolve_columns, select_columns
from sb3_rvs.data.formats.tables.header import MAX_HEADER_SEARCH_ROWS, find_header, has_columns

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa
    import pyarrow.parquet as pq

# A Parquet column is decoded in about this many batches, unless they would have fewer scalars than the minimum.
BATCH_COUNT, MIN_BATCH_ROW_COUNT = 32, 512


def read_data_frame(frame: pd.DataFrame, options: ReadOptions) -> Table:
    """Convert ``frame`` without copying it. Named index levels, such as the episode and the step, become columns."""
    return _make_table(*_list_columns(frame), options, range(len(frame)))


def _list_columns(frame: pd.DataFrame) -> tuple[list[object], list[pd.Series | pd.Index]]:
    levels = [name for name in frame.index.names if name and name not in frame]
    return [*levels, *frame], [*map(frame.index.get_level_values, levels), *(cells for _, cells in frame.items())]


def _make_table(
    header: Header, cells: list[pd.Series | pd.Index], options: ReadOptions, rows: range | pd.Index
) -> Table:
    import pandas as pd

    columns = resolve_columns(header, options.columns)
    arrays = {name: cells[index].array for name, index in select_columns(header, columns, options).items()}
    frame = pd.DataFrame(arrays, index=rows, copy=False)
    if len(indices := find_empty_rows(frame)):  # A row with a value in any other column is a step that lacks data.
        candidates = pd.DataFrame({index: column.array[indices] for index, column in enumerate(cells)})
        frame = frame.drop(frame.index[indices[find_empty_rows(candidates)]])
    for name in columns.get("episode", ()):
        if isinstance(frame[name].dtype, pd.ArrowDtype):  # Arrow cannot compare lists.
            frame[name] = frame[name].map(str, na_action="ignore")
    if "categories" not in options.columns:
        columns["categories"] = [n for n in flatten_names(columns["observations"]) if frame[n].dtype == "category"]
    return Table(frame, columns, options.decimal, header)


def read_parquet(path: Path, options: ReadOptions, partitions: Mapping[str, str], read_all: bool = False) -> Table:
    """Read the selected columns of a Parquet file. Lists stay in Arrow's format, without one object per cell.

    :param partitions: The value of each column that the file's path defines.
    :param read_all: Also read the other columns, which show whether a row without selected values is empty.
    """
    import pandas as pd

    parquet = import_optional("pyarrow.parquet", "tables", "Reading Parquet")
    import pyarrow as pa

    def keep_lists(data_type: pa.DataType) -> pd.ArrowDtype | None:
        return pd.ArrowDtype(data_type) if hasattr(data_type, "value_field") else None

    with parquet.ParquetFile(path, buffer_size=1 << 14, pre_buffer=False) as file:
        schema = file.schema_arrow
        levels = (schema.pandas_metadata or {}).get("index_columns", [])  # A RangeIndex is a dict, and has no column.
        stored = [*(x["name"] if isinstance(x, dict) else x for x in levels), *schema.names, *partitions]
        header = [name for name in dict.fromkeys(stored) if name and not str(name).startswith("__index_level_")]
        selected = select_columns(header, resolve_columns(header, options.columns), options)
        header = header if read_all else [header[index] for index in selected.values()]
        fields = [schema.field(name) for name in map(str, header) if schema.get_field_index(name) >= 0]
        arrays = {field.name: _read_column(file, field.name, hasattr(field.type, "value_field")) for field in fields}
    table = pa.table(arrays, metadata=schema.metadata)
    frame = table.to_pandas(pa.system_memory_pool(), types_mapper=keep_lists, split_blocks=True, use_threads=False)
    cells = {name: pd.Series(value, frame.index, object) for name, value in partitions.items()}
    cells |= {str(name): values for name, values in zip(*_list_columns(frame), strict=True)}
    result = _make_table(header, [cells[str(name)] for name in header], options, range(len(frame)))
    return result if read_all or len(result.frame) == len(frame) else read_parquet(path, options, partitions, True)


def _read_column(file: pq.ParquetFile, name: str, has_lists: bool) -> pa.Array:
    """Return a column as one array, which NumPy can view. Decoding all columns at once would need buffers for each."""
    import pyarrow as pa

    pool = pa.system_memory_pool()  # Arrow's default pool keeps released memory, where NumPy cannot reuse it.
    row_count = max(file.metadata.num_rows // BATCH_COUNT, 1 if has_lists else MIN_BATCH_ROW_COUNT)
    batches = file.iter_batches(row_count, columns=[name], use_threads=False)
    return pa.concat_arrays([pa.concat_arrays([batch[name]], pool) for batch in batches] or [pa.nulls(0)], pool)


def read_workbook(path: Path, options: ReadOptions) -> Table:
    """Read the sheet ``options.sheet`` or, if that is None, the only sheet that has the requested columns."""
    import pandas as pd

    calamine = import_optional("python_calamine", "tables", "Reading a workbook")
    try:
        with calamine.CalamineWorkbook.from_path(path) as workbook:
            names = [x.name for x in workbook.sheets_metadata if x.typ == calamine.SheetTypeEnum.WorkSheet]
            if options.sheet not in (None, *names):
                raise ValueError(f"It has no sheet {options.sheet!r}. Pass one of {names} as sheet=.")
            names = names if options.sheet is None else [options.sheet]
            sheets = {name: workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names}
    except calamine.CalamineError as error:
        raise ValueError(f"It is truncated, protected by a password, or not a workbook ({error}).") from error
    heads = {
        name: [[str(_convert_cell(cell)) for cell in row] for row in sheet.to_python(False, MAX_HEADER_SEARCH_ROWS)]
        for name, sheet in sheets.items()
    }
    matches = [find_header({name: rows}, options.columns) for name, rows in heads.items() if rows]
    if len(names := [match.key for match in matches if has_columns(match.header, options.columns)]) > 1:
        raise ValueError(
            f"The sheets {names} all have the columns of a log. Choose one with sheet=, or save each as a file of one "
            "directory to read them all."
        )
    name, header, start = find_header(heads, options.columns)
    frame = pd.DataFrame(sheets[name].to_python(skip_empty_area=False, preserve_errors=True), dtype=object)
    frame = drop_empty_rows(frame.iloc[start:])
    # map infers the dtypes. Empty rows would have converted integers to floats.
    frame = frame.map(lambda cell: None if cell == "" else _convert_cell(cell))
    table = _make_table(header, [cells for _, cells in frame.items()], options, frame.index + 1)
    for column in flatten_names(table.columns):
        for index, cell in enumerate(table.frame[column]) if table.frame[column].dtype == object else ():
            if isinstance(cell, calamine.CellError):
                raise table.make_cell_error(index, column, f"it has the error {cell.value}. Correct its formula.")
    return table


def _convert_cell(cell: object) -> object:
    """Return a sheet's cell as a CSV export gives it: a whole number as an integer, and a date or a time as text.

    So is the error #N/A, which marks a missing value. Other errors are returned unchanged.
    """
    if getattr(cell, "value", None) == "#N/A":
        return "#N/A"
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return int(cell)
    return str(cell) if isinstance(cell, datetime.date | datetime.time) else cell
