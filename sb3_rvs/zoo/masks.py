"""Action masks for the zoo's ``enjoy`` and ``record_video``, which pass only the observation to ``predict``."""

import functools
from collections.abc import Callable

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_rvs.envs.action_masks import MaskedArray, MaskedDict, find_mask_function


class VecAttachMasks(VecEnvWrapper):
    """Returns observations that carry the result of ``get_masks``. Their values do not change."""

    def __init__(self, venv: VecEnv, get_masks: Callable[[], np.ndarray]) -> None:
        super().__init__(venv)
        self._get_masks = get_masks

    def reset(self) -> VecEnvObs:
        return self._attach_masks(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        return self._attach_masks(observations), rewards, dones, infos

    def _attach_masks(self, observations: VecEnvObs) -> VecEnvObs:
        if isinstance(observations, tuple):
            return observations
        masked = MaskedDict(observations) if isinstance(observations, dict) else observations.view(MaskedArray)
        masked.action_masks = self._get_masks()
        return masked


def attach_masks[**P](create_env: Callable[P, VecEnv]) -> Callable[P, VecEnv]:
    """Make ``create_env`` wrap an environment that has ``action_masks()`` in :class:`VecAttachMasks`."""

    @functools.wraps(create_env)
    def create_masked_env(*args: P.args, **kwargs: P.kwargs) -> VecEnv:
        env = create_env(*args, **kwargs)
        return VecAttachMasks(env, get_masks) if (get_masks := find_mask_function(env)) else env

    return create_masked_env
