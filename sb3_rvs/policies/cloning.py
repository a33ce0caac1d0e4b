"""The policy of BC and RvS: one network from an observation, and optionally an outcome, to an action."""

from collections.abc import Iterator, Sequence
from typing import Literal, Unpack

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule
from torch import nn
from torch.nn import functional as F

from sb3_rvs.buffers.base import CloningSamples, MaskedCloningSamples, OfflineBuffer
from sb3_rvs.buffers.batches import ActionCandidates, CloningBatch, EncoderInputs, Loss
from sb3_rvs.common.checks import check_count
from sb3_rvs.common.trees import Tree
from sb3_rvs.networks.heads import CategoricalHead, DiscreteHead, GaussianHead, Head, TruncatedGaussianHead
from sb3_rvs.networks.logged_action_head import LoggedActionHead
from sb3_rvs.networks.mlp import ActivationFactory, make_hidden_layers
from sb3_rvs.networks.numpy_inference import apply_module, unnormalize
from sb3_rvs.networks.waypoints import Waypoints
from sb3_rvs.policies.conditioned import ConditionedKwargs, ConditionedPolicy
from sb3_rvs.policies.distribution import mask_logits
from sb3_rvs.policies.maskable import MaskableKwargs, MaskablePolicy, discard_resized_state


class CloningPolicyKwargs(ConditionedKwargs, MaskableKwargs, total=False):
    pass


