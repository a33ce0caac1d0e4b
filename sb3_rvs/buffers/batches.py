"""The inputs and the result of a loss. ``B`` is the batch size, and ``A`` the size of a flat action."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch as th

from sb3_rvs.common.trees import tree_map

#: Normalized observations: ``"vector"`` of shape (B, vector_dim), and each image or raw input under its own name.
type EncoderInputs = dict[str, th.Tensor]
#: The inputs of one observation or, with ``history``, those of each frame by its age in steps.
type PolicyInputs = EncoderInputs | dict[int, EncoderInputs]
#: Scalars to log under ``train/``.
type Metrics = dict[str, th.Tensor]
#: The scalar to minimize, and the terms that it consists of.
type Loss = tuple[th.Tensor, Metrics]


@dataclass(frozen=True)
class Batch:
    """Tensors, or dicts of them, with one row per sample. A field can also be read as ``batch["name"]``."""

    def __getitem__(self, name: str) -> th.Tensor:
        return vars(self)[name]

    def get_rows(self, start: int, count: int) -> Self:
        """Return a view of ``count`` samples from ``start``."""
        return type(self)(**tree_map(lambda rows: None if rows is None else rows[start : start + count], vars(self)))


@dataclass(frozen=True)
class CloningBatch(Batch):
    """Observations and the actions that were taken there.

    :param targets: The logged actions as the head's loss takes them: (B, A) values, or class indices.
    :param action_masks: (B, flag_count) in MaskablePPO's layout, if the dataset has them.
    """

    inputs: PolicyInputs
    targets: th.Tensor
    action_masks: th.Tensor | None = None


@dataclass(frozen=True)
class ChunkBatch(Batch):
    """A history of observations, and the chunk of actions that followed.

    :param frames: The inputs by their age in steps. Empty if ``features`` is given.
    :param features: (B, history * feature_dim), precomputed if the encoder has no weights.
    :param targets: (B, horizon * A) standardized actions.
    :param weights: (B, horizon * A) loss weights that sum to 1 per sample, and are 0 for padding.
    """

    frames: dict[int, EncoderInputs]
    features: th.Tensor | None
    targets: th.Tensor
    weights: th.Tensor


@dataclass(frozen=True)
class TransitionBatch(Batch):
    """A window of up to ``n_steps`` steps.

    :param actions: (B, A), scaled to [-1, 1], like ``next_actions``. Discrete ones are (B,) rows of the action table.
    :param rewards: (B,) discounted sums over the window.
    :param discounts: (B,) factors of the next state's value: ``gamma ** steps``, or 0 after a terminal step.
    :param has_next_action: (B,) 0 where the episode ends with the window, so that ``next_actions`` is padding.
    """

    inputs: PolicyInputs
    next_inputs: PolicyInputs
    actions: th.Tensor
    rewards: th.Tensor
    discounts: th.Tensor
    next_actions: th.Tensor
    has_next_action: th.Tensor


@dataclass(frozen=True)
class EncodedBatch(TransitionBatch):
    """Transitions after the encoder, with ``rewards`` multiplied by ``reward_scale``.

    :param features: (B, feature_dim), with a gradient to the encoder in the critic's loss only.
    :param next_features: (B, feature_dim), without a gradient.
    """

    features: th.Tensor
    next_features: th.Tensor


@dataclass(frozen=True)
class MaskedTransitionBatch(TransitionBatch):
    """Transitions with (B, flag_count) action masks, or None. A mask that was not logged is all False."""

    action_masks: th.Tensor | None
    next_action_masks: th.Tensor | None


class RowSample(NamedTuple):
    """A subset of a large action table: each sample's ``logged`` row (B,), and then (C - 1,) ``shared`` rows."""

    logged: th.Tensor
    shared: th.Tensor


class ActionCandidates(NamedTuple):
    """The ``C`` discrete actions to choose from in each of ``B`` states.

    :param features: (B, feature_dim) encoded observations.
    :param is_valid: (B, C), or None if all are.
    :param sample: None if the candidates are all rows of the action table.
    """

    features: th.Tensor
    is_valid: th.Tensor | None
    sample: RowSample | None = None


@dataclass(frozen=True)
class DiscreteBatch(EncodedBatch):
    """Encoded transitions whose ``actions`` and ``next_actions`` are (B,) indices into these candidates."""

    candidates: ActionCandidates
    next_candidates: ActionCandidates

    def select_logged(self, values: th.Tensor) -> th.Tensor:
        """Reduce values of the ``candidates`` with shape (..., B, C) to those of the logged actions, (..., B)."""
        return values.gather(-1, self.actions.expand(values.shape[:-1]).unsqueeze(-1)).squeeze(-1)
