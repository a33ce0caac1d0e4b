"""Distributions over actions. A head maps features to a loss or to actions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F

from sb3_rvs.common.spaces import get_bounds, get_discrete_ranges
from sb3_rvs.networks.logged_actions import sum_columns
from sb3_rvs.networks.mlp import init_orthogonal
from sb3_rvs.networks.normalizer import Normalizer, get_bounds_tensor

# A truncated Gaussian's mean depends on its standard deviation, which therefore learns this many times as fast.
TRUNCATED_LOG_STD_GAIN = 10.0
# The largest grid of actions that a categorical head lists.
MAX_TABLE_ROWS = 1 << 16


class Head(nn.Module, ABC):
    """The last layer of a policy. Each action is one flat row."""

    def __init__(self, feature_dim: int, output_dim: int) -> None:
        super().__init__()
        self.linear = init_orthogonal(nn.Linear(feature_dim, output_dim), gain=0.01)

    @abstractmethod
    def fit(self, actions: th.Tensor) -> None:
        """Take statistics from all logged actions."""

    @abstractmethod
    def prepare(self, actions: th.Tensor) -> th.Tensor:
        """Convert logged actions to the targets of :meth:`compute_loss`."""

    @abstractmethod
    def compute_loss(self, features: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """Return the batch's mean negative log-likelihood."""

    @abstractmethod
    def select_actions(self, features: th.Tensor, deterministic: bool) -> th.Tensor:
        """Return the most likely actions, or sampled ones."""


class DiscreteHead(Head):
    """A head that can list its actions, as masks and probabilities need."""

    @abstractmethod
    def get_table(self) -> th.Tensor:
        """Return all flat actions that the head can output, with shape (K, dimension)."""

    @abstractmethod
    def find_rows(self, actions: th.Tensor) -> th.Tensor:
        """Return the index of each flat action in :meth:`get_table`."""

    @abstractmethod
    def compute_row_logits(self, features: th.Tensor) -> th.Tensor:
        """Return (B, K) logits of the distribution that :meth:`select_actions` samples from."""


class GaussianHead(Head):
    """A linear mean, and one learned standard deviation per dimension that does not depend on the state.

    :param normalize: Model standardized actions, so that bounds and units do not matter.
    :param min_log_std: Limits the gradient of a dimension that is easy to predict, which would dominate the others.
    """

    def __init__(self, feature_dim: int, space: spaces.Box, normalize: bool, min_log_std: float | None) -> None:
        action_dim = spaces.flatdim(space)
        super().__init__(feature_dim, action_dim)
        self.normalize, self.min_log_std = normalize, min_log_std
        self.normalizer = Normalizer(action_dim)
        self.log_std = nn.Parameter(th.zeros(action_dim))

    def fit(self, actions: th.Tensor) -> None:
        if self.normalize:
            self.normalizer.fit([actions])

    def prepare(self, actions: th.Tensor) -> th.Tensor:
        return self.normalizer(actions)

    def _get_log_std(self) -> th.Tensor:
        return self._clamp_log_std(self.log_std)

    def _clamp_log_std(self, log_std: th.Tensor) -> th.Tensor:
        return log_std if self.min_log_std is None else log_std.clamp(min=self.min_log_std)

    def compute_loss(self, features: th.Tensor, targets: th.Tensor) -> th.Tensor:
        return self._compute_nll(self.linear(features), targets)

    def _compute_nll(self, mean: th.Tensor, targets: th.Tensor) -> th.Tensor:
        log_std, errors = self._get_log_std(), F.mse_loss(mean, targets, reduction="none").mean(dim=0)
        per_dimension = th.addcmul(log_std, errors, (-2 * log_std).exp(), value=0.5)
        return per_dimension.sum() + len(log_std) * math.log(2 * math.pi) / 2

    def select_actions(self, features: th.Tensor, deterministic: bool) -> th.Tensor:
        mean = self.linear(features)
        return self.normalizer.unnormalize(mean if deterministic else self._sample(mean))

    def _sample(self, mean: th.Tensor) -> th.Tensor:
        return mean + th.randn_like(mean) * self._get_log_std().exp()