class CloningPolicy(ConditionedPolicy[CloningBatch], MaskablePolicy):
    """Serves as ``"MlpPolicy"``, ``"CnnPolicy"`` and ``"MultiInputPolicy"``, for any supported spaces.

    :param net_arch: The widths of the hidden layers.
    :param activation_fn: The activation after each hidden layer.
    :param dropout: The dropout probability after each hidden layer.
    :param head: ``"gaussian"``, ``"truncated"`` or ``"categorical"``. By default, Box actions get a Gaussian,
        which RvS on goals truncates if the logged actions are uniformly distributed.
    :param n_bins: The number of values per dimension of a categorical head on Box actions.
    :param max_joint_classes: The largest number of distinct actions that get one joint softmax.
    :param min_log_std: The lower bound of a Gaussian head's log standard deviation, or None.
    :param logged_actions_only: Set by the algorithm. Restricts discrete actions to those that were logged.
    :param n_landmarks: Set by ``RvS(stitching=True)``, like ``goal_columns``. See :class:`Waypoints`.
    :param waypoint_reach: The ``reach`` of :class:`Waypoints`.
    :param max_outcome: Set by the algorithm. Outcomes are clipped to this value, in training and when acting.
    :param kwargs: See :class:`ConditionedPolicy`, :class:`MaskablePolicy` and :class:`EncoderPolicy`.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        net_arch: Sequence[int] = (256, 256),
        activation_fn: ActivationFactory = nn.ReLU,
        dropout: float = 0.0,
        head: Literal["gaussian", "truncated", "categorical"] | None = None,
        n_bins: int = 3,
        max_joint_classes: int = 256,
        min_log_std: float | None = -5.0,
        logged_actions_only: bool = False,
        n_landmarks: int | None = None,
        waypoint_reach: float = 2.0,
        goal_columns: Sequence[int] | None = None,
        max_outcome: float | None = None,
        **kwargs: Unpack[CloningPolicyKwargs],
    ) -> None:
        super().__init__(observation_space, action_space, **kwargs)  # type: ignore[misc]
        self.mlp, hidden_dim = make_hidden_layers(self.n_features, net_arch, activation_fn, dropout)
        self.head: Head
        if head in ("gaussian", None) and isinstance(action_space, spaces.Box):
            self.head = GaussianHead(hidden_dim, action_space, self.normalize, min_log_std)
        elif head == "truncated" and isinstance(action_space, spaces.Box):
            self.head = TruncatedGaussianHead(hidden_dim, action_space, min_log_std)
        elif head in ("categorical", None) and logged_actions_only and not isinstance(action_space, spaces.Box):
            self.head = LoggedActionHead(hidden_dim, action_space, max_joint_classes)
            self.register_load_state_dict_post_hook(_reset_resized_head)
        elif head in ("categorical", None):
            self.head = CategoricalHead(hidden_dim, action_space, check_count(n_bins, "n_bins", 2), max_joint_classes)
        else:
            raise ValueError(
                f"head must be 'categorical' or, for Box actions, 'gaussian' or 'truncated', not {head!r}."
            )
        self.max_outcome, self.waypoints = max_outcome, None
        if n_landmarks is not None:
            self.waypoints = Waypoints(self.outcome_space, n_landmarks, waypoint_reach, goal_columns)
        self.optimizer = self._make_optimizer([{"params": list(self.parameters())}], lr_schedule(1))

    def fit(self, buffer: OfflineBuffer) -> None:
        self._fit_inputs(buffer)
        self._fit_feature_scale(buffer)
        self.head.fit(buffer.actions.reshape(len(buffer.actions), -1))
        if self.waypoints is not None:
            self.waypoints.fit(buffer)

    def add_actions(self, actions: th.Tensor) -> None:
        if isinstance(self.head, LoggedActionHead):
            self.head.add_actions(actions.reshape(len(actions), -1), self.optimizer)
            self.has_replaced_actions = False

    def raise_max_outcome(self, outcome: float) -> None:
        """Raise ``max_outcome`` to ``outcome``, if the policy has one and it is lower."""
        if self.max_outcome is not None:
            self.max_outcome = self.arguments["max_outcome"] = max(self.max_outcome, outcome)

    def _get_condition(self, observations: Tree) -> Tree:
        outcomes = super()._get_condition(observations)
        return outcomes if self.waypoints is None else self.waypoints(observations, outcomes)

    def _prepare_inputs(self, observations: Tree, outcomes: Tree = None) -> EncoderInputs:
        clipped = outcomes if self.max_outcome is None else outcomes.clamp(max=self.max_outcome)
        return super()._prepare_inputs(observations, clipped)

    def _find_out_of_range_actions(self, buffer: OfflineBuffer) -> Iterator[th.Tensor]:
        if isinstance(self.head, GaussianHead) and not self.head.normalizer.std.all():
            yield from map(self.head.normalizer.find_constant_column_mismatches, buffer.iter_action_chunks())

    def prepare(self, samples: CloningSamples | MaskedCloningSamples) -> CloningBatch:
        inputs = self._prepare_observations(samples.observations, samples.outcomes)
        actions = samples.actions.reshape(len(samples.actions), -1)
        if self.uses_action_masks and isinstance(samples, MaskedCloningSamples):
            return CloningBatch(inputs, self._get_discrete_head().find_rows(actions), samples.action_masks)
        return CloningBatch(inputs, self.head.prepare(actions))

    def compute_loss(self, batch: CloningBatch) -> Loss:
        """Return the mean of -log pi(action | observation, outcome), normalized over the valid actions."""
        features = self.encode_inputs(batch.inputs)
        if batch.action_masks is None:
            return self.head.compute_loss(self.mlp(features), batch.targets), {}
        logits = self.compute_logits(ActionCandidates(features, self.find_valid_actions(batch.action_masks)))
        return F.cross_entropy(logits, batch.targets), {}

    def _get_discrete_head(self) -> DiscreteHead:
        assert isinstance(self.head, DiscreteHead)
        return self.head

    def get_action_table(self) -> th.Tensor:
        return self._get_discrete_head().get_table()

    def compute_logits(self, candidates: ActionCandidates) -> th.Tensor:
        return mask_logits(
            self._get_discrete_head().compute_row_logits(self.mlp(candidates.features)), candidates.is_valid
        )

    def _find_mode_rows(self, candidates: ActionCandidates, logits: th.Tensor) -> th.Tensor:
        head, best_rows = self.head, logits.argmax(dim=1)
        if self.uses_action_masks or not isinstance(head, LoggedActionHead) or head.is_joint:
            return best_rows
        # Without masks, the autoregressive head chooses greedily. A mask that allows its choice must not change it.
        rows = head.find_rows(head.select_actions(self.mlp(candidates.features), deterministic=True))
        is_valid = candidates.is_valid
        return rows if is_valid is None else th.where(is_valid.gather(1, rows[:, None])[:, 0], rows, best_rows)

    def forward(self, observations: Tree, deterministic: bool = False) -> th.Tensor:
        """Return flat actions for a batch of raw observations, under the current command."""
        if self.uses_action_masks:
            return self._select_valid_actions(observations, deterministic, None)
        return self.head.select_actions(self.mlp(self.encode_observations(observations)), deterministic)

    def _predict_arrays(self, batch: Tree, deterministic: bool) -> th.Tensor | np.ndarray:
        command, head, outcome = self.command, self.head, None
        if command is not None:
            if self.waypoints is not None or (outcome := command.get_numpy_outcome(batch)) is None:
                return super()._predict_arrays(batch, deterministic)
            outcome = outcome if self.max_outcome is None else np.minimum(outcome, self.max_outcome)
        if (features := self._encode_numpy(batch, outcome)) is None:
            return super()._predict_arrays(batch, deterministic)
        hidden = apply_module(self.mlp, features)
        if deterministic and isinstance(head, GaussianHead) and type(head) in (GaussianHead, TruncatedGaussianHead):
            return unnormalize(head.normalizer, apply_module(head.linear, hidden))
        with th.inference_mode():
            return head.select_actions(th.from_numpy(hidden), deterministic)


def _reset_resized_head(policy: CloningPolicy, _: object) -> None:
    assert isinstance(policy.head, LoggedActionHead | None)  # the critics of online policies keep no head
    if policy.head is not None:
        discard_resized_state(policy, policy.head)
