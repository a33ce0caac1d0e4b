"""TD3 on a fixed dataset, as ExORL runs it."""

from typing import ClassVar, Unpack

import torch as th

from sb3_rvs.algorithms.value import ValueKwargs, ValueLearner
from sb3_rvs.buffers.batches import EncodedBatch, Loss
from sb3_rvs.common.types import DatasetSource, EnvSource, Kwargs, Names
from sb3_rvs.policies.actor_critic import ActorCriticPolicy

ACTION_LIMIT = 1 - 1e-6


class TD3Kwargs(ValueKwargs, total=False):
    target_policy_noise: float
    target_noise_clip: float
    target_actor: bool
    noisy_actor: bool
    first_critic_only: bool


class OfflineTD3(ValueLearner):
    """Maximizes Q without a behavior constraint, so it needs data that covers many actions in every state.

    Papers: https://arxiv.org/abs/1802.09477 (TD3), https://arxiv.org/abs/2201.13425 (ExORL)

    :param target_policy_noise: The standard deviation of the smoothing noise on actions, which are scaled to [-1, 1].
    :param target_noise_clip: The largest magnitude of that noise.
    :param target_actor: Bootstrap with a target network of the actor, not with the actor itself.
    :param noisy_actor: Add the smoothing noise in the actor's loss too.
    :param first_critic_only: Use the first critic in the actor's loss, not the minimum over all.
    :param kwargs: See :class:`ValueLearner`.
    """

    saved_as = "OfflineTD3"
    search_space = ValueLearner.search_space | {"policy_delay": [1, 2], "target_policy_noise": [0.1, 0.2, 0.3]}
    _fixed_settings = (*ValueLearner._fixed_settings, "target_actor")
    _non_negative_settings: ClassVar[Names] = ("target_policy_noise", "target_noise_clip")

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: EnvSource | None = None,
        dataset: DatasetSource = None,
        *,
        target_policy_noise: float = 0.2,
        target_noise_clip: float = 0.3,
        target_actor: bool = False,
        noisy_actor: bool = True,
        first_critic_only: bool = False,
        **kwargs: Unpack[ValueKwargs],
    ) -> None:
        self.target_policy_noise, self.target_noise_clip = target_policy_noise, target_noise_clip
        self.target_actor, self.noisy_actor, self.first_critic_only = target_actor, noisy_actor, first_critic_only
        super().__init__(policy, env, dataset, **kwargs)

    def _infer_policy_arguments(self) -> Kwargs:
        return {"actor_target": self.target_actor}

    def _add_noise(self, actions: th.Tensor) -> th.Tensor:
        """Add clipped noise, and clamp the result to the bounds with a straight-through gradient."""
        clip = self.target_noise_clip
        noisy = actions + self.policy.noise(actions.shape).mul_(self.target_policy_noise).clamp_(-clip, clip)
        noisy.detach().clamp_(-ACTION_LIMIT, ACTION_LIMIT)
        return noisy

    def _compute_next_values(self, batch: EncodedBatch, next_actions: th.Tensor) -> th.Tensor:
        return self.policy.critic_target(batch.next_features, next_actions).amin(dim=0)

    def _critic_loss(self, batch: EncodedBatch) -> Loss:
        with th.no_grad():
            actor = self.policy.actor_target or self.policy.actor
            next_values = self._compute_next_values(batch, self._add_noise(actor(batch.next_features)))
        td_error = self._compute_td_error(self.policy.critic(batch.features, batch.actions), batch, next_values)
        return td_error, {"td_error": td_error}

    def _compute_actor_q(self, batch: EncodedBatch, actions: th.Tensor) -> th.Tensor:
        """Return Q of the actor's ``actions``, as its loss uses it."""
        actions = self._add_noise(actions) if self.noisy_actor else actions
        return self.policy.critic(batch.features, actions, self.first_critic_only).min(dim=0).values

    def _actor_loss(self, batch: EncodedBatch) -> Loss:
        actor_q = self._compute_actor_q(batch, self.policy.actor(batch.features)).mean()
        return -actor_q, {"actor_q": actor_q}


def get_mean_magnitude(values: th.Tensor) -> th.Tensor:
    """Return the mean absolute value without a gradient, to normalize the Q term of an actor's loss."""
    return values.detach().abs().mean().clamp(min=1e-8)