class TruncatedGaussianHead(GaussianHead):
    """A Gaussian truncated at the action space's bounds.

    On random actions, conditioning only skews the uniform distribution. A plain Gaussian then predicts the mean, a
    small action, whereas this head finds the mode at one of the bounds.
    """

    gain: th.Tensor

    def __init__(self, feature_dim: int, space: spaces.Box, min_log_std: float | None) -> None:
        if not _can_truncate(space):
            raise ValueError(f"The truncated head needs finite bounds with low < high, not {space}.")
        super().__init__(feature_dim, space, normalize=False, min_log_std=min_log_std)
        self.normalizer.fit([get_bounds_tensor(space)])
        self.register_buffer("gain", th.tensor(TRUNCATED_LOG_STD_GAIN))

    def _get_log_std(self) -> th.Tensor:
        return self._clamp_log_std(self.gain * self.log_std)

    def _get_z_bounds(self, mean: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Return the bounds as z-scores, mirrored into the lower tail, where floats are precise."""
        distance, inverse_std = mean.abs(), (-self._get_log_std()).exp()
        return (-1 - distance) * inverse_std, (1 - distance) * inverse_std

    def _compute_nll(self, mean: th.Tensor, targets: th.Tensor) -> th.Tensor:
        lower, upper = (_call_special(th.special.log_ndtr, bound) for bound in self._get_z_bounds(mean))
        log_mass = upper + (-(lower - upper).expm1()).log()
        return super()._compute_nll(mean, targets) + log_mass.sum() / len(mean)

    def _sample(self, mean: th.Tensor) -> th.Tensor:
        lower, upper = map(th.special.ndtr, self._get_z_bounds(mean.to(self.normalizer.mean.dtype)))
        noise = _call_special(th.special.ndtri, th.lerp(lower, upper, th.rand_like(lower))).nan_to_num_(0, 0, 0)
        return mean + th.where(mean < 0, -noise, noise) * self._get_log_std().exp()


def _call_special(function: Callable[[th.Tensor], th.Tensor], values: th.Tensor) -> th.Tensor:
    """Call a function of ``torch.special`` that Apple's MPS does not implement."""
    return function(values.cpu()).to(values.device) if values.is_mps else function(values)


def _can_truncate(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and space.is_bounded() and bool((space.low < space.high).all())


def is_uniformly_distributed(actions: np.ndarray, space: spaces.Space) -> bool:
    """Return whether each dimension of Box actions is uniform between its bounds, as random actions are."""
    if not _can_truncate(space):
        return False
    columns = actions.reshape(len(actions), -1)[:: 1 + len(actions) // 100_000].T
    ranges = zip(*get_bounds(space), strict=True)
    counts = np.array([np.histogram(column, 10, edges)[0] for column, edges in zip(columns, ranges, strict=True)])
    return bool(np.abs(counts * 10 / columns.shape[1] - 1).max() < 0.25)


class CategoricalHead(DiscreteHead):
    """A softmax over the grid of all actions while that is small, and otherwise one per dimension.

    A Box dimension is divided into ``n_bins`` bins of equal width, which act as evenly spaced values from its
    lower to its upper bound. Where a bound is infinite, the logged extreme replaces it.
    """

    low: th.Tensor
    high: th.Tensor
    counts: th.Tensor
    strides: th.Tensor

    def __init__(self, feature_dim: int, space: spaces.Space, n_bins: int, max_joint_classes: int) -> None:
        low, high = get_bounds(space)
        counts = np.full(len(low), n_bins) if isinstance(space, spaces.Box) else get_discrete_ranges(space)[1]
        self._class_count = class_count = math.prod(counts.tolist())
        self.is_joint = class_count <= max_joint_classes or len(counts) == 1
        self._sizes = [class_count] if self.is_joint else counts.tolist()
        super().__init__(feature_dim, sum(self._sizes))
        self.register_buffer("low", th.tensor(low, dtype=th.float64))
        self.register_buffer("high", th.tensor(high, dtype=th.float64))
        self.register_buffer("counts", th.tensor(counts), persistent=False)
        self.register_buffer("strides", th.tensor(np.cumprod([1, *counts[:-1]])), persistent=False)

    def fit(self, actions: th.Tensor) -> None:
        self.low.copy_(th.where(self.low.isfinite(), self.low, actions.amin(dim=0)))
        self.high.copy_(th.where(self.high.isfinite(), self.high, actions.amax(dim=0)))

    def _list_bins(self) -> th.Tensor:
        if self._class_count > MAX_TABLE_ROWS:
            raise ValueError(
                f"Masks and probabilities need at most {MAX_TABLE_ROWS:,} actions, but the policy can output "
                f"{self._class_count:,}. Train a new model, with the default logged_actions_only=True."
            )
        return th.arange(self._class_count, device=self.low.device)[:, None] // self.strides % self.counts

    def get_table(self) -> th.Tensor:
        return self.low.long() + self._list_bins()

    def find_rows(self, actions: th.Tensor) -> th.Tensor:
        return ((actions.long() - self.low.long()) * self.strides).sum(dim=1)

    def compute_row_logits(self, features: th.Tensor) -> th.Tensor:
        logits = self.linear(features)
        return logits if self.is_joint else sum_columns(logits, self._list_bins() + self.counts.cumsum(0) - self.counts)

    def prepare(self, actions: th.Tensor) -> th.Tensor:
        fractions = ((actions.to(self.low.dtype) - self.low) / (self.high - self.low)).nan_to_num_(0, 0, 0)
        bins = th.minimum((fractions * self.counts).long().clamp_(min=0), self.counts - 1)
        return (bins * self.strides).sum(dim=1, keepdim=True) if self.is_joint else bins

    def compute_loss(self, features: th.Tensor, targets: th.Tensor) -> th.Tensor:
        logits = self.linear(features)
        if len(self._sizes) == 1:
            return F.cross_entropy(logits, targets[:, 0])
        parts = zip(logits.split(self._sizes, dim=1), targets.unbind(dim=1), strict=True)
        return th.stack([F.cross_entropy(*part) for part in parts]).sum()

    def select_actions(self, features: th.Tensor, deterministic: bool) -> th.Tensor:
        logits = self.linear(features)
        if not deterministic:  # the largest logit after adding Gumbel noise is a sample of the softmax
            logits = logits - th.empty_like(logits).exponential_().log()
        bins = th.stack([part.argmax(dim=1) for part in logits.split(self._sizes, dim=1)], dim=1)
        if self.is_joint:
            bins = bins // self.strides % self.counts
        return self.low + bins * ((self.high - self.low) / (self.counts - 1).clamp(min=1))
