"""Ridge regression on random features of the logged observations and actions."""

from collections.abc import Iterator

import numpy as np
import torch as th

from sb3_rvs.evaluation.coverage import Coverage
from sb3_rvs.evaluation.logged_returns import LoggedReturns

FEATURE_COUNT, CHUNK_ROWS = 256, 2048
# The penalty of the importance ratios, and the candidates for that of the improvement, per unit of weight.
RATIO_PENALTY, PENALTIES = 1e-4, th.logspace(-6, 4, 21, dtype=th.float64)


class ActionRegression:
    """A linear model of ``steps``, weighted as in the behavior's value, that extrapolates to the policy's actions.

    Its features depend on no reward, so they cannot memorize the rewards' noise.

    :param policy_actions: The policy's action at each row of the observations.
    """

    def __init__(
        self, log: LoggedReturns, coverage: Coverage, policy_actions: np.ndarray, steps: np.ndarray, seed: int
    ) -> None:
        data, generator = log.data, th.Generator().manual_seed(seed)
        self._observations = coverage.encode_observations(data.observations, log.rows[steps])
        self._actions = coverage.encode_actions(data.actions, steps)
        self._total_weight = float(log.weights[steps].sum())
        self._weights = th.from_numpy(log.weights[steps] / self._total_weight)
        # Each hidden unit has a random direction, on which the observations and the actions have variance 1 and 1/4.
        spreads = [
            part.var(dim=0, correction=0).sum().clamp(min=1e-6).sqrt() for part in (self._observations, self._actions)
        ]
        self._observation_weights = (
            th.randn(self._observations.shape[1], FEATURE_COUNT, generator=generator) / spreads[0]
        )
        self._action_weights = th.randn(self._actions.shape[1], FEATURE_COUNT, generator=generator) / spreads[1] / 2
        self._action_weights[:, ::2] = 0
        self._biases = th.rand(FEATURE_COUNT, generator=generator) * 3 - 1.5
        self._mean = th.zeros(())
        self._mean = self._average_features(self._actions, self._weights).float()
        self._shift = self._average_features(coverage.encode_actions(policy_actions, log.rows[steps]), self._weights)
        scaled = (x * self._weights[rows, None].sqrt().float() for rows, x in self._iter_features(self._actions))
        eigenvalues, self._basis = th.linalg.eigh(sum((x.T @ x).double() for x in scaled))
        self._eigenvalues = eigenvalues.clamp(min=0)

    def _iter_features(self, actions: th.Tensor) -> Iterator[tuple[slice, th.Tensor]]:
        """Yield the centered features of the observations with ``actions``, in chunks of rows."""
        for start in range(0, len(actions), CHUNK_ROWS):
            observations = self._observations[rows := slice(start, start + CHUNK_ROWS)]
            hidden = th.addmm(self._biases, observations, self._observation_weights)
            hidden = hidden.addmm_(actions[rows], self._action_weights).relu_()
            yield rows, th.cat([observations, actions[rows], hidden], dim=1).sub_(self._mean)

    def _average_features(self, actions: th.Tensor, weights: th.Tensor) -> th.Tensor:
        return th.stack([weights[rows].float() @ x for rows, x in self._iter_features(actions)]).double().sum(dim=0)

    def estimate_ratios(self) -> np.ndarray:
        """Return importance ratios that give the logged steps the mean features of the policy's steps."""
        coefficients = self._basis @ (self._shift @ self._basis / (self._eigenvalues + RATIO_PENALTY))
        return 1 + th.cat([x @ coefficients.float() for _, x in self._iter_features(self._actions)]).numpy()

    def estimate_shrunk_improvement(self, advantages: np.ndarray) -> tuple[float, float]:
        """Return the posterior mean and standard deviation of the policy's gain over the logged actions.

        The prior's variance maximizes the marginal likelihood. A posterior stays valid for a policy that was chosen by
        looking at the same data.
        """
        targets = th.from_numpy(advantages)
        targets = targets - self._weights @ targets
        projections = self._average_features(self._actions, self._weights * targets) @ self._basis
        sample_size, denominators = 1 / self._weights.square().sum(), self._eigenvalues + PENALTIES[:, None]
        variances = (self._weights @ targets.square() - (projections.square() / denominators).sum(dim=1)).clamp(1e-30)
        best = (sample_size * variances.log() + (denominators / PENALTIES[:, None]).log().sum(dim=1)).argmin()
        shift = self._total_weight * self._shift @ self._basis
        variance = variances[best] / sample_size * (shift.square() / denominators[best]).sum()
        return float(shift @ (projections / denominators[best])), float(variance.sqrt())
