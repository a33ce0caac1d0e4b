"""Statistics of a log that decide which learner suits it. They take about a second, and train no network."""

from typing import NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_rvs.common.spaces import get_bounds, get_discrete_ranges
from sb3_rvs.common.trees import iter_leaves
from sb3_rvs.data.dataset import OfflineDataset

SAMPLE_COUNT, RANDOM_FEATURE_COUNT = 8192, 256
# The nearest neighbors of this many steps are searched among this many.
QUERY_COUNT, CANDIDATE_COUNT = 512, 32_768
# Actions that the previous action predicts to within this spread are smooth, as those of a demonstrator are.
SMOOTH_SPREAD = 0.3
# Larger observation arrays, such as images, are left out of the regressions, and define no segments in a report.
MAX_ARRAY_SIZE = 512
# Each category is represented by a random vector of this size, because its code has no order.
EMBEDDING_SIZE = 16
# Rewards are sparse if at least this fraction of them have one value.
SPARSE_FRACTION = 0.9
# A smooth function counts as this many parameters per continuous input, for at most this many inputs.
PARAMETERS_PER_INPUT, MAX_INPUTS = 16, 64


class Diagnosis(NamedTuple):
    """What the logged steps leave unexplained. A statistic that the data cannot provide is 0.

    :param action_spread: The standard deviation of the actions at similar observations, as a fraction of that of
        uniformly random actions. A fixed relation between the dimensions, such as a constant sum, makes it 0.
    :param reward_noise: The fraction of the variance of dense rewards that the observation, the action and the previous
        reward do not explain.
    :param transition_noise: The same for the next observation's median column.
    :param context_effect: The fraction of the variance of the returns' ranks that the first observation explains.
    """

    action_spread: float
    reward_noise: float
    transition_noise: float
    context_effect: float


def count_parameters(dataset: OfflineDataset) -> int:
    """Return the effective number of parameters of a function of the observation. Each category is one."""
    count = 0
    for _, space in iter_leaves(dataset.observation_space):
        size = spaces.flatdim(space)
        count += PARAMETERS_PER_INPUT * min(size, MAX_INPUTS) if isinstance(space, spaces.Box) else size
    return count


def diagnose_dataset(dataset: OfflineDataset) -> Diagnosis:
    """Return the statistics of a fixed sample of the steps of a ``dataset`` with Box actions."""
    count = min(CANDIDATE_COUNT, dataset.n_transitions)
    steps = np.random.default_rng(0).choice(dataset.n_transitions, count, replace=False)
    noise = _estimate_noise(dataset, steps[:SAMPLE_COUNT])
    return Diagnosis(_estimate_action_spread(dataset, steps), *noise, _estimate_context_effect(dataset))


