"""Whether a dataset contains steps that resemble a given observation and action."""

from functools import cached_property

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_rvs.common.action_masks import get_flag_indices
from sb3_rvs.common.trees import Tree
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.evaluation.behavior_model import BehaviorModel
from sb3_rvs.evaluation.vectors import Vectorizer

# A policy is covered if this fraction of its steps is.
MIN_COVERAGE = 0.8
# Neighbors are searched among this many logged steps, and a policy's coverage is measured on this many.
REFERENCE_COUNT, QUERY_COUNT = 8192, 1024
# The number of neighbors for continuous actions. For discrete ones: its minimum, and its multiple of the action count.
CONTINUOUS_NEIGHBORS, DISCRETE_NEIGHBORS, NEIGHBORS_PER_ACTION = 128, 256, 8
# An observation is near up to this multiple of this quantile of the logged ones' distances, and an action up to the
# quantile itself. Each limit is at least MIN_DISTANCE, in standard deviations.
OBSERVATION_FACTOR, OBSERVATION_QUANTILE, ACTION_QUANTILE, MIN_DISTANCE = 1.5, 0.99, 0.95, 0.5
CHUNK_ROWS = 128


def sample_steps(data: OfflineDataset, count: int, seed: int = 0) -> np.ndarray:
    """Return the sorted indices of ``count`` random steps, or of all steps if there are fewer."""
    return np.sort(np.random.default_rng(seed).choice(data.n_transitions, min(count, data.n_transitions), False))


def describe_low_coverage(coverage: float) -> str:
    """Return the reason why a policy that is covered at the fraction ``coverage`` of its steps has no estimate."""
    return (
        f"The data does not cover the policy: only {coverage:.0%} of its steps resemble logged ones, and an estimate "
        f"needs {MIN_COVERAGE:.0%}. Log more varied actions, or keep the policy closer to the logged ones."
    )


def find_allowed_steps(data: OfflineDataset, steps: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Return whether the logged masks of ``steps``, if there are any, allow each of ``actions``."""
    if (masks := data.action_masks) is None:
        return np.ones(len(steps), dtype=bool)
    flags = get_flag_indices(actions, data.action_space)
    is_allowed = np.take_along_axis(masks[steps], flags.clip(0, masks.shape[1] - 1), axis=1)
    return (is_allowed & (flags >= 0) & (flags < masks.shape[1])).all(axis=1)


def compute_step_ratios(data: OfflineDataset, actions: np.ndarray) -> np.ndarray | None:
    """Return each step's importance ratio for a policy with these ``actions``, if discrete ones have propensities."""
    if data.propensities is None or isinstance(data.action_space, spaces.Box):
        return None
    return (actions == data.actions).reshape(data.n_transitions, -1).all(axis=1) / data.propensities


class Coverage:
    """An action is covered if the logging policy could have taken it, and took a similar one at a near observation."""

    def __init__(self, data: OfflineDataset) -> None:
        self.data, self._steps = data, sample_steps(data, REFERENCE_COUNT)
        self.encode_observations = Vectorizer(data.observation_space, data.observations)
        self.encode_actions = Vectorizer(data.action_space, data.actions)
        self._observations = self._encode_steps(self._steps)
        self._actions = self.encode_actions(data.actions, self._steps)
        self._neighbor_count = CONTINUOUS_NEIGHBORS
        if is_discrete := not isinstance(data.action_space, spaces.Box):
            self._neighbor_count = max(DISCRETE_NEIGHBORS, NEIGHBORS_PER_ACTION * self._actions.shape[1])
        steps = sample_steps(data, QUERY_COUNT, seed=1)
        distances = self._find_distances(self._encode_steps(steps), self.encode_actions(data.actions, steps), steps)
        observation_limit = OBSERVATION_FACTOR * distances[:, 0].quantile(OBSERVATION_QUANTILE)
        # A discrete action must recur exactly, unless most combinations of several dimensions are too rare for that.
        action_limit = distances[:, 1].quantile(0.5 if is_discrete else ACTION_QUANTILE)
        self._limits = th.stack([observation_limit, action_limit]).clamp(min=MIN_DISTANCE)

    def _encode_steps(self, steps: np.ndarray) -> th.Tensor:
        return self.encode_observations(self.data.observations, steps + self.data.step_episodes[steps])

    def _find_distances(self, observations: th.Tensor, actions: th.Tensor, excluded: np.ndarray | None) -> th.Tensor:
        """Return, for each row, the distances to the nearest observation and to the nearest of the neighbors' actions.

        :param excluded: For each row, a step that cannot be its neighbor.
        """
        count, rows = max(min(self._neighbor_count, len(self._steps) - (excluded is not None)), 1), []
        for chunk in th.arange(len(actions)).split(CHUNK_ROWS):
            distances = th.cdist(observations[chunk], self._observations)
            if excluded is not None and len(self._steps) > 1:
                distances[th.from_numpy(excluded[chunk.numpy(), None] == self._steps)] = th.inf
            distances, neighbors = distances.topk(count, largest=False, sorted=False)
            action_distances = (self._actions[neighbors] - actions[chunk, None]).norm(dim=2)
            rows.append(th.stack([distances.amin(dim=1), action_distances.amin(dim=1)], dim=1))
        return th.cat(rows)

    def find_covered_steps(self, steps: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return whether each of ``actions`` is covered, and allowed, at the observation of its logged step."""
        distances = self._find_distances(self._encode_steps(steps), self.encode_actions(actions), None)
        is_near = (distances[:, 1] <= self._limits[1]).numpy()
        return is_near & self._find_supported_steps(steps, actions) & find_allowed_steps(self.data, steps, actions)

    @cached_property
    def _behavior_model(self) -> BehaviorModel:
        return BehaviorModel(self.data, self.encode_observations, self.encode_actions)

    def _find_supported_steps(self, steps: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return self._behavior_model.find_supported(self._encode_steps(steps), actions)

    def measure_unsupported(self, policy_actions: np.ndarray) -> float:
        """Return the fraction of ``policy_actions`` that the logging policy would practically never have taken."""
        data, steps = self.data, sample_steps(self.data, QUERY_COUNT, seed=1)
        actions = policy_actions[np.arange(data.n_transitions) + data.step_episodes]
        fraction = 1 - float(self._find_supported_steps(steps, actions[steps]).mean())
        if (ratios := compute_step_ratios(data, actions)) is None:
            return fraction
        assert data.propensities is not None
        # The expected ratio is the supported fraction. A propensity of 1 excludes every other action.
        shortfall = 1 - ratios.mean() - 3 * ratios.std() / np.sqrt(len(ratios))
        return max(fraction, float(shortfall), float(np.mean((ratios == 0) & (data.propensities == 1))))

    def find_covered_pairs(self, observations: Tree, actions: np.ndarray) -> np.ndarray:
        """Return whether the data covers each of ``observations``, which need not be logged, and its action."""
        distances = self._find_distances(self.encode_observations(observations), self.encode_actions(actions), None)
        return (distances <= self._limits).all(dim=1).numpy()

    def measure_coverage(self, policy_actions: np.ndarray) -> float:
        """Return the covered fraction of ``policy_actions``, which has an action for each row of the observations."""
        steps = sample_steps(self.data, QUERY_COUNT, seed=1)
        is_covered = self.find_covered_steps(steps, policy_actions[steps + self.data.step_episodes[steps]])
        return min(float(is_covered.mean()), 1 - self.measure_unsupported(policy_actions))
