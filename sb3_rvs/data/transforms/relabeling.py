"""``relabel``, which replaces the rewards of a dataset with those of another task or a reward function."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn, cast

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from sb3_rvs.common.progress import show_progress
from sb3_rvs.common.trees import Tree, iter_leaves, take_rows
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.episode_arrays import UNKNOWN_TASK
from sb3_rvs.data.episodes import Episode
from sb3_rvs.data.loading import load_dataset
from sb3_rvs.data.validation import as_numbers
from sb3_rvs.envs.control.tasks import TASKS
from sb3_rvs.envs.lookup import make_env

if TYPE_CHECKING:
    from sb3_rvs.envs.control.base import ControlEnv

RewardFunction = Callable[[Tree, np.ndarray, Tree], ArrayLike]

_BATCH_STEPS = 8192
_BATCH_BYTES = 2**27  # This limit on a batch's observations gives images smaller batches.


def relabel(dataset: object, reward: str | RewardFunction, progress_bar: bool = False) -> OfflineDataset:
    """Return a dataset with new rewards. It shares its observation and action arrays with the original.

    :param dataset: Any source for :func:`load_dataset`.
    :param reward: The id of a control task, such as ``sb3_rvs/WalkerRun-v0``, which needs ``infos["physics"]`` in each
        episode. Alternatively, a function from batches ``(observations, actions, next_observations)`` to one reward
        per step. If it reads ``next_observations``, a truncated episode without a final observation loses its last
        step, and a terminated one raises ``ValueError``.
    :param progress_bar: Whether to show a progress bar.
    """
    if callable(reward):
        return _relabel_with_function(_drop_incomplete_steps(load_dataset(dataset), reward), reward, progress_bar)
    if not isinstance(reward, str):
        raise ValueError(f"reward must be a task id or a function, not a {type(reward).__name__}.")
    if reward not in TASKS:
        raise ValueError(
            f"Cannot relabel for '{reward}': it is not one of the control tasks ({', '.join(TASKS)}). "
            "For any other task, pass a reward function to relabel."
        )
    return _relabel_with_task(load_dataset(dataset), reward, progress_bar)


def relabel_for_task(dataset: OfflineDataset, env_id: str | None) -> OfflineDataset:
    """Relabel ``dataset`` for the control task ``env_id`` if it has no rewards, or those of its collection task.

    Rewards of an unknown task are never used for a dm_control task. If they cannot be recomputed, they are removed.
    """
    has_physics = "physics" in (dataset[0].infos or ())
    if is_unknown_task := dataset.metadata.get("relabeled") == UNKNOWN_TASK:
        env_id = env_id or dataset.env_id  # This is the env that was passed to load_dataset, if any.
        if (env_id in TASKS and not has_physics) or (env_id or "").startswith("dm_control/"):
            return replace(dataset, rewards=np.zeros_like(dataset.rewards), has_rewards=False)
    if env_id not in TASKS:
        return dataset
    is_other_task = dataset.env_id in TASKS.keys() - {env_id} and not dataset.metadata.get("relabeled")
    if is_other_task or is_unknown_task or (has_physics and not dataset.has_rewards):
        dataset = relabel(dataset, env_id)
        del dataset.metadata["relabeled"]  # This key protects only rewards that the user chose.
    return dataset


def _compute_rewards(compute: Callable[[slice], np.ndarray], total: int, size: int, progress_bar: bool) -> np.ndarray:
    rewards = np.empty(total)
    with show_progress(total, progress_bar, "step") as advance:
        for start in range(0, total, size):
            steps = slice(start, min(start + size, total))
            rewards[steps] = compute(steps)
            advance(steps.stop - start)
    return rewards


class _MissingObservations:
    """A placeholder that raises when it is used as an array. ``None`` would not raise in ``None == goal``."""

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("next_observations is not available.")

    __eq__ = __ne__ = __array__


def _drop_incomplete_steps(dataset: OfflineDataset, function: RewardFunction) -> OfflineDataset:
    """Remove the steps that have no next observation, if ``function`` reads ``next_observations``."""
    if not dataset.final_observation_missing.any():
        return dataset
    steps = np.arange(min(dataset.n_transitions, 2))
    observations = take_rows(dataset.observations, steps + dataset.step_episodes[steps])
    with suppress(Exception):
        function(observations, dataset.decode_actions(dataset.actions[steps]), _MissingObservations())
        return dataset
    dataset.require_known_ends("A reward that reads next_observations", dataset.final_observation_missing)
    if count := np.count_nonzero(dataset.final_observation_missing & ~dataset.truncations[dataset.episode_ends - 1]):
        raise ValueError(
            f"The reward function reads next_observations, but {count} terminated episode(s) lack their final "
            "observation, so their last reward cannot be computed. Add 'next_observations' to the data, or compute "
            "the reward from the observations and actions alone."
        )

    def drop_last_step(episode: Episode) -> Episode:
        if not episode.final_observation_missing:
            return episode
        arrays = {name: take_rows(episode[name], slice(-1)) for name in ("observations", "actions", "rewards")}
        infos = episode.infos and take_rows(episode.infos, slice(-1))
        flags = {"terminations": episode.terminations[:-1], "truncations": episode.truncations[1:]}
        return episode.replace(**arrays, **flags, infos=infos, final_observation_missing=False)

    return dataset.with_episodes(map(drop_last_step, dataset))


def _relabel_with_function(dataset: OfflineDataset, function: RewardFunction, progress_bar: bool) -> OfflineDataset:
    def compute_batch(steps: slice) -> np.ndarray:
        indices = np.arange(steps.start, steps.stop)  # Advanced indexing copies, so the function may modify its inputs.
        rows, count = indices + dataset.step_episodes[steps], len(indices)
        observations, next_observations = (take_rows(dataset.observations, rows + offset) for offset in (0, 1))
        actions = dataset.decode_actions(dataset.actions[indices])
        rewards = np.asarray(result := function(observations, actions, next_observations))
        if rewards.dtype.kind not in "biuf":
            raise ValueError(f"The reward function must return numbers, not {type(result).__name__} ({rewards.dtype}).")
        if rewards.shape not in ((count,), (count, 1)):
            raise ValueError(
                f"The reward function must return one reward per step, but returned shape {rewards.shape} "
                f"for a batch of {count} steps."
            )
        if (invalid := np.flatnonzero(~np.isfinite(rewards))).size:
            kind = "NaN" if np.isnan(rewards[invalid[0]]) else "an infinite value"
            raise ValueError(f"The reward function returned {kind} for step {indices[invalid[0]]}. It must be finite.")
        return rewards.reshape(count)

    row_bytes = sum(leaf[0].nbytes for _, leaf in iter_leaves(dataset.observations))
    size = min(max(_BATCH_BYTES // max(row_bytes, 1), 1), _BATCH_STEPS)
    return dataset.with_rewards(_compute_rewards(compute_batch, dataset.n_transitions, size, progress_bar), "function")


def _relabel_with_task(dataset: OfflineDataset, task: str, progress_bar: bool) -> OfflineDataset:
    """Return the dataset with the rewards, spaces and spec of ``task``."""
    domain, source = TASKS[task].domain, dataset.env_id
    if source in TASKS and TASKS[source].domain != domain:
        raise ValueError(
            f"Cannot relabel for {task}: it is a task of the {domain.name} domain, and the dataset comes from "
            f"{source}, of the {TASKS[source].domain.name} domain."
        )
    with make_env(task) as wrapped_env:
        env = cast("ControlEnv", wrapped_env.unwrapped)
        actual = dataset.observation_space.shape or "Dict", dataset.action_space.shape
        if actual != (expected := (env.observation_space.shape, env.action_space.shape)):  # Each domain has its own.
            raise ValueError(
                f"Cannot relabel for {task}: the {domain.name} domain has observations of shape {expected[0]} and "
                f"actions of shape {expected[1]}, but the dataset{f' from {source}' if source else ''} has "
                f"{actual[0]} and {actual[1]}."
            )
        states = _get_next_physics_states(dataset, task, env.model.nq + env.model.nv)
        dataset = dataset.with_spaces(env.observation_space, env.action_space)
        rewards = _compute_rewards(
            lambda steps: env.rewards(states[steps], dataset.actions[steps]), len(states), _BATCH_STEPS, progress_bar
        )
    dataset.metadata |= {"time_limit": dataset.time_limit or domain.time_limit, "env_spec": gym.spec(task).to_json()}
    dataset.metadata.pop("eval_env_spec", None)
    return dataset.with_rewards(rewards, task)


def _get_next_physics_states(dataset: OfflineDataset, task: str, state_size: int) -> np.ndarray:
    states = []
    for index, (extras, length) in enumerate(zip(dataset.episode_extras, dataset.episode_lengths, strict=True)):
        physics = (extras.get("infos") or {}).get("physics")
        if physics is None:
            raise ValueError(
                f"Cannot relabel for {task}: its rewards need the physics state, and episode {index} has no "
                "infos['physics']. Record the data with collect, relabel it before a map that changes its steps, or "
                "pass a reward function to relabel."
            )
        physics = as_numbers(physics, f"physics of episode {index}")
        if np.shape(physics) != (length + 1, state_size):
            raise ValueError(
                f"Cannot relabel for {task}: the physics state of episode {index} has shape {np.shape(physics)}, "
                f"but {length} steps in the {TASKS[task].domain.name} domain need ({length + 1}, {state_size})."
            )
        states.append(physics[1:])
    return np.concatenate(states, dtype=np.float64)
