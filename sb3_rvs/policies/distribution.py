"""The distribution of a discrete policy, with the interface of SB3's and MaskablePPO's distributions."""

import math
from typing import Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from torch.distributions import Categorical

from sb3_rvs.common.spaces import get_discrete_ranges

# The logit of an action with probability 0. With -inf, entropies and their gradients would be NaN.
MASKED_LOGIT = -1e9
# The largest action space that is enumerated.
MAX_GRID_SIZE = 1 << 20


def mask_logits(logits: th.Tensor, is_valid: th.Tensor | None) -> th.Tensor:
    """Replace the ``logits`` of invalid actions by ``MASKED_LOGIT``. None means that all are valid."""
    return logits if is_valid is None else th.where(is_valid, logits, MASKED_LOGIT)


def expand_to_space(values: th.Tensor, table: th.Tensor, space: spaces.Space) -> th.Tensor:
    """Convert a last axis over the rows of ``table`` to one over all of ``space``, padded with ``MASKED_LOGIT``.

    The index of an action is ``np.ravel_multi_index(action - start, nvec)``.
    """
    starts, counts = get_discrete_ranges(space)
    if (size := math.prod(counts.tolist())) > MAX_GRID_SIZE:
        raise ValueError(f"{space} has too many actions to list, over {MAX_GRID_SIZE:,}. Use log_prob or table.")
    indices = np.ravel_multi_index(tuple((table.numpy(force=True) - starts).T), tuple(counts))
    padded = values.new_full((*values.shape[:-1], size), MASKED_LOGIT)
    return padded.index_copy(-1, th.as_tensor(indices, device=values.device), values)


class TableDistribution(Distribution):
    """A categorical distribution over the rows of ``table``. Actions have the shape and the values of ``space``.

    :param table: (K, dimension) flat actions. All others have probability 0.
    :param logits: (B, K), which become the normalized ``log_probs``.
    :param mode_rows: (B,) the rows of the deterministic actions. By default, those with the largest logit.
    """

    def __init__(
        self, space: spaces.Space, table: th.Tensor, logits: th.Tensor, mode_rows: th.Tensor | None = None
    ) -> None:
        # The base constructor only assigns ``distribution``, which is a property here.
        self.space, self.table = space, table
        self.proba_distribution(logits, mode_rows)

    def proba_distribution(self, logits: th.Tensor, mode_rows: th.Tensor | None = None) -> Self:
        self.log_probs = logits.log_softmax(dim=1)
        self.mode_rows = logits.argmax(dim=1) if mode_rows is None else mode_rows
        return self

    def proba_distribution_net(self, latent_dim: int) -> th.nn.Module:
        return th.nn.Linear(latent_dim, len(self.table))

    @property
    def distribution(self) -> Categorical:  # type: ignore[override]
        """The distribution over the whole space, in the order of :func:`expand_to_space`."""
        return Categorical(logits=expand_to_space(self.log_probs, self.table, self.space), validate_args=False)

    @property
    def distributions(self) -> list[Categorical]:
        """The marginal distribution of each dimension. Unlike MaskablePPO's, the dimensions are not independent."""
        probs, ranges = self.log_probs.exp(), zip(*get_discrete_ranges(self.space), self.table.T, strict=True)
        marginals = [probs.new_zeros(len(probs), n).index_add(1, values - start, probs) for start, n, values in ranges]
        return [Categorical(marginal, validate_args=False) for marginal in marginals]

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        """Return the log probability of one action per observation, which is -inf if it is unlogged or masked."""
        flat = th.as_tensor(actions, device=self.table.device).reshape(-1, 1, self.table.shape[1])
        is_match = (flat == self.table).all(dim=2) & (self.log_probs > MASKED_LOGIT / 2)
        return th.where(is_match.any(dim=1), (self.log_probs * is_match).sum(dim=1), -th.inf)

    def entropy(self) -> th.Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum(dim=1)

    def sample(self) -> th.Tensor:
        return self._get_actions(self.log_probs.exp().multinomial(1)[:, 0])

    def mode(self) -> th.Tensor:
        return self._get_actions(self.mode_rows)

    def _get_actions(self, rows: th.Tensor) -> th.Tensor:
        return self.table[rows].reshape(rows.shape[0], *(self.space.shape or ()))

    def actions_from_params(self, logits: th.Tensor, deterministic: bool = False) -> th.Tensor:
        return self.proba_distribution(logits).get_actions(deterministic)

    def log_prob_from_params(self, logits: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        actions = self.actions_from_params(logits)
        return actions, self.log_prob(actions)
