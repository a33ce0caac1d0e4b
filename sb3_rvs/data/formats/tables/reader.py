"""Reader for tables with one row per step: CSV, Parquet and Excel files, directories of them, and pandas DataFrames."""

import re
from collections.abc import Collection
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import spaces

from sb3_rvs.common.action_masks import find_forbidden_rows, get_flag_count
from sb3_rvs.common.trees import Tree, concatenate, iter_leaves, take_rows
from sb3_rvs.data.columns.actions import make_action_space
from sb3_rvs.data.columns.observations import ObservationEncoding
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.demonstrations import Keys
from sb3_rvs.data.formats.arrays import SplitOn
from sb3_rvs.data.formats.tables.cells import Table
from sb3_rvs.data.formats.tables.columns import (
    ENVIRONMENT_COLUMN,
    ColumnSpec,
    ReadOptions,
    check_roles,
    flatten_names,
    has_row_episodes,
)
from sb3_rvs.data.formats.tables.files import is_data_frame, list_tables, open_table
from sb3_rvs.data.formats.tables.images import (
    IMAGE_ROLES,
    add_images,
    assign_image_columns,
    list_image_files,
    make_placeholders,
    read_image_paths,
)
from sb3_rvs.data.formats.tables.order import Log, order_rows
from sb3_rvs.data.formats.tables.vectors import encode_vectors, read_vector_cells
from sb3_rvs.data.steps import EPISODE_COLUMN_PATTERN, read_steps
from sb3_rvs.data.storage.frames import ImageSize
from sb3_rvs.data.validation import check_row_shapes, find_invalid_propensity, wrap_read_errors

if TYPE_CHECKING:
    import pandas as pd

_CELLS = "columns"
_FLAG_ROLES = ("terminals", "timeouts", "dones")
_BOUNDARY_ROLES = {"episode", *_FLAG_ROLES}
_SUMMARY_LABEL = re.compile(r"((grand|sub) ?)?(totals?|sum|mean|average):?", re.IGNORECASE)
#: The options of ``load_dataset`` that :func:`read_tables` accepts.
TABLE_OPTIONS = ("columns", "observation_keys", "decimal", "encoding", "sheet", "image_size", "split_on")


def read_tables(
    source: Path | pd.DataFrame,
    time_limit: int | None,
    columns: ColumnSpec | None = None,
    observation_keys: Keys = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    image_size: ImageSize | None = None,
    split_on: SplitOn = "auto",
) -> OfflineDataset:
    """Read ``source``, which is a file, a DataFrame or a directory whose files form one log."""
    check_roles(requested := columns or {})
    if observation_keys is not None:
        if "observations" in requested:
            raise ValueError("observation_keys and columns['observations'] both select observations. Pass only one.")
        requested = {"observations": observation_keys, **requested}
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}.")
    directory = source if isinstance(source, Path) and source.is_dir() else None
    options = ReadOptions(requested, decimal, encoding, sheet, image_size)
    shards = [source] if directory is None else list_tables(directory, options)
    arrays: dict[str, Tree] = {}
    tables: dict[str, Table] = {}

    def read_shard(shard: Path | pd.DataFrame, categorical: Collection[str] = ()) -> None:
        with nullcontext() if is_data_frame(shard) else wrap_read_errors(shard):
            table = open_table(shard, options, directory)
            if not len(table.frame):
                return
            assign_image_columns(table, options)
            if tables:
                table.columns = _match_columns(table.columns, *next(iter(tables.items())))
            name = "" if directory is None else str(shard.relative_to(directory))
            arrays[name] = _read_arrays(table, requested, {*categorical, *table.columns.get("categories", ())})
            arrays[name] |= read_image_paths(table, shard.parent if isinstance(shard, Path) else Path())
            first = next(iter(arrays.values()))
            check_row_shapes(arrays[name], first, "the first file")
            tables[name] = _keep_order_columns(table)

    for shard in shards:
        read_shard(shard)
    text_columns = {name: {n for n, x in part[_CELLS].items() if x.dtype.hasobject} for name, part in arrays.items()}
    categorical = set().union(*text_columns.values())
    for name, names in text_columns.items():
        if directory is not None and names != categorical:  # This file has only cells such as "7" or "none" there.
            read_shard(directory / name, categorical)
    with nullcontext() if is_data_frame(source) else wrap_read_errors(source):
        if not arrays:
            raise ValueError("The dataset is empty: there are no rows below the header.")
        ambiguous = [name for name, table in tables.items() if table.is_decimal_assumed]
        if ambiguous and any(table.decimal == "," for table in tables.values()):
            raise ValueError(f"Points in {ambiguous[0]} are ambiguous: other files have decimal commas. Pass decimal=.")
        steps = _concatenate_shards([arrays.pop(name) for name in tables])
        linked_files = list_image_files(steps, directory or source.parent) if isinstance(source, Path) else []
        dataset = _build_dataset(steps, tables, options, time_limit, split_on)
    dataset.linked_files = linked_files
    return dataset


