"""Critic-regularized regression, as ExORL runs it."""

import math
from typing import Literal, Unpack

import torch as th

from sb3_rvs.algorithms.td3 import OfflineTD3, TD3Kwargs
from sb3_rvs.algorithms.value import ValueLearner
from sb3_rvs.buffers.batches import EncodedBatch, Loss
from sb3_rvs.common.types import DatasetSource, EnvSource
from sb3_rvs.networks.actors import compute_gaussian_log_prob
from sb3_rvs.policies.actor_critic import ActorCriticPolicy

_WEIGHT_FUNCTIONS = {
    "indicator": lambda advantages: (advantages > 0).float(),
    "identity": lambda advantages: advantages,
    "exp": lambda advantages: advantages.exp().clamp(max=20),
}


class CRR(OfflineTD3):
    """Clones the logged actions that TD3's critics rate above the actor's own.

    Paper: https://arxiv.org/abs/2006.15134

    :param weighting: An action's weight, given its advantage A: ``"indicator"`` is 1 if A > 0, ``"identity"``
        is A, and ``"exp"`` is exp(A), up to 20.
    :param n_action_samples: The number of noisy actor actions whose mean Q is the advantage's baseline.
    :param kwargs: See :class:`OfflineTD3`. ``target_policy_noise`` is also the cloning loss's standard deviation.
    """

    saved_as = "CRR"
    search_space = ValueLearner.search_space | {"weighting": ["indicator", "exp"]}
    _count_settings = ("n_action_samples",)

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: EnvSource | None = None,
        dataset: DatasetSource = None,
        *,
        weighting: Literal["indicator", "identity", "exp"] = "indicator",
        n_action_samples: int = 10,
        **kwargs: Unpack[TD3Kwargs],
    ) -> None:
        self.weighting, self.n_action_samples = weighting, n_action_samples
        super().__init__(policy, env, dataset, **kwargs)

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.weighting not in _WEIGHT_FUNCTIONS:
            raise ValueError(f"weighting must be one of {list(_WEIGHT_FUNCTIONS)}, not {self.weighting!r}.")
        if self.target_policy_noise <= 0:
            raise ValueError("CRR's target_policy_noise must be above 0: it is the cloning loss's standard deviation.")

    def _actor_loss(self, batch: EncodedBatch) -> Loss:
        means, std = self.policy.actor(batch.features), self.target_policy_noise
        with th.no_grad():
            sampled = self._add_noise(means.expand(self.n_action_samples, -1, -1))
            q_values = self.policy.critic(batch.features, th.cat([batch.actions[None], sampled])).amin(dim=0)
            weights = _WEIGHT_FUNCTIONS[self.weighting](q_values[0] - q_values[1:].mean(dim=0))
        log_probs = compute_gaussian_log_prob((batch.actions - means) / std, math.log(std))
        return -(weights * log_probs).mean(), {"advantage_weight": weights.mean()}
