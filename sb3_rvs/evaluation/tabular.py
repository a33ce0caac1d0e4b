"""Exact fitted Q evaluation for logs in which each observation and action recurs."""

from dataclasses import replace

import numpy as np
from gymnasium import spaces

from sb3_rvs.common.trees import Tree, iter_leaves, take_rows
from sb3_rvs.evaluation.logged_returns import LoggedReturns, ValueFit, compute_standard_error

# A log is tabular if it has this many steps per distinct observation, and at most this many such observations.
MIN_STEPS_PER_STATE, MAX_STATES = 20, 4096
# The candidates for the weight of a state's mean in each of its Q values, in steps. The first is practically none.
PRIOR_COUNTS = (1e-6, *2.0 ** np.arange(-3, 11))
# Without any prior, a pair whose only logged step returns to its state would trap the policy.
WEAK_PRIOR = 0.5
MAX_STATE_VALUES = 1024


def _number_rows(values: Tree) -> np.ndarray:
    """Return an id for each row, from 0, that is the same for equal rows."""
    ids = np.zeros(1, np.int64)
    for _, array in iter_leaves(values):
        for column in array.reshape(len(array), -1).T:
            ids = np.unique(ids * len(array) + np.unique(column, return_inverse=True)[1], return_inverse=True)[1]
    return ids


def find_states(log: LoggedReturns) -> np.ndarray | None:
    """Return a state id for each row of the observations, or None if the log is not tabular."""
    data = log.data
    if isinstance(data.action_space, spaces.Box):
        return None
    if sum(array[0].size for _, array in iter_leaves(data.observations)) > MAX_STATE_VALUES:
        return None
    limit = min(MAX_STATES, data.n_transitions / MIN_STEPS_PER_STATE)
    if _number_rows(take_rows(data.observations, log.rows[: 2 * MAX_STATES])).max() >= limit:  # a fast first check
        return None
    states = _number_rows(data.observations)
    return states if len(np.unique(states[log.rows])) <= limit else None


