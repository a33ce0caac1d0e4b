"""Conversion of a dataset between spaces, and between logged values and their codes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_rvs.common import spaces as space_utils
from sb3_rvs.common.trees import Tree, flatten_nested, flatten_nested_space, iter_leaves, take_rows
from sb3_rvs.data import columns
from sb3_rvs.data.columns import ACTION_COLUMNS_KEY, ACTION_VALUES_KEY, COLUMNS_KEY, Layout, conversion
from sb3_rvs.data.columns.actions import ActionValues, decode_actions, encode_actions
from sb3_rvs.data.columns.frames import make_frame
from sb3_rvs.data.columns.observations import ObservationEncoding
from sb3_rvs.data.columns.tasks import convert_tasks
from sb3_rvs.data.episode_arrays import EpisodeArrays

if TYPE_CHECKING:
    import pandas as pd


class EncodedEpisodes(EpisodeArrays):
    """The methods of :class:`OfflineDataset` that depend on how its observations and actions are encoded."""

    @property
    def action_values(self) -> ActionValues | None:
        """For each action dimension, the logged value of each code. None if ``actions`` holds the logged values."""
        return self.metadata.get(ACTION_VALUES_KEY)

    @property
    def has_column_names(self) -> bool:
        """Whether :meth:`decode_observations` is available."""
        return ObservationEncoding.from_metadata(self.metadata) is not None

    def decode_observations(self, observations: Tree = None) -> pd.DataFrame:
        """Return a batch of ``observations``, by default that of each step, with the table's columns and values."""
        if observations is None:
            observations = take_rows(self.observations, np.arange(self.n_transitions) + self.step_episodes)
        return make_frame(observations, self.metadata)

    def decode_actions(self, actions: ArrayLike | None = None) -> np.ndarray:
        """Return ``actions`` of ``action_space``, by default the dataset's own, as the log wrote them."""
        codes = self.actions if actions is None else np.asarray(actions)
        return decode_actions(codes, self.action_values) if self.action_values else codes

    def encode_actions(self, actions: ArrayLike) -> np.ndarray:
        """Invert :meth:`decode_actions`. Raise ``ValueError`` for a value that has no code."""
        if not self.action_values:
            return np.asarray(actions)
        return encode_actions(np.asarray(actions, dtype=object), self.action_values)

    def with_columns(self, encoding: ObservationEncoding | None, action_layout: Layout | None = None) -> Self:
        """Convert the observations to ``encoding``, and check that the actions match ``action_layout``."""
        columns.check_action_order(self.metadata.get(ACTION_COLUMNS_KEY), action_layout)
        changes = encoding and conversion.convert_observations(self, encoding)
        return replace(self, **changes) if changes else self

    def with_tasks(self, tasks: Sequence[str]) -> Self:
        """Renumber LeRobot's ``task_index`` to index the instructions ``tasks``, which must include those in use."""
        changes = convert_tasks(self.observations, self.observation_space, self.metadata, tasks)
        return replace(self, **changes) if changes else self

    def with_action_values(self, values: ActionValues | None, space: spaces.Space) -> Self:
        """Convert the actions to the codes of ``values``, or to the logged numbers if it is None, in ``space``."""
        changes = conversion.convert_actions(self, values, space)
        return replace(self, **changes) if changes else self

    def with_spaces(
        self, observation_space: spaces.Space, action_space: spaces.Space, spaces_inferred: bool = False
    ) -> Self:
        """Return the same data in the given spaces, or raise ``ValueError`` if it does not fit them.

        Encoded columns and actions are decoded if their spaces are replaced by others.
        """
        has_same_keys = dict(iter_leaves(observation_space)).keys() == dict(iter_leaves(self.observations)).keys()
        if (
            not has_same_keys
            and (encoding := ObservationEncoding.from_metadata(self.metadata))
            and not encoding.is_identity
        ):
            return self.with_columns(encoding.identity).with_spaces(observation_space, action_space, spaces_inferred)
        if self.action_values and action_space != self.action_space:
            decoded = self.with_action_values(None, action_space)
            return decoded.with_spaces(observation_space, action_space, spaces_inferred)
        if not self.spaces_inferred and not space_utils.have_same_range(self.action_space, action_space):
            raise ValueError(
                f"The dataset's action space {self.action_space} does not match {action_space} "
                f"(the observation spaces are {self.observation_space} and {observation_space})."
            )
        is_flat = flatten_nested_space(observation_space) == observation_space
        observations, metadata = self.observations, dict(self.metadata)
        if isinstance(observation_space, spaces.Dict) and COLUMNS_KEY in metadata and not has_same_keys:
            observations = columns.split_columns(observations, metadata.pop(COLUMNS_KEY), observation_space)
        fitted = replace(
            self,
            observations=flatten_nested(observations) if is_flat else observations,
            observation_space=observation_space,
            action_space=action_space,
            spaces_inferred=spaces_inferred,
            metadata=metadata,
        )
        if self.spaces_inferred:
            space_utils.check_in_bounds(fitted.actions, action_space, "actions")
        return fitted
