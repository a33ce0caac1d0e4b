"""The quantity that off-policy evaluation estimates, and its value for the logged behavior."""

from dataclasses import dataclass

import numpy as np

from sb3_rvs.buffers.successors import find_final_rows
from sb3_rvs.common.checks import check_range
from sb3_rvs.data.dataset import OfflineDataset

# A return ends where the discount falls below this.
MIN_DISCOUNT = 1e-3
# With gamma=1 and no time limit, a policy's episodes must end within this multiple of the longest logged one.
MAX_LENGTH_FACTOR = 4


@dataclass(frozen=True)
class ValueFit:
    """An estimator's result.

    :param standard_error: The sampling error of ``value``.
    :param bias_range: The lowest and the highest correction that the error of the fit may require.
    :param shrunk: The result after empirical Bayes shrinkage of the action effects, if the estimator can overfit them.
    :param coverage: The covered fraction of the steps that the policy itself would visit, if the estimator knows it.
    :param problem: Why the result is not reliable, if the estimator found a reason.
    """

    method: str
    value: float
    standard_error: float
    bias_range: tuple[float, float] = (0.0, 0.0)
    shrunk: ValueFit | None = None
    coverage: float | None = None
    problem: str | None = None


def find_horizon(data: OfflineDataset) -> int | None:
    """Return the number of steps after which an episode is stopped, or None if episodes run until they terminate."""
    lengths = data.episode_lengths
    is_longest = lengths == lengths.max()
    if is_longest.all() or not data.episode_terminated[is_longest].all():
        return min(data.horizon, int(lengths.max()))
    return data.time_limit


def compute_standard_error(episode_terms: np.ndarray) -> float:
    """Return the standard error of the sum of independent ``episode_terms``."""
    return float(episode_terms.std(ddof=1) * np.sqrt(len(episode_terms))) if len(episode_terms) > 1 else np.inf


class LoggedReturns:
    """Indexes the steps of ``data`` for estimates of the discounted return over ``horizon`` steps."""

    def __init__(self, data: OfflineDataset, gamma: float) -> None:
        self.data, self.gamma, self.horizon = data, check_range(gamma, "gamma", 0, 1), find_horizon(data)
        limit = self.horizon or (np.inf if gamma < 1 else MAX_LENGTH_FACTOR * data.horizon)
        discount_limit = np.log(MIN_DISCOUNT) / np.log(max(gamma, 1e-9)) if gamma < 1 else np.inf
        #: The number of steps that contribute to a return.
        self.step_count = int(min(limit, np.ceil(discount_limit)))
        if self.step_count > 1:
            data.require_known_ends("Off-policy evaluation")
        steps = np.arange(data.n_transitions)
        #: For each step, its index in its episode, and its row of ``data.observations``.
        self.times, self.rows = steps - data.episode_starts[data.step_episodes], steps + data.step_episodes
        self.first_rows = self.rows[data.episode_starts]
        # If every episode ends at the horizon, that is a time limit, which the observations need not show.
        is_time_limit = (data.episode_lengths == self.horizon).all() & (self.times + 1 == self.horizon)
        self.terminations = data.terminations & ~is_time_limit
        # An episode that the log cuts short drops out of the later means, as in the Kaplan-Meier estimator.
        self._counts = np.bincount(self.times)
        self._survival = 1 - np.bincount(self.times, self.terminations) / self._counts
        weights = np.cumprod(np.append(1, gamma * self._survival[:-1])) / self._counts
        weights[self.step_count :] = 0
        #: The weights of the steps in the behavior's value.
        self.weights = weights[self.times]

    def find_next_rows(self) -> np.ndarray:
        """Return the row of each step's next observation, or of a substitute if the log lacks it."""
        data, next_rows = self.data, self.rows + 1
        has_successor = ~self.terminations
        needs_successor = data.final_observation_missing & has_successor[data.episode_ends - 1]
        has_successor[data.episode_ends - 1] = False
        next_rows[data.episode_ends - 1] = find_final_rows(data, needs_successor, has_successor)
        return next_rows

    def fit_behavior(self, rewards: np.ndarray | None = None) -> ValueFit:
        """Return the mean discounted sum of ``rewards``, by default the logged ones, over the episodes."""
        rewards = self.data.rewards if rewards is None else rewards
        means, values = np.bincount(self.times, rewards) / self._counts, np.zeros(len(self._counts) + 1)
        for time in reversed(range(min(self.step_count, len(means)))):
            values[time] = means[time] + self.gamma * self._survival[time] * values[time + 1]
        errors = rewards + self.gamma * ~self.terminations * values[self.times + 1] - values[self.times]
        standard_error = compute_standard_error(self.sum_by_episode(self.weights * errors))
        return ValueFit("logged returns", float(values[0]), standard_error)

    def sum_by_episode(self, step_values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(step_values, self.data.episode_starts)

    def describe_unfinished(self, remaining_weight: float) -> str | None:
        """Return a problem if ``remaining_weight``, the discounted probability of exceeding ``step_count``, matters."""
        if self.horizon is not None or remaining_weight < 10 * MIN_DISCOUNT:
            return None
        return "The policy's episodes may never terminate. Pass a gamma below 1, or time_limit= to load_dataset."

    def get_return_scale(self) -> float:
        """Return a unit for errors: the spread of the returns or, if larger, that of the rewards over an episode."""
        rewards = self.data.rewards.astype(np.float64)
        returns = self.sum_by_episode(rewards * self.gamma**self.times * (self.weights > 0))
        return float(max(returns.std(), rewards.std() * self.weights.sum()))