def _concatenate_shards(parts: list[dict[str, Tree]]) -> dict[str, Tree]:
    """Concatenate ``parts``, and release each of their arrays once it is copied."""
    if len(parts) == 1:
        return parts[0]
    cells = {name: np.concatenate([part[_CELLS].pop(name) for part in parts]) for name in list(parts[0][_CELLS])}
    return concatenate(parts) | {_CELLS: cells}


def _build_dataset(
    steps: Tree, tables: dict[str, Table], options: ReadOptions, time_limit: int | None, split_on: SplitOn
) -> OfflineDataset:
    import pandas as pd

    table, requested = next(iter(tables.values())), options.columns
    if len(tables) > 1:
        table = replace(table, frame=pd.concat({name: part.frame for name, part in tables.items()}))
    _drop_unrelated_defaults(steps, table, requested)
    metadata, values = encode_vectors(steps, steps.pop(_CELLS), table, requested)
    if "observations" not in steps:
        steps |= make_placeholders(steps)
    cuts: np.ndarray | None
    if has_row_episodes(table.header, requested):
        cuts, gaps = np.ones(len(table.frame), dtype=bool), None
    else:
        cuts, gaps = _sort_steps(steps, table, [len(part.frame) for part in tables.values()], requested)
    paths = {role: steps.pop(role) for role in IMAGE_ROLES.values() if role in steps}
    dataset = read_steps(steps, time_limit, split_on, reuse_arrays=True, extra_ends=cuts, gaps=gaps)
    dataset.metadata |= metadata
    if (encoding := ObservationEncoding.from_metadata(metadata)) and not encoding.is_identity:
        dataset.observation_space = encoding.make_space(dataset.observations)
    if values is not None:
        dataset.action_space, dataset.action_type_inferred = make_action_space(values), False
    _check_decisions(steps, dataset.action_space, table)
    if paths:
        add_images(dataset, paths, table, options.image_size)
    return dataset


