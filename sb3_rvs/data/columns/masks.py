"""The record of which columns of a table hold the action masks, by which ``predict`` finds them again."""

from collections.abc import Sequence
from itertools import islice
from typing import TypedDict

import numpy as np

from sb3_rvs.data.columns import ACTION_VALUES_KEY
from sb3_rvs.data.columns.actions import ActionValues, convert_masks, list_space_values, match_mask_names
from sb3_rvs.data.columns.conversion import Encoded

#: The metadata key for :class:`MaskColumns`.
MASK_COLUMNS_KEY = "mask_columns"


class MaskColumns(TypedDict):
    """The normalized ``names`` of the columns, and the action ``values`` of their flags, in the same order.

    ``values`` is None if the flags are in the order of the action space.
    """

    names: list[str]
    values: ActionValues | None


def describe_mask_columns(names: Sequence[str], values: ActionValues | None) -> MaskColumns:
    """Return the record for the columns ``names`` of a dataset whose actions have these ``values``."""
    if values is not None and len(names) == sum(map(len, values)):
        remaining = iter(names)
        spelled = [match_mask_names(list(islice(remaining, len(part))), part) or [] for part in values]
        values = spelled if all(spelled) else values
    return {"names": list(names), "values": values}


def covers_valid_actions(columns: MaskColumns, data: Encoded) -> bool:
    """Return whether ``columns`` has a flag for each action that ``data`` allows, which a join may have added."""
    if (values := columns["values"]) is None or (masks := data.action_masks) is None:
        return True
    new_values = data.metadata.get(ACTION_VALUES_KEY) or list_space_values(data.action_space)
    if len(values) != len(new_values):
        return False
    has_flag = convert_masks(np.ones(sum(map(len, values)), dtype=bool), values, new_values)
    return not masks[:, ~has_flag].any()
