"""The checks that keep ``predict`` from guessing: which actions are valid, and which categories were learned."""

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_rvs.common.trees import Tree
from sb3_rvs.common.types import State
from sb3_rvs.data.columns import TRAINED_CATEGORIES_KEY
from sb3_rvs.data.columns.masks import MASK_COLUMNS_KEY, covers_valid_actions
from sb3_rvs.data.columns.observations import CATEGORIES
from sb3_rvs.data.columns.tasks import TASK_INDEX, TASKS_KEY, TRAINED_TASKS_KEY, check_tasks_trained
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.envs.action_masks import MaskedArray, MaskedDict
from sb3_rvs.training import raw_values
from sb3_rvs.training.model import OfflineModel


class RawInputModel(OfflineModel):
    """Finds the action masks that come with an observation, and accepts only the categories that it was trained on."""

    _is_learning: bool

    def predict(
        self,
        observation: Tree,
        state: State | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, State | None]:
        if action_masks is None and self.policy.uses_action_masks:
            if isinstance(observation, MaskedArray | MaskedDict):
                action_masks = observation.action_masks
            elif columns := self._table_metadata.get(MASK_COLUMNS_KEY):
                action_masks = raw_values.read_masks(observation, columns, self._get_action_values(), self.action_space)
        return super().predict(observation, state, episode_start, deterministic, action_masks)

    def _match_columns(self, observation: Tree) -> Tree:
        if tasks := self._table_metadata.get(TRAINED_TASKS_KEY):
            check_tasks_trained(observation, tasks)
        if (trained := self._table_metadata.get(TRAINED_CATEGORIES_KEY)) and (encoding := self._get_encoding()):
            return raw_values.encode_observation(observation, encoding, trained)
        return super()._match_columns(observation)

    def _adopt_columns(self, dataset: OfflineDataset) -> None:
        if self._n_updates and (encoding := self._get_encoding()) and encoding.categories:
            known = {name: list(encoding.get_codes(name)) for name in encoding.categories}
            self._table_metadata.setdefault(TRAINED_CATEGORIES_KEY, known)  # A zip of format 3 has no such record.
        super()._adopt_columns(dataset)
        if columns := self._table_metadata.get(MASK_COLUMNS_KEY, dataset.metadata.get(MASK_COLUMNS_KEY)):
            self._table_metadata[MASK_COLUMNS_KEY] = columns if covers_valid_actions(columns, dataset) else None
        if self._is_learning:
            self._record_trained_categories(dataset)

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        """Also record the categories that this call of ``learn`` trains on, before a callback acts or saves."""
        if self._total_timesteps > self.num_timesteps:  # The buffer lacks the held-out and the filtered episodes.
            self._record_trained_categories(self.replay_buffer.dataset)  # type: ignore[attr-defined]
        return super()._init_callback(callback, progress_bar)

    def _record_trained_categories(self, data: OfflineDataset) -> None:
        """Add the tasks and categories of the steps of ``data``, which may be a subset of those of the encoding."""
        if TASKS_KEY in data.metadata and isinstance(data.observations, dict) and TASK_INDEX in data.observations:
            tasks = np.union1d(_get_step_values(data, TASK_INDEX), self._table_metadata.get(TRAINED_TASKS_KEY, []))
            self._table_metadata = self._table_metadata | {TRAINED_TASKS_KEY: tasks.astype(int).tolist()}
        if (encoding := self._get_encoding()) is None or not encoding.categories:
            return
        earlier, trained = self._table_metadata.get(TRAINED_CATEGORIES_KEY, {}), {}
        codes = _get_step_values(data, CATEGORIES)
        for name, column in zip(encoding.entries[CATEGORIES], codes.T, strict=True):
            present, kept = set(np.unique(column).tolist()), set(earlier.get(name, ()))
            trained[name] = [x for x, code in encoding.get_codes(name).items() if code in present or x in kept]
        self._table_metadata = self._table_metadata | {TRAINED_CATEGORIES_KEY: trained}


def _get_step_values(data: OfflineDataset, key: str) -> np.ndarray:
    """Return the observation entry ``key`` at each step, without the episodes' final observations."""
    return data.observations[key][np.arange(data.n_transitions) + data.step_episodes]
