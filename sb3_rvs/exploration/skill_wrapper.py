"""Skills for stock SB3 agents."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_rvs.exploration.rewards import find_reward
from sb3_rvs.exploration.skills import Skills


class SkillWrapper(gym.ObservationWrapper):
    """Flattens each observation, and appends the skill to act on next.

    :param explorer: ``"diayn"``, ``"smm"`` or ``"aps"`` for their default skills, or your own :class:`Skills`.
    """

    def __init__(self, env: gym.Env, explorer: str | Skills) -> None:
        super().__init__(env)
        skills = explorer if isinstance(explorer, Skills) else find_reward(explorer).skills
        if skills is None:
            raise ValueError(f"The explorer {explorer!r} has no skills, so it needs no SkillWrapper.")
        self.skills = skills
        skill_space = spaces.Box(0 if skills.one_hot else -1, 1, (skills.size,))
        self.observation_space = spaces.flatten_space(spaces.Tuple([env.observation_space, skill_space]))
        self._rng = np.random.default_rng()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        observation, info = self.env.reset(seed=seed, options=options)
        if seed is not None:  # a separate stream, so that the environment's episodes do not change
            self._rng = np.random.default_rng(seed).spawn(1)[0]
        self._skill_iterator = self.skills.iter_episode(self._rng)
        return self.observation(observation), info

    def observation(self, observation: object) -> np.ndarray:
        state = np.asarray(spaces.flatten(self.env.observation_space, observation))
        return np.concatenate([state, next(self._skill_iterator)], dtype=self.observation_space.dtype)
