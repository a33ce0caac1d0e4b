"""The policy that the zips from ``to_sb3`` of sb3_rvs 0.6 and earlier refer to by path. Only loading uses it."""

import math
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_rvs.checkpoints.migrations import migrate_state_dict
from sb3_rvs.common.trees import Tree
from sb3_rvs.networks.normalizer import Normalizer, get_bounds_tensor
from sb3_rvs.policies.encoding import EncoderPolicy
from sb3_rvs.policies.q_function import make_target_network

# Scaled actions stay this far inside (-1, 1), where the inverse of tanh is finite.
ACTION_MARGIN = 2e-7
# The initial standard deviation of SAC's and TQC's Gaussian, before its tanh.
INITIAL_STD = 0.2
# The initial distance from the offline policy's scaled action at which the regularizer balances the critics.
INITIAL_TRUST_RADIUS = 0.02


class _PolicyExtractor(BaseFeaturesExtractor):
    """Holds an offline policy without its critics, its optimizers and ``unused_modules``."""

    def __init__(self, source: EncoderPolicy, features_dim: int, unused_modules: tuple[str, ...]) -> None:
        super().__init__(source.observation_space, features_dim)
        for name in (
            *unused_modules,
            "critic",
            "critic_target",
            "actor_target",
            "value",
            "optimizer",
            "actor_optimizer",
        ):
            setattr(source, name, None)
        self.source = source.eval()

    def train(self, mode: bool = True) -> _PolicyExtractor:
        """Stay in evaluation mode, so that learning and acting see the same policy, without dropout."""
        return self


class _ActorExtractor(_PolicyExtractor):
    """Returns the offline policy's action as SB3's actors have it before their tanh.

    :param hold: The number of updates that are regularized toward ``reference_policy``. The regularizer's gradient
        equals the mean magnitude of the critics' at a distance that grows to 1, whatever the units of the rewards.
    """

    limits: th.Tensor
    n_updates: th.Tensor

    def __init__(self, source: EncoderPolicy, action_space: spaces.Box, hold: int) -> None:
        super().__init__(source, spaces.flatdim(action_space), ())
        self.scale, self.hold = Normalizer(self.features_dim), hold
        self.scale.fit([get_bounds_tensor(action_space)])
        # A range that was inferred from a log may be narrower than the environment's.
        self.register_buffer("limits", self.scale(get_bounds_tensor(source.action_space)))
        if hold:
            self.reference_policy = make_target_network(source)
            self.register_buffer("n_updates", th.zeros((), dtype=th.long))
            self.register_load_state_dict_pre_hook(migrate_state_dict)

    def _compute_scaled_actions(self, policy: EncoderPolicy, observations: Tree) -> th.Tensor:
        scaled = self.scale(policy(observations, deterministic=True))
        return scaled.clamp(*self.limits).clamp(ACTION_MARGIN - 1, 1 - ACTION_MARGIN)

    def forward(self, observations: Tree) -> th.Tensor:
        scaled = self._compute_scaled_actions(self.source, observations)
        unsquashed = scaled.atanh()
        if self.hold and unsquashed.requires_grad and self.n_updates < self.hold:
            offsets = scaled.detach() - self._compute_scaled_actions(self.reference_policy, observations)

            def add_regularizer(gradient: th.Tensor) -> th.Tensor:
                radius = INITIAL_TRUST_RADIUS + self.n_updates.add_(1) / self.hold
                return gradient + gradient.abs().mean() * offsets / radius

            unsquashed.register_hook(add_regularizer)
        return unsquashed


class _CriticExtractor(_PolicyExtractor):
    """Returns the offline policy's standardized features."""

    def __init__(self, source: EncoderPolicy) -> None:
        super().__init__(source, source.n_features, ("actor", "mlp", "head"))

    def forward(self, observations: Tree) -> th.Tensor:
        return self.source.encode_observations(observations)


class FromOffline:
    """A mixin that precedes the policy class of TD3, SAC or TQC among the bases.

    :param source_class: The offline policy's class.
    :param source_arguments: Its constructor arguments.
    :param keeps_critics: Whether the critics have the layers of the offline policy's.
    :param hold: See :class:`_ActorExtractor`.
    """

    def __init__(
        self,
        *args: object,
        source_class: type[EncoderPolicy],
        source_arguments: dict,
        keeps_critics: bool,
        hold: int = 0,
        **kwargs: object,
    ) -> None:
        self.source_class, self.source_arguments = source_class, source_arguments
        self.keeps_critics, self.hold = keeps_critics, hold
        super().__init__(*args, **kwargs)

    def _get_constructor_parameters(self) -> dict[str, object]:
        own = {name: getattr(self, name) for name in ("source_class", "source_arguments", "keeps_critics", "hold")}
        return super()._get_constructor_parameters() | own | {"normalize_images": False}  # type: ignore[misc]

    def make_actor(self: Any, features_extractor: None = None) -> nn.Module:
        extractor = _ActorExtractor(self.source_class(**self.source_arguments), self.action_space, self.hold)
        actor = super().make_actor(extractor)  # type: ignore[misc]
        (identity,) = (layer for layer in actor.mu.modules() if isinstance(layer, nn.Linear))
        nn.init.eye_(identity.requires_grad_(False).weight)
        nn.init.zeros_(identity.bias)
        if hasattr(actor, "log_std"):
            nn.init.zeros_(actor.log_std.weight)
            nn.init.constant_(actor.log_std.bias, math.log(INITIAL_STD))
        return actor

    def make_critic(self: Any, features_extractor: None = None) -> nn.Module:
        source = self.source_class(**self.source_arguments)
        members = source.critic.unstack() if self.keeps_critics else []
        critic = super().make_critic(_CriticExtractor(source))  # type: ignore[misc]
        for index, member in enumerate(members):
            member[-1] = nn.Linear(member[-1].in_features, critic.q_networks[index][-1].out_features)
            critic.q_networks[index] = member
            setattr(critic, f"qf{index}", member)
        return critic.to(self.device)
