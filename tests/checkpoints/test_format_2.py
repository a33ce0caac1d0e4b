"""Files of format 2 still open with all their content. Never regenerate these fixtures."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import make_log
from stable_baselines3 import SAC

from sb3_rvs.algorithms.registry import get_saved_class
from sb3_rvs.checkpoints.archive import read_checkpoint
from sb3_rvs.policies.actor_critic import ActorCriticPolicy

DIRECTORY = Path(__file__).parents[1] / "fixtures/format-2"
EXPECTED_ACTIONS = json.loads((DIRECTORY / "actions.json").read_text())
OBSERVATIONS = make_log()["observations"]


@pytest.mark.parametrize("name", sorted(EXPECTED_ACTIONS.keys() - {"sac"}))
def test_a_zip_acts_as_before_and_resumes_training(name):
    model = get_saved_class(read_checkpoint(DIRECTORY / name, {}).algorithm).load(DIRECTORY / name)
    np.testing.assert_allclose(model.predict(OBSERVATIONS, deterministic=True)[0], EXPECTED_ACTIONS[name], atol=1e-4)
    model.set_dataset(make_log(actions=np.arange(12) % 3) if name == "discrete_bc" else make_log())
    model.learn(2, reset_num_timesteps=False)
    assert {int(state["step"]) for state in model.policy.optimizer.state.values()} == {model.num_timesteps} == {52}


def test_a_policy_file_acts_as_before():
    actions, _ = ActorCriticPolicy.load(DIRECTORY / "iql.pt").predict(OBSERVATIONS, deterministic=True)
    np.testing.assert_allclose(actions, EXPECTED_ACTIONS["iql"], atol=1e-4)


def test_an_online_model_acts_as_before_and_resumes_training():
    model = SAC.load(DIRECTORY / "sac", gym.make("Pendulum-v1"))
    np.testing.assert_allclose(model.predict(np.eye(3), deterministic=True)[0], EXPECTED_ACTIONS["sac"], atol=1e-4)
    assert model.learn(2, reset_num_timesteps=False)._n_updates == 7
