"""What policies with discrete actions share: action masks, and the distribution over the valid logged actions."""

import math
from abc import abstractmethod
from typing import Unpack

import numpy as np
import torch as th
from gymnasium import spaces
from torch.nn import functional as F

from sb3_rvs.buffers.base import OfflineBuffer
from sb3_rvs.buffers.batches import ActionCandidates, RowSample
from sb3_rvs.common.spaces import get_discrete_ranges
from sb3_rvs.common.trees import Tree, iter_leaves
from sb3_rvs.networks.logged_actions import LoggedActions, sum_columns
from sb3_rvs.networks.mlp import make_mlp
from sb3_rvs.policies.distribution import TableDistribution
from sb3_rvs.policies.history import HistoryKwargs, HistoryPolicy

MASK_ESTIMATOR_WIDTHS = (64, 64)
# In an estimated mask, an action counts as valid if that is at least this fraction as probable as for any other action.
MIN_RELATIVE_VALIDITY = 0.9
# A batch of observations acts in chunks of about this many pairs of an observation and an action.
CHUNK_PAIRS = 1 << 22


class MaskableKwargs(HistoryKwargs, total=False):
    uses_action_masks: bool


class MaskablePolicy(HistoryPolicy):
    """Chooses among the rows of :meth:`get_action_table` that an action mask allows.

    :param uses_action_masks: Set by the algorithm if the dataset has masks. The policy then acts only with
        masks. Its ``mask_estimator`` serves the TD targets at final observations, which have no logged mask. A
        cloning policy does not train it, and has it only because saved models include it.
    :param kwargs: See :class:`HistoryPolicy`.
    """

    flag_offsets: th.Tensor  # per dimension, a value's index in a mask minus the value

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        uses_action_masks: bool = False,
        **kwargs: Unpack[HistoryKwargs],
    ) -> None:
        super().__init__(observation_space, action_space, **kwargs)
        self.uses_action_masks = uses_action_masks
        if uses_action_masks:
            self._require_discrete_actions("uses_action_masks")
        if not isinstance(action_space, spaces.Box):
            starts, counts = get_discrete_ranges(action_space)
            self.flag_count = int(counts.sum())
            self.register_buffer("flag_offsets", th.tensor(counts.cumsum() - counts - starts), persistent=False)
        if uses_action_masks:
            self.mask_estimator = make_mlp(self.n_features, MASK_ESTIMATOR_WIDTHS, self.flag_count)

    @abstractmethod
    def get_action_table(self) -> th.Tensor:
        """Return the flat actions that the policy can output, with shape (K, dimension)."""

    @abstractmethod
    def compute_logits(self, candidates: ActionCandidates) -> th.Tensor:
        """Return the policy's logits with shape (B, C), after :func:`mask_logits`."""

    def _find_mode_rows(self, candidates: ActionCandidates, logits: th.Tensor) -> th.Tensor:
        return logits.argmax(dim=1)

    def _require_discrete_actions(self, name: str) -> None:
        if isinstance(self.action_space, spaces.Box):
            raise ValueError(f"{name} needs discrete actions, not {self.action_space}.")

    def check_actions(self, buffer: OfflineBuffer) -> None:
        if self.uses_action_masks != (buffer.action_masks is not None):
            trained, found = ("with", "none") if self.uses_action_masks else ("without", "them")
            raise ValueError(
                f"The model was trained {trained} action_masks, but this dataset has {found}. Train a new model, or "
                f"load the dataset {trained} them."
            )
        super().check_actions(buffer)

    # Masks

    def find_valid_actions(self, masks: th.Tensor, sample: RowSample | None = None) -> th.Tensor:
        """Convert masks in MaskablePPO's layout to (B, C) flags: whether they allow every value of a candidate."""
        return sum_columns((~masks).float(), self.get_action_table() + self.flag_offsets, sample) == 0

    def make_candidates(
        self, features: th.Tensor, masks: th.Tensor | None = None, sample: RowSample | None = None
    ) -> ActionCandidates:
        """Return the actions to choose from. A mask that is None, or that allows none, is estimated if possible."""
        is_valid = None if masks is None else self.find_valid_actions(masks, sample)
        if self.uses_action_masks:
            flag_log_probs = -F.softplus(-self.mask_estimator(features).detach())
            log_probs = sum_columns(flag_log_probs, self.get_action_table() + self.flag_offsets, sample)
            is_likely = log_probs >= log_probs.amax(dim=1, keepdim=True) + math.log(MIN_RELATIVE_VALIDITY)
            is_valid = is_likely if is_valid is None else is_valid | (is_likely & ~is_valid.any(dim=1, keepdim=True))
        return ActionCandidates(features, is_valid, sample)

    def compute_mask_loss(self, features: th.Tensor, masks: th.Tensor) -> th.Tensor:
        """Return the mask estimator's binary cross-entropy, which trains no other network."""
        return F.binary_cross_entropy_with_logits(self.mask_estimator(features.detach()), masks.float())

    def _check_masks(self, action_masks: object, observations: Tree) -> th.Tensor | None:
        """Return one mask per observation, or raise ``ValueError`` unless each allows a logged action."""
        self.require_masks(action_masks)
        if action_masks is None:
            return None
        self._require_discrete_actions("action_masks")
        masks = action_masks.numpy(force=True) if isinstance(action_masks, th.Tensor) else np.asarray(action_masks)
        shape = len(next(iter_leaves(observations))[1]), self.flag_count
        if masks.shape not in (shape, shape[1:], (1, self.flag_count)):
            raise ValueError(
                f"action_masks must have the shape {shape[1:]} or {shape}, with one flag per value of each dimension "
                f"of {self.action_space}, not {masks.shape}. If the environment has more actions than the log, pass it "
                "as env= when you create the model."
            )
        if masks.dtype != bool and not np.isin(masks, (0, 1)).all():
            raise ValueError("action_masks must hold True or 1 for each valid action, and False or 0 for the others.")
        flags = th.tensor(masks.astype(bool), device=self.device).reshape(-1, self.flag_count)
        has_action = th.cat([self.find_valid_actions(part).any(dim=1) for part in flags.split(self._get_chunk_size())])
        if not has_action.all():
            raise ValueError(
                f"Row {int(has_action.int().argmin())} of action_masks allows none of the actions that were logged, "
                "and the policy outputs no others. Allow a logged action, or train on data that has an allowed one."
            )
        return flags.expand(shape)

    # Acting

    def _get_chunk_size(self) -> int:
        return max(CHUNK_PAIRS // len(self.get_action_table()), 1)

    def _make_distribution(self, features: th.Tensor, masks: th.Tensor | None) -> TableDistribution:
        self.require_masks(masks)
        is_valid = None if masks is None else self.find_valid_actions(masks)
        logits = self.compute_logits(candidates := ActionCandidates(features, is_valid))
        mode_rows = self._find_mode_rows(candidates, logits)
        if is_valid is not None and th.compiler.is_exporting():  # An index that is out of bounds fails a graph's run.
            mode_rows = th.where(is_valid.any(dim=1), mode_rows, is_valid.shape[1])
        return TableDistribution(self.action_space, self.get_action_table(), logits, mode_rows)

    def get_distribution(self, obs: Tree, action_masks: np.ndarray | th.Tensor | None = None) -> TableDistribution:
        """Return the distribution that ``predict`` samples from, with gradients. Its mode is the deterministic action.

        :param obs: A batch of raw observations, as tensors or arrays. With ``history``, a batch of windows.
        :param action_masks: As for ``predict``.
        """
        self._require_discrete_actions("get_distribution")
        observations = self._as_tensor_batch(obs)
        masks = self._check_masks(action_masks, observations)
        return self._make_distribution(self.encode_observations(observations), masks)

    def _select_valid_actions(self, observations: Tree, deterministic: bool, masks: th.Tensor | None) -> th.Tensor:
        """Return flat actions from the distribution of :meth:`get_distribution`."""
        features, size = self.encode_observations(observations), self._get_chunk_size()
        chunks = [slice(None)]
        if not th.compiler.is_exporting() and len(features) > size:
            chunks = [slice(start, start + size) for start in range(0, len(features), size)]
        distributions = (self._make_distribution(features[x], None if masks is None else masks[x]) for x in chunks)
        actions = th.cat([distribution.get_actions(deterministic) for distribution in distributions])
        return actions.reshape(actions.shape[0], len(self.flag_offsets))

    def _predict_with_masks(self, batch: Tree, deterministic: bool, action_masks: object) -> th.Tensor:
        with th.inference_mode():
            masks = self._check_masks(action_masks, batch)
            return self._select_valid_actions(self._to_tensors(batch), deterministic, masks)

    def masked_graph_outputs(self, observations: Tree, masks: th.Tensor) -> dict[str, th.Tensor]:
        """Return :meth:`graph_outputs` under ``masks``."""
        return {"action": self._select_valid_actions(observations, True, masks)}

    def select_reference_actions(self, observations: Tree, masks: th.Tensor | None) -> th.Tensor:
        """Return the flat actions from which an online policy starts. That policy applies the masks itself.

        Only saved models of SB3's PPO, A2C and DQN pass no ``masks``.
        """
        candidates = self.make_candidates(self.encode_observations(observations), masks)
        return self.get_action_table()[self._find_mode_rows(candidates, self.compute_logits(candidates))]


def discard_resized_state(policy: MaskablePolicy, actions: LoggedActions) -> None:
    """After loading weights for other logged actions, discard the optimizer state whose shape no longer fits."""
    policy.has_replaced_actions = True
    states = {} if policy.optimizer is None else policy.optimizer.state  # the copies in online policies have none
    for parameter, _, _ in actions.get_output_parameters():
        if {np.shape(value) for value in states.get(parameter, {}).values()} - {(), parameter.shape}:
            del states[parameter]
