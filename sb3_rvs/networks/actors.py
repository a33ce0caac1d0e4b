"""Actors, whose actions lie in [-1, 1]."""

import math
from collections.abc import Callable

import torch as th
from torch import nn
from torch.nn import functional as F

#: Returns standard normal samples of the given shape.
type NoiseSource = Callable[[th.Size], th.Tensor]


class Actor(nn.Module):
    """A deterministic actor: the tanh of a network's output."""

    #: The number of network outputs per action dimension.
    outputs_per_action = 1

    def __init__(self, network: nn.Sequential, action_dim: int) -> None:
        super().__init__()
        self.network = network

    def forward(self, features: th.Tensor) -> th.Tensor:
        """Return the deterministic actions."""
        return self.network(features).tanh()

    def sample(self, features: th.Tensor, noise: NoiseSource) -> th.Tensor:
        """Return one sampled action per row."""
        return self(features)


class GaussianActor(Actor):
    """A Gaussian around the tanh mean, with one learned standard deviation per dimension."""

    def __init__(self, network: nn.Sequential, action_dim: int) -> None:
        super().__init__(network, action_dim)
        self.log_std = nn.Parameter(th.zeros(action_dim))

    def log_prob(self, features: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """Return the log density of each row of ``actions``."""
        log_std = self.log_std.clamp(-20, 2)
        return compute_gaussian_log_prob((actions - self(features)) / log_std.exp(), log_std)

    def sample(self, features: th.Tensor, noise: NoiseSource, sample_shape: tuple[int, ...] = ()) -> th.Tensor:
        mean = self(features)
        return (mean + noise(th.Size([*sample_shape, *mean.shape])) * self.log_std.clamp(-20, 2).exp()).clamp(-1, 1)


class SquashedActor(Actor):
    """The tanh of a Gaussian whose mean and standard deviation both depend on the state."""

    outputs_per_action = 2

    def forward(self, features: th.Tensor) -> th.Tensor:
        return self.network(features).chunk(2, dim=-1)[0].tanh()

    def rsample(self, features: th.Tensor, noise: NoiseSource, count: int = 1) -> tuple[th.Tensor, th.Tensor]:
        """Return reparameterized actions of shape (count, B, A), and their log densities of shape (count, B)."""
        mean, log_std = self.network(features).chunk(2, dim=-1)
        log_std, z_scores = log_std.clamp(-10, 2), noise(th.Size([count, *mean.shape]))
        unsquashed = mean + z_scores * log_std.exp()
        log_derivatives = 2 * (math.log(2) - unsquashed - F.softplus(-2 * unsquashed))
        return unsquashed.tanh(), compute_gaussian_log_prob(z_scores, log_std) - log_derivatives.sum(dim=-1)

    def sample(self, features: th.Tensor, noise: NoiseSource) -> th.Tensor:
        return self.rsample(features, noise)[0][0]


def compute_gaussian_log_prob(z_scores: th.Tensor, log_std: th.Tensor | float) -> th.Tensor:
    """Return the log density of points with these ``z_scores``, summed over the last dimension."""
    return -(z_scores.square() / 2 + log_std + math.log(2 * math.pi) / 2).sum(dim=-1)
