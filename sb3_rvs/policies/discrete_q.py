"""The policy of the value-based learners for discrete actions."""

import math
from collections.abc import Iterator
from typing import Unpack, cast

import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule

from sb3_rvs.buffers.base import OfflineBuffer
from sb3_rvs.buffers.batches import ActionCandidates, MaskedTransitionBatch, RowSample
from sb3_rvs.buffers.transition import MaskedTransitionSamples, TransitionSamples
from sb3_rvs.common.checks import check_range
from sb3_rvs.common.trees import Tree
from sb3_rvs.common.types import Kwargs
from sb3_rvs.networks.critics import CriticEnsemble, DuelingOutput, EnsembleLinear
from sb3_rvs.networks.logged_actions import LoggedActions
from sb3_rvs.policies.distribution import expand_to_space, mask_logits
from sb3_rvs.policies.maskable import MaskableKwargs, MaskablePolicy, discard_resized_state
from sb3_rvs.policies.q_function import QPolicy, QPolicyKwargs

# With more logged combinations than this, a loss sees the logged action and a uniform sample of this size.
MAX_CANDIDATES = 512
DEFAULT_NET_ARCH = (128, 128)


class DiscreteQKwargs(QPolicyKwargs, MaskableKwargs, total=False):
    pass


class DiscreteQPolicy(QPolicy, MaskablePolicy):
    """Dueling critics for the logged actions, and a softmax over their values.

    Up to ``max_joint_classes`` logged actions have one advantage each. Above that, an action's advantage is a sum with
    one term per dimension, and so is its logit in the behavior model.

    :param beta: The inverse temperature of the softmax, whose values are in the units of the scaled rewards.
    :param threshold: Exclude the actions whose behavior probability is below this fraction of the largest.
    :param behavior_weight: The weight of the behavior model's log probabilities in the logits.
    :param behavior: Set by the algorithm, like ``value``. They add a behavior model and a network for V.
    :param max_joint_classes: The largest number of distinct actions that get one output each.
    :param kwargs: See :class:`QPolicy` and :class:`MaskablePolicy`. The default networks are plain, of width 128.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        beta: float = 30.0,
        threshold: float = 0.0,
        behavior_weight: float = 0.0,
        behavior: bool = False,
        value: bool = False,
        max_joint_classes: int = 256,
        **kwargs: Unpack[DiscreteQKwargs],
    ) -> None:
        self.beta, self.threshold = check_range(beta, "beta", 0, math.inf), check_range(threshold, "threshold", 0, 1)
        self.behavior_weight = check_range(behavior_weight, "behavior_weight", 0, math.inf)
        if (threshold or behavior_weight) and not behavior:
            raise ValueError("threshold and behavior_weight need a behavior model, as IQL and BCQ have.")
        self.arguments["net_arch"] = kwargs.setdefault("net_arch", DEFAULT_NET_ARCH)
        self.arguments["architecture"] = kwargs.setdefault("architecture", "plain")
        self._has_behavior, self._has_value, self._max_joint_classes = behavior, value, max_joint_classes
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)  # type: ignore[misc]
        self.register_load_state_dict_post_hook(_reset_resized_outputs)

    def _make_critic(self, member_count: int) -> CriticEnsemble:
        # It is registered before the networks, so that it resizes them before they load their weights.
        self.logged_actions = LoggedActions(self.action_space, self._max_joint_classes)
        widths = self.net_arch["qf"]
        critic = CriticEnsemble(
            [self.make_mlp(self.n_features, widths, 1, is_critic=True) for _ in range(member_count)]
        )
        critic.layers[-1] = DuelingOutput(cast(EnsembleLinear, critic.layers[-1]))
        return critic

    def _build(self, learning_rate: float) -> None:
        self.value = self.make_mlp(self.n_features, self.net_arch["qf"], 1, is_critic=True) if self._has_value else None
        self.behavior = self.make_mlp(self.n_features, self.net_arch["pi"], 1) if self._has_behavior else None
        layers = [critic.layers[-1].get_submodule("advantage") for critic in (self.critic, self.critic_target)]
        self.logged_actions.attach_output_layers(layers if self.behavior is None else [*layers, self.behavior[-1]])
        self._add_parameters()
        super()._build(learning_rate)

    def _add_parameters(self) -> None:
        """Add a subclass's weights, which learn together with the critics."""

    # Data

    def _fit_actions(self, buffer: OfflineBuffer) -> None:
        self.logged_actions.fit(buffer.actions.reshape(len(buffer.actions), -1))

    def add_actions(self, actions: th.Tensor) -> None:
        self.logged_actions.add_actions(actions.reshape(len(actions), -1), self.optimizer)
        self.has_replaced_actions = False

    def _find_out_of_range_actions(self, buffer: OfflineBuffer) -> Iterator[th.Tensor]:
        yield from ()

    def get_action_table(self) -> th.Tensor:
        return self.logged_actions.table

    def _prepare_actions(self, actions: th.Tensor) -> th.Tensor:
        return self.logged_actions.find_rows(actions.reshape(len(actions), -1))

    def prepare(self, samples: TransitionSamples) -> MaskedTransitionBatch:
        has_masks = self.uses_action_masks and isinstance(samples, MaskedTransitionSamples)
        names = "action_masks", "next_action_masks"
        masks: Kwargs = {name: getattr(samples, name) if has_masks else None for name in names}
        return MaskedTransitionBatch(**vars(super().prepare(samples)), **masks)

    def sample_rows(self, logged_rows: th.Tensor) -> RowSample | None:
        """Return the subset of the action table that a loss sees, or None for all of it."""
        row_count = len(self.logged_actions.table)
        if self.logged_actions.is_joint or row_count <= MAX_CANDIDATES:
            return None
        shared_rows = th.randint(row_count, (MAX_CANDIDATES,), generator=self.noise.generator, device=self.device)
        return RowSample(logged_rows, shared_rows)

    # Values and logits of candidates

    def compute_q_values(self, candidates: ActionCandidates, use_target: bool = False) -> th.Tensor:
        """Return Q with shape (n_critics, B, C), in scaled reward units. Invalid actions are not masked."""
        critic = self.critic_target if use_target else self.critic
        outputs = critic.layers(candidates.features.expand(critic.member_count, -1, -1))
        return outputs[..., :1] + self.logged_actions.sum_outputs(outputs[..., 1:], candidates.sample)

    def reduce_q_values(self, q_values: th.Tensor) -> th.Tensor:
        """Combine the critics' values along the first axis, both for acting and in the targets."""
        return q_values.amin(dim=0)

    def compute_behavior_log_probs(self, candidates: ActionCandidates) -> th.Tensor:
        """Return the behavior model's log probabilities with shape (B, C), normalized over the valid actions."""
        assert self.behavior is not None
        logits = self.logged_actions.sum_outputs(self.behavior(candidates.features), candidates.sample)
        return mask_logits(logits, candidates.is_valid).log_softmax(dim=1)

    def compute_logits(self, candidates: ActionCandidates) -> th.Tensor:
        logits, is_valid = self.beta * self.reduce_q_values(self.compute_q_values(candidates)), candidates.is_valid
        if self.threshold or self.behavior_weight:
            log_probs = self.compute_behavior_log_probs(candidates)
            logits = logits.add(log_probs, alpha=self.behavior_weight)
            if self.threshold:
                is_valid = log_probs >= log_probs.amax(dim=1, keepdim=True) + math.log(self.threshold)
        return mask_logits(logits, is_valid)

    # Raw observations

    def compute_action_values(self, observations: Tree) -> th.Tensor:
        """Return Q of the whole action space, (n_critics, B, action count), as :func:`expand_to_space` orders it."""
        features = self.encode_observations(self._as_tensor_batch(observations))
        q_values = self.compute_q_values(ActionCandidates(features, None))
        return expand_to_space(q_values, self.get_action_table(), self.action_space)

    def q_values(self, observations: Tree, actions: th.Tensor) -> th.Tensor:
        flat, table = actions.reshape(len(actions), -1), self.get_action_table()
        rows = self._prepare_actions(flat).clamp(0, len(table) - 1)
        if (table[rows] != flat).any():
            raise ValueError("q_values got an action that was never logged. The critics have no output for it.")
        candidates = ActionCandidates(self.encode_observations(observations), None, RowSample(rows, rows[:0]))
        return self.compute_q_values(candidates)[..., 0]

    def forward(self, observations: Tree, deterministic: bool = False) -> th.Tensor:
        """Return flat actions for a batch of raw observations."""
        return self._select_valid_actions(observations, deterministic, None)


def _reset_resized_outputs(policy: DiscreteQPolicy, _: object) -> None:
    discard_resized_state(policy, policy.logged_actions)
