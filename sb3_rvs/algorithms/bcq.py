"""Batch-constrained Q-learning for discrete actions."""

from typing import ClassVar, Unpack

from sb3_rvs.algorithms.critic import CriticKwargs
from sb3_rvs.algorithms.discrete import DiscreteLearner
from sb3_rvs.buffers.batches import DiscreteBatch, Loss
from sb3_rvs.common.types import DatasetSource, EnvSource, Kwargs, Names
from sb3_rvs.policies.discrete_q import DiscreteQPolicy


class BCQ(DiscreteLearner):
    """Double Q-learning among the actions that a model of the behavior policy finds likely enough.

    Paper: https://arxiv.org/abs/1910.01708

    :param threshold: An action is allowed if its behavior probability is at least this fraction of the largest. 0 is
        Q-learning over all logged actions, and 1 is cloning.
    :param kwargs: See :class:`CriticLearner`.
    """

    saved_as = "BCQ"
    policy: DiscreteQPolicy
    search_space = DiscreteLearner.search_space | {"threshold": [0.03, 0.1, 0.3, 0.5]}
    _fraction_settings = ("threshold",)
    _discrete_policy_settings: ClassVar[Names] = ("threshold",)

    def __init__(
        self,
        policy: str | type[DiscreteQPolicy],
        env: EnvSource | None = None,
        dataset: DatasetSource = None,
        *,
        threshold: float = 0.1,
        **kwargs: Unpack[CriticKwargs],
    ) -> None:
        self.threshold = threshold
        super().__init__(policy, env, dataset, **kwargs)

    def _infer_policy_arguments(self) -> Kwargs:
        return {"behavior": True}

    def _discrete_loss(self, batch: DiscreteBatch) -> Loss:
        q_values = batch.select_logged(self.policy.compute_q_values(batch.candidates))
        td_error = self._compute_td_error(q_values, batch, self._compute_double_q_values(batch))
        bc_loss = self._compute_bc_loss(batch)
        return td_error + bc_loss, {"td_error": td_error, "bc_loss": bc_loss}
