"""The value-based algorithms, through their public API."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from helpers import NoiseEnv, ReachEnv, have_same_weights, make_log, make_small_model
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.torch_layers import NatureCNN

from sb3_rvs import (
    BC,
    CQL,
    CRR,
    IQL,
    TD3BC,
    DivergenceError,
    OfflineTD3,
    ReBRAC,
    collect,
    load_dataset,
    mix,
    relabel,
    success_rate,
)

VALUE_ALGORITHMS = [OfflineTD3, TD3BC, CRR, CQL, IQL, ReBRAC]
FAST_SETTINGS = {"learning_rate": 3e-3, "batch_size": 128, "tau": 0.05}


class DelayedRewardEnv(gym.Env):
    """Two-step episodes. The optimal actions are 300, which has an immediate cost and a delayed reward, then 100."""

    observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Box(100, 300, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.float32([0, 0])
        return self.state, {}

    def step(self, action):
        scaled_action, (is_last, previous_action) = (action[0] - 100) / 200, self.state
        self.state = np.float32([1, scaled_action])
        return self.state, float(1000 * (3 * previous_action - scaled_action)), bool(is_last), False, {}


@pytest.mark.parametrize("algorithm", VALUE_ALGORITHMS)
def test_learns_delayed_reward(algorithm):
    data = collect(DelayedRewardEnv(), "random", 4000, seed=0)  # a return of 500 on average, and of 2000 at best
    model = make_small_model(algorithm, DelayedRewardEnv(), data, **FAST_SETTINGS).learn(600)
    assert evaluate_policy(model, make_vec_env(DelayedRewardEnv), 1)[0] > 1100


@pytest.mark.parametrize(("terminated", "expected"), [(True, 7), (False, 14)])
def test_q_values_are_logged_in_dataset_units(terminated, expected, tmp_path):
    observations = np.zeros((64, 1), np.float32)
    log = make_log(
        (1,) * 64, terminated, observations=observations, next_observations=observations, rewards=np.full(64, 7.0)
    )
    model = make_small_model(OfflineTD3, dataset=log, gamma=0.5, device="cpu", **FAST_SETTINGS)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(400, log_interval=200)
    last_row = pd.read_csv(tmp_path / "progress.csv").iloc[-1]
    for name in ("q_data", "q_policy", "data_return"):
        assert last_row[f"train/{name}"] == pytest.approx(expected, rel=0.05)
    assert last_row["train/max_return"] == expected
    assert last_row["train/critic_loss"] < 0.01 and last_row["train/actor_loss"] < 0


@pytest.mark.parametrize("algorithm", [OfflineTD3, IQL])
def test_hindsight_requires_neither_rewards_nor_environment(algorithm):
    data = collect(ReachEnv(), "random", 10_000, seed=0)
    data.rewards[:], data.has_rewards = 0, False
    model = make_small_model(algorithm, None, data, gamma=0.9, **FAST_SETTINGS).learn(1500)
    assert success_rate(model, ReachEnv(), 50, seed=1) > 0.8
    with pytest.raises(ValueError, match="needs rewards"):
        make_small_model(algorithm, None, data, hindsight=False)
    relabeled_model = make_small_model(algorithm, None, relabel(data, lambda o, a, n: a[:, 0]))
    np.testing.assert_array_equal(relabeled_model.replay_buffer.step_rewards, data.actions[:, 0])


def test_td3_solves_pendulum_from_d3rlpy_random_dataset(real_data):
    source, policy_kwargs = real_data / "d3rlpy/pendulum_random_v1.1.0.h5", {"net_arch": [64, 64]}
    model = OfflineTD3("MlpPolicy", "Pendulum-v1", source, tau=0.03, policy_kwargs=policy_kwargs, seed=0).learn(4000)
    assert evaluate_policy(model, make_vec_env("Pendulum-v1", 10, seed=1), 50)[0] > -220


@pytest.mark.parametrize("algorithm", VALUE_ALGORITHMS)
def test_resumed_run_equals_uninterrupted_run_with_callbacks(algorithm, tmp_path):
    data = collect("Pendulum-v1", "random", 400, seed=0)
    settings = {"learning_rate": 1e-3, "actor_learning_rate": 2e-3, "validation_fraction": 0.5}
    callbacks = [
        CheckpointCallback(3, tmp_path),
        EvalCallback(make_vec_env("Pendulum-v1"), None, None, 1, 4, verbose=0),
    ]
    uninterrupted = make_small_model(algorithm, "Pendulum-v1", data, **settings).learn(7, callbacks, log_interval=2)
    resumed = algorithm.load(tmp_path / "rl_model_3_steps.zip", dataset=data)
    assert np.isfinite(resumed.validation_loss())
    assert have_same_weights(uninterrupted, resumed.learn(4, reset_num_timesteps=False, log_interval=None))


def test_only_critic_loss_trains_features_extractor():
    env = NoiseEnv(spaces.Box(0, 255, (3, 36, 36), np.uint8), spaces.Box(-1, 1, (1,)))
    settings = {"net_arch": {"pi": [8], "qf": [4, 4]}, "features_extractor_class": NatureCNN}

    def train_extractor_weights(**learning_rates):
        model = make_small_model(
            OfflineTD3, env, collect(env, "random", 10, seed=0), policy_kwargs=settings, **learning_rates
        )
        return model.learn(2).policy.features_extractor.cnn[0].weight

    untrained = train_extractor_weights(learning_rate=0.0)
    assert train_extractor_weights(learning_rate=0.0, actor_learning_rate=0.1).equal(untrained)
    assert not train_extractor_weights(learning_rate=0.1).equal(untrained)


def test_control_task_relabels_rewards_unless_user_relabeled(tmp_path):
    stand_id, run_id = "sb3_rvs/WalkerStand-v0", "sb3_rvs/WalkerRun-v0"
    data = collect(stand_id, "random", 20, seed=0)
    expected, custom_data = relabel(data, run_id).rewards, relabel(data, lambda o, a, n: a[:, 0])
    assert not np.allclose(expected, data.rewards)
    np.testing.assert_array_equal(make_small_model(OfflineTD3, run_id, data).dataset.rewards, expected)
    np.testing.assert_array_equal(
        make_small_model(OfflineTD3, run_id, custom_data).dataset.rewards, custom_data.rewards
    )
    make_small_model(OfflineTD3, run_id, data).save(tmp_path / "model")
    np.testing.assert_array_equal(OfflineTD3.load(tmp_path / "model", dataset=data).dataset.rewards, expected)
    assert custom_data.join(relabel(relabel(data, run_id), lambda o, a, n: a[:, 1])).has_rewards
    assert not data.join(custom_data).has_rewards and not custom_data.join(data).has_rewards
    mixed = mix([data, relabel(data, run_id)], [1, 1])
    assert not mixed.has_rewards
    np.testing.assert_allclose(make_small_model(BC, run_id, mixed).dataset.rewards, np.tile(expected, 2))


@pytest.mark.parametrize(
    ("algorithm", "kwargs", "message"),
    [
        (CRR, {"dataset": make_log(actions=np.arange(12) % 2)}, "needs Box actions.*RvS and BC"),
        (CQL, {"dataset": make_log(rewards=None)}, "needs rewards"),
        (TD3BC, {"gamma": 1.5}, "gamma must be a number from 0 to 1"),
        (TD3BC, {"tau": "0.1"}, "tau must be a number"),
        (ReBRAC, {"n_steps": 0}, "n_steps must be an integer"),
        (OfflineTD3, {"reward_scale": 0}, "reward_scale must be above 0"),
        (OfflineTD3, {"policy_kwargs": {"architecture": "big"}}, "architecture must be"),
        (OfflineTD3, {"policy_kwargs": {"net_arch": {"pi": [4]}}}, r"dict\(pi="),
        (CRR, {"weighting": "soft"}, "weighting must be one of"),
    ],
)
def test_invalid_settings_raise(algorithm, kwargs, message):
    with pytest.raises(ValueError, match=message):
        make_small_model(algorithm, **kwargs)


def test_divergence_raises_and_prevents_saving(tmp_path):
    model = make_small_model(OfflineTD3, dataset=load_dataset(make_log()), learning_rate=1e30)
    with pytest.raises(DivergenceError, match="learning rate"):
        model.learn(5)
    with pytest.raises(DivergenceError):
        model.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_near_zero_rewards_warn_and_do_not_diverge():
    with pytest.warns(UserWarning, match="earns no reward"):
        model = make_small_model(OfflineTD3, dataset=make_log(rewards=np.full(12, 1e-56)))
    assert model.learn(2).reward_scale == 1


def test_set_dataset_rejects_actions_outside_inferred_bounds():
    model = make_small_model(TD3BC)
    with pytest.raises(ValueError, match="outside the range that the policy took"):
        model.set_dataset(make_log(actions=np.linspace(-5, 5, 12)))


def test_settings_passed_to_load_are_validated_and_saved(tmp_path):
    make_small_model(IQL).save(path := tmp_path / "model")
    with pytest.raises(ValueError, match="expectile must be"):
        IQL.load(path, expectile=7)
    IQL.load(path, actor_learning_rate=lambda remaining: remaining / 100).save(path)
    assert IQL.load(path).actor_learning_rate(0.5) == pytest.approx(0.005)