def _estimate_action_spread(dataset: OfflineDataset, steps: np.ndarray) -> float:
    """Return the lower of two estimates that both err upward: by regression, and by nearest neighbors."""
    observations, actions = _standardize(_get_vectors(dataset, steps)), _get_flat_actions(dataset, steps)
    low, high = get_bounds(dataset.action_space)
    ranges = np.where(np.isfinite(high - low), high - low, np.ptp(actions, axis=0))
    actions = actions[:, ranges > 0] * (np.sqrt(12) / ranges[ranges > 0])  # uniform actions now have variance 1

    def regress_actions(*inputs: np.ndarray) -> np.ndarray:
        errors = _compute_errors(actions[:SAMPLE_COUNT], *(rows[:SAMPLE_COUNT] for rows in inputs))
        return errors * actions.std(axis=0)

    previous = _get_previous(dataset, dataset.actions, steps)
    spread = _get_median(regress_actions(observations, previous).std(axis=0))
    if spread < SMOOTH_SPREAD or not observations.size:
        return spread
    errors = regress_actions(observations)
    narrowest = np.linalg.svd(errors, compute_uv=False)[-1] / np.sqrt(len(errors))
    points = th.from_numpy(observations).float()
    is_adjacent = np.abs(steps[:QUERY_COUNT, None] - steps) < min(dataset.horizon, len(steps) // 2)
    distances = th.cdist(points[:QUERY_COUNT], points).masked_fill_(th.from_numpy(is_adjacent), th.inf)
    differences = actions[:QUERY_COUNT] - actions[distances.argmin(dim=1).numpy()]
    return min(float(narrowest), _get_median(np.sqrt(np.mean(differences**2, axis=0) / 2)))


def _estimate_noise(dataset: OfflineDataset, steps: np.ndarray) -> tuple[float, float]:
    inputs = np.hstack([_get_vectors(dataset, steps), _get_flat_actions(dataset, steps)])
    rewards = dataset.rewards[steps].astype(np.float64)
    reward_noise = _compute_unexplained(rewards[:, None], inputs, _get_previous(dataset, dataset.rewards, steps)).item()
    is_sparse = np.mean(rewards == np.median(rewards)) >= SPARSE_FRACTION and dataset.episode_lengths.max() > 1
    has_next = steps + 1 < dataset.episode_ends[dataset.step_episodes[steps]]
    transition_noise = _compute_unexplained(_get_vectors(dataset, steps[has_next] + 1), inputs[has_next])
    return 0.0 if is_sparse else reward_noise, _get_median(transition_noise)


def _estimate_context_effect(dataset: OfflineDataset) -> float:
    """Return the larger fraction among all episodes and among the better half, which failed episodes cannot hide."""
    episodes = slice(None, None, 1 + len(dataset) // SAMPLE_COUNT)
    returns, contexts = dataset.episode_returns[episodes], _get_vectors(dataset, dataset.episode_starts[episodes])
    ranks = np.searchsorted(np.sort(returns), returns)[:, None]
    subsets = [mask for mask in (returns >= limit for limit in np.quantile(returns, [0, 0.5])) if np.ptp(ranks[mask])]
    unexplained = [_compute_unexplained(ranks[mask], contexts[mask]).item() for mask in subsets if contexts.size]
    return 1 - min(unexplained, default=1.0)


def _get_flat_actions(dataset: OfflineDataset, steps: np.ndarray) -> np.ndarray:
    return dataset.actions[steps].reshape(len(steps), -1).astype(np.float64)


def _get_previous(dataset: OfflineDataset, values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return a flag for whether each step has a predecessor in its episode, and that step's ``values`` or zeros."""
    has_previous = steps > dataset.episode_starts[dataset.step_episodes[steps]]
    return has_previous[:, None] * np.column_stack([has_previous, values[steps - 1].reshape(len(steps), -1)])


def _get_median(values: np.ndarray) -> float:
    return float(np.median(values)) if values.size else 0.0


def _get_vectors(dataset: OfflineDataset, steps: np.ndarray) -> np.ndarray:
    rows, parts = steps + dataset.step_episodes[steps], [np.empty((len(steps), 0))]
    leaves = dict(iter_leaves(dataset.observation_space))
    for name, array in iter_leaves(dataset.observations):
        if array[0].size > MAX_ARRAY_SIZE:
            continue
        values = array[rows].reshape(-1, array[0].size)
        if not isinstance(leaves[name], spaces.Discrete | spaces.MultiDiscrete):
            parts.append(values)
            continue
        rng = np.random.default_rng(0)
        for codes, start, count in zip(values.T, *get_discrete_ranges(leaves[name]), strict=True):
            parts.append(rng.normal(size=(count, min(count, EMBEDDING_SIZE)))[codes - start])
    return np.hstack(parts)


def _standardize(values: np.ndarray) -> np.ndarray:
    centered = values - values.mean(axis=0, dtype=np.float64)
    stds = centered.std(axis=0)
    return centered / np.where(stds > 0, stds, 1)


def _compute_unexplained(targets: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
    """Return the fraction of each column's variance that :func:`_compute_errors` leaves."""
    return np.minimum(np.mean(_compute_errors(targets, *inputs) ** 2, axis=0), 1)


def _compute_errors(targets: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
    """Return the errors of a ridge regression on random features, in standard deviations of ``targets``.

    They are leave-one-out errors, so that a small log does not seem predictable.
    """
    if len(targets) < 2:
        return np.zeros((1, targets.shape[1]))
    rng, values, targets = np.random.default_rng(0), _standardize(np.hstack(inputs)), _standardize(targets)
    count = min(RANDOM_FEATURE_COUNT, len(values) // 8)
    weights = rng.normal(0, values.shape[1] ** -0.5, (values.shape[1], count))
    features = np.hstack([values, _standardize(np.maximum(values @ weights + rng.normal(0, 0.7, count), 0))])
    solved = np.linalg.solve(features.T @ features + np.eye(features.shape[1]), features.T)
    leverages = np.einsum("ij,ji->i", features, solved) + 1 / len(targets)  # the second term is the intercept's
    return (targets - features @ (solved @ targets)) / (1 - leverages[:, None])
