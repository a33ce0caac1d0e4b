"""ReBRAC: revisited behavior-regularized actor-critic."""

from typing import Unpack

import torch as th

from sb3_rvs.algorithms.td3 import OfflineTD3, TD3Kwargs, get_mean_magnitude
from sb3_rvs.algorithms.value import ValueLearner
from sb3_rvs.buffers.batches import EncodedBatch, Loss
from sb3_rvs.common.types import DatasetSource, EnvSource, Kwargs
from sb3_rvs.policies.actor_critic import ActorCriticPolicy

_ORIGINAL_TD3: TD3Kwargs = {"target_actor": True, "noisy_actor": False, "target_noise_clip": 0.5}


class ReBRAC(OfflineTD3):
    """TD3 with deeper networks, and a behavior cloning penalty in both the actor's loss and the critics' targets.

    Paper: https://arxiv.org/abs/2305.09836

    :param actor_penalty: The weight of the squared distance to the logged action in the actor's loss.
    :param critic_penalty: Its weight in the targets. An episode's last step has no next action, and no penalty.
    :param kwargs: See :class:`OfflineTD3`. The defaults of its noise and its target actor are the original TD3's.
    """

    saved_as = "ReBRAC"
    search_space = ValueLearner.search_space | {"actor_penalty": (0.0005, 1.0), "critic_penalty": (0.0005, 1.0)}
    _non_negative_settings = ("actor_penalty", "critic_penalty")

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: EnvSource | None = None,
        dataset: DatasetSource = None,
        *,
        actor_penalty: float = 0.01,
        critic_penalty: float = 0.01,
        **kwargs: Unpack[TD3Kwargs],
    ) -> None:
        self.actor_penalty, self.critic_penalty = actor_penalty, critic_penalty
        super().__init__(policy, env, dataset, **_ORIGINAL_TD3 | kwargs)

    def _infer_policy_arguments(self) -> Kwargs:
        return super()._infer_policy_arguments() | {"architecture": "rebrac", "net_arch": (256, 256, 256)}

    def _compute_next_values(self, batch: EncodedBatch, next_actions: th.Tensor) -> th.Tensor:
        distances = (next_actions - batch.next_actions).square().sum(dim=1) * batch.has_next_action
        return super()._compute_next_values(batch, next_actions) - self.critic_penalty * distances

    def _actor_loss(self, batch: EncodedBatch) -> Loss:
        actions = self.policy.actor(batch.features)
        q_values, bc_loss = self._compute_actor_q(batch, actions), (actions - batch.actions).square().sum(dim=1).mean()
        actor_q = q_values.mean()
        loss = self.actor_penalty * bc_loss - actor_q / get_mean_magnitude(q_values)
        return loss, {"actor_q": actor_q, "bc_loss": bc_loss}
