"""The base class of the control domains.

Only dm_control's model files are used, and MuJoCo runs them directly. Importing dm_control's own modules would
probe for a display, and change the logging configuration and MuJoCo's warning handler.
"""

from abc import abstractmethod
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_rvs.common.extras import import_optional
from sb3_rvs.envs.control.tasks import TASKS

import_optional("mujoco", "control", "This task")

from sb3_rvs.envs.mujoco_base import MujocoBaseEnv, mujoco  # noqa: E402


def load_dm_control_spec(path: str) -> mujoco.MjSpec:
    """Load the model file at ``path``, which is relative to the dm_control package."""
    return mujoco.MjSpec.from_file(str(Path(import_optional("dm_control", "control", "This task").__path__[0], path)))


class ControlEnv(MujocoBaseEnv):
    """A MuJoCo model with a task's reward. ``info["physics"]`` is the concatenation of ``qpos`` and ``qvel``.

    :param task: Environment id of the task, such as ``sb3_rvs/WalkerRun-v0``.
    :param kwargs: Rendering arguments of :class:`MujocoBaseEnv`.
    """

    def __init__(self, task: str, **kwargs: Any) -> None:
        class_names = [base.__name__ for base in type(self).__mro__]
        if task not in TASKS or TASKS[task].domain.entry_point.partition(":")[2] not in class_names:
            raise ValueError(f"task={task!r} is not a task of {type(self).__name__}.")
        self.task = TASKS[task]
        super().__init__(**kwargs)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self._get_observation().shape, np.float32)
        self.action_space = gym.spaces.Box(-1, 1, (self.model.nu,), np.float32)

    def _make_spec(self) -> mujoco.MjSpec:
        return load_dm_control_spec(f"suite/{self.task.domain.name}.xml")

    @abstractmethod
    def _reset_state(self) -> None:
        """Sample the initial state of an episode into ``self.data``."""

    def _get_observation(self) -> np.ndarray:
        """Return the observation of the current state. Defaults to the physics state."""
        return self._get_state()

    def _compute_features(self) -> np.ndarray:
        """Return the features of the current state that the domain's reward functions take. Defaults to the state."""
        return self._get_state()

    def _compute_batch_features(self, states: np.ndarray) -> np.ndarray:
        """Return the features of a batch of physics states, with shape ``(n_features, n_states)``."""
        return states.T

    def _get_state(self) -> np.ndarray:
        return np.concatenate((self.data.qpos, self.data.qvel))

    def rewards(self, next_states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Compute the rewards of a batch of ``actions`` that led to ``next_states``, without changing ``self.data``."""
        return self.task.reward(self._compute_batch_features(next_states), np.clip(actions, -1, 1, dtype=np.float64))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, object]]:
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        self._reset_state()
        mujoco.mj_forward(self.model, self.data)
        return self._get_observation().astype(np.float32), {"physics": self._get_state()}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, object]]:
        action = np.asarray(action, dtype=np.float64)
        if action.shape != self.action_space.shape or not np.isfinite(action).all():
            raise ValueError(f"action must be finite and have shape {self.action_space.shape}, not {action}.")
        action = np.minimum(np.maximum(action, -1.0), 1.0)
        self._simulate(action)
        reward = float(self.task.reward(self._compute_features(), action))
        return self._get_observation().astype(np.float32), reward, False, False, {"physics": self._get_state()}
