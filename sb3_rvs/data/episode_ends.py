"""The rule that decides whether an episode was terminated or truncated.

A reader marks an end as unknown if its source does not record it. :func:`resolve_episode_ends` then applies the
time limit and ``episode_end``. A learner whose result depends on an end that is still unknown raises an error.
"""

import copy
from typing import Literal

import numpy as np

from sb3_rvs.common.trees import iter_leaves
from sb3_rvs.data.dataset import OfflineDataset

type EpisodeEnd = Literal["terminated", "truncated"]


def classify_done_flags(
    is_done: np.ndarray, lengths: np.ndarray, is_partial: np.ndarray, time_limit: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Interpret ``done`` flags, which some loggers also set at the time limit. All arrays have one row per episode.

    Only the longest episodes can have reached a time limit. If that limit is not known, a maximum length that
    several episodes share suggests one, unless an unflagged episode of that length shows that timeouts are not flagged.

    :return: The masks ``(is_terminated, is_unknown)``.
    """
    is_longest = lengths == lengths.max()
    is_at_limit = lengths == time_limit
    suggests_limit = lengths.max() > 1 and is_longest.sum() > 1 and is_done[is_longest].all()
    is_unknown = is_done & ~is_at_limit & (is_longest | is_partial) & (suggests_limit or is_at_limit.any())
    return is_done & ~is_at_limit, is_unknown


def resolve_episode_ends(dataset: OfflineDataset, episode_end: EpisodeEnd | None) -> OfflineDataset:
    """Return a dataset whose unknown ends are decided by its time limit and then by ``episode_end``.

    An episode as long as the time limit was truncated. If none is longer, a shorter one was terminated. A log of
    single steps without next observations is a contextual bandit's, whose episodes are terminated.
    """
    is_unknown, lengths = dataset.episode_end_unknown, dataset.episode_lengths
    if not is_unknown.any():
        return dataset
    is_last = np.arange(len(dataset)) == len(dataset) - 1
    is_truncated = is_unknown & (lengths == dataset.time_limit)
    is_terminated = np.zeros_like(is_unknown)
    if (
        episode_end != "truncated"
        and lengths.max() == 1
        and len(dataset) > 1
        and dataset.final_observation_missing.all()
    ):
        is_terminated, is_truncated = is_unknown, np.zeros_like(is_unknown)
    elif episode_end is not None:
        (is_terminated if episode_end == "terminated" else is_truncated)[is_unknown & ~is_truncated] = True
    elif lengths.max() == dataset.time_limit:
        is_terminated = is_unknown & ~is_truncated & ~dataset.episode_partial
        is_truncated |= is_unknown & is_last & dataset.episode_partial  # The log ends during this episode.

    is_resolved = is_terminated | is_truncated
    last_steps = dataset.episode_ends[is_resolved] - 1
    resolved = copy.copy(dataset)
    resolved.terminations, resolved.truncations = dataset.terminations.copy(), dataset.truncations.copy()
    resolved.terminations[last_steps] = is_terminated[is_resolved]
    resolved.truncations[last_steps] = is_truncated[is_resolved]
    resolved.episode_end_unknown = is_unknown & ~is_resolved
    resolved.episode_partial = dataset.episode_partial & ~(is_terminated & is_last)
    return resolved


def resolve_fixed_length_ends(dataset: OfflineDataset) -> OfflineDataset:
    """Resolve the unknown ends if only the longest episodes have one, and otherwise return ``dataset`` itself.

    A fixed length ended these episodes, and no action did. Unless an observation reveals the last step, a policy
    cannot act on the end either, so they are truncated. Episodes of one step are terminated.
    """
    lengths, is_whole = dataset.episode_lengths, ~dataset.episode_partial
    is_open = dataset.episode_end_unknown & is_whole
    is_shared = is_open.sum() > 1 or (is_open.any() and is_whole.sum() == 1)
    if not is_shared or (lengths[is_open] < lengths.max()).any():
        return dataset
    if lengths.max() == 1:
        return resolve_episode_ends(dataset, "terminated")
    return dataset if _reveals_last_step(dataset, is_open) else resolve_episode_ends(dataset, "truncated")


def _reveals_last_step(dataset: OfflineDataset, is_selected: np.ndarray) -> bool:
    """Return whether an observation column, such as a clock, tells the selected episodes' last steps from the rest."""
    rows = np.arange(dataset.n_transitions) + dataset.step_episodes
    is_last = np.zeros(dataset.n_transitions, dtype=bool)
    is_last[dataset.episode_ends[is_selected] - 1] = True
    for _, array in iter_leaves(dataset.observations):
        for column in array.reshape(len(array), -1).T if array.ndim < 4 else ():  # Images are skipped.
            last, others = column[rows[is_last]], column[rows[~is_last]]
            if last.min() > others.max() or last.max() < others.min():
                return True
            # A measurement's values need not recur, so only a value that the episodes share is evidence.
            if len(last) > 1 and (last == last[0]).all() and last[0] not in others:
                return True
    return False
