"""The part of an offline algorithm that does not train: its spaces and environment, acting and exporting."""

import copy
import os
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage, is_vecenv_wrapped, unwrap_vec_normalize

from sb3_rvs.common.signatures import check_boolean
from sb3_rvs.common.spaces import HasSpaces, check_spaces, check_spaces_compatible, widen_box
from sb3_rvs.common.trees import Tree, flatten_nested_space
from sb3_rvs.common.types import DatasetSource, EnvSource, State
from sb3_rvs.data.columns import (
    ACTION_COLUMNS_KEY,
    ACTION_VALUES_KEY,
    COLUMN_GROUPS_KEY,
    COLUMNS_KEY,
    ENCODING_KEY,
    SOURCE_COLUMNS_KEY,
    Layout,
)
from sb3_rvs.data.columns.actions import ActionValues, decode_actions
from sb3_rvs.data.columns.observations import ObservationEncoding
from sb3_rvs.data.columns.tasks import TASKS_KEY
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.formats.robotics.cameras import check_cameras_confirmed, fit_camera_spaces
from sb3_rvs.data.loading import read_dataset
from sb3_rvs.data.storage.frames import CAMERA_SIZES_KEY, warn_about_camera_sizes
from sb3_rvs.data.transforms.relabeling import relabel_for_task
from sb3_rvs.envs.lookup import get_registered_id, get_time_limit, make_env
from sb3_rvs.envs.wrappers import FlattenNestedObservation
from sb3_rvs.policies.encoding import EncoderPolicy
from sb3_rvs.training import raw_values
from sb3_rvs.training.callbacks import check_raw_observations
from sb3_rvs.training.export import write_onnx
from sb3_rvs.training.named_columns import match_columns
from sb3_rvs.training.table_export import write_table_onnx


def make_policy_aliases(policy_class: type[BasePolicy]) -> dict[str, type[BasePolicy]]:
    """Map SB3's three policy names to one class that reads any space."""
    return dict.fromkeys(("MlpPolicy", "CnnPolicy", "MultiInputPolicy"), policy_class)


