"""One interface to the actions of this package's models, SB3's models and functions."""

import inspect
from annotationlib import Format
from collections.abc import Callable

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PolicyPredictor

from sb3_rvs.common.spaces import fit_to_space
from sb3_rvs.common.trees import Tree, iter_leaves, take_rows
from sb3_rvs.common.types import DatasetSource, State
from sb3_rvs.data.columns.values import find_codes
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.loading import load_dataset
from sb3_rvs.training.model import OfflineModel

type Policy = PolicyPredictor | Callable[..., object]
# A policy acts on the data in chunks of about this many values, and at most this many rows.
CHUNK_VALUES, CHUNK_ROWS = 1 << 24, 4096


def split_rows(rows: np.ndarray, observations: Tree) -> list[np.ndarray]:
    """Split ``rows``, which index ``observations``, along the first axis into chunks that fit in memory."""
    size = rows[0].size * sum(part[0].size for _, part in iter_leaves(observations))
    return np.array_split(rows, -(-len(rows) // int(np.clip(CHUNK_VALUES // size, 1, CHUNK_ROWS))))


def unwrap_method[T](policy: T) -> T:
    """Return the model if ``policy`` is its ``predict`` method, which would otherwise sample its actions."""
    return getattr(policy, "__self__", policy) if getattr(policy, "__name__", "") == "predict" else policy


def load_evaluation_dataset(policy: object, dataset: DatasetSource) -> OfflineDataset:
    """Return the data in the spaces of ``policy``, or raise ``ValueError`` if it cannot be evaluated on it."""
    if getattr(policy, "replay_buffer_kwargs", {}).get("cumulative"):
        raise ValueError("Off-policy evaluation needs a fixed target, but with cumulative it changes at each step.")
    if isinstance(policy, OfflineModel):
        data = policy.data_for(dataset)
        if policy.policy.uses_action_masks and data.action_masks is None:
            raise ValueError(
                "The model was trained with action masks, but this dataset has none, so its actions there are "
                "undefined. Load the dataset with its 'action_masks'."
            )
        return data
    if dataset is None:
        raise ValueError("Only a model of this package has a dataset of its own. Pass dataset=.")
    known = {name: getattr(policy, name, None) for name in ("observation_space", "action_space")}
    if isinstance(dataset, OfflineDataset) and all(getattr(dataset, name) == space for name, space in known.items()):
        return dataset  # The model acts on the dataset's own codes, which load_dataset would decode.
    return load_dataset(dataset, **known)


class PolicyActions:
    """Computes the deterministic actions of ``policy``, in the units of ``data.actions``."""

    def __init__(self, policy: Policy, data: OfflineDataset) -> None:
        if not (hasattr(policy, "predict") or callable(policy)) or isinstance(policy, type):
            raise ValueError(
                f"policy must be a model, a function from a batch of observations to actions, or 'behavior', not "
                f"{policy!r:.80}. Open a zip with its algorithm's load."
            )
        self.policy, self.data = policy, data
        #: The number of observations that the policy acts on, if it has a fixed one.
        self.history = max(policy.policy.time_axis, default=1) if isinstance(policy, OfflineModel) else 1
        if isinstance(policy, OfflineModel):
            policy.policy.set_training_mode(False)
            self._function: Callable = policy.policy.predict  # model.predict returns the log's own action values
        else:
            self._function = policy.predict if hasattr(policy, "predict") else policy
        parameters = inspect.signature(self._function, annotation_format=Format.STRING).parameters
        self._masks = data.action_masks if "action_masks" in parameters else None
        #: For each row of the observations, its episode's first row and its step. A final row has the last step.
        lengths = data.episode_lengths + 1
        self._start_rows = np.repeat(data.episode_starts + np.arange(len(data)), lengths)
        steps = np.arange(lengths.sum()) - np.repeat(np.arange(len(data)), lengths)
        self._steps = np.minimum(steps, np.repeat(data.episode_ends - 1, lengths))

    def _get_mask_arguments(self, rows: np.ndarray | None) -> dict[str, np.ndarray]:
        return {} if self._masks is None or rows is None else {"action_masks": self._masks[self._steps[rows]]}

    def _act(
        self, observations: Tree, state: State | None, rows: np.ndarray | None = None
    ) -> tuple[np.ndarray, State | None]:
        """Return the actions for a batch, which is ``rows`` of the log if given, and the policy's next state."""
        count, masks = len(next(iter_leaves(observations))[1]), self._get_mask_arguments(rows)
        if not hasattr(self.policy, "predict"):
            inputs = self.data.decode_observations(observations) if self.data.has_column_names else observations
            actions = self._function(inputs, **masks)
            return self._check_actions(self._encode_actions(actions), count), None
        normalizer = getattr(self.policy, "_vec_normalize_env", None)
        if normalizer is not None and not isinstance(self.policy, OfflineModel):
            observations = normalizer.normalize_obs(observations)
        actions, state = self._function(observations, state, np.full(count, state is None), deterministic=True, **masks)
        return self._check_actions(actions, count), state

    def _encode_actions(self, result: object) -> object:
        """Convert the log's own action values to their codes. One that was never logged gets -1."""
        values, actions = self.data.action_values, np.asarray(result, dtype=object)
        if not values or actions.size % len(values):
            return result
        pairs = zip(actions.reshape(-1, len(values)).T, values, strict=True)
        return np.stack([find_codes(column, part) for column, part in pairs], axis=1).reshape(actions.shape)

    def _check_actions(self, result: object, count: int) -> np.ndarray:
        actions, space = np.asarray(result), self.data.action_space
        if actions.dtype.kind not in "biuf" or actions.shape[:1] != (count,) or not np.isfinite(actions).all():
            raise ValueError(
                f"For {count} observations, the policy must return {count} finite actions, not {result!r:.80}."
            )
        actions = fit_to_space(actions, spaces.Box(-np.inf, np.inf, space.shape), "the policy's actions")
        if isinstance(space, spaces.Box):  # An environment clips actions to its own bounds, not to the logged range.
            return (actions if self.data.spaces_inferred else actions.clip(space.low, space.high)).astype(np.float64)
        if (fractions := actions[actions % 1 != 0]).size:
            raise ValueError(f"The logged actions are discrete, but the policy returned {fractions[0]}.")
        return actions.astype(np.int64)

    def make_actor(self) -> Callable[[Tree], np.ndarray]:
        """Return a function from the successive observations of parallel episodes to their actions."""
        state = None

        def act(observations: Tree) -> np.ndarray:
            nonlocal state
            actions, state = self._act(observations, state)
            return actions

        return act

    def predict_logged(self) -> np.ndarray:
        """Return the action at each row of the observations, given the logged history."""
        observations, rows = self.data.observations, np.arange(len(self._steps))
        if isinstance(self.policy, OfflineModel):
            return self._predict_windows(self.policy, rows)
        if self._act(take_rows(observations, rows[:2]), None, rows[:2])[1] is not None:
            return self._predict_recurrently()
        chunks = split_rows(rows, observations)
        return np.concatenate([self._act(take_rows(observations, chunk), None, chunk)[0] for chunk in chunks])

    def _predict_windows(self, model: OfflineModel, rows: np.ndarray) -> np.ndarray:
        policy, observations, actions = model.policy, self.data.observations, []
        for history in policy.time_axis:
            rows = np.maximum(rows[:, None] + np.arange(1 - history, 1), self._start_rows[:, None])
        for chunk in split_rows(rows, observations):
            masks = self._get_mask_arguments(chunk.reshape(len(chunk), -1)[:, -1])
            actions.append(policy.predict_stateless(policy._to_tensors(take_rows(observations, chunk)), **masks))
        return self._check_actions(np.concatenate(actions), len(rows))

    def _predict_recurrently(self) -> np.ndarray:
        """Step through all episodes at once. One that has ended repeats its last observation."""
        first_rows, lengths = np.unique(self._start_rows), self.data.episode_lengths
        actions, state = None, None
        for time in range(lengths.max() + 1):
            rows = first_rows + np.minimum(time, lengths)
            step_actions, state = self._act(take_rows(self.data.observations, rows), state, rows)
            actions = np.repeat(step_actions, lengths + 1, axis=0) if actions is None else actions
            actions[rows[time <= lengths]] = step_actions[time <= lengths]
        assert actions is not None
        return actions
