"""Tests that collect() applies an environment's action masks."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers import VECTOR, NoiseEnv
from sb3_contrib import MaskablePPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_rvs import collect


class MaskedEnv(NoiseEnv):
    """Masks one action value per dimension. The masked value alternates between 0 and 1."""

    def __init__(self, action_space):
        super().__init__(VECTOR, action_space)

    def action_masks(self):
        counts = np.ravel(getattr(self.action_space, "nvec", 3))
        return np.concatenate([np.arange(count) != self.time % 2 for count in counts])

    def step(self, action):
        assert np.all(action != self.time % 2)
        return super().step(action)


@pytest.mark.parametrize("space", [spaces.Discrete(3), spaces.MultiDiscrete([3, 2])])
@pytest.mark.parametrize("env_count", [0, 2])
@pytest.mark.parametrize("is_random", [True, False])
def test_collect_takes_only_valid_actions(space, env_count, is_random):
    env = make_vec_env(lambda: MaskedEnv(space), env_count) if env_count else MaskedEnv(space)
    explorer = "random" if is_random else MaskablePPO("MlpPolicy", env, device="cpu", policy_kwargs={"net_arch": []})
    assert np.unique(collect(env, explorer, 40, seed=0).actions).tolist() == [0, 1, 2]


@pytest.mark.parametrize(("masks", "message"), [([0, 0, 0], "allows no action"), ([1, 1], "3 flags")])
def test_invalid_masks_raise(masks, message):
    env = MaskedEnv(spaces.Discrete(3))
    env.action_masks = lambda: masks
    with pytest.raises(ValueError, match=message):
        collect(env, "random", 5)