def _sort_steps(
    steps: Tree, table: Table, row_counts: list[int], requested: ColumnSpec
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Sort ``steps`` and ``table`` in place, and return ``extra_ends`` and ``gaps`` for :func:`read_steps`.

    :param row_counts: The number of rows of each file.
    """
    is_single_run = "episode" in requested and "episode" not in table.columns
    flags = [steps[role] for role in _FLAG_ROLES if role in steps]
    is_flagged = np.any([np.zeros(len(table.frame), dtype=bool), *flags], axis=0)
    file_indices = np.repeat(np.arange(len(row_counts), dtype=np.int32), row_counts)
    order, cuts, gaps = order_rows(Log(table, steps, file_indices, is_flagged, "time" in requested, is_single_run))
    has_cuts = "episode" in table.columns or cuts[:-1].any()
    if not (has_cuts or flags or is_single_run or "next_observations" in steps or len(row_counts) > 1):
        raise ValueError(
            "No column shows where episodes end. In columns=, pass the id column as 'episode', or the flag "
            "columns as 'terminals' and 'timeouts'. Pass 'episode': 'row' if each row is a separate decision, "
            "as in a contextual bandit, or 'episode': None for a single continuous run."
        )
    if is_single_run and not flags and not has_cuts:
        steps["terminals"] = np.zeros(len(order), dtype=bool)
    if (order[1:] < order[:-1]).any():
        table.frame = table.frame.iloc[order]
        for key in steps:
            steps[key] = take_rows(steps[key], order)
    return None if not has_cuts and (flags or is_single_run) else cuts, gaps


def _drop_unrelated_defaults(steps: Tree, table: Table, requested: ColumnSpec) -> None:
    """Remove columns that only have a role's default name, such as a padding mask or all actions' probabilities."""
    if "action_masks" in steps.keys() - requested.keys():
        actions = [steps[_CELLS][name] for name in table.columns["actions"]]
        if steps["action_masks"].shape[1] == 1 or any(x.dtype.kind == "f" and (x % 1).any() for x in actions):
            del steps["action_masks"]
    if "propensities" in steps.keys() - requested.keys() and steps["propensities"].shape[1] > 1:
        del steps["propensities"]


def _check_decisions(steps: Tree, space: spaces.Space, table: Table) -> None:
    """Raise the errors of ``OfflineDataset.check_decisions`` that concern a row, with the table's row number."""
    is_discrete = not isinstance(space, spaces.Box)
    if "propensities" in steps and (invalid := find_invalid_propensity(steps["propensities"].ravel(), is_discrete)):
        raise table.make_cell_error(invalid[0], table.columns["propensities"][0], invalid[1])
    has_flags = "action_masks" in steps and is_discrete and steps["action_masks"].shape[1] == get_flag_count(space)
    if has_flags and (rows := find_forbidden_rows(steps["action_masks"], steps["actions"], space)).size:
        cause = f"'action_masks' forbids this action ({len(rows)} such rows). A flag must be true for a valid action."
        raise table.make_cell_error(rows[0], table.columns["actions"][0], cause)


def _match_columns(columns: dict[str, Tree], first_name: str, first: Table) -> dict[str, Tree]:
    """Return the first file's columns, in its order, or raise ``ValueError`` if ``columns`` differs."""
    roles = (iter_leaves(part | {"categories": []}) for part in (columns, first.columns))
    actual, expected = ({(name, role) for role, names in part for name in names} for part in roles)
    if differences := actual ^ expected:
        name, role = min(differences)
        raise ValueError(
            f"Of this file and {first_name}, only one has the column '{name}' for '{role[1:]}'. Add it to every file, "
            "or list the common columns in columns=."
        )
    return first.columns


def _read_arrays(table: Table, requested: ColumnSpec, categorical: Collection[str]) -> dict[str, Tree]:
    """Return the arrays for :func:`read_steps` in the table's row order, with raw cells instead of the vectors."""
    columns = table.columns
    labels = [str(cell).strip() for cell in table.frame.iloc[-2:, 0]]
    if _SUMMARY_LABEL.fullmatch(labels[-1]) and labels[0] != labels[-1]:
        raise table.make_cell_error(-1, table.frame.columns[0], f"'{labels[-1]}' is a summary row. Remove it.")
    steps: dict[str, Tree] = {_CELLS: read_vector_cells(table, categorical)}
    # The dataset keeps these arrays, so they must not be views of the user's DataFrame.
    steps |= {x: table.read_numbers(*columns[x]).copy() for x in ("rewards", "propensities") if x in columns}
    steps |= {role: table.read_flags(*columns[role]) for role in _FLAG_ROLES if role in columns}
    if "action_masks" in columns:
        steps["action_masks"] = np.hstack([table.read_flag_columns(name) for name in columns["action_masks"]])
    if not requested.keys() & _BOUNDARY_ROLES:  # read_steps checks that these columns mark no other boundaries.
        for name in set(filter(EPISODE_COLUMN_PATTERN.search, table.frame.columns)) - set(flatten_names(columns)):
            values = np.zeros((len(table.frame), 1))
            with suppress(ValueError):
                values = table.read_numbers(name)
            steps[name.replace("/", "_")] = values
    return steps


def _keep_order_columns(table: Table) -> Table:
    """Return the table with only the columns that order its rows, and with the ids of merged cells filled in."""
    ids = table.columns.get("episode", [])
    names = {*ids, *table.columns.get("time", []), *filter(ENVIRONMENT_COLUMN.fullmatch, table.frame.columns)}
    frame = table.frame[list(names)]
    for name in ids:  # Merged cells have an id only in their first row.
        if (present_ids := frame[name].dropna()).is_unique and 1 < len(present_ids) <= 0.75 * len(frame):
            frame = frame.assign(**{name: frame[name].ffill()})
    return replace(table, frame=frame)
