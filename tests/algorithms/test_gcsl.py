"""Online GCSL."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import SMALL_POLICY, CallAtStep, ReachEnv, have_same_weights
from stable_baselines3.common.env_util import make_vec_env

from sb3_rvs import GCSL, RvS, collect, success_rate


def make_model(env, **kwargs):
    settings = {"learning_starts": 100, "train_freq": 30, "gradient_steps": 5, "policy_kwargs": SMALL_POLICY, "seed": 0}
    return GCSL("MlpPolicy", env, **settings | kwargs)


def test_episodes_continue_across_collection_rounds():
    model = make_model(ReachEnv()).learn(16)
    assert model.dataset.episode_lengths.tolist() == [20] * 9 + [10] and model._engine.buffer.size() == 190
    assert have_same_weights(model, make_model(ReachEnv()).learn(16))
    assert model.learn(5, reset_num_timesteps=False).dataset.n_transitions == 220


def test_collection_extends_dataset_set_by_callback():
    callback = CallAtStep(7, lambda model: model.set_dataset(model.dataset.select([0])))
    assert make_model(ReachEnv()).learn(11, callback).dataset.n_transitions == 20 + 30


@pytest.mark.parametrize("random_share", [0, 1])
def test_random_share_selects_collection_policy(random_share):
    model = make_model(make_vec_env("sb3_rvs/Door-v0", 2), learning_rate=0, random_share=random_share).learn(6)
    last_episode = model.dataset[-1]
    policy_actions = model.predict(last_episode.observations, deterministic=True)[0][:-1]
    assert len(last_episode) == 15 and np.array_equal(last_episode.actions, policy_actions) == (random_share == 0)


def test_learns_from_minimal_initial_data():
    env = make_vec_env(ReachEnv, 10)
    model = make_model(env, learning_starts=20, train_freq=400, gradient_steps=100, random_share=0.5)
    assert success_rate(model, env, 50, seed=1) < 0.3 < 0.8 < success_rate(model.learn(1500), env, 50, seed=1)


def test_checkpoints_are_compatible_with_rvs(tmp_path):
    data = collect(ReachEnv(), "random", 40, seed=0).without_rewards()
    RvS("MlpPolicy", None, data, stitching=True).learn(3).save(tmp_path / "offline")
    model = GCSL.load(tmp_path / "offline", ReachEnv(), dataset=data, train_freq=20, gradient_steps=4)
    landmarks = model.policy.waypoints.landmarks.clone()
    assert model.learn(2).dataset.n_transitions == 60 and not landmarks.equal(model.policy.waypoints.landmarks)
    model.save(tmp_path / "online")
    assert have_same_weights(model, RvS.load(tmp_path / "online"))
    assert GCSL.load(tmp_path / "online", ReachEnv(), learning_starts=50).learn(1).dataset.n_transitions == 50


@pytest.mark.parametrize("env", [None, gym.make("Pendulum-v1")])
def test_requires_goal_environment(env):
    with pytest.raises(ValueError, match="RvSG learns from a log"):
        make_model(env)
