"""``to_sb3``: online fine-tuning of an offline policy with unmodified TD3, SAC and TQC."""

from itertools import cycle

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import (
    ACTION_SPACES,
    BOX_ALGORITHMS,
    IMAGE,
    VECTOR,
    NoiseEnv,
    ReachEnv,
    make_log,
    make_small_model,
    run_python,
)
from sb3_contrib import TQC, MaskablePPO
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env

from sb3_rvs import BC, CQL, IQL, AtomsOfBehavior, OfflineTD3, ReBRAC, RvSG, RvSR, collect
from sb3_rvs.algorithms.registry import ALGORITHMS
from sb3_rvs.policies.online_actor_critic import ResidualActorCriticPolicy, regularize_gradient
from sb3_rvs.training.fine_tuning import WARM_UP_UPDATES

SMALL_SETTINGS = {"batch_size": 4, "buffer_size": 100, "policy_kwargs": {"net_arch": [8]}}


def train_offline(algorithm, env, **kwargs):
    data = collect(env, "random", 40, seed=0)
    return make_small_model(algorithm, env, data, **{"batch_size": 8, "learning_rate": 3e-3} | kwargs).learn(10)


def predict_actions(model, data):
    return model.predict(data.observations, deterministic=True)[0]


@pytest.mark.parametrize(("name", "online"), list(zip(BOX_ALGORITHMS, cycle([TD3, SAC, TQC]))))
def test_online_model_matches_offline_actions_then_trains_and_reloads(name, online, tmp_path):
    env = NoiseEnv(spaces.Box(50, 90, (3,)), spaces.Box(np.float32([10, -0.01]), np.float32([50, 0])))
    model = train_offline(ALGORITHMS[name], env)
    data, expected = model.dataset, predict_actions(model, model.dataset)
    online_model = model.to_sb3(online, env, warm_up=2, hold=0, learning_rate=0.01, **SMALL_SETTINGS)
    assert type(online_model) is online and online_model.replay_buffer.size() == 40 and online_model._n_updates == 0
    np.testing.assert_allclose(predict_actions(online_model, data), expected, atol=1e-4)
    assert not np.allclose(predict_actions(online_model.learn(4), data), expected, atol=1e-4)
    np.testing.assert_array_equal(predict_actions(model, data), expected)
    online_model.save(tmp_path / "online_model")
    np.testing.assert_array_equal(
        predict_actions(online.load(tmp_path / "online_model"), data), predict_actions(online_model, data)
    )


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        (RvSG, ReachEnv()),
        (IQL, ReachEnv()),
        (RvSR, NoiseEnv(IMAGE, VECTOR)),
        (OfflineTD3, NoiseEnv(spaces.Dict(image=IMAGE, joints=VECTOR), VECTOR)),
    ],
)
def test_fine_tuning_supports_goals_and_images(algorithm, env):
    model = train_offline(algorithm, env, learning_rate=1e-4)
    online_model = model.to_sb3(SAC, env, warm_up=1, **SMALL_SETTINGS)
    np.testing.assert_allclose(
        predict_actions(online_model, model.dataset), predict_actions(model, model.dataset), atol=1e-4
    )
    assert online_model.learn(2).replay_buffer.size() == 42 and online_model.policy.keeps_critics == (
        algorithm is OfflineTD3
    )


@pytest.mark.parametrize(("algorithm", "online"), [(ReBRAC, TD3), (CQL, SAC), (IQL, TQC)])
def test_transferred_critics_use_unscaled_rewards(algorithm, online):
    env = NoiseEnv(VECTOR, ACTION_SPACES["asymmetric"])
    model = train_offline(algorithm, env, reward_scale=4, gamma=0.9)
    online_model = model.to_sb3(online, env, **SMALL_SETTINGS)
    observations, scaled = th.rand(6, 3, device=model.device), th.rand(6, 2, device=model.device)
    expected = model.policy.critic(model.policy.encode_observations(observations), scaled) / 4
    for critic in (online_model.critic, online_model.critic_target):
        values = critic(observations, scaled)
        values = values.permute(2, 1, 0) if online is TQC else th.stack(values)[..., 0]
        assert th.allclose(values, expected, atol=1e-5)
    assert (
        online_model.gamma == 0.9
        and not model.to_sb3(online, env, False, keep_critics=False, **SMALL_SETTINGS).policy.keeps_critics
    )


def test_different_action_range_reinitializes_and_warms_up_critics(monkeypatch):
    monkeypatch.setitem(WARM_UP_UPDATES, ResidualActorCriticPolicy, 40)
    model = make_small_model(
        OfflineTD3, dataset=make_log(rewards=np.repeat([1.0, 3.0, 5.0], [5, 3, 4])), gamma=0
    ).learn(2)
    env = NoiseEnv(spaces.Box(0, 9, (2,)), spaces.Box(-2, 2, (1,)))
    online_model = model.to_sb3(TD3, env, learning_rate=0.01, policy_kwargs={"net_arch": [16]}, batch_size=16)
    samples = online_model.replay_buffer.sample(8)
    assert not online_model.policy.keeps_critics
    assert th.allclose(online_model.critic(samples.observations, samples.actions)[0], samples.rewards, atol=0.7)
    np.testing.assert_allclose(
        predict_actions(online_model, model.dataset), predict_actions(model, model.dataset), atol=1e-4
    )


