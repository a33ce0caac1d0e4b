"""The policy of SB3's PPO and A2C and of sb3-contrib's MaskablePPO, around an offline policy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import BernoulliDistribution, Distribution
from stable_baselines3.common.type_aliases import Schedule
from torch import nn
from torch.nn import functional as F

from sb3_rvs.common.spaces import get_discrete_ranges
from sb3_rvs.common.trees import Tree
from sb3_rvs.networks.mlp import ActivationFactory
from sb3_rvs.policies.online_base import (
    OfflineReference,
    ResidualModel,
    ResidualPolicy,
    compute_initial_std,
    make_residual_network,
)

type Masks = np.ndarray | th.Tensor | None

# At first, the offline action has at least these odds against each other value of a discrete dimension, and at least
# this probability over all dimensions.
MIN_ODDS, MIN_PROBABILITY = 15.0, 0.75


class ResidualActionNetwork(ResidualModel):
    """Returns the mean of Box actions or the logits of discrete ones, whose mode is at first the offline action."""

    offline_logits: th.Tensor

    def __init__(self, reference: OfflineReference, widths: Sequence[int], activation_fn: ActivationFactory) -> None:
        super().__init__(reference)
        if isinstance(self.action_space, spaces.Box):
            output_dim, self.initial_std = spaces.flatdim(self.action_space), compute_initial_std(self.action_space)
        else:
            self.counts = get_discrete_ranges(self.action_space)[1].tolist()
            output_dim, probability = sum(self.counts), MIN_PROBABILITY ** (1 / len(self.counts))
            odds = (th.tensor(self.counts) - 1) * probability / (1 - probability)
            self.register_buffer("offline_logits", odds.clamp(min=MIN_ODDS).log())
        self.network = make_residual_network(self.feature_dim + output_dim, widths, output_dim, activation_fn)

    def forward(self, observations: Tree, action_masks: Masks = None) -> th.Tensor:
        features = self.encode_observations(observations)
        actions = self.reference.compute_actions(observations, action_masks)
        if isinstance(self.action_space, spaces.Box):
            residuals = self.initial_std * self.network(th.cat([features, actions], dim=1))
            return self.reference.action_scale.unnormalize(actions + residuals).float()
        one_hots = [F.one_hot(column, count) for column, count in zip(actions.T, self.counts, strict=True)]
        logits = [one_hot * logit for one_hot, logit in zip(one_hots, self.offline_logits, strict=True)]
        return th.cat(logits, dim=1) + self.network(th.cat([features, *one_hots], dim=1))


class ValueNetwork(ResidualModel):
    """Returns V with shape (B, 1), in the units of the environment's returns."""

    def __init__(self, reference: OfflineReference, widths: Sequence[int], activation_fn: ActivationFactory) -> None:
        super().__init__(reference)
        self.network = make_residual_network(self.feature_dim, widths, 1, activation_fn, layer_norm=True)

    def forward(self, observations: Tree) -> th.Tensor:
        return self.reference.unnormalize_values(self.network(self.encode_observations(observations)))


class ResidualOnPolicy(ResidualPolicy):
    """The mixin for the policies of PPO, A2C and MaskablePPO. Only MaskablePPO passes ``action_masks``."""

    def _build_networks(self: Any, lr_schedule: Schedule) -> None:
        widths = self.net_arch if isinstance(self.net_arch, dict) else dict.fromkeys(("pi", "vf"), self.net_arch)
        self.action_net = ResidualActionNetwork(self.reference, widths["pi"], self.activation_fn)
        self.value_net = ValueNetwork(self.reference, widths["vf"], self.activation_fn)
        if isinstance(self.action_space, spaces.Box):
            stds = self.reference.action_scale.std.float() * self.action_net.initial_std
            self.log_std = nn.Parameter(th.where(stds > 0, stds, 1).log() + self.log_std_init)
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        self.optimizer = self.optimizer_class(parameters, lr=lr_schedule(1), **self.optimizer_kwargs)

    def get_distribution(self: Any, obs: Tree, action_masks: Masks = None) -> Distribution:
        if hasattr(self.action_dist, "apply_masking"):
            self.reference.source.require_masks(action_masks)
        log_std = [self.log_std] if isinstance(self.action_space, spaces.Box) else []
        outputs = self.action_net(obs, action_masks)
        if isinstance(self.action_dist, BernoulliDistribution):
            outputs = outputs[:, 1::2] - outputs[:, ::2]
        distribution = self.action_dist.proba_distribution(outputs, *log_std)
        if action_masks is not None:
            distribution.apply_masking(action_masks)
        return distribution

    def predict_values(self: Any, obs: Tree) -> th.Tensor:
        return self.value_net(obs)

    def forward(self: Any, obs: Tree, deterministic: bool = False, action_masks: Masks = None) -> tuple[th.Tensor, ...]:
        distribution = self.get_distribution(obs, action_masks)
        actions = distribution.get_actions(deterministic=deterministic)
        return actions.reshape(-1, *self.action_space.shape), self.value_net(obs), distribution.log_prob(actions)

    def evaluate_actions(self: Any, obs: Tree, actions: th.Tensor, action_masks: Masks = None) -> tuple[th.Tensor, ...]:
        distribution = self.get_distribution(obs, action_masks)
        return self.value_net(obs), distribution.log_prob(actions), distribution.entropy()
