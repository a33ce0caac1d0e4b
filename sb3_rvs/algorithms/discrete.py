"""The base of learners that fit Q functions of discrete actions."""

from abc import abstractmethod
from dataclasses import fields
from typing import ClassVar

import torch as th
from gymnasium import spaces
from torch.nn import functional as F

from sb3_rvs.algorithms.critic import CriticLearner
from sb3_rvs.algorithms.value import ValueLearner
from sb3_rvs.buffers.batches import (
    ActionCandidates,
    DiscreteBatch,
    EncodedBatch,
    Loss,
    MaskedTransitionBatch,
    TransitionBatch,
)
from sb3_rvs.common.signatures import get_parameters
from sb3_rvs.common.types import Kwargs, Names
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.policies.discrete_q import DiscreteQPolicy
from sb3_rvs.training.engine import UpdateEngine
from sb3_rvs.training.model import make_policy_aliases


class DiscreteLearner(CriticLearner):
    """Each timestep updates all networks of a :class:`DiscreteQPolicy` by one loss, and then the target critics.

    A class that also derives from :class:`ValueLearner`, after this one, uses that base for Box actions.
    """

    policy_aliases = make_policy_aliases(DiscreteQPolicy)
    #: The policy that ``"MlpPolicy"`` and the other names mean for discrete actions.
    discrete_policy_class: ClassVar[type[DiscreteQPolicy]] = DiscreteQPolicy
    #: The settings that are also arguments and attributes of that policy.
    _discrete_policy_settings: ClassVar[Names] = ()
    #: The settings that have no effect on discrete actions.
    _box_settings: ClassVar[Names] = ("policy_delay", "actor_learning_rate")

    @abstractmethod
    def _discrete_loss(self, batch: DiscreteBatch) -> Loss:
        """Return the loss of the critics and any further networks, and its terms."""

    @property
    def has_discrete_actions(self) -> bool:
        return not isinstance(self.action_space, spaces.Box)

    @property
    def discrete_policy(self) -> DiscreteQPolicy:
        """``policy``, with its type for discrete actions."""
        assert isinstance(self.policy, DiscreteQPolicy)
        return self.policy

    # Settings

    def _check_action_space(self) -> None:
        if not (self.has_discrete_actions or isinstance(self, ValueLearner)):
            raise ValueError(
                f"{type(self).__name__} needs discrete actions, not {self.action_space}. IQL, CQL, RvS and BC learn "
                "Box actions. If a log's actions are categories, pass discrete=True to load_dataset."
            )

    def _infer_settings(self, dataset: OfflineDataset) -> Kwargs:
        is_alias = self.has_discrete_actions and self.policy_class in self.policy_aliases.values()
        is_replaced = is_alias and not issubclass(self.policy_class, self.discrete_policy_class)
        return super()._infer_settings(dataset) | ({"policy_class": self.discrete_policy_class} if is_replaced else {})

    def _check_settings(self) -> None:
        super()._check_settings()
        name, parameters = type(self).__name__, get_parameters(type(self))
        if (
            isinstance(self.policy_class, type)
            and issubclass(self.policy_class, DiscreteQPolicy) != self.has_discrete_actions
        ):
            raise ValueError(f"{self.policy_class.__name__} does not fit {self.action_space}. Pass 'MlpPolicy'.")
        if not self.has_discrete_actions:
            return
        if unused := [x for x in self._box_settings if x in parameters and getattr(self, x) != parameters[x].default]:
            raise ValueError(f"{name} has no actor for discrete actions, so {unused} would have no effect. Omit them.")
        if names := [x for x in self._discrete_policy_settings if x in self.policy_kwargs]:
            raise ValueError(f"Pass {names} to {name} itself, not in policy_kwargs.")

    def _get_policy_settings(self) -> Kwargs:
        return {name: getattr(self, name) for name in self._discrete_policy_settings if self.has_discrete_actions}

    def _change_setting(self, name: str, value: object) -> None:
        super()._change_setting(name, value)
        vars(self.policy).update(settings := self._get_policy_settings())
        self.policy.arguments |= settings

    # Updates

    def _before_update(self) -> None:
        if self.has_discrete_actions:
            CriticLearner._before_update(self)
        else:
            super()._before_update()

    def _update(self, engine: UpdateEngine[TransitionBatch], batch: TransitionBatch) -> None:
        if self.has_discrete_actions:
            CriticLearner._update(self, engine, batch)
        else:
            super()._update(engine, batch)

    def _encode_batch(self, batch: TransitionBatch) -> EncodedBatch:
        if not isinstance(batch, MaskedTransitionBatch):
            return super()._encode_batch(batch)
        policy, masks = self.discrete_policy, batch.action_masks
        unmasked: Kwargs = {field.name: batch[field.name] for field in fields(TransitionBatch)}
        encoded = super()._encode_batch(TransitionBatch(**unmasked))
        sample, next_sample = policy.sample_rows(batch.actions), policy.sample_rows(batch.next_actions)
        is_valid = None if masks is None else policy.find_valid_actions(masks, sample)
        with th.no_grad():
            next_candidates = policy.make_candidates(encoded.next_features, batch.next_action_masks, next_sample)
        names = () if sample is None else ("actions", "next_actions")
        indices: Kwargs = dict.fromkeys(names, th.zeros_like(batch.actions))
        candidates = ActionCandidates(encoded.features, is_valid, sample)
        return DiscreteBatch(**vars(encoded) | indices, candidates=candidates, next_candidates=next_candidates)

    def _loss(self, batch: TransitionBatch) -> Loss:
        if not isinstance(batch, MaskedTransitionBatch):
            return super()._loss(batch)
        encoded = self._encode_batch(batch)
        assert isinstance(encoded, DiscreteBatch)
        loss, metrics = self._discrete_loss(encoded)
        if batch.action_masks is None:
            return loss, metrics
        mask_loss = self.discrete_policy.compute_mask_loss(encoded.features, batch.action_masks)
        return loss + mask_loss, metrics | {"mask_loss": mask_loss}

    def _critic_loss(self, batch: EncodedBatch) -> Loss:
        assert isinstance(batch, DiscreteBatch)
        return self._discrete_loss(batch)

    @th.no_grad()
    def _compute_double_q_values(self, batch: DiscreteBatch) -> th.Tensor:
        """Return the target critics' value of the policy's deterministic action in each next state."""
        policy, candidates = self.discrete_policy, batch.next_candidates
        actions = policy.compute_logits(candidates).argmax(dim=1, keepdim=True)
        return policy.reduce_q_values(policy.compute_q_values(candidates, use_target=True)).gather(1, actions)[:, 0]

    def _compute_bc_loss(self, batch: DiscreteBatch) -> th.Tensor:
        """Return the behavior model's mean negative log-likelihood of the logged actions."""
        return F.nll_loss(self.discrete_policy.compute_behavior_log_probs(batch.candidates), batch.actions)

    def _estimate_values(self, batch: EncodedBatch) -> th.Tensor | None:
        if not isinstance(batch, DiscreteBatch):
            return super()._estimate_values(batch)
        policy = self.discrete_policy
        actions = th.stack([batch.actions, policy.compute_logits(batch.candidates).argmax(dim=1)], dim=1)
        return policy.reduce_q_values(policy.compute_q_values(batch.candidates)).gather(1, actions).T

    def _get_critic_scale(self, action_space: spaces.Space, env_id: str | None) -> float | None:
        if self.has_discrete_actions:
            return CriticLearner._get_critic_scale(self, action_space, env_id)
        return super()._get_critic_scale(action_space, env_id)
