"""The base class of the goal tasks, with Gymnasium's goal interface and a sparse reward of 1 near the goal."""

from abc import ABC, abstractmethod
from itertools import product
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Observation = dict[str, np.ndarray]
Action = int | np.integer | np.ndarray


class GoalEnv(gym.Env, ABC):
    """Episodes never terminate. ``info["is_success"]`` is True at each step that ends within the goal tolerance."""

    #: A step is a success if :meth:`compute_distance` is below this threshold.
    tolerance: ClassVar[float]
    #: The goal dimensions that determine success.
    success_dimensions: ClassVar[slice] = slice(None)
    goal: np.ndarray

    def _set_spaces(self, observation_dim: int, goal_dim: int, action_space: spaces.Space) -> None:
        sizes = {"observation": observation_dim, "achieved_goal": goal_dim, "desired_goal": goal_dim}
        self.observation_space = spaces.Dict({key: spaces.Box(-np.inf, np.inf, (n,)) for key, n in sizes.items()})
        self.action_space = action_space

    @abstractmethod
    def _reset_state(self) -> np.ndarray:
        """Sample the initial state of an episode, and return its goal."""

    @abstractmethod
    def _apply_action(self, action: Action) -> None:
        """Advance the simulation by one environment step."""

    @abstractmethod
    def _get_observation_and_goal(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the observation and the achieved goal of the current state."""

    def compute_distance(self, achieved_goal: np.ndarray, desired_goal: np.ndarray) -> np.ndarray:
        """Return the Euclidean distance in ``success_dimensions`` between two goals or batches of goals."""
        return np.linalg.norm((achieved_goal - desired_goal)[..., self.success_dimensions], axis=-1)

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: object) -> np.ndarray:
        """Return the reward for two goals or batches of goals. SB3's ``HerReplayBuffer`` calls this method."""
        return (self.compute_distance(achieved_goal, desired_goal) < self.tolerance).astype(np.float32)

    def _get_observation(self) -> Observation:
        observation, achieved_goal = self._get_observation_and_goal()
        arrays = {"observation": observation, "achieved_goal": achieved_goal, "desired_goal": self.goal}
        return {key: np.array(array, np.float32) for key, array in arrays.items()}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Observation, dict[str, object]]:
        super().reset(seed=seed)
        self.goal = self._reset_state()
        return self._get_observation(), {}

    def step(self, action: Action) -> tuple[Observation, float, bool, bool, dict[str, object]]:
        if not self.action_space.contains(action):
            raise ValueError(f"action must be in {self.action_space}, not {action!r}.")
        self._apply_action(action)
        observation = self._get_observation()
        reward = float(self.compute_reward(observation["achieved_goal"], observation["desired_goal"], None))
        return observation, reward, False, False, {"is_success": reward > 0}


def make_directions(n_axes: int) -> np.ndarray:
    """Return every combination of -1, 0 and 1 on ``n_axes`` axes, one per row. The last axis changes fastest."""
    return np.array(list(product((-1, 0, 1), repeat=n_axes)))
