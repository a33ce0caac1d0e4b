"""Conversion of a table's observation, action and mask columns to arrays, and the metadata that inverts it."""

from collections.abc import Collection, Mapping

import numpy as np

from sb3_rvs.common.trees import Tree, iter_leaves, tree_map
from sb3_rvs.data import columns as keys
from sb3_rvs.data.columns import actions
from sb3_rvs.data.columns.masks import MASK_COLUMNS_KEY, describe_mask_columns
from sb3_rvs.data.columns.observations import Cells, ObservationEncoding
from sb3_rvs.data.columns.values import Value, format_values, has_text, list_values
from sb3_rvs.data.formats.arrays import SHORT_EPISODE_LENGTH
from sb3_rvs.data.formats.tables.categories import are_boolean_words, is_id_column, list_categories
from sb3_rvs.data.formats.tables.cells import Table
from sb3_rvs.data.formats.tables.columns import ColumnSpec, flatten_names

_GOAL_KEYS = ("achieved_goal", "desired_goal")


def read_vector_cells(table: Table, categorical: Collection[str]) -> dict[str, np.ndarray]:
    """Return the raw cells of the observation and action columns. Categories have the dtype ``object``.

    :param categorical: The columns to read as categories even if they contain only numbers.
    """
    cells: dict[str, np.ndarray] = {}
    for names in _pair_encodable_columns(table.columns).values():
        is_categorical = any(name in categorical or table.has_categories(name) for name in names)
        read = table.read_categories if is_categorical else table.read_optional_numbers
        cells |= {name: read(name) for name in names}
    is_boolean = all(are_boolean_words(table.frame[name]) for name in table.columns["actions"])
    for name in table.columns["actions"]:
        is_categorical = is_boolean or name in categorical or table.has_categories(name)
        cells[name] = table.read_categories(name) if is_categorical else table.read_numbers(name)
        if is_categorical and None in (values := cells[name].ravel().tolist()):
            raise table.make_cell_error(values.index(None), name, "the cell is empty. Fill it in, or remove the row.")
    names = [n for role in ("observations", "next_observations") for n in flatten_names(table.columns.get(role, []))]
    return cells | {name: table.read_numbers(name) for name in names if name not in cells}


def _pair_encodable_columns(columns: Mapping[str, Tree]) -> dict[str, list[str]]:
    """Map each observation column that may have categories or missing cells to itself and its next-step column.

    Goals are compared as vectors, so their columns are excluded. So are all columns of a nested dict.
    """
    roles = [role for role in ("observations", "next_observations") if role in columns]
    groups, *next_groups = (dict(iter_leaves(columns[role])) for role in roles)
    sizes = [{path: len(names) for path, names in part.items()} for part in (groups, *next_groups)]
    if sizes[0] != sizes[-1] or any(path.count("/") > 1 for path in groups):
        return {}
    goal_names = {name for key in _GOAL_KEYS for name in groups.get(f"/{key}", ())}
    rows = (row for path in groups for row in zip(*(part[path] for part in (groups, *next_groups)), strict=True))
    return {row[0]: list(row) for row in rows if row[0] not in goal_names}


def encode_vectors(
    steps: dict[str, Tree], cells: dict[str, np.ndarray], table: Table, requested: ColumnSpec
) -> tuple[dict[str, Tree], actions.ActionValues | None]:
    """Add the observations and actions to ``steps``. Return the metadata, and the values of discrete actions.

    Columns are removed from ``cells`` once they are copied, which limits the peak memory.
    """
    observations, metadata = _encode_observations(cells, table, requested)
    logged, masks, values = _find_action_values(cells, steps.get("action_masks"), table)
    if values is not None and actions.are_consecutive(values):
        logged = logged.astype(np.int64)
    elif values is not None:
        logged, metadata[keys.ACTION_VALUES_KEY] = actions.encode_actions(logged, values), values
    steps |= observations | {"actions": logged} | ({} if masks is None else {"action_masks": masks})
    if masks is not None:
        metadata[MASK_COLUMNS_KEY] = describe_mask_columns(table.columns["action_masks"], values)
    return metadata, values


