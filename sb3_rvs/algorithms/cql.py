"""Conservative Q-learning, as ExORL runs it."""

import math
from typing import Unpack, cast

import torch as th
from torch import nn

from sb3_rvs.algorithms.discrete import DiscreteLearner
from sb3_rvs.algorithms.value import ValueKwargs, ValueLearner
from sb3_rvs.buffers.batches import DiscreteBatch, EncodedBatch, Loss
from sb3_rvs.common.types import DatasetSource, EnvSource, Kwargs
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.networks.actors import SquashedActor
from sb3_rvs.policies.actor_critic import ActorCriticPolicy
from sb3_rvs.policies.distribution import mask_logits
from sb3_rvs.training.model import make_policy_aliases

MAX_LOG_PENALTY_WEIGHT = math.log(1e6)


class CQLPolicy(ActorCriticPolicy):
    """Also holds the logarithms of the two coefficients that CQL learns: the entropy's and the penalty's."""

    actor: SquashedActor

    def _add_parameters(self) -> None:
        self.actor.log_entropy_weight = nn.Parameter(th.zeros(()))
        self.log_penalty_weight = nn.Parameter(th.zeros(()))


class CQL(DiscreteLearner, ValueLearner):
    """SAC's actor, with critics that are penalized for high Q on actions other than the logged one.

    For discrete actions, it is double Q-learning with that penalty, and has no actor.

    Paper: https://arxiv.org/abs/2006.04779

    :param alpha: The weight of the conservative penalty. By default 0.01, or 0.1 for discrete actions.
    :param n_action_samples: The number of actions in the penalty from each of three distributions: uniform, the actor
        at the state, and the actor at the next state.
    :param target_penalty: Learn the weight as a Lagrange multiplier, from 1 and in place of ``alpha``, so that the
        penalty stays below this value.
    :param kwargs: See :class:`ValueLearner`.
    """

    saved_as = "CQL"
    policy: CQLPolicy
    policy_aliases = make_policy_aliases(CQLPolicy)
    search_space = ValueLearner.search_space | {"alpha": (0.003, 10.0)}
    _non_negative_settings, _count_settings = ("alpha",), ("n_action_samples",)
    _box_settings = (*DiscreteLearner._box_settings, "n_action_samples", "target_penalty")

    def __init__(
        self,
        policy: str | type[CQLPolicy],
        env: EnvSource | None = None,
        dataset: DatasetSource = None,
        *,
        alpha: float | None = None,
        n_action_samples: int = 3,
        target_penalty: float | None = None,
        **kwargs: Unpack[ValueKwargs],
    ) -> None:
        self.alpha = cast(float, alpha)  # _infer_settings replaces None
        self.n_action_samples, self.target_penalty = n_action_samples, target_penalty
        super().__init__(policy, env, dataset, **kwargs)

    def _infer_settings(self, dataset: OfflineDataset) -> Kwargs:
        default = 0.1 if self.has_discrete_actions else 0.01
        return super()._infer_settings(dataset) | {"alpha": default if self.alpha is None else self.alpha}

    def _infer_policy_arguments(self) -> Kwargs:
        return {} if self.has_discrete_actions else {"actor": "squashed"}

    def _discrete_loss(self, batch: DiscreteBatch) -> Loss:
        q_values = self.discrete_policy.compute_q_values(batch.candidates)  # (critic, B, action)
        logged_q = batch.select_logged(q_values)
        penalty = (mask_logits(q_values, batch.candidates.is_valid).logsumexp(dim=2) - logged_q).mean(dim=1).sum()
        td_error = self._compute_td_error(logged_q, batch, self._compute_double_q_values(batch))
        return td_error + self.alpha * penalty, {"td_error": td_error, "conservative_penalty": penalty}

    def _critic_loss(self, batch: EncodedBatch) -> Loss:
        policy, count = self.policy, self.n_action_samples
        with th.no_grad():
            actions, _ = policy.actor.rsample(batch.features, policy.noise, count)
            next_actions, _ = policy.actor.rsample(batch.next_features, policy.noise, count + 1)
            next_values = policy.critic_target(batch.next_features, next_actions[0]).amin(dim=0)
            actions = th.cat([batch.actions[None], policy.noise.uniform(actions.shape), actions, next_actions[1:]])
        q_values = policy.critic(batch.features, actions)  # (critic, action, B)
        logged_q = q_values[:, 0]
        penalty = (q_values.logsumexp(dim=1) - logged_q).mean(dim=1).sum()
        td_error = self._compute_td_error(logged_q, batch, next_values)
        metrics = {"td_error": td_error, "conservative_penalty": penalty}
        if self.target_penalty is None:
            return td_error + self.alpha * penalty, metrics
        weight = policy.log_penalty_weight.clamp(max=MAX_LOG_PENALTY_WEIGHT).exp()
        weight_loss = -weight * (penalty.detach() - self.target_penalty) / 2
        return td_error + weight.detach() * penalty + weight_loss, metrics | {"penalty_weight": weight}

    def _actor_loss(self, batch: EncodedBatch) -> Loss:
        """Return the sum of the actor's loss and that of its entropy coefficient."""
        policy = self.policy
        actions, log_probs = policy.actor.rsample(batch.features, policy.noise)
        log_weight = policy.actor.get_parameter("log_entropy_weight")
        actor_q, entropy = policy.critic(batch.features, actions[0]).min(dim=0).values.mean(), -log_probs.mean()
        weight, weight_loss = log_weight.detach().exp(), log_weight * (entropy.detach() + actions.shape[-1])
        metrics = {"actor_q": actor_q, "entropy": entropy, "entropy_weight": weight}
        return weight_loss - actor_q - weight * entropy, metrics
