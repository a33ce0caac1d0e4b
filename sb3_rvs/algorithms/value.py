"""The base of the actor-critic learners."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import Unpack

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule

from sb3_rvs.algorithms.critic import CriticKwargs, CriticLearner
from sb3_rvs.buffers.batches import EncodedBatch, Loss, TransitionBatch
from sb3_rvs.checkpoints.serialization import tabulate_schedule
from sb3_rvs.common.checks import check_range
from sb3_rvs.common.spaces import BOUND_TOLERANCE
from sb3_rvs.common.types import DatasetSource, EnvSource
from sb3_rvs.networks.normalizer import get_bounds_tensor
from sb3_rvs.policies.actor_critic import ActorCriticPolicy
from sb3_rvs.training.engine import UpdateEngine
from sb3_rvs.training.model import make_policy_aliases
from sb3_rvs.training.optimization import polyak_update, set_learning_rate


class ValueKwargs(CriticKwargs, total=False):
    policy_delay: int
    actor_learning_rate: float | Schedule | None


class ValueLearner(CriticLearner):
    """Each timestep updates the critics and, every ``policy_delay`` steps, the actor and the target networks.

    :param policy_delay: The number of critic updates per actor update.
    :param actor_learning_rate: A constant or a schedule. By default, ``learning_rate``.
    :param kwargs: See :class:`CriticLearner`.
    """

    policy: ActorCriticPolicy
    policy_aliases = make_policy_aliases(ActorCriticPolicy)
    _count_settings = ("policy_delay",)

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: EnvSource | None = None,
        dataset: DatasetSource = None,
        *,
        policy_delay: int = 2,
        actor_learning_rate: float | Schedule | None = None,
        **kwargs: Unpack[CriticKwargs],
    ) -> None:
        self.policy_delay, self.actor_learning_rate = policy_delay, actor_learning_rate
        super().__init__(policy, env, dataset, **kwargs)

    @abstractmethod
    def _actor_loss(self, batch: EncodedBatch) -> Loss:
        """Return the actor's loss and its terms, on the batch of the preceding critic update."""

    def _check_settings(self) -> None:
        super()._check_settings()
        if callable(self.actor_learning_rate):
            self.actor_learning_rate = tabulate_schedule(self.actor_learning_rate)
        elif self.actor_learning_rate is not None:
            check_range(self.actor_learning_rate, "actor_learning_rate", 0, math.inf)

    def _get_actor_learning_rate(self) -> float:
        if (rate := self.actor_learning_rate) is None:
            return self._get_learning_rate()
        return rate(self._current_progress_remaining) if callable(rate) else rate

    def _before_update(self) -> None:
        super()._before_update()
        set_learning_rate(self.policy.actor_optimizer, self._get_actor_learning_rate())

    def _update_kind(self) -> bool:
        """Return whether this timestep updates the actor."""
        return (self._n_updates + 1) % self.policy_delay == 0

    def _update(self, engine: UpdateEngine[TransitionBatch], batch: TransitionBatch) -> None:
        policy, batch = self.policy, self._encode_batch(batch)
        engine.minimize("critic_loss", self._critic_loss(batch), policy.optimizer)
        if self._update_kind():
            batch = replace(batch, features=batch.features.detach()) if batch.features.requires_grad else batch
            engine.minimize("actor_loss", self._actor_loss(batch), policy.actor_optimizer)
            polyak_update(policy.critic_target, policy.critic, self.tau)
            if policy.actor_target is not None:
                polyak_update(policy.actor_target, policy.actor, self.tau)

    def _estimate_values(self, batch: EncodedBatch) -> th.Tensor | None:
        actions = th.stack([batch.actions, self.policy.actor(batch.features)])
        return self.policy.critic(batch.features, actions).amin(dim=0)

    def _get_critic_scale(self, action_space: spaces.Space, env_id: str | None) -> float | None:
        scale = self.policy.action_scale
        scaled_bounds = scale(get_bounds_tensor(action_space).to(scale.mean)).cpu()
        has_same_range = np.allclose(scaled_bounds, [[-1], [1]], atol=2 * BOUND_TOLERANCE)
        return super()._get_critic_scale(action_space, env_id) if has_same_range else None