def _encode_observations(
    cells: dict[str, np.ndarray], table: Table, requested: ColumnSpec
) -> tuple[dict[str, Tree], dict[str, Tree]]:
    """Return the arrays ``observations`` and, if present, ``next_observations``, and the dataset's metadata."""
    columns = table.columns
    key = keys.COLUMNS_KEY if isinstance(columns["observations"], list) else keys.COLUMN_GROUPS_KEY
    layouts = {key: columns["observations"], keys.ACTION_COLUMNS_KEY: columns["actions"]}
    metadata = tree_map(lambda names: keys.make_layout({name: cells[name].shape[1] for name in names}), layouts)
    metadata[keys.SOURCE_COLUMNS_KEY] = {
        name: {"label": table.get_label(name), "is_integer": cells[name].dtype.kind in "iu"}
        for name in flatten_names(layouts)
    }
    roles = [role for role in ("observations", "next_observations") if columns.get(role)]  # They may all be images.
    if encoding := ObservationEncoding.from_metadata(metadata):
        encoding = _fit_encoding(encoding, cells, table, may_infer_ids="categories" not in requested)
    if encoding is not None and encoding.is_identity:
        encoding = None
    steps: dict[str, Tree] = {}
    for role in roles:
        if encoding is None:
            steps[role] = tree_map(lambda names: _concatenate_columns([cells[x] for x in names]), columns[role])
        else:
            pairs = tree_map(lambda own, other: list(zip(own, other, strict=True)), columns[roles[0]], columns[role])
            steps[role] = encoding.encode({own: cells[x] for _, part in iter_leaves(pairs) for own, x in part})
        remaining = flatten_names({other: columns[other] for other in (*roles, "actions") if other not in steps})
        for name in cells.keys() - remaining:
            del cells[name]
    return steps, metadata if encoding is None else encoding.update_metadata(metadata)


def _concatenate_columns(columns: list[np.ndarray]) -> np.ndarray:
    """Like ``np.hstack``, but with spare rows, into which ``read_steps`` inserts final observations without a copy."""
    row_count, width = len(columns[0]), sum(column.shape[1] for column in columns)
    dtype = np.result_type(*{column.dtype for column in columns})
    rows = np.empty((row_count + row_count // SHORT_EPISODE_LENGTH + 1, width), dtype)
    return np.concatenate(columns, axis=1, out=rows[:row_count])


def _fit_encoding(
    identity: ObservationEncoding, cells: Cells, table: Table, may_infer_ids: bool
) -> ObservationEncoding:
    """Add the categories and the fill values of the observation columns and their next-step columns."""
    categories, encodable = {}, {}
    names, declared = identity.widths, set(table.columns.get("categories", ()))
    for name, (_, *next_names) in _pair_encodable_columns(table.columns).items():
        label, values = table.get_label(name), cells[name]
        if values.dtype.hasobject:
            categories[name] = list_categories(values, label, name in declared)
        elif may_infer_ids and is_id_column(values, label, names):
            categories[name] = []
        if next_names and cells[next_names[0]].shape != values.shape:
            continue  # read_steps reports it.
        parts = [cells[part] for part in (name, *next_names)]
        if name in categories or any(np.isnan(part).any() for part in parts):
            encodable[name] = np.concatenate(parts)
    return identity.extend(encodable, categories)


def _find_action_values(
    cells: Cells, masks: np.ndarray | None, table: Table
) -> tuple[np.ndarray, np.ndarray | None, actions.ActionValues | None]:
    """Return the logged actions, their masks in the order of their values, and those values.

    The values are None if the actions are numbers for which the space's usual rule applies.
    """
    names, declared = table.columns["actions"], table.columns.get("categories", ())
    logged = np.hstack([cells[name] for name in names])
    if logged.dtype.hasobject and are_boolean_words(logged.flat):
        # The words are kept if their codes are their truth values: one spelling of false, and then one of true.
        truth_values = actions.replace_boolean_words(words := actions.list_logged_values(logged))
        if any(part != [0, 1] for part in truth_values) and not set(names) & set(declared):
            logged = actions.decode_actions(actions.encode_actions(logged, words), truth_values)
    else:
        for name in (name for name in names if cells[name].dtype.hasobject):
            list_categories(cells[name], table.get_label(name), name in declared)
    if masks is None and not logged.dtype.hasobject:
        return logged, None, None
    for name in names:
        if masks is None and cells[name].dtype.kind == "f":
            raise ValueError(
                f"The action column '{table.get_label(name)}' has real numbers, but another one has categories. "
                "Actions are all continuous or all discrete. If it has few values, list it under 'categories'."
            )
    values = actions.list_logged_values(logged)
    if masks is None:
        return logged, None, values
    mask_names = table.columns["action_masks"]
    ends = np.cumsum(list(map(len, values)))
    if len(mask_names) == masks.shape[1] and (len(values) == 1 or ends[-1] == len(mask_names)):
        groups = [part.tolist() for part in np.split(np.array(mask_names), ends[:-1])]
        spelled = [actions.match_mask_names(*pair) or [] for pair in zip(groups, values, strict=True)]
        if all(spelled):
            ordered: list[list[Value]] = [part if has_text(part) else list_values(part) for part in spelled]
            return logged, actions.convert_masks(masks, spelled, ordered), ordered
        if text := next(filter(has_text, values), None):
            raise ValueError(
                f"The mask columns {mask_names} do not name the actions {format_values(text)}. Name one column after "
                f"each action, as in 'allowed_{text[0]}'."
            )
    if ends[-1] != masks.shape[1] and logged.dtype.hasobject:
        raise ValueError(f"'action_masks' has {masks.shape[1]} flags per row, but the log has {ends[-1]} actions.")
    return logged, masks, values if ends[-1] == masks.shape[1] else None
