"""A policy that holds only critics and their target networks."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Unpack

import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_rvs.buffers.base import OfflineBuffer
from sb3_rvs.buffers.batches import TransitionBatch
from sb3_rvs.buffers.transition import TransitionSamples
from sb3_rvs.common.checks import check_count
from sb3_rvs.common.spaces import BOUND_TOLERANCE
from sb3_rvs.common.trees import Tree
from sb3_rvs.networks.critics import CriticEnsemble
from sb3_rvs.networks.mlp import MLP, ActivationFactory, Architecture, Noise, make_mlp
from sb3_rvs.networks.normalizer import Normalizer, get_bounds_tensor
from sb3_rvs.policies.history import HistoryKwargs, HistoryPolicy


class QPolicyKwargs(HistoryKwargs, total=False):
    net_arch: Sequence[int] | Mapping[str, Sequence[int]]
    architecture: Architecture
    activation_fn: ActivationFactory
    n_critics: int


class QPolicy(HistoryPolicy):
    """Estimates Q for Box actions with any bounds, which its networks see scaled to [-1, 1].

    :param net_arch: The widths of the hidden layers or, as in SB3, ``dict(pi=[...], qf=[...])``.
    :param architecture: ``"plain"``, ``"exorl"`` or ``"rebrac"``; see :func:`make_mlp`.
    :param activation_fn: The activation after each hidden layer.
    :param n_critics: The size of the ensemble, whose minimum is Q.
    :param kwargs: See :class:`EncoderPolicy`. Only the critics' loss trains a CNN or a features extractor.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        net_arch: Sequence[int] | Mapping[str, Sequence[int]] = (256, 256),
        architecture: Architecture = "exorl",
        activation_fn: ActivationFactory = nn.ReLU,
        n_critics: int = 2,
        **kwargs: Unpack[HistoryKwargs],
    ) -> None:
        super().__init__(observation_space, action_space, **kwargs)
        self.net_arch = net_arch if isinstance(net_arch, Mapping) else {"pi": net_arch, "qf": net_arch}
        if self.net_arch.keys() != {"pi", "qf"}:
            raise ValueError(f"net_arch must be a list of widths or dict(pi=[...], qf=[...]), not {net_arch!r}.")
        self.make_mlp = partial(make_mlp, architecture=architecture, activation_fn=activation_fn)
        self.action_dim = math.prod(action_space.shape or ())
        self.noise, self.action_scale = Noise(), Normalizer(self.action_dim)
        self.critic = self._make_critic(check_count(n_critics, "n_critics"))
        self.critic_target = make_target_network(self.critic)
        self._build(lr_schedule(1))

    def _build(self, learning_rate: float) -> None:
        """Create any further networks, and the optimizers."""
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        self.optimizer = self._make_optimizer([{"params": parameters}], learning_rate)

    def _make_q_network(self, output_dim: int = 1) -> MLP:
        return self.make_mlp(self.n_features + self.action_dim, self.net_arch["qf"], output_dim, is_critic=True)

    def _make_critic(self, member_count: int) -> CriticEnsemble:
        return CriticEnsemble([self._make_q_network() for _ in range(member_count)])

    def fit(self, buffer: OfflineBuffer) -> None:
        self._fit_encoder(buffer.observations)
        self._fit_feature_scale(buffer)
        self._fit_actions(buffer)

    def _fit_actions(self, buffer: OfflineBuffer) -> None:
        logged_bounds = th.stack(buffer.actions.reshape(len(buffer.actions), -1).aminmax(dim=0)).cpu()
        bounds = get_bounds_tensor(self.action_space)
        self.action_scale.fit([th.where(bounds.isfinite(), bounds, logged_bounds)])

    def _find_out_of_range_actions(self, buffer: OfflineBuffer) -> Iterator[th.Tensor]:
        return (self.action_scale(actions).abs() > 1 + 2 * BOUND_TOLERANCE for actions in buffer.iter_action_chunks())

    def prepare(self, samples: TransitionSamples) -> TransitionBatch:
        return TransitionBatch(
            inputs=self._prepare_observations(samples.observations),
            next_inputs=self._prepare_observations(samples.next_observations),
            actions=self._prepare_actions(samples.actions),
            rewards=samples.rewards[:, 0],
            discounts=(samples.discounts * (1 - samples.dones))[:, 0],
            next_actions=self._prepare_actions(samples.next_actions),
            has_next_action=samples.has_next_action[:, 0],
        )

    def _prepare_actions(self, actions: th.Tensor) -> th.Tensor:
        return self.action_scale(actions.reshape(len(actions), -1)).clamp_(-1, 1)

    def q_values(self, observations: Tree, actions: th.Tensor) -> th.Tensor:
        """Return Q with shape (n_critics, B), in scaled reward units, for raw observations and actions."""
        return self.critic(self.encode_observations(observations), self._prepare_actions(actions))


def make_target_network[M: nn.Module](module: M) -> M:
    """Return a copy of ``module`` that receives no gradients."""
    return copy.deepcopy(module).requires_grad_(False)
