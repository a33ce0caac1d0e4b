"""TD3+BC."""

from typing import Unpack

from torch.nn import functional as F

from sb3_rvs.algorithms.td3 import OfflineTD3, TD3Kwargs, get_mean_magnitude
from sb3_rvs.algorithms.value import ValueLearner
from sb3_rvs.buffers.batches import EncodedBatch, Loss
from sb3_rvs.common.types import DatasetSource, EnvSource
from sb3_rvs.policies.actor_critic import ActorCriticPolicy


class TD3BC(OfflineTD3):
    """TD3 with a behavior cloning term in the actor's loss.

    Paper: https://arxiv.org/abs/2106.06860

    :param alpha: The weight of the normalized Q term against the squared error to the logged action.
    :param kwargs: See :class:`OfflineTD3`.
    """

    saved_as = "TD3BC"
    search_space = ValueLearner.search_space | {"alpha": (0.5, 100.0)}
    _non_negative_settings = ("alpha",)

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: EnvSource | None = None,
        dataset: DatasetSource = None,
        *,
        alpha: float = 2.5,
        **kwargs: Unpack[TD3Kwargs],
    ) -> None:
        self.alpha = alpha
        super().__init__(policy, env, dataset, **kwargs)

    def _actor_loss(self, batch: EncodedBatch) -> Loss:
        actions = self.policy.actor(batch.features)
        q_values, bc_loss = self._compute_actor_q(batch, actions), F.mse_loss(actions, batch.actions)
        actor_q = q_values.mean()
        return bc_loss - self.alpha / get_mean_magnitude(q_values) * actor_q, {"actor_q": actor_q, "bc_loss": bc_loss}
