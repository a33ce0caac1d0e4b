"""Parsing of delimited text files, such as CSV, which may be compressed."""

import csv
import importlib
import io
import json
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TextIO, cast

from sb3_rvs.common.text import REPLACEMENT_CHARACTER
from sb3_rvs.data.formats.tables.cells import Table, detect_decimal_mark, drop_empty_rows
from sb3_rvs.data.formats.tables.columns import (
    ENCODING_HINT,
    ReadOptions,
    flatten_names,
    has_column_indices,
    resolve_columns,
    select_columns,
)
from sb3_rvs.data.formats.tables.header import MAX_HEADER_SEARCH_ROWS, HeaderMatch, find_header

if TYPE_CHECKING:
    import pandas as pd
    from pandas.api.extensions import ExtensionArray

#: The module that opens a file with each compression suffix. It is imported on demand, as Python may lack it.
DECOMPRESSORS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "compression.zstd"}
SEPARATORS = ",;\t|"
# Without names to confirm a separator, a comma or a space is one only if no other is, as both occur within numbers.
HEADERLESS_SEPARATORS = "\t;|, "
# The parser needs about 8 times the memory of its result, so it reads this many cells at a time.
CHUNK_CELL_COUNT, MIN_CHUNK_ROW_COUNT = 1 << 17, 256


def list_zipped_tables(path: Path) -> list[str]:
    """Return the names of the CSV and TSV files in a zip archive, without hidden ones. It is empty for other files."""
    with suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(path) as archive:
        return [name for name in archive.namelist() if re.search(r"(^|/)[^./][^/]*\.[ct]sv$", name, re.IGNORECASE)]
    return []