@pytest.mark.parametrize("n_envs", [1, 2])
def test_replay_buffer_preserves_episode_boundaries(n_envs):
    log = make_log((5, 3, 4), terminated=[True, False, False])
    env = make_vec_env(lambda: NoiseEnv(spaces.Box(0, 9, (2,)), spaces.Box(-2, 2, (1,))), n_envs)
    buffer = make_small_model(BC, dataset=log).to_sb3(TD3, env, warm_up=0, **SMALL_SETTINGS).replay_buffer
    names = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
    rows = {name: np.concatenate(getattr(buffer, name)[: buffer.size()].swapaxes(0, 1)) for name in names}
    np.testing.assert_array_equal(rows["observations"], log["observations"])
    np.testing.assert_array_equal(rows["rewards"], log["rewards"])
    np.testing.assert_allclose(rows["actions"], log["actions"] / 2, atol=1e-6)
    timeouts = [7, 11] if n_envs == 1 else [5, 7, 11]  # each environment's segment ends with a truncation
    assert np.flatnonzero(rows["dones"]).tolist() == [4, *timeouts]
    assert np.flatnonzero(rows["timeouts"]).tolist() == timeouts
    np.testing.assert_array_equal(rows["next_observations"], log["next_observations"])


def test_loaded_model_fine_tunes_and_loads_in_a_new_process(tmp_path):
    train_offline(BC, "Pendulum-v1").save(tmp_path / "offline")
    online_model = BC.load(tmp_path / "offline").to_sb3(SAC, "Pendulum-v1", **SMALL_SETTINGS)
    assert online_model.replay_buffer.size() == 0
    online_model.learn(3).save(tmp_path / "online")
    code = "from stable_baselines3 import SAC; print(SAC.load('online').predict([1, 0, 0], deterministic=True)[0][0])"
    assert float(run_python("-c", code, cwd=tmp_path)) == pytest.approx(
        online_model.predict([1, 0, 0], deterministic=True)[0][0]
    )


@pytest.mark.parametrize(
    ("algorithm", "action_space", "settings", "arguments", "message"),
    [
        (BC, VECTOR, {}, {"algorithm": BC}, "takes the class TD3, SAC, TQC, DQN"),
        (BC, VECTOR, {}, {"algorithm": DQN}, "needs Discrete actions"),
        (BC, VECTOR, {}, {"algorithm": MaskablePPO}, "needs discrete actions"),
        (BC, VECTOR, {}, {"algorithm": PPO, "hold": 5}, "takes no hold=5"),
        (BC, ACTION_SPACES["unbounded"], {}, {"algorithm": PPO}, "finite bounds"),
        (BC, ACTION_SPACES["discrete"], {}, {"algorithm": PPO}, "start=0"),
        (BC, ACTION_SPACES["discrete"], {}, {}, "needs Box actions with finite bounds"),
        (IQL, VECTOR, {"history": 2}, {}, "history=1"),
        (AtomsOfBehavior, VECTOR, {"history": 2}, {}, "history=1"),
        (BC, VECTOR, {}, {"dataset": None, "warm_up": 5}, "Pass a dataset="),
        (BC, VECTOR, {}, {"policy_kwargs": {"share_features_extractor": True}}, "cannot have"),
        (BC, VECTOR, {}, {"env": "Pendulum-v1"}, "does not match"),
    ],
)
def test_unsupported_fine_tuning_raises(algorithm, action_space, settings, arguments, message):
    env = NoiseEnv(VECTOR, action_space)
    model = make_small_model(algorithm, env, collect(env, "random", 10, seed=0), **settings)
    with pytest.raises(ValueError, match=message):
        model.to_sb3(**{"algorithm": TD3, "env": env} | arguments)


def test_actions_stay_within_bounds_inferred_from_the_dataset():
    model = make_small_model(BC, learning_rate=0.05).learn(20)
    online_model = model.to_sb3(
        TD3, NoiseEnv(spaces.Box(-99, 99, (2,)), spaces.Box(-9, 9, (1,))), False, **SMALL_SETTINGS
    )
    out_of_distribution = np.random.default_rng(0).uniform(-99, 99, (50, 2))
    expected = model.predict(out_of_distribution, deterministic=True)[0]
    assert np.isin(expected, [model.action_space.low, model.action_space.high]).any()
    np.testing.assert_allclose(online_model.predict(out_of_distribution, deterministic=True)[0], expected, atol=1e-4)


def test_categorical_head_on_box_actions_is_supported():
    env = NoiseEnv(VECTOR, VECTOR)
    model = train_offline(BC, env, policy_kwargs={"head": "categorical", "net_arch": [8]})
    online_model = model.to_sb3(SAC, env, None, **SMALL_SETTINGS)
    np.testing.assert_allclose(predict_actions(online_model, model.dataset), predict_actions(model, model.dataset))


def test_default_hold_depends_on_the_data_and_the_action_dimension():
    env = NoiseEnv(VECTOR, VECTOR)
    model = make_small_model(BC, env, collect(env, lambda observation: observation / 4, 50, seed=0))
    datasets = True, None, collect(env, "random", 50, seed=0)
    holds = [model.to_sb3(SAC, env, dataset, warm_up=0, **SMALL_SETTINGS).policy.hold for dataset in datasets]
    assert holds == [15_000, 15_000, 3000]


def test_regularizer_matches_hand_computed_gradient():
    gradient = th.tensor([[[3.0, -4.0], [0.0, 0.0]]])
    residuals, excess = th.tensor([[[2.0, 1.0], [1.0, 1.0]]]), th.tensor([[[0.1, 0.1], [0.0, 0.0]]])
    weight = 0.75 * 12.5**0.5  # (1 - radius) * the root mean square of the gradient
    expected = th.tensor([[[3 + 2 * weight, weight], [0, 0]]])  # -4 would move the second action further out of bounds
    assert th.allclose(regularize_gradient(gradient, residuals, excess, radius=0.25), expected)