class TabularModel:
    """The empirical transitions between ``states``, and how often the policy takes each action in each state.

    :param policy_actions: The policy's action at each row of the observations.
    """

    def __init__(self, log: LoggedReturns, states: np.ndarray, policy_actions: np.ndarray) -> None:
        data, self.log, self.state_count = log.data, log, int(states.max()) + 1
        self.states, self.first_states = states[log.rows], states[log.first_rows]
        self.next_states, self.discounts = states[log.find_next_rows()], log.gamma * ~log.terminations
        actions = np.concatenate([data.actions, policy_actions[log.rows]])
        self.pairs, policy_pairs = np.split(_number_rows({"state": np.tile(self.states, 2), "action": actions}), 2)
        self.pair_count = max(self.pairs.max(), policy_pairs.max()) + 1
        self.pair_states = np.zeros(self.pair_count, np.int64)
        self.pair_states[self.pairs], self.pair_states[policy_pairs] = self.states, self.states
        self.state_counts, self.pair_counts = self._sum_by_state(None), self._sum_by_pair(None)
        policy_counts = np.bincount(policy_pairs, minlength=self.pair_count)
        self.probabilities = policy_counts / self.state_counts[self.pair_states]
        # Propensities that vary within a state show that the operators used more than the observation.
        inverses = np.ones(data.n_transitions) if data.propensities is None else 1 / data.propensities
        self.step_weights = inverses * self.pair_counts[self.pairs] / self._sum_by_pair(inverses)[self.pairs]
        self._impute_next_states()
        self.prior_count, self.advantage_std = self._fit_prior()

    def _impute_next_states(self) -> None:
        """Give each step whose next observation is missing that of a random step with the same state and action."""
        data, is_missing = self.log.data, np.zeros(len(self.pairs), dtype=bool)
        is_missing[data.episode_ends[data.final_observation_missing] - 1] = True
        donors = np.flatnonzero(~is_missing & ~self.log.terminations)
        counts = np.bincount(self.pairs[donors], minlength=self.pair_count)
        steps = np.flatnonzero(is_missing & (counts[self.pairs] > 0))
        offsets = np.random.default_rng(0).integers(counts[self.pairs[steps]])
        donors = donors[np.argsort(self.pairs[donors], kind="stable")]
        self.next_states[steps] = self.next_states[donors[(counts.cumsum() - counts)[self.pairs[steps]] + offsets]]

    def _sum_by_state(self, step_values: np.ndarray | None) -> np.ndarray:
        return np.bincount(self.states, step_values, self.state_count)

    def _sum_by_pair(self, step_values: np.ndarray | None) -> np.ndarray:
        return np.bincount(self.pairs, step_values, self.pair_count)

    def _pool_pairs(self, pair_values: np.ndarray) -> np.ndarray:
        return np.bincount(self.pair_states, pair_values, self.state_count)

    def _get_coefficients(self, prior_count: float) -> np.ndarray:
        """Return the weight of each step's target in the value of its state."""
        shares = self.probabilities / (self.pair_counts + prior_count)
        prior_weights = self._pool_pairs(shares * prior_count)[self.states] / self.state_counts[self.states]
        return shares[self.pairs] * self.step_weights + prior_weights

    def _solve(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Return each state's value and discounted number of visits, and the weight of the unfinished episodes."""
        edges, indices = np.unique(self.states * self.state_count + self.next_states, return_inverse=True)
        sources, targets = np.divmod(edges, self.state_count)
        weights = np.bincount(indices, coefficients * self.discounts)
        rewards = self._sum_by_state(coefficients * self.log.data.rewards)
        mass = np.bincount(self.first_states, minlength=self.state_count) / len(self.first_states)
        values, visits = np.zeros((2, self.state_count))
        for _ in range(self.log.step_count):
            values = rewards + np.bincount(sources, weights * values[targets], self.state_count)
            visits, mass = visits + mass, np.bincount(targets, weights * mass[sources], self.state_count)
        return values, visits, float(mass.sum())

    def _compute_targets(self, values: np.ndarray) -> np.ndarray:
        return self.log.data.rewards + self.discounts * values[self.next_states]

    def _fit_prior(self) -> tuple[float, float]:
        """Return the prior count with the lowest leave-one-out error, and the spread of advantages that it implies."""
        values = self._solve(1 / self.state_counts[self.states])[0]  # of the logged behavior
        targets = self._compute_targets(values)
        sums, counts = self._sum_by_state(targets)[self.states] - targets, self.state_counts[self.states] - 1
        means = sums / counts.clip(1)
        sums, counts = self._sum_by_pair(targets)[self.pairs] - targets, self.pair_counts[self.pairs] - 1
        errors = [np.square((sums + prior * means) / (counts + prior) - targets).mean() for prior in PRIOR_COUNTS]
        prior_count = PRIOR_COUNTS[np.argmin(errors)]
        return prior_count, float(np.std(targets - values[self.states]) / np.sqrt(1 + prior_count))

    def _estimate_variances(self, targets: np.ndarray) -> np.ndarray:
        """Return the variance of each pair's targets. That of its state counts as one more sample."""
        means = self._sum_by_pair(targets) / self.pair_counts.clip(1)
        squares, degrees = self._sum_by_pair(np.square(targets - means[self.pairs])), (self.pair_counts - 1).clip(0)
        pooled = squares.sum() / max(degrees.sum(), 1)
        state_variances = (self._pool_pairs(squares) + pooled) / (self._pool_pairs(degrees) + 1)
        return (squares + state_variances[self.pair_states]) / (degrees + 1)

    def _fit_with_prior(self, prior_count: float) -> ValueFit:
        values, visits, remaining_weight = self._solve(coefficients := self._get_coefficients(prior_count))
        variances = self._estimate_variances(self._compute_targets(values))
        pair_visits, first_values = visits[self.pair_states] * self.probabilities, values[self.first_states]
        variance = np.square(visits[self.states] * coefficients) @ variances[self.pairs]
        totals = self.pair_counts + prior_count
        variance += np.square(pair_visits) * variances @ (prior_count / totals / totals.clip(1))  # the prior's own
        error = np.hypot(np.sqrt(variance), compute_standard_error(first_values / len(first_values)))
        # The prior's part of a Q value may be off by twice the spread of the actions' true advantages.
        bias = 2 * self.advantage_std * float(pair_visits @ (prior_count / totals))
        unknown_visits = float(pair_visits[self.pair_counts == 0].sum() + visits[self.state_counts == 0].sum())
        return ValueFit(
            "tabular fitted Q evaluation",
            float(first_values.mean()),
            float(error),
            (-bias, bias),
            coverage=1 - unknown_visits / float(visits.sum()),
            problem=self.log.describe_unfinished(remaining_weight),
        )

    def fit_value(self) -> ValueFit:
        """Return the value under a weak prior and, as ``shrunk``, under the one that fits the data best."""
        shrunk = replace(self._fit_with_prior(self.prior_count), bias_range=(0.0, 0.0))
        return replace(self._fit_with_prior(min(self.prior_count, WEAK_PRIOR)), shrunk=shrunk)
