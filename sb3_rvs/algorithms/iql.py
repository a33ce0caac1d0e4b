"""Implicit Q-learning."""

import math
from dataclasses import dataclass
from typing import ClassVar, Unpack, cast

import numpy as np
import torch as th

from sb3_rvs.algorithms.discrete import DiscreteLearner
from sb3_rvs.algorithms.value import ValueKwargs, ValueLearner
from sb3_rvs.buffers.batches import DiscreteBatch, EncodedBatch, Loss, TransitionBatch
from sb3_rvs.buffers.transition import TransitionBuffer
from sb3_rvs.common.types import DatasetSource, EnvSource, Kwargs
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.networks.actors import GaussianActor
from sb3_rvs.policies.actor_critic import ActorCriticPolicy

MAX_WEIGHT = 100.0
# With reward_scale="return_range", the best and the worst episode return differ by this much after scaling.
SCALED_RETURN_RANGE = 1000.0


@dataclass(frozen=True)
class IQLBatch(EncodedBatch):
    """:param advantages: (B,) target Q minus V before the update, with a gradient to V."""

    advantages: th.Tensor


class IQL(DiscreteLearner, ValueLearner):
    """Learns values from logged actions alone, and clones each action with the weight exp(beta * advantage).

    For discrete actions, the policy is that regression's optimum: a behavior model's probabilities times the weights.

    Paper: https://arxiv.org/abs/2110.06169

    :param expectile: V estimates this expectile of Q: 0.5 is the behavior policy's mean, and 1 its maximum.
    :param beta: The inverse temperature of the advantage weights. 0 is plain cloning. By default 3, or 10
        for discrete actions.
    :param deterministic_actor: Clone by squared error, not by a Gaussian's likelihood.
    :param cosine_decay: Multiply the actor's learning rate by a cosine decay to 0.
    :param kwargs: See :class:`ValueLearner`. ``reward_scale`` also accepts ``"return_range"``, the authors'
        normalization for locomotion: 1000 / (highest episode return - lowest episode return).
    """

    saved_as = "IQL"
    policy: ActorCriticPolicy
    policy_aliases = ValueLearner.policy_aliases
    search_space = ValueLearner.search_space | {"expectile": [0.6, 0.7, 0.8, 0.9], "beta": (0.5, 30.0)}
    _fixed_settings = (*ValueLearner._fixed_settings, "deterministic_actor")
    _box_settings = (*DiscreteLearner._box_settings, "deterministic_actor", "cosine_decay")
    _discrete_policy_settings = ("beta",)
    # Saved, so that load(reward_scale="return_range") restores the scale that the critics were trained with.
    _state_attributes: ClassVar[dict[str, str]] = {"return_range_scale": "_return_range_scale"}
    _return_range_scale: float | None = None
    _non_negative_settings, _fraction_settings = ("beta",), ("expectile",)

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: EnvSource | None = None,
        dataset: DatasetSource = None,
        *,
        expectile: float = 0.7,
        beta: float | None = None,
        deterministic_actor: bool = False,
        cosine_decay: bool = False,
        **kwargs: Unpack[ValueKwargs],
    ) -> None:
        self.expectile, self.beta = expectile, cast(float, beta)  # _infer_settings replaces None
        self.deterministic_actor, self.cosine_decay = deterministic_actor, cosine_decay
        super().__init__(policy, env, dataset, **kwargs)

    def _infer_settings(self, dataset: OfflineDataset) -> Kwargs:
        settings, returns = super()._infer_settings(dataset), dataset.episode_returns[~dataset.episode_partial]
        if isinstance(self.reward_scale, str) and not settings["hindsight"] and len(np.unique(returns)) > 1:
            settings["_return_range_scale"] = SCALED_RETURN_RANGE / float(np.ptp(returns))
        default_beta = 10.0 if self.has_discrete_actions else 3.0
        return settings | {"beta": default_beta if self.beta is None else self.beta}

    def _check_settings(self) -> None:
        if isinstance(self.reward_scale, str):
            if self.reward_scale != "return_range" or self._return_range_scale is None:
                raise ValueError(
                    f"Cannot use reward_scale={self.reward_scale!r}. Pass a number, or create the model with "
                    "reward_scale='return_range', hindsight=False and complete episodes whose returns differ."
                )
            self.reward_scale = self._return_range_scale
        super()._check_settings()

    def _infer_policy_arguments(self) -> Kwargs:
        if self.has_discrete_actions:
            return {"behavior": True, "value": True, "behavior_weight": 1.0, "threshold": 1 / MAX_WEIGHT}
        actor = "deterministic" if self.deterministic_actor else "gaussian"
        return {"actor": actor, "value": True, "architecture": "plain"}

    def _get_actor_learning_rate(self) -> float:
        factor = (1 - math.cos(math.pi * self._get_decay_progress())) / 2 if self.cosine_decay else 1
        return factor * super()._get_actor_learning_rate()

    def _encode_batch(self, batch: TransitionBatch) -> EncodedBatch:
        policy, batch = self.policy, super()._encode_batch(batch)
        if self.has_discrete_actions:
            return batch
        assert policy.value is not None
        with th.no_grad():
            q_targets = policy.critic_target(batch.features, batch.actions).amin(dim=0)
        return IQLBatch(**vars(batch), advantages=q_targets - policy.value(batch.features)[:, 0])

    def _critic_loss(self, batch: IQLBatch) -> Loss:  # type: ignore[override]
        """Return the sum of V's and the critics' losses. They share no weights, and need no result of each other."""
        return self._compute_value_losses(batch, batch.advantages, self.policy.critic(batch.features, batch.actions))

    def _compute_value_losses(self, batch: EncodedBatch, advantages: th.Tensor, q_values: th.Tensor) -> Loss:
        assert self.policy.value is not None
        with th.no_grad():
            next_values = self.policy.value(batch.next_features)[:, 0]
            if self.has_discrete_actions:  # the expectile turns approximation errors into a bias that accumulates
                assert isinstance(self.replay_buffer, TransitionBuffer) and self.reward_scale
                next_values.clamp_(max=self.replay_buffer.reference_returns["max_return"] * self.reward_scale)
        value_loss = (th.where(advantages < 0, 1 - self.expectile, self.expectile) * advantages.square()).mean()
        td_error = self._compute_td_error(q_values, batch, next_values) / len(q_values)
        return value_loss + td_error, {"value_loss": value_loss, "td_error": td_error}

    def _discrete_loss(self, batch: DiscreteBatch) -> Loss:
        policy = self.discrete_policy
        assert policy.value is not None
        with th.no_grad():
            q_targets = batch.select_logged(policy.compute_q_values(batch.candidates, use_target=True)).amin(dim=0)
        q_values = batch.select_logged(policy.compute_q_values(batch.candidates))
        loss, metrics = self._compute_value_losses(batch, q_targets - policy.value(batch.features)[:, 0], q_values)
        bc_loss = self._compute_bc_loss(batch)
        return loss + bc_loss, metrics | {"bc_loss": bc_loss}

    def _actor_loss(self, batch: IQLBatch) -> Loss:  # type: ignore[override]
        actor, weights = self.policy.actor, (self.beta * batch.advantages.detach()).exp().clamp(max=MAX_WEIGHT)
        if isinstance(actor, GaussianActor):
            errors = -actor.log_prob(batch.features, batch.actions)
        else:
            errors = (actor(batch.features) - batch.actions).square().sum(dim=1)
        return (weights * errors).mean(), {"advantage_weight": weights.mean()}
