"""Discovery of table files, and the choice of a parser for each."""

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_rvs.common.extras import import_optional
from sb3_rvs.data.formats.tables.cells import Table
from sb3_rvs.data.formats.tables.columns import ReadOptions, get_natural_sort_key
from sb3_rvs.data.formats.tables.delimited import DECOMPRESSORS, list_zipped_tables, read_delimited, read_header
from sb3_rvs.data.formats.tables.frames import read_data_frame, read_parquet, read_workbook
from sb3_rvs.data.formats.tables.header import has_columns

if TYPE_CHECKING:
    import pandas as pd

TEXT_SUFFIXES, PARQUET_SUFFIXES = (".csv", ".tsv", ".txt"), (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
SUFFIXES = TEXT_SUFFIXES + PARQUET_SUFFIXES + WORKBOOK_SUFFIXES
# Files that contain no steps and are ignored in a directory of tables.
_AUXILIARY_FILE = re.compile(
    r"(readme|licen[cs]e|notice|changelog|thumbs\.db|_).*|.*(meta|info|config|param|stats|schema).*\.json"
    r"|.*\.(txt|md|rst|pdf|docx?|html|png|jpe?g|bmp|webp|tiff?|svg|gif|mp4|ya?ml|toml|ini|cfg|py|ipynb|sh|crc|md5|sha256)",
    re.IGNORECASE,
)


def is_data_frame(source: object) -> bool:
    return "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame)


def is_table_file(path: Path) -> bool:
    if (suffix := path.suffix.lower()) == ".zip":
        return bool(list_zipped_tables(path))
    is_compressed = suffix in DECOMPRESSORS and Path(path.stem).suffix.lower() in TEXT_SUFFIXES
    return (is_compressed or suffix in SUFFIXES) and path.is_file()


def is_table_directory(path: Path) -> bool:
    is_minari = (path / "metadata.json").exists()  # Minari stores its own Parquet files in subdirectories.
    return any(is_table_file(file) and (file.parent == path or not is_minari) for file in list_files(path))


def list_files(directory: Path) -> list[Path]:
    """Return the files in and below ``directory`` sorted by path, without hidden and lock files."""
    paths = {file.relative_to(directory).as_posix(): file for file in directory.rglob("*") if file.is_file()}
    names = [name for name in paths if not re.search(r"(^|/)(\.|~\$)", name)]
    return [paths[name] for name in sorted(names, key=get_natural_sort_key)]


def list_tables(directory: Path, options: ReadOptions) -> list[Path]:
    """Return the table files in ``directory``, or raise ``ValueError`` if another file may contain steps."""
    files = list_files(directory)
    if unreadable := [file for file in files if not (is_table_file(file) or _AUXILIARY_FILE.fullmatch(file.name))]:
        raise ValueError(
            f"Cannot read {unreadable[0]}, which may contain part of the log ({len(unreadable)} such files). "
            f"Convert it to one of {', '.join(SUFFIXES)}, or move it out of the directory."
        )
    tables = [file for file in files if is_table_file(file)]
    tables = [file for file in tables if file.suffix.lower() != ".txt" or _has_header(file, options)] or tables
    stems: dict[Path, Path] = {}
    for file in tables:
        if (other := stems.setdefault(_remove_format_suffixes(file), file)) != file:
            raise ValueError(f"{file} and {other.name} may contain the same rows. Move one out of the directory.")
    return tables


def _remove_format_suffixes(path: Path) -> Path:
    while path.suffix.lower() in (*SUFFIXES, *DECOMPRESSORS, ".zip"):
        path = path.with_suffix("")
    return path


def _has_header(path: Path, options: ReadOptions) -> bool:
    try:
        return has_columns(read_header(path, options)[0].header, options.columns)
    except UnicodeError:
        return True  # It may contain steps, so open_table reports the encoding.
    except ValueError, LookupError:
        return False


def open_table(source: Path | pd.DataFrame, options: ReadOptions, directory: Path | None) -> Table:
    """Read ``source`` and drop its empty rows. Parquet partitions below ``directory`` become columns."""
    import_optional("pandas", "tables", "Reading a table")
    if not isinstance(source, Path):
        return read_data_frame(source, options)
    if source.suffix.lower() in WORKBOOK_SUFFIXES:
        return read_workbook(source, options)
    if source.suffix.lower() in PARQUET_SUFFIXES:
        parents = () if directory is None else source.relative_to(directory).parts[:-1]
        return read_parquet(source, options, dict(name.split("=", 1) for name in parents if "=" in name))
    return read_delimited(source, options)
