"""How far a policy may deviate from the offline policy, given the returns of its online episodes."""

import math

import torch as th
from torch import nn

from sb3_rvs.buffers.online import pop_returns
from sb3_rvs.common.trees import Tree

# The radius stays below BASELINE_RADIUS for this many returns, which measure the offline policy.
BASELINE_COUNT, BASELINE_RADIUS = 5, 0.02
# The radius halves when the cumulative deficit of the returns exceeds this many of the baseline's standard deviations.
MAX_DEFICIT = 2.0


class TrustRegion(nn.Module):
    """A radius from 0, the offline policy, to 1, no constraint, with additive increase and multiplicative decrease.

    Each update adds ``1 / hold``. A CUSUM test on the online returns halves it when they are below the baseline: the
    mean of all returns that were collected at a radius of at most ``BASELINE_RADIUS``.

    :param hold: The least number of updates until the radius is 1. With 0, it is 1 from the first update on.
    """

    def __init__(self, hold: int) -> None:
        super().__init__()
        self.hold, self.is_frozen = hold, False
        self.radius = self.deficit = 0.0
        self.baseline_count = self.baseline_mean = self.baseline_squared_error = 0.0

    def update(self, observations: Tree) -> None:
        """Count one update on ``observations``, and read the new returns of the buffer that sampled them."""
        if self.is_frozen:
            return
        returns = pop_returns(observations)
        for episode_return in returns or ():
            self._add_return(episode_return)
        limit = BASELINE_RADIUS if returns is not None and self.baseline_count < BASELINE_COUNT else 1.0
        self.radius = min(self.radius + 1 / self.hold, limit) if self.hold else 1.0

    def _add_return(self, episode_return: float) -> None:
        error = episode_return - self.baseline_mean
        if self.radius <= BASELINE_RADIUS:
            self.baseline_count += 1
            self.baseline_mean += error / self.baseline_count
            self.baseline_squared_error += error * (episode_return - self.baseline_mean)
        elif self.baseline_count >= BASELINE_COUNT:
            self.deficit = max(self.deficit - error, 0.0)
            if self.deficit > MAX_DEFICIT * math.sqrt(self.baseline_squared_error / (self.baseline_count - 1)):
                self.radius, self.deficit = self.radius / 2, 0.0

    def get_extra_state(self) -> th.Tensor:
        state = self.radius, self.deficit, self.baseline_count, self.baseline_mean, self.baseline_squared_error
        return th.tensor(state, dtype=th.float64)

    def set_extra_state(self, state: th.Tensor) -> None:
        self.radius, self.deficit, self.baseline_count, self.baseline_mean, self.baseline_squared_error = state.tolist()
