"""The Q network of SB3's DQN and of sb3-contrib's QRDQN, around an offline policy."""

import math
from collections.abc import Sequence
from typing import Any

import torch as th
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F

from sb3_rvs.common.trees import Tree
from sb3_rvs.networks.critics import EnsembleLinear
from sb3_rvs.networks.mlp import ActivationFactory
from sb3_rvs.policies.online_base import OfflineReference, ResidualModel, ResidualPolicy, make_residual_network

MEMBER_COUNT = 4
# The advantage of an action that was never tried, in units of the value scale.
INITIAL_ADVANTAGE = -0.1
# The largest advantage of a rejected action, relative to the magnitude of the value. It survives float32 rounding.
REJECTED_ADVANTAGE = -1e-4
# Advantages are much smaller than values, so their outputs are scaled down, and with them the optimizer's noise.
ADVANTAGE_GAIN = 0.2
# The lower confidence bound is CONFIDENCE * (1 - radius) / sqrt(radius) standard deviations below the members' mean.
CONFIDENCE = 2.0


class ResidualQNetwork(ResidualModel):
    """An ensemble whose Q(s, a) is the value of the offline action plus the advantage of ``a`` over that action.

    In training mode, each row gets the Q of one member, so SB3's loss trains the members independently. Acting and the
    target network use evaluation mode, which returns the members' mean. There, an action ranks below the offline action
    unless the lower confidence bound of its advantage is positive. The bound approaches the mean as the radius grows.

    :param n_quantiles: QRDQN's, or None for DQN.
    """

    def __init__(
        self,
        reference: OfflineReference,
        widths: Sequence[int],
        activation_fn: ActivationFactory,
        n_quantiles: int | None,
    ) -> None:
        super().__init__(reference)
        self.action_count, self.n_quantiles = spaces.flatdim(self.action_space), n_quantiles
        input_dim, output_dim = self.feature_dim + self.action_count, (n_quantiles or 1) * (self.action_count + 1)
        members = [
            make_residual_network(input_dim, widths, output_dim, activation_fn, True) for _ in range(MEMBER_COUNT)
        ]
        self.network = nn.Sequential()
        for layers in zip(*members, strict=True):
            self.network.append(EnsembleLinear(layers) if isinstance(layers[0], nn.Linear) else layers[0])

    def forward(self, observations: Tree) -> th.Tensor:
        """Return Q with shape (B, action_count), or its quantiles with shape (B, n_quantiles, action_count)."""
        is_offline = F.one_hot(self.reference.compute_actions(observations), self.action_count).float()
        inputs = th.cat([self.encode_observations(observations), is_offline[:, 0]], dim=1)
        if self.training and th.is_grad_enabled():
            self.reference.trust_region.update(observations)
            padded = F.pad(inputs, (0, 0, 0, -len(inputs) % MEMBER_COUNT)).unflatten(0, (MEMBER_COUNT, -1))
            values, advantages = self._split_outputs(self.network(padded).flatten(0, 1)[: len(inputs)], is_offline)
        else:
            values, advantages = self._split_outputs(self.network(inputs.expand(MEMBER_COUNT, -1, -1)), is_offline)
            values = values.mean(dim=0)
            limits = REJECTED_ADVANTAGE * (1 + values.abs().mean(dim=1, keepdim=True)) * (1 - is_offline)
            advantages = reject_uncertain_actions(advantages, limits, self.reference.trust_region.radius)
        return (values + advantages)[:, 0] if self.n_quantiles is None else values + advantages

    def _split_outputs(self, outputs: th.Tensor, is_offline: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Return the values with shape (..., B, quantile, 1), and the advantages with (..., B, quantile, action)."""
        outputs, value_std = outputs.unflatten(-1, (-1, self.action_count + 1)), self.reference.value_scale.std.float()
        advantages = (ADVANTAGE_GAIN * outputs[..., 1:] + INITIAL_ADVANTAGE) * ((1 - is_offline) * value_std)
        return self.reference.unnormalize_values(outputs[..., :1]), advantages

    def _predict(self, observations: Tree, deterministic: bool = True) -> th.Tensor:
        q_values = self(observations)
        return (q_values if self.n_quantiles is None else q_values.mean(dim=1)).argmax(dim=1)


def reject_uncertain_actions(advantages: th.Tensor, limits: th.Tensor, radius: float) -> th.Tensor:
    """Return the members' mean advantages, lowered to ``limits`` where their lower confidence bound is not positive.

    :param advantages: With shape (member, B, quantile, action).
    :param limits: With shape (B, 1, action).
    """
    expectations = advantages.mean(dim=2, keepdim=True)
    means = expectations.mean(dim=0)
    stds = ((expectations - means).square().sum(dim=0) / (len(advantages) - 1)).sqrt()
    is_rejected = means * math.sqrt(radius) <= CONFIDENCE * (1 - radius) * stds
    return advantages.mean(dim=0) - (means - limits).relu() * is_rejected


class ResidualQPolicy(ResidualPolicy):
    """The mixin for the policies of DQN and QRDQN."""

    def make_q_net(self: Any) -> ResidualQNetwork:
        return ResidualQNetwork(self.reference, self.net_arch, self.activation_fn, self.net_args.get("n_quantiles"))

    make_quantile_net = make_q_net
