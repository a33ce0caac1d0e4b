"""Action masks in MaskablePPO's layout: one flag per value of each action dimension, concatenated."""

import numpy as np
from gymnasium import spaces

from sb3_rvs.common.spaces import get_discrete_ranges


def get_flag_indices(actions: np.ndarray, space: spaces.Space) -> np.ndarray:
    """Return the index of each action's flag in its mask, with shape ``(row_count, dimension_count)``."""
    starts, counts = get_discrete_ranges(space)
    return actions.reshape(len(actions), -1).astype(np.int64) - starts + counts.cumsum() - counts


def get_flag_count(space: spaces.Space) -> int:
    """Return the length of one mask of the discrete ``space``."""
    return int(get_discrete_ranges(space)[1].sum())


def widen_to_masks(space: spaces.Space, flag_count: int) -> spaces.Space:
    """Extend an inferred Discrete ``space`` to ``flag_count`` actions from 0, if the log lacks some of them."""
    if isinstance(space, spaces.Discrete) and space.start >= 0 and space.start + space.n <= flag_count:
        return spaces.Discrete(flag_count)
    return space


def find_forbidden_rows(masks: np.ndarray, actions: np.ndarray, space: spaces.Space) -> np.ndarray:
    """Return the indices of the rows whose mask forbids their action."""
    return np.flatnonzero(~np.take_along_axis(masks, get_flag_indices(actions, space), axis=1).all(axis=1))


def check_action_masks(masks: np.ndarray, actions: np.ndarray, space: spaces.Space) -> None:
    """Raise ``ValueError`` unless each row of ``masks`` has the flags of ``space`` and allows its logged action."""
    if isinstance(space, spaces.Box):
        raise ValueError(f"'action_masks' needs discrete actions, not {space}. Pass discrete=True, or omit the masks.")
    if masks.shape[1] != get_flag_count(space):
        raise ValueError(
            f"'action_masks' has {masks.shape[1]} flags per row, but {space} needs {get_flag_count(space)}: one for "
            "each value of each action dimension. If the log lacks some actions, pass action_space= to load_dataset."
        )
    if (rows := find_forbidden_rows(masks, actions, space)).size:
        raise ValueError(
            f"'action_masks' forbids the logged action {actions[rows[0]]} at row {rows[0]} ({len(rows)} such rows). "
            "A flag must be true if its action is valid at that row's observation."
        )
