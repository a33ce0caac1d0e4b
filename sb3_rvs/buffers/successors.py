"""Substitutes for the final observations that a log of truncated episodes lacks."""

import numpy as np
import torch as th

from sb3_rvs.common.trees import iter_leaves
from sb3_rvs.data.dataset import OfflineDataset

# Neighbors are searched among this many steps, for this many episodes at a time.
CANDIDATE_COUNT, CHUNK_SIZE = 4096, 1024
# With more values per step, as with images, the nearest step is almost always the episode's previous one.
MAX_SEARCH_DIM = 512


def find_final_rows(dataset: OfflineDataset, needs_successor: np.ndarray, has_successor: np.ndarray) -> np.ndarray:
    """Return, for each episode, the row of ``dataset.observations`` that its last step bootstraps from.

    That is its own final row or, under ``needs_successor``, the row after the nearest step in standardized
    observation and action. Dropping these steps instead would lose rewards that occur only there.

    :param needs_successor: Mask of the episodes whose final observation is missing and needed.
    :param has_successor: Mask of the steps whose next observation is the following row.
    """
    final_rows = dataset.episode_ends + np.arange(len(dataset))
    arrays = [array for _, array in iter_leaves(dataset.observations)]
    if not (needs_successor.any() and has_successor.any()) or sum(array[0].size for array in arrays) > MAX_SEARCH_DIM:
        return final_rows

    def get_points(steps: np.ndarray) -> th.Tensor:
        parts = [*(array[steps + dataset.step_episodes[steps]] for array in arrays), dataset.actions[steps]]
        return th.from_numpy(np.hstack([part.reshape(len(steps), -1) for part in parts], dtype=np.float64))

    candidates = np.flatnonzero(has_successor)
    if len(candidates) > CANDIDATE_COUNT:
        candidates = np.random.default_rng(0).choice(candidates, CANDIDATE_COUNT)
    points = get_points(candidates)
    mean, std = points.mean(dim=0), points.std(dim=0, correction=0)
    scale = th.where(std > 0, 1 / std, 0)
    points = ((points - mean) * scale).float()
    episodes = np.flatnonzero(needs_successor)
    for chunk in np.array_split(episodes, -(-len(episodes) // CHUNK_SIZE)):
        steps = dataset.episode_ends[chunk] - 1
        queries, previous = (((get_points(x) - mean) * scale).float() for x in (steps, np.maximum(steps - 1, 0)))
        distances, nearest = th.cdist(queries, points).min(dim=1)
        # The previous step's successor is the last observation, which the final row already repeats.
        is_nearer = (distances < (queries - previous).norm(dim=1)).numpy() | (dataset.episode_lengths[chunk] == 1)
        neighbors = candidates[nearest.numpy()[is_nearer]]
        final_rows[chunk[is_nearer]] = neighbors + dataset.step_episodes[neighbors] + 1
    return final_rows