class OfflineModel(BaseAlgorithm):
    """An SB3 algorithm whose environment is optional."""

    policy: EncoderPolicy

    def __init__(self, policy: str | type[EncoderPolicy], env: EnvSource | None, **kwargs: Any) -> None:
        # SB3 does not get the environment, because it would reject Dict observations and unbounded actions.
        super().__init__(policy, None, support_multi_env=True, **kwargs)
        self.n_envs, self._spaces_inferred, self._channels_last = 1, False, True
        self._uses_images = policy in ("CnnPolicy", "MultiInputPolicy")
        self._time_limit: int | None = None
        self._env_id: str | None = None
        self._observation_columns: Layout | None = None
        self._observation_column_groups: dict[str, Layout] | None = None
        self._action_columns: Layout | None = None
        #: The entries of the dataset's metadata that translate between a table's values and the policy's spaces.
        self._table_metadata: dict[str, Tree] = {}
        self.dataset: OfflineDataset | None = None
        if env is not None:
            env = make_env(env) if isinstance(env, str) else env
            self._time_limit, vectorized = get_time_limit(env), self._vectorize_env(env, self.verbose)
            self._adopt_spaces(vectorized)
            self._attach_env(vectorized)

    def set_env(self, env: EnvSource, force_reset: bool = True) -> None:
        """Attach an environment with matching spaces. Training never steps it."""
        vectorized = self._check_env(env, self.verbose, uses_predict=True)
        self.action_space = self.policy.action_space = self._widen_action_space(vectorized.action_space)
        self._attach_env(vectorized)

    def _attach_env(self, env: VecEnv) -> None:
        self.env, self.n_envs, self._vec_normalize_env = env, env.num_envs, unwrap_vec_normalize(env)
        self._env_id = get_registered_id(env) or self._env_id

    def _adopt_spaces(self, env: VecEnv) -> None:
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._channels_last = is_vecenv_wrapped(env, VecTransposeImage)

    def _check_env(self, env: EnvSource, verbose: int = 0, uses_predict: bool = False) -> VecEnv:
        """Return ``env`` as a ``VecEnv``, or raise ``ValueError`` if the policy cannot act in it.

        :param uses_predict: Whether the actions come from :meth:`predict`, which translates a table's values.
        """
        env = make_env(env) if isinstance(env, str) else env
        get_time_limit(env)  # raises for objects that are no environment
        vectorized = self._vectorize_env(env, verbose)
        own: HasSpaces = self
        if self._table_metadata.keys() & {ENCODING_KEY, ACTION_VALUES_KEY}:
            if not uses_predict:
                raise ValueError(
                    "The policy uses codes for its table's categories, missing cells or actions, which an environment "
                    "lacks. Create the model with env=, so that it learns in the environment's spaces."
                )
            own = raw_values.get_raw_spaces(self, self._get_encoding(), self._get_action_values(), vectorized)
        space = fit_camera_spaces(vectorized.observation_space, self.observation_space, self.policy.camera_sizes)
        if not uses_predict and space != vectorized.observation_space:
            raise ValueError(
                f"The policy learned from resized frames, in {self.observation_space}, and SB3's algorithms do not "
                "resize the environment's. Wrap it in Gymnasium's ResizeObservation or, for a Dict, in "
                "TransformObservation with sb3_rvs.data.storage.frames.resize_frame."
            )
        resized = raw_values.Spaces(space, vectorized.action_space)
        check_spaces_compatible(own, resized, exact_actions=not self._spaces_inferred)
        return vectorized

    @classmethod
    def _vectorize_env(cls, env: GymEnv, verbose: int = 0) -> VecEnv:
        check_spaces(env)
        if isinstance(env, gym.Env) and flatten_nested_space(env.observation_space) != env.observation_space:
            env = FlattenNestedObservation(env)
        check_raw_observations(vectorized := cls._wrap_env(env, verbose))
        return vectorized

    def _widen_action_space(self, space: spaces.Space) -> spaces.Space:
        """Return the action space, extended to cover ``space`` if it was only inferred from a log."""
        return widen_box(self.action_space, space) if self._spaces_inferred else self.action_space

    def data_for(self, source: DatasetSource = None) -> OfflineDataset:
        """Return ``source``, by default the model's dataset, in the model's spaces and with its task's rewards."""
        if source is None and self.dataset is None:
            raise ValueError("A zip holds no dataset. Pass dataset=, here or to load.")
        data = self._read_dataset(self.dataset if source is None else source, self.action_space, self._env_id)
        return data.with_spaces(self.observation_space, self._widen_action_space(data.action_space))

    def _read_source(self, source: DatasetSource, action_space: spaces.Space | None) -> OfflineDataset:
        """Read ``source`` with the policy's cameras. ``action_space`` is None until the model has spaces."""
        if action_space is not None:
            return read_dataset(source, self._time_limit, action_space, observation_space=self.observation_space)
        data = read_dataset(source, self._time_limit, None, uses_images=self._uses_images)
        check_cameras_confirmed(data)
        return data

    def _read_dataset(
        self, source: DatasetSource, action_space: spaces.Space | None, env_id: str | None
    ) -> OfflineDataset:
        """Read ``source`` with the rewards of ``env_id``, and with its columns and actions as the policy knows them."""
        data = copy.copy(self._read_source(source, action_space))
        data.spaces_inferred |= self._spaces_inferred
        data = data.with_columns(self._get_encoding(), self._action_columns)
        data = data.with_tasks(self._table_metadata.get(TASKS_KEY, []))
        if self.env is not None and not hasattr(self, "policy"):  # The first dataset may have resized its cameras.
            camera_sizes = data.metadata.get(CAMERA_SIZES_KEY, {})
            self.observation_space = fit_camera_spaces(self.observation_space, data.observation_space, camera_sizes)
        if action_space is not None:
            data = data.with_action_values(self._get_action_values(), action_space)
        return relabel_for_task(data, env_id)

    def _adopt_columns(self, dataset: OfflineDataset) -> None:
        """Store the column names of ``dataset``, which is in the model's spaces, unless the model has its own."""
        if hasattr(self, "policy"):
            warn_about_camera_sizes(self.policy.camera_sizes, dataset.metadata.get(CAMERA_SIZES_KEY, {}))
        self._observation_column_groups = self._observation_column_groups or dataset.metadata.get(COLUMN_GROUPS_KEY)
        self._observation_columns = self._observation_columns or dataset.metadata.get(COLUMNS_KEY)
        self._action_columns = self._action_columns or dataset.metadata.get(ACTION_COLUMNS_KEY)
        labels = {key: dataset.metadata[key] for key in dataset.metadata.keys() & {SOURCE_COLUMNS_KEY, TASKS_KEY}}
        codes = {key: dataset.metadata[key] for key in (ENCODING_KEY, ACTION_VALUES_KEY) if key in dataset.metadata}
        self._table_metadata = labels | self._table_metadata | codes  # a later dataset may add aliases

    def _get_encoding(self) -> ObservationEncoding | None:
        layouts = {COLUMNS_KEY: self._observation_columns, COLUMN_GROUPS_KEY: self._observation_column_groups}
        return ObservationEncoding.from_metadata(layouts | self._table_metadata)

    def _get_action_values(self) -> ActionValues | None:
        return self._table_metadata.get(ACTION_VALUES_KEY)

    def predict(
        self,
        observation: Tree,
        state: State | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, State | None]:
        """Return the action for an observation, or the actions for a batch, and the ``state`` to pass next time.

        A model that learned from a table takes that table's values, and returns the actions as the table wrote them.

        :param observation: A DataFrame or a Series is matched by column name, if the dataset named its columns.
        :param deterministic: Take the most likely action, which usually scores better than a sampled one.
        :param action_masks: True for each valid discrete action, as in MaskablePPO: one mask, or one per observation.
            The columns of a DataFrame or a Series are matched to the actions that they name.
        """
        if type(deterministic) is not bool:
            check_boolean(deterministic, "deterministic")
        if self.policy.training:
            self._check_divergence()
        values, masks = self._get_action_values(), []  # a user's policy may have only SB3's parameters
        if action_masks is not None:
            masks.append(raw_values.encode_masks(action_masks, values, self.action_space))
        observation = self._match_columns(observation)
        actions, state = self.policy.predict(observation, state, episode_start, deterministic, *masks)
        return (decode_actions(actions, values) if values else actions), state

    def _match_columns(self, observation: Tree) -> Tree:
        if ENCODING_KEY in self._table_metadata and (encoding := self._get_encoding()):
            return raw_values.encode_observation(observation, encoding)
        if type(observation) is np.ndarray:
            return observation
        layouts = self._observation_column_groups or self._observation_columns
        return match_columns(observation, layouts, self.observation_space)

    def export(self, path: str | os.PathLike) -> Path:
        """Write an ONNX graph from a batch of raw observations to the actions of ``predict(deterministic=True)``.

        It holds the encoding of a table's values, the normalizers, the current goal or target,
        and the scaling and bounds of the actions.

        :param path: ``.onnx`` is added if it has no suffix.
        :return: The path of the file.
        """
        self._check_divergence()
        columns = {COLUMNS_KEY: self._observation_columns, ACTION_COLUMNS_KEY: self._action_columns}
        write = partial(write_onnx, self.policy, channels_last=self._channels_last, metadata=columns)
        if not self._table_metadata.keys() & {ENCODING_KEY, ACTION_VALUES_KEY}:
            return write(path)
        return write_table_onnx(write, path, self._get_encoding(), self._table_metadata)

    def _check_divergence(self) -> None:
        """Raise :class:`DivergenceError` if the policy is not fit to be used or saved."""
