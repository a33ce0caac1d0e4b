"""Wrappers that adapt goal-conditioned environments to SB3."""

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_rvs.common.trees import flatten_nested, flatten_nested_space


class FlattenNestedObservation(gym.wrappers.TransformObservation):
    """Flatten each dict inside a Dict observation to one vector, because SB3 does not support nested spaces."""

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env, flatten_nested, flatten_nested_space(env.observation_space))


class VecSuccess(VecEnvWrapper):
    """Convert ``info["success"]``, which mazes and Adroit report, to the ``info["is_success"]`` that SB3 logs.

    An episode succeeds if any of its steps does. An ``is_success`` that the environment reports is not modified.
    """

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self._has_succeeded = np.zeros(self.num_envs, dtype=bool)

    def reset(self) -> VecEnvObs:
        self._has_succeeded[:] = False
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        for index, info in enumerate(infos):
            if "success" in info:
                self._has_succeeded[index] |= bool(info["success"])
                info.setdefault("is_success", bool(self._has_succeeded[index]))
        self._has_succeeded[dones] = False
        return observations, rewards, dones, infos