@contextmanager
def _open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Open ``path``. The default encoding is UTF-8, or the one that a byte-order mark declares."""
    with ExitStack() as stack:
        if path.suffix.lower() == ".zip":
            if len(names := list_zipped_tables(path)) > 1:
                raise ValueError(f"It contains {len(names)} tables. Extract it, and pass the directory.")
            file = cast("io.BufferedReader", stack.enter_context(zipfile.ZipFile(path)).open(names[0]))
        else:
            module = importlib.import_module(DECOMPRESSORS.get(path.suffix.lower(), "io"))
            file = module.open(path, "rb")
            stack.enter_context(_convert_errors(getattr(module, "LZMAError", getattr(module, "ZstdError", ()))))
        codec = encoding or json.detect_encoding(stack.enter_context(file).peek(4))
        yield stack.enter_context(io.TextIOWrapper(file, codec, "strict" if encoding else "replace", newline=""))


@contextmanager
def _convert_errors(error_type: type[Exception] | tuple[()]) -> Iterator[None]:
    """Convert ``error_type`` to ``OSError``, which gzip and bz2 raise for a corrupted file."""
    try:
        yield
    except error_type as error:
        raise OSError(error) from error


def _iter_rows(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t")


def read_header(path: Path, options: ReadOptions) -> tuple[HeaderMatch, int]:
    """Return the header, whose key is the separator, and the largest number of cells in the rows that follow it."""
    with _open_text(path, options.encoding) as file:
        lines, candidates = list(islice(file, MAX_HEADER_SEARCH_ROWS)), {}
    for separator in HEADERLESS_SEPARATORS if has_column_indices(options.columns) else SEPARATORS:
        with suppress(csv.Error):
            candidates[separator] = list(_iter_rows(lines, separator))
    match = find_header(candidates, options.columns)
    return match, max(map(len, [match.header, *candidates[match.key][match.skipped_row_count :]]))


def read_delimited(path: Path, options: ReadOptions) -> Table:
    """Read the selected columns of a text file."""
    try:
        return _read_table(path, options)
    except csv.Error as error:
        raise ValueError(f"It is not a table, or a quotation mark is not closed ({error}).") from error
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"It is not {options.encoding} text ({error}). {ENCODING_HINT}") from error


def _read_table(path: Path, options: ReadOptions) -> Table:
    match, width = read_header(path, options)
    columns = resolve_columns(match.header, options.columns)
    indices = select_columns(match.header, columns, options)
    text_indices = {indices[name] for role in ("episode", "categories") for name in columns.get(role, ())}

    @contextmanager
    def open_steps() -> Iterator[TextIO]:
        with _open_text(path, options.encoding) as file:
            for _ in islice(_iter_rows(file, match.key), match.skipped_row_count):
                pass
            yield file

    def detect_decimal(roles: Iterable[str]) -> str | None:
        numeric = sorted({indices[name] for role in roles for name in flatten_names(columns[role])} - text_indices)
        with open_steps() as file:
            cells = ((i, row[i]) for row in _iter_rows(file, match.key) for i in numeric if i < len(row))
            return detect_decimal_mark(cells, match.key)

    def iter_chunks(text_indices: Collection[int]) -> Iterator[pd.DataFrame]:
        with open_steps() as file:
            yield from _iter_chunks(file, match, width, decimal, text_indices)

    # The time column is a fallback, because a time such as 10.30 need not be a decimal number.
    decimal = options.decimal or detect_decimal(columns.keys() - {"time"})
    if decimal is None and "time" in columns:
        decimal = detect_decimal(columns)
    frame, mixed_indices = _concatenate_chunks(iter_chunks(text_indices), indices)
    if mixed_indices:  # Some chunks have parsed text such as 007 as a number.
        frame, _ = _concatenate_chunks(iter_chunks(text_indices | mixed_indices), indices)
    is_assumed = decimal is None and any(frame[name].dtype.kind == "f" for name in flatten_names(columns))
    table = Table(frame, columns, decimal, match.header, is_assumed)
    if options.encoding is None:
        _check_decoded_text(table)
    return table


def _concatenate_chunks(chunks: Iterable[pd.DataFrame], indices: Mapping[str, int]) -> tuple[pd.DataFrame, set[int]]:
    """Return the columns at ``indices`` or, if some have text in only some chunks, no rows and the indices of those."""
    import pandas as pd

    parts: dict[int, list[ExtensionArray]] = {index: [] for index in indices.values()}
    kinds: dict[int, set[str]] = {index: set() for index in parts}
    row_numbers = []
    for chunk in chunks:
        row_numbers.append(chunk.index)
        for index, arrays in parts.items():
            arrays.append(chunk[index].array)
            kinds[index].add("f" if arrays[-1].dtype.kind in "iu" else arrays[-1].dtype.kind)
            # Merging at powers of 2 leaves released blocks that are large enough for the next columns to reuse.
            if len(row_numbers).bit_count() == 1 and len(kinds[index]) == 1:
                arrays[:] = [_concatenate_arrays(arrays)]
    if (mixed_indices := {index for index in kinds if len(kinds[index]) > 1}) or not row_numbers:
        return pd.DataFrame(columns=list(indices)), mixed_indices
    columns = {name: _concatenate_arrays(parts.pop(index)) for name, index in indices.items()}
    return pd.DataFrame(columns, row_numbers[0].append(row_numbers[1:]), copy=False), mixed_indices


def _concatenate_arrays(arrays: list[ExtensionArray]) -> ExtensionArray:
    """Concatenate ``arrays``, which have one dtype or are all numeric. ``pandas.concat`` is slow for small parts."""
    dtype = arrays[0].dtype if len({array.dtype for array in arrays}) == 1 else "Float64"
    converted = [array.astype(dtype, copy=False) for array in arrays]
    return converted[0]._concat_same_type(converted)


def _iter_chunks(
    file: TextIO, match: HeaderMatch, width: int, decimal: str | None, text_indices: Collection[int]
) -> Iterator[pd.DataFrame]:
    """Yield the rows that are not empty, with their numbers in the file as the index."""
    import pandas as pd

    separator, column_count = match.key, len(match.header)
    length_error = f"has more cells than the header or the first row. Quote cells that contain '{separator}'."
    row_pattern = rf"\n(?:[^\n{separator}]*[{separator}]){{{column_count - 1}}}"
    try:
        for chunk in pd.read_csv(
            file,
            sep=separator,
            decimal=decimal or ".",
            names=range(width + 1),  # An extra column detects overlong rows.
            dtype=dict.fromkeys(text_indices, "string"),
            dtype_backend="numpy_nullable",  # Otherwise, empty rows would convert integers to floats.
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
            skip_blank_lines=False,
            skipinitialspace=separator != "\t",
            chunksize=max(CHUNK_CELL_COUNT // width, MIN_CHUNK_ROW_COUNT),
        ):
            chunk.index += match.skipped_row_count + 1
            if (is_long := chunk.iloc[:, column_count:].notna().any(axis=1)).any():
                raise ValueError(f"Row {is_long.idxmax()} {length_error}")
            for index in [index for index, dtype in chunk.dtypes.items() if isinstance(dtype, pd.StringDtype)]:
                texts = chunk[index].drop_duplicates()
                if (spans_rows := texts.str.contains(row_pattern, na=False) & ~texts.str.startswith("[")).any():
                    raise ValueError(f"Row {spans_rows.idxmax()} has a quotation mark that encloses the rows below it.")
            if len(chunk := drop_empty_rows(chunk)):
                yield chunk
    except pd.errors.ParserError as error:
        if line := re.search(r"fields in line (\d+)", str(error)):
            raise ValueError(f"Row {int(line[1]) + match.skipped_row_count} {length_error}") from error
        raise


def _check_decoded_text(table: Table) -> None:
    """Raise ``ValueError`` if a column that has a role contains bytes that are not UTF-8."""
    for name in flatten_names(table.columns):
        if REPLACEMENT_CHARACTER in name:
            raise ValueError(f"The column name '{table.get_label(name)}' is not UTF-8. {ENCODING_HINT}")
        cells = table.frame[name]
        for text in cells.dropna().unique() if cells.dtype == "string" else ():
            if REPLACEMENT_CHARACTER in text:
                index = cells.isin([text]).argmax()
                raise table.make_cell_error(index, name, f"'{text}' is not UTF-8. {ENCODING_HINT}")
