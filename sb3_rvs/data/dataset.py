"""``OfflineDataset``, which every reader produces, and the operations that derive one dataset from another."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_rvs.common import spaces as space_utils
from sb3_rvs.common.checks import check_count
from sb3_rvs.common.files import write_atomically
from sb3_rvs.data import mapping
from sb3_rvs.data.columns import ACTION_COLUMNS_KEY, ACTION_VALUES_KEY, conversion
from sb3_rvs.data.columns.actions import make_action_space
from sb3_rvs.data.columns.tasks import merge_tasks
from sb3_rvs.data.encoded_episodes import EncodedEpisodes
from sb3_rvs.data.episode_arrays import UNKNOWN_TASK
from sb3_rvs.data.episodes import Episode
from sb3_rvs.data.storage.frames import CAMERA_SIZES_KEY, warn_about_camera_sizes
from sb3_rvs.data.storage.minari_writer import StorageLayout, check_can_save, write_storage
from sb3_rvs.envs.control.tasks import TASKS

_SCORE_KEYS = ("ref_min_score", "ref_max_score", "num_episodes_average_score")


@dataclass(eq=False, repr=False)
class OfflineDataset(EncodedEpisodes):
    """Episodes concatenated into flat arrays. Create one with :func:`load_dataset` or :func:`collect`.

    ``observations`` has one more row per episode than the other arrays. If step ``i`` belongs to episode ``e``, its
    observation is row ``i + e``.

    :param final_observation_missing: ``Episode.final_observation_missing`` of each episode.
    :param episode_partial: ``Episode.partial`` of each episode.
    :param episode_extras: The ``infos``, ``seed`` and ``options`` of each episode.
    :param has_rewards: Whether the source had rewards. If not, ``rewards`` is all zeros.
    :param spaces_inferred: Whether the spaces were inferred from the values, so that an environment's may replace them.
    :param metadata: Minari's descriptive metadata, such as the environment spec, reference scores and authors.
    :param partial: Whether the episodes come from an interrupted recording.
    :param cache: The cache directory from which the arrays are memory-mapped, if any. They are not validated again.
    :param episode_end_unknown: ``Episode.end_unknown`` of each episode. By default, every end is known.
    """

    def __repr__(self) -> str:
        return f"OfflineDataset({self.n_episodes} episodes, {self.n_transitions} transitions)"

    def select(self, episodes: Iterable[int] | np.ndarray) -> OfflineDataset:
        """Return a dataset of the given ``episodes``, which are indices or a boolean mask."""
        indices = np.array(list(episodes))
        if indices.dtype == bool:
            indices = np.arange(len(self))[indices]
        return self.with_episodes(self[index] for index in indices)

    def with_episodes(self, episodes: Iterable[Episode]) -> OfflineDataset:
        """Return a dataset of ``episodes`` with the spaces and metadata of this one."""
        return self.from_episodes(episodes, self.observation_space, self.action_space, **self._get_details())

    def _get_details(self, *dropped_keys: str) -> dict[str, Any]:
        """Return the optional fields that a derived dataset inherits, without ``dropped_keys`` in its metadata."""
        details = {name: getattr(self, name) for name in ("has_rewards", "spaces_inferred", "partial", "cache")}
        return details | {"metadata": {key: value for key, value in self.metadata.items() if key not in dropped_keys}}

    def prefix(self, n_steps: int) -> OfflineDataset:
        """Return the first whole episodes that have at most ``n_steps`` steps in total."""
        return self._select_within(n_steps, self.episode_ends, "first")

    def suffix(self, n_steps: int) -> OfflineDataset:
        """Return the last whole episodes that have at most ``n_steps`` steps in total."""
        return self._select_within(n_steps, self.n_transitions - self.episode_starts, "last")

    def _select_within(self, n_steps: int, step_counts: np.ndarray, position: str) -> OfflineDataset:
        if check_count(n_steps, "n_steps") < step_counts.min():
            raise ValueError(f"No whole episode fits in {n_steps} steps: the {position} one has {step_counts.min()}.")
        return self.select(step_counts <= n_steps)

    def join(self, *others: OfflineDataset) -> OfflineDataset:
        """Concatenate this dataset and ``others``. The result keeps this dataset's metadata.

        If the rewards belong to different control tasks, they are not comparable, and the result has none.
        """
        parts, encoding = [self, *others], conversion.merge_encodings([self, *others])
        parts = [part.with_columns(encoding, self.metadata.get(ACTION_COLUMNS_KEY)) for part in parts]
        if len({part.has_rewards for part in parts}) > 1:
            raise ValueError("Cannot join datasets with and without rewards.")
        tasks = merge_tasks(part.metadata for part in parts)
        parts = [part.with_tasks(tasks) for part in parts]
        for part in others:
            warn_about_camera_sizes(self.metadata.get(CAMERA_SIZES_KEY, {}), part.metadata.get(CAMERA_SIZES_KEY, {}))
        sources = {part.metadata.get("relabeled", part.env_id) for part in parts} - {None}
        if self.has_rewards and len(sources) > 1 and sources & {*TASKS, UNKNOWN_TASK}:
            first, *rest = (part.without_rewards() for part in parts)
            return first.join(*rest)
        declared = [part for part in parts if not part.spaces_inferred]
        observation_space, action_space = (declared or parts)[0].observation_space, (declared or parts)[0].action_space
        if declared:
            parts = [part.with_action_values(declared[0].action_values, action_space) for part in parts]
        elif (values := conversion.merge_action_values(parts)) is not None:
            action_space = make_action_space(values)
            parts = [part.with_action_values(values, action_space) for part in parts]
        elif len({part.actions.shape[1:] for part in parts}) == 1:
            is_discrete = not any(isinstance(part.action_space, spaces.Box) for part in parts)
            action_space = space_utils.infer_action_space(np.concatenate([part.actions for part in parts]), is_discrete)
        details: dict[str, Any] = parts[0]._get_details() | {"spaces_inferred": not declared}
        if UNKNOWN_TASK in sources:
            details["metadata"] = parts[0].metadata | {"relabeled": UNKNOWN_TASK}
        details["partial"] = any(part.partial for part in parts)
        return self.from_parts([part.with_spaces(observation_space, action_space) for part in parts], **details)

    def without_rewards(self) -> OfflineDataset:
        """Return the same episodes without rewards, for relabeling."""
        metadata = {key: value for key, value in self.metadata.items() if key != "relabeled"}
        return replace(self, rewards=np.zeros_like(self.rewards), has_rewards=False, metadata=metadata)

    def with_rewards(self, rewards: np.ndarray, source: str) -> OfflineDataset:
        """Return a copy with ``rewards`` from ``source`` (a task id or ``"function"``) and no reference scores."""
        metadata = {key: value for key, value in self.metadata.items() if key not in _SCORE_KEYS}
        return replace(self, rewards=rewards, has_rewards=True, metadata=metadata | {"relabeled": source})

    def map(self, function: Callable[[Episode], Episode | None]) -> OfflineDataset:
        """Return a dataset of the results of ``function`` on a copy of each episode. None drops the episode.

        A space is inferred again if its shape changes, and so is an action space that was inferred before.
        ``infos["physics"]`` is dropped if it is unchanged although the observations or actions have changed, and so
        is ``infos["propensities"]`` if the actions have changed.
        """
        action_space = None if self.spaces_inferred else self.action_space
        episodes, first_source, has_new_rewards = mapping.map_episodes(self, function, action_space)
        stale_keys = mapping.find_stale_layout_keys(first := episodes[0], first_source)
        details = self._get_details(*stale_keys, CAMERA_SIZES_KEY)
        if sizes := mapping.filter_camera_sizes(self.metadata.get(CAMERA_SIZES_KEY, {}), first, first_source):
            details["metadata"][CAMERA_SIZES_KEY] = sizes
        del details["cache"]  # The new episodes are already in memory.
        if ACTION_VALUES_KEY in details["metadata"] or (
            action_space is None and mapping.have_same_flags(first, first_source)
        ):
            action_space = self.action_space  # The codes or the masks declare the actions.
        elif action_space is None or first.actions.shape[1:] != self.actions.shape[1:]:
            actions = np.concatenate([episode.actions for episode in episodes])
            was_discrete = not isinstance(self.action_space, spaces.Box)
            discrete = was_discrete if actions.dtype.kind == self.actions.dtype.kind else None
            action_space, details["spaces_inferred"] = space_utils.infer_action_space(actions, discrete), True
        space = mapping.update_observation_space(self.observation_space, self.observations, first.observations)
        mapped = self.from_episodes(episodes, space, action_space, **details).check_decisions()
        return mapped.with_rewards(mapped.rewards, "function") if has_new_rewards else mapped

    def filter(self, keep: Callable[[Episode], bool]) -> OfflineDataset:
        """Return a dataset of the episodes for which ``keep(episode)`` is true."""
        return self.select(index for index, episode in enumerate(self) if keep(episode))

    def split(self, fraction: float, seed: int | None = 0) -> tuple[OfflineDataset, OfflineDataset]:
        """Hold out a random ``fraction`` of the episodes, at least one. Return ``(training, validation)`` datasets."""
        if not 0 < fraction < 1:
            raise ValueError(f"The fraction to hold out must lie between 0 and 1, not {fraction}.")
        if len(self) < 2:
            raise ValueError("Cannot hold out episodes of a dataset that has only one.")
        count = min(max(round(fraction * len(self)), 1), len(self) - 1)
        is_held_out = np.random.default_rng(seed).permutation(len(self)) < count
        return self.select(~is_held_out), self.select(is_held_out)

    def save(self, path: str | os.PathLike, layout: StorageLayout = "auto") -> None:
        """Write the dataset atomically to the new directory ``path``.

        :param layout: ``"minari"`` is a Minari dataset. ``"packed"`` is much faster and smaller for many episodes, but
            only :func:`load_dataset` reads it. ``"auto"`` packs 20,000 or more episodes, except inside Minari's root.
        """
        target = check_can_save(path, self.observation_space)
        with write_atomically(target) as temporary_path:
            temporary_path.mkdir()
            write_storage(self, temporary_path / "data", target, layout)
