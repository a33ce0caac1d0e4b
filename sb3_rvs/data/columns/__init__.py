"""Column layouts, which locate the named keys in a concatenated observation or action vector."""

from collections.abc import Mapping

import numpy as np
from gymnasium import spaces

from sb3_rvs.common.trees import Tree

COLUMNS_KEY, ACTION_COLUMNS_KEY = "observation_columns", "action_columns"
#: The metadata key for the layout of each entry of a Dict observation.
COLUMN_GROUPS_KEY = "observation_column_groups"
#: The metadata keys for an ``ObservationEncoding``, and for the logged value of each action code.
ENCODING_KEY, ACTION_VALUES_KEY = "observation_encoding", "action_values"
#: The metadata key for each column's ``label`` in its table, and whether it ``is_integer`` there.
SOURCE_COLUMNS_KEY = "source_columns"
#: The key of a model's table metadata for the values of each categorical column that it was trained on.
TRAINED_CATEGORIES_KEY = "trained_categories"

type Metadata = Mapping[str, Tree]
#: The ``[start, stop]`` column indices of each key.
type Layout = Mapping[str, list[int]]


def make_layout(widths: Mapping[str, int]) -> Layout:
    """Return the layout of keys that have these ``widths`` and are concatenated in this order."""
    stops = np.cumsum(list(widths.values())).tolist()
    return {key: [stop - widths[key], stop] for key, stop in zip(widths, stops, strict=True)}


def split_columns(rows: np.ndarray, layout: Layout, space: spaces.Dict) -> Tree:
    """Split concatenated observations into the entries of a Dict space with the same keys.

    Keys such as ``agent/qpos`` fill a nested space, or are concatenated in sorted order into a flat ``agent`` entry.
    """
    groups: dict[str, dict[str, list[int]]] = {}
    for path, span in layout.items():
        key, _, subpath = (path, "", "") if path in space.spaces else path.partition("/")
        groups.setdefault(key, {})[subpath] = span
    if groups.keys() != space.spaces.keys():
        raise ValueError(
            f"'observations' does not match its space: the data has the keys {list(layout)}, the space has "
            f"{list(space.spaces)}. Choose the space's keys with observation_keys or, in a table, with a dict of them."
        )
    entries = {}
    for key, subspace in space.items():
        if isinstance(subspace, spaces.Dict):
            entries[key] = split_columns(rows, groups[key], subspace)
        else:
            values = np.hstack([rows[:, slice(*span)] for _, span in sorted(groups[key].items())])
            can_reshape = subspace.shape and np.prod(subspace.shape) == values.shape[1]
            entries[key] = values.reshape(-1, *(subspace.shape or ())) if can_reshape else values
    return entries


def get_column_order(layout: Layout) -> list[str]:
    """Return the keys of ``layout`` in the order of their columns."""
    return sorted(layout, key=layout.__getitem__)


def check_action_order(layout: Layout | None, expected_layout: Layout | None) -> None:
    """Raise ``ValueError`` if the two layouts have the same action columns in a different order."""
    if layout and expected_layout and layout.keys() == expected_layout.keys() and layout != expected_layout:
        order = get_column_order(expected_layout)
        raise ValueError(f"The earlier actions have another order. Choose it with columns={{'actions': {order}}}.")
