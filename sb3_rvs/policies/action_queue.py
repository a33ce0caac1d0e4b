"""The action queue in the ``state`` of a chunk policy between two calls of ``predict``."""

from collections.abc import Callable

import numpy as np

from sb3_rvs.common.trees import Tree, iter_leaves, take_rows
from sb3_rvs.common.types import State

# The number of arrays in a state before those of the observation history.
QUEUE_ARRAY_COUNT = 2


def pop_next_action(
    plan: Callable[[Tree], np.ndarray],
    frames: Tree,
    starts: np.ndarray,
    state: State | None,
    n_action_steps: int,
    stall_tolerance: float,
) -> tuple[np.ndarray, State]:
    """Return the next action of each environment's chunk, and the next state. ``state`` itself is not changed.

    :param plan: Returns chunks for the frames of those environments that need a new one.
    """
    if state is None:
        chunks, positions = plan(frames), np.zeros(len(starts), dtype=np.int64)
    else:
        chunks, positions = state[:QUEUE_ARRAY_COUNT]
        is_finished = starts | (positions >= chunks.shape[1])
        if (indices := np.flatnonzero(is_finished | (positions % n_action_steps == 0))).size:
            new = plan(take_rows(frames, indices))
            if stall_tolerance:
                is_taken = is_finished[indices] | ~_is_repeated(new, chunks[indices], stall_tolerance)
                indices, new = indices[is_taken], new[is_taken]
            chunks, positions = chunks.copy(), positions.copy()
            chunks[indices], positions[indices] = new, 0
    history = (rows for _, rows in iter_leaves(frames))
    return chunks[np.arange(len(starts)), positions], (chunks, positions + 1, *history)


def _is_repeated(new: np.ndarray, old: np.ndarray, tolerance: float) -> np.ndarray:
    """Return whether each new chunk differs from the old one by less than ``tolerance`` times its movement."""
    difference, extent = (np.abs(x).reshape(len(x), -1).sum(axis=1) for x in (new - old, old - old[:, :1]))
    return difference < tolerance * extent
