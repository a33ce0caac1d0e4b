"""AutoLearner's choices for noisy logs: learners that maximize Q minus its standard error.

A regression with K parameters per action, on n steps with rewards of scale 1, estimates the value of an action that
the behavior policy takes with probability b to within about sqrt(K / (n * b)). ``uncertainty`` is sqrt(K / n).
"""

from typing import Unpack

import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule

from sb3_rvs.algorithms.bcq import BCQ
from sb3_rvs.algorithms.critic import CriticKwargs
from sb3_rvs.algorithms.td3 import OfflineTD3, TD3Kwargs
from sb3_rvs.buffers.batches import ActionCandidates, EncodedBatch, Loss
from sb3_rvs.common.types import DatasetSource, EnvSource
from sb3_rvs.networks.actors import Actor
from sb3_rvs.policies.actor_critic import ActorCriticPolicy
from sb3_rvs.policies.discrete_q import DiscreteQKwargs, DiscreteQPolicy
from sb3_rvs.policies.distribution import mask_logits
from sb3_rvs.training.model import make_policy_aliases

# For Box actions, 1 / sqrt(b) is an exponential. It continues as its tangent from this exponent on.
MAX_EXPONENT = 4.0
MIN_PROBABILITY, MIN_VARIANCE = 1e-8, 1e-4


class PessimisticQPolicy(DiscreteQPolicy):
    """Subtracts ``uncertainty / sqrt(b)`` from the critics' mean."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        uncertainty: float = 0.0,
        **kwargs: Unpack[DiscreteQKwargs],
    ) -> None:
        self.uncertainty = uncertainty
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)

    def reduce_q_values(self, q_values: th.Tensor) -> th.Tensor:
        return q_values.mean(dim=0)

    def compute_logits(self, candidates: ActionCandidates) -> th.Tensor:
        probabilities = self.compute_behavior_log_probs(candidates).exp()
        errors = self.uncertainty * probabilities.clamp(min=MIN_PROBABILITY).rsqrt()
        logits = self.beta * (self.reduce_q_values(self.compute_q_values(candidates)) - errors)
        is_likely = probabilities >= self.threshold * probabilities.amax(dim=1, keepdim=True)
        return mask_logits(mask_logits(logits, is_likely), candidates.is_valid)


class PessimisticBCQ(BCQ):
    """BCQ that selects actions by Q minus its standard error, also in the targets."""

    policy_aliases = make_policy_aliases(PessimisticQPolicy)
    discrete_policy_class = PessimisticQPolicy
    _discrete_policy_settings = ("threshold", "uncertainty")
    _non_negative_settings = ("uncertainty",)

    def __init__(
        self,
        policy: str | type[PessimisticQPolicy],
        env: EnvSource | None = None,
        dataset: DatasetSource = None,
        *,
        uncertainty: float = 0.0,
        **kwargs: Unpack[CriticKwargs],
    ) -> None:
        self.uncertainty = uncertainty
        super().__init__(policy, env, dataset, **kwargs)


class PessimisticTD3Policy(ActorCriticPolicy):
    """Adds the behavior policy's mean action, which learns together with the critics."""

    def _add_parameters(self) -> None:
        self.behavior = self._make_actor(Actor)


class PessimisticTD3(OfflineTD3):
    """TD3 whose actor maximizes Q minus its standard error, with a Gaussian's density relative to its peak as b."""

    policy: PessimisticTD3Policy
    policy_aliases = make_policy_aliases(PessimisticTD3Policy)
    _non_negative_settings = ("uncertainty",)

    def __init__(
        self,
        policy: str | type[PessimisticTD3Policy],
        env: EnvSource | None = None,
        dataset: DatasetSource = None,
        *,
        uncertainty: float = 0.0,
        **kwargs: Unpack[TD3Kwargs],
    ) -> None:
        self.uncertainty = uncertainty
        super().__init__(policy, env, dataset, **kwargs)

    def _critic_loss(self, batch: EncodedBatch) -> Loss:
        td_error, metrics = super()._critic_loss(batch)
        bc_loss = (self.policy.behavior(batch.features) - batch.actions).square().mean()
        return td_error + bc_loss, metrics | {"bc_loss": bc_loss}

    def _actor_loss(self, batch: EncodedBatch) -> Loss:
        with th.no_grad():
            means = self.policy.behavior(batch.features)
            residuals = batch.actions - means
            covariance = residuals.T @ residuals / len(residuals)
            covariance.diagonal().add_(MIN_VARIANCE)
            precision = th.linalg.inv_ex(covariance).inverse  # inv would wait for the device
        actions = self.policy.actor(batch.features)
        exponents = ((actions - means) @ precision * (actions - means)).sum(dim=1) / 4
        factors = exponents.clamp(max=MAX_EXPONENT).exp() * (1 + (exponents - MAX_EXPONENT).relu())
        actor_q, error = self._compute_actor_q(batch, actions).mean(), self.uncertainty * factors.mean()
        return error - actor_q, {"actor_q": actor_q, "standard_error": error}
