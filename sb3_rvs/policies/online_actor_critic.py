"""The actor and the critics of SB3's TD3 and SAC and of sb3-contrib's TQC, around an offline policy."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import get_actor_critic_arch
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_rvs.common.trees import Tree
from sb3_rvs.networks.actors import compute_gaussian_log_prob
from sb3_rvs.networks.mlp import ActivationFactory
from sb3_rvs.policies.encoding import EncoderPolicy
from sb3_rvs.policies.online_base import (
    OfflineReference,
    ResidualModel,
    ResidualPolicy,
    compute_initial_std,
    make_residual_network,
)
from sb3_rvs.policies.online_trust_region import TrustRegion
from sb3_rvs.policies.q_function import QPolicy

# The bounds of the standard deviation of the exploration noise on actions in [-1, 1].
MIN_STD, MAX_STD = 0.005, 1.0
# New critics read an action's offset from the offline action times this factor.
OFFSET_GAIN = 3.0
# The actor's learning rate is at least this fraction of the critics'.
MIN_LEARNING_RATE_SCALE = 0.05


class ResidualActor(ResidualModel):
    """A Gaussian, clipped to [-1, 1], whose mean is the offline action plus the radius times a learned residual.

    A quadratic penalty holds the root mean square of the residual near ``1 / (1 - radius)``, whatever the units of the
    rewards. The log standard deviation has a residual of the same kind.
    """

    initial_log_std: th.Tensor
    bounds: th.Tensor

    def __init__(self, reference: OfflineReference, widths: Sequence[int], activation_fn: ActivationFactory) -> None:
        super().__init__(reference)
        action_dim = spaces.flatdim(self.action_space)
        self.network = make_residual_network(self.feature_dim + action_dim, widths, 2 * action_dim, activation_fn)
        self.register_buffer("initial_log_std", th.full((action_dim,), compute_initial_std(self.action_space)).log())
        bounds = th.tensor([[[-1.0], [math.log(MIN_STD)]], [[1.0], [math.log(MAX_STD)]]])
        self.register_buffer("bounds", bounds, persistent=False)

    def _compute_mean_and_log_std(self, observations: Tree) -> tuple[th.Tensor, ...]:
        offline_actions, trust_region = self.reference.compute_actions(observations), self.reference.trust_region
        inputs = th.cat([self.encode_observations(observations), offline_actions], dim=1)
        residuals = self.network(inputs).unflatten(1, (2, -1))
        if self.training and residuals.requires_grad:
            trust_region.update(observations)
        radius, initial = trust_region.radius, th.stack(th.broadcast_tensors(offline_actions, self.initial_log_std), 1)
        unclipped = initial + radius * residuals.detach()
        clipped = unclipped.clamp(*self.bounds)
        if not residuals.requires_grad:
            return clipped.unbind(dim=1)
        values = residuals.detach()
        residuals.register_hook(lambda gradient: regularize_gradient(gradient, values, unclipped - clipped, radius))
        return (clipped + radius * (residuals - values)).unbind(dim=1)

    def action_log_prob(self, observations: Tree) -> tuple[th.Tensor, th.Tensor]:
        """Return reparameterized actions, and their log densities before clipping."""
        mean, log_std = self._compute_mean_and_log_std(observations)
        z_scores = th.randn_like(mean)
        return (mean + z_scores * log_std.exp()).clamp(-1, 1), compute_gaussian_log_prob(z_scores, log_std)

    def forward(self, observations: Tree, deterministic: bool = True) -> th.Tensor:
        """Return actions in [-1, 1]. TD3 passes no ``deterministic``."""
        return (self._compute_mean_and_log_std if deterministic else self.action_log_prob)(observations)[0]


def regularize_gradient(gradient: th.Tensor, residuals: th.Tensor, excess: th.Tensor, radius: float) -> th.Tensor:
    """Add the penalty's gradient, and remove the components that would increase a value's ``excess`` over its bound.

    All tensors have the shape (B, 2, action_dim): the mean and the log standard deviation.
    """
    magnitudes = gradient.square().mean(dim=(0, 2), keepdim=True).sqrt()
    return gradient * (gradient * excess >= 0) + (1 - radius) * magnitudes * residuals


def _scale_learning_rate(optimizer: th.optim.Optimizer, trust_region: TrustRegion) -> None:
    """Multiply the learning rate, which SB3 sets for all optimizers alike, by the radius during each step.

    The actor then follows the average of the critics' recent gradients instead of their noise.
    """

    def multiply_learning_rate(exponent: int, *_: object) -> None:
        for group in optimizer.param_groups:
            group["lr"] *= max(trust_region.radius, MIN_LEARNING_RATE_SCALE) ** exponent

    optimizer.register_step_pre_hook(partial(multiply_learning_rate, 1))
    optimizer.register_step_post_hook(partial(multiply_learning_rate, -1))


class ResidualCritic(ResidualModel):
    """Q networks with the interface of SB3's ``ContinuousCritic``, or of TQC's critic if ``n_quantiles`` is given.

    New networks read the action as an offset from the offline action. In narrow data, the action itself is a function
    of the observation, so a network could use it as a feature of the state, and its gradient would be arbitrary.

    :param members: Networks of an offline learner, which read the action itself, or None for new networks.
    """

    def __init__(
        self,
        reference: OfflineReference,
        members: list[nn.Sequential] | None,
        net_arch: Sequence[int],
        activation_fn: ActivationFactory,
        n_critics: int,
        n_quantiles: int | None,
    ) -> None:
        super().__init__(reference)
        self.is_new, self.n_critics, self.n_quantiles = members is None, n_critics, n_quantiles
        input_dim, output_dim = self.feature_dim + 2 * spaces.flatdim(self.action_space), n_quantiles or 1
        self.quantiles_total = n_critics * output_dim
        for member in members or ():
            member[-1] = nn.Linear(cast(nn.Linear, member[-1]).in_features, output_dim)
        self.q_networks = nn.ModuleList(
            members
            or [make_residual_network(input_dim, net_arch, output_dim, activation_fn, True) for _ in range(n_critics)]
        )

    def _compute_values(self, observations: Tree, actions: th.Tensor, count: int) -> list[th.Tensor]:
        if self.is_new:
            offline_actions = self.reference.compute_actions(observations)
            actions = th.cat([offline_actions, OFFSET_GAIN * (actions - offline_actions)], dim=1)
        inputs = th.cat([self.encode_observations(observations), actions], dim=1)
        return [self.reference.unnormalize_values(self.q_networks[index](inputs)) for index in range(count)]

    def forward(self, observations: Tree, actions: th.Tensor) -> tuple[th.Tensor, ...] | th.Tensor:
        values = self._compute_values(observations, actions, self.n_critics)
        return tuple(values) if self.n_quantiles is None else th.stack(values, dim=1)

    def q1_forward(self, observations: Tree, actions: th.Tensor) -> th.Tensor:
        """Return the values of the first network."""
        return self._compute_values(observations, actions, 1)[0]


class ResidualActorCriticPolicy(ResidualPolicy):
    """The mixin for the policies of TD3, SAC and TQC."""

    def _build_networks(self: Any, lr_schedule: Schedule) -> None:
        super()._build_networks(lr_schedule)
        _scale_learning_rate(self.actor.optimizer, self.reference.trust_region)

    def make_actor(self: Any, features_extractor: None = None) -> ResidualActor:
        return ResidualActor(self.reference, get_actor_critic_arch(self.net_arch)[0], self.activation_fn)

    def make_critic(self: Any, features_extractor: None = None) -> ResidualCritic:
        members = self.reference.source.critic.unstack() if self.keeps_critics else None
        settings = [self.critic_kwargs.get(name) for name in ("net_arch", "activation_fn", "n_critics", "n_quantiles")]
        return ResidualCritic(self.reference, members, *settings).requires_grad_(True)

    @th.no_grad()
    def copy_weights_from(self: Any, source: EncoderPolicy) -> None:
        super().copy_weights_from(source)
        if self.keeps_critics:
            assert isinstance(source, QPolicy)
            for network, member in zip(self.critic.q_networks, source.critic.unstack(), strict=True):
                network[:-1].load_state_dict(member[:-1].state_dict())
                for parameter, value in zip(network[-1].parameters(), member[-1].parameters(), strict=True):
                    parameter.copy_(value)  # each of TQC's quantiles starts at the same value
            self.critic_target.load_state_dict(self.critic.state_dict())
