"""Onestep RL: one step of policy improvement over the behavior policy."""

from typing import Unpack

import torch as th

from sb3_rvs.algorithms.value import ValueKwargs, ValueLearner
from sb3_rvs.buffers.batches import EncodedBatch, Loss
from sb3_rvs.common.types import DatasetSource, EnvSource, Kwargs
from sb3_rvs.networks.actors import GaussianActor
from sb3_rvs.policies.actor_critic import ActorCriticPolicy
from sb3_rvs.training.model import make_policy_aliases

MAX_WEIGHT = 100.0


class OnestepPolicy(ActorCriticPolicy):
    """Adds a Gaussian model of the behavior policy, which learns together with the critics."""

    actor: GaussianActor

    def _add_parameters(self) -> None:
        self.behavior = self._make_actor(GaussianActor)


class OnestepRL(ValueLearner):
    """Fits the behavior policy's Q by SARSA, and clones each action with the weight exp(beta * advantage).

    Paper: https://arxiv.org/abs/2106.08909

    :param beta: The inverse temperature of the advantage weights. 0 is plain cloning.
    :param n_action_samples: The number of the behavior model's actions whose mean Q is the advantage's baseline.
    :param kwargs: See :class:`ValueLearner`.
    """

    saved_as = "OnestepRL"
    policy: OnestepPolicy
    policy_aliases = make_policy_aliases(OnestepPolicy)
    search_space = ValueLearner.search_space | {"beta": (0.1, 30.0)}
    _non_negative_settings, _count_settings = ("beta",), ("n_action_samples",)

    def __init__(
        self,
        policy: str | type[OnestepPolicy],
        env: EnvSource | None = None,
        dataset: DatasetSource = None,
        *,
        beta: float = 3.0,
        n_action_samples: int = 10,
        **kwargs: Unpack[ValueKwargs],
    ) -> None:
        self.beta, self.n_action_samples = beta, n_action_samples
        super().__init__(policy, env, dataset, **kwargs)

    def _infer_policy_arguments(self) -> Kwargs:
        return {"actor": "gaussian", "architecture": "plain", "n_critics": 1}

    def _critic_loss(self, batch: EncodedBatch) -> Loss:
        """Return the SARSA error plus the behavior model's cloning loss. The two networks share no weights."""
        policy = self.policy
        with th.no_grad():  # where the log has no next action, the behavior model supplies one
            sampled = policy.behavior.sample(batch.next_features, policy.noise)
            next_actions = th.where(batch.has_next_action[:, None] > 0, batch.next_actions, sampled)
            next_values = policy.critic_target(batch.next_features, next_actions).mean(dim=0)
        td_error = self._compute_td_error(policy.critic(batch.features, batch.actions), batch, next_values)
        bc_loss = -policy.behavior.log_prob(batch.features, batch.actions).mean()
        return td_error + bc_loss, {"td_error": td_error, "bc_loss": bc_loss}

    def _actor_loss(self, batch: EncodedBatch) -> Loss:
        policy = self.policy
        with th.no_grad():
            sampled = policy.behavior.sample(batch.features, policy.noise, (self.n_action_samples,))
            q_values = policy.critic(batch.features, th.cat([batch.actions[None], sampled])).mean(dim=0)
            weights = (self.beta * (q_values[0] - q_values[1:].mean(dim=0))).exp().clamp(max=MAX_WEIGHT)
        log_probs = policy.actor.log_prob(batch.features, batch.actions)
        return -(weights * log_probs).mean(), {"advantage_weight": weights.mean()}
