"""Files of format 3 still open with all their content. Never regenerate these fixtures."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import stable_baselines3
from helpers import make_log

from sb3_rvs import AtomsOfBehavior, AutoLearner, load_dataset
from sb3_rvs.algorithms.registry import get_saved_class
from sb3_rvs.checkpoints.archive import read_checkpoint

DIRECTORY = Path(__file__).parents[1] / "fixtures/format-3"
ONLINE_ENVS = {"PPO": "CartPole-v1", "DQN": "CartPole-v1", "SAC": "Pendulum-v1"}
MODELS = ("auto_rvs", "auto_td3", "discrete_bcq", "discrete_cql", "discrete_iql", "history_bc", "history_iql")
TABLE = pd.DataFrame({"stock": [1, None, 3, 2] * 3, "season": ["summer", "winter", "fall"] * 4})
MASKS = np.arange(36).reshape(12, 3) % 4 > 0


def read_expected_actions(name):
    return json.loads((DIRECTORY / "actions.json").read_text())[name]


@pytest.mark.parametrize("name", MODELS)
def test_a_zip_acts_as_before_and_resumes_training(name):
    model = get_saved_class(read_checkpoint(DIRECTORY / name, {}).algorithm).load(DIRECTORY / name)
    actions, _ = model.predict(make_log()["observations"], deterministic=True)
    np.testing.assert_allclose(actions, read_expected_actions(name), atol=1e-4)
    model.set_dataset(make_log(actions=np.arange(12) % 3) if name.startswith("discrete") else make_log())
    model.learn(2, reset_num_timesteps=False)
    assert {int(state["step"]) for state in model.policy.optimizer.state.values()} == {model.num_timesteps} == {52}


def test_an_image_model_keeps_its_nature_cnn():
    model = AtomsOfBehavior.load(DIRECTORY / "image_atoms")
    frames = np.random.default_rng(0).integers(256, size=(12, 36, 36, 1), dtype=np.uint8)
    expected = json.loads((DIRECTORY / "image_actions.json").read_text())
    np.testing.assert_allclose(model.predict(frames, deterministic=True)[0], expected, atol=1e-4)
    model.set_dataset(make_log(observations=frames, next_observations=None))
    assert model.learn(2, reset_num_timesteps=False).lr_schedule(1) == 1e-3


def test_a_table_and_its_model_keep_their_categories_masks_and_action_values():
    data = load_dataset(DIRECTORY / "table")
    pd.testing.assert_frame_equal(data.decode_observations(), TABLE, check_dtype=False)
    assert data.action_values == [[0, 4, 8]] and data.propensities.tolist() == [0.5] * 12
    np.testing.assert_array_equal(data.action_masks, MASKS)
    model = AutoLearner.load(DIRECTORY / "auto_table", dataset=data)
    actions, _ = model.predict(TABLE, action_masks=MASKS, deterministic=True)
    assert actions.tolist() == read_expected_actions("auto_table")
    with pytest.raises(ValueError, match="needs action_masks="):
        model.predict(TABLE)
    assert model.learn(2, reset_num_timesteps=False).num_timesteps == 52


@pytest.mark.parametrize("name", ONLINE_ENVS)
def test_an_online_model_acts_as_before_and_resumes_training(name):
    model = getattr(stable_baselines3, name).load(DIRECTORY / name.lower(), gym.make(ONLINE_ENVS[name]))
    observations = np.random.default_rng(0).uniform(-1, 1, (12, *model.observation_space.shape))
    np.testing.assert_allclose(
        model.predict(observations, deterministic=True)[0], read_expected_actions(name), atol=1e-4
    )
    assert model.learn(8, reset_num_timesteps=False).num_timesteps == 16
