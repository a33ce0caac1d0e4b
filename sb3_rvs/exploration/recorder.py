"""``EpisodeRecorder``: record a dataset while any agent steps an environment."""

import os
import sys
from typing import SupportsFloat

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import is_wrapped

from sb3_rvs.common.trees import Tree
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.recording.recorder import Recording
from sb3_rvs.data.recording.rollouts import Step, copy_observation_and_physics, copy_tree
from sb3_rvs.envs.action_masks import find_mask_function
from sb3_rvs.exploration.skill_wrapper import SkillWrapper


class EpisodeRecorder(gym.Wrapper):
    """Records every step of ``env``. A reset in mid-episode ends a partial episode.

    :param env: One environment. Wrappers whose changes the dataset should not contain go outside the recorder.
    :param path: A new directory that each finished episode is written to. ``close`` completes the dataset.
    """

    def __init__(self, env: gym.Env, path: str | os.PathLike | None = None) -> None:
        if not isinstance(env, gym.Env):
            raise ValueError(
                f"EpisodeRecorder wraps one Gymnasium environment, not a {type(env).__name__}. "
                "For a VecEnv, wrap each of its environments, each with its own path."
            )
        if is_wrapped(env, SkillWrapper):
            raise ValueError(
                "The dataset must contain the environment's own observations, so SkillWrapper goes outside the "
                "recorder: SkillWrapper(EpisodeRecorder(env), ...)."
            )
        super().__init__(env)
        self._recording, self._get_masks = Recording(env, path), find_mask_function(env)
        self._current: tuple[Tree, np.ndarray | None] | None = None  # observation and physics, inside an episode

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Tree, dict]:
        self._current = None
        self._recording.end_episodes()
        observation, info = self.env.reset(seed=seed, options=options)
        self._current = copy_observation_and_physics(observation, info)
        return observation, info

    def step(self, action: Tree) -> tuple[Tree, SupportsFloat, bool, bool, dict]:
        if self._recording.finished:
            raise ValueError("This EpisodeRecorder is closed. To record more, make a new one.")
        if self._current is None:
            raise ValueError("EpisodeRecorder needs a reset first, and after each episode or failed step.")
        # Until this step is recorded, the environment's state is unknown.
        (observation, physics), self._current = self._current, None
        logged_action = copy_tree(action)
        masks = None if self._get_masks is None else np.array(self._get_masks(), bool)
        result = self.env.step(action)
        next_observation, reward, terminated, truncated, info = result
        next_observation, next_physics = copy_observation_and_physics(next_observation, info)
        transition = observation, logged_action, float(reward), terminated, truncated, next_observation
        self._recording.add([Step(0, *transition, physics, next_physics, masks)])
        self._current = None if terminated or truncated else (next_observation, next_physics)
        return result

    def dataset(self) -> OfflineDataset:
        """Return what has been recorded so far, with the running episode marked as partial."""
        return self._recording.dataset()

    def close(self) -> None:
        """Complete the dataset. It is marked as partial if an exception, such as Ctrl-C, is being handled."""
        try:
            self._recording.finish(sys.exception())
        finally:
            super().close()
