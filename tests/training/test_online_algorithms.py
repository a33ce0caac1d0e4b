"""``to_sb3`` with PPO, A2C, MaskablePPO, DQN and QRDQN, and what every algorithm learns online."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from helpers import ACTION_SPACES, OBSERVATION_SPACES, VECTOR, NoiseEnv, make_small_model
from sb3_contrib import QRDQN, MaskablePPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3

from sb3_rvs import BC, BCQ, CQL, IQL, RvSR, collect, load_dataset
from sb3_rvs.policies.online_q import reject_uncertain_actions

DISCRETE, MULTI_DISCRETE = spaces.Discrete(4), spaces.MultiDiscrete([2, 3])


def convert_model(model, algorithm, env, **kwargs):
    settings = {"warm_up": 2, "policy_kwargs": {"net_arch": [8]}}
    if algorithm in (PPO, MaskablePPO, A2C):
        settings |= {"n_steps": 6} | ({} if algorithm is A2C else {"batch_size": 6, "n_epochs": 1})
    else:
        settings |= {"batch_size": 6, "buffer_size": 100}
    return model.to_sb3(algorithm, env, **settings | kwargs)


def predict_actions(model, observations, **kwargs):
    return model.predict(observations, deterministic=True, **kwargs)[0]


class MaskedEnv(NoiseEnv):
    """Forbids one value of each action dimension, which changes at every step."""

    def action_masks(self):
        counts = [4] if isinstance(self.action_space, spaces.Discrete) else self.action_space.nvec
        return np.concatenate([np.arange(count) != self.time % count for count in counts])

    def step(self, action):
        assert self.action_masks()[np.atleast_1d(action) + ([0, 2] if np.ndim(action) else 0)].all()
        return super().step(action)


class BanditEnv(gym.Env):
    """The reward is highest for the action 1. ``shift`` is added to it."""

    observation_space, shift = spaces.Box(-1, 1, (1,)), 0.0

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = action[0] if np.ndim(action) else float(action == 1)
        return np.zeros(1, np.float32), reward + self.shift, True, False, {}


@pytest.mark.parametrize(
    ("offline", "algorithm", "observation_space", "action_space"),
    [
        (BC, PPO, OBSERVATION_SPACES["discrete"], DISCRETE),
        (IQL, PPO, OBSERVATION_SPACES["matrix"], ACTION_SPACES["asymmetric"]),
        (BCQ, PPO, OBSERVATION_SPACES["dict"], MULTI_DISCRETE),
        (BC, PPO, VECTOR, ACTION_SPACES["multi-binary"]),
        (BC, MaskablePPO, VECTOR, ACTION_SPACES["multi-binary"]),
        (RvSR, A2C, VECTOR, ACTION_SPACES["large multi-discrete"]),
        (BC, A2C, OBSERVATION_SPACES["multi-discrete"], VECTOR),
        (RvSR, DQN, OBSERVATION_SPACES["discrete"], DISCRETE),
        (BCQ, DQN, VECTOR, DISCRETE),
        (CQL, QRDQN, spaces.Dict(mode=spaces.Discrete(3), position=VECTOR), DISCRETE),
        (BC, SAC, OBSERVATION_SPACES["discrete"], VECTOR),
    ],
)
def test_online_model_matches_offline_actions_then_trains_and_reloads(
    offline, algorithm, observation_space, action_space, tmp_path
):
    env = NoiseEnv(observation_space, action_space)
    model = make_small_model(offline, env, collect(env, "random", 20, seed=0), batch_size=4).learn(2)
    observations = model.dataset.observations
    expected, online_model = predict_actions(model, observations), convert_model(model, algorithm, env)
    assert type(online_model) is algorithm
    np.testing.assert_allclose(predict_actions(online_model, observations), expected, rtol=1e-5)

    weights = {name: tensor.clone() for name, tensor in online_model.policy.state_dict().items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NoiseEnv, "action_masks", lambda _: np.ones(6, bool), raising=False)
        online_model.learn(6).save(tmp_path / "model")
    loaded = algorithm.load(tmp_path / "model")
    changed = [name for name, tensor in loaded.policy.state_dict().items() if not tensor.equal(weights[name])]
    assert any(".network." in name for name in changed) and not any(".source." in name for name in changed)
    np.testing.assert_array_equal(predict_actions(loaded, observations), predict_actions(online_model, observations))


@pytest.mark.parametrize(("algorithm", "action_space"), [(PPO, VECTOR), (SAC, VECTOR), (QRDQN, DISCRETE)])
def test_online_policy_saves_and_loads_alone(algorithm, action_space, tmp_path):
    env = NoiseEnv(VECTOR, action_space)
    data = collect(env, "random", 10, seed=0)
    policy = convert_model(make_small_model(BC, env, data), algorithm, env).policy
    policy.save(tmp_path / "policy.pt")
    loaded = type(policy).load(tmp_path / "policy.pt")
    np.testing.assert_array_equal(
        predict_actions(loaded, data.observations), predict_actions(policy, data.observations)
    )


@pytest.mark.parametrize(("offline", "action_space"), [(BCQ, DISCRETE), (BC, MULTI_DISCRETE)])
def test_maskable_ppo_matches_masked_offline_actions(offline, action_space):
    env = MaskedEnv(VECTOR, action_space)
    model = make_small_model(offline, env, collect(env, "random", 40, seed=0), batch_size=4).learn(2)
    online_model, observations = convert_model(model, MaskablePPO, env), model.dataset.observations
    for env.time in range(4):
        masks = np.tile(env.action_masks(), (len(observations), 1))
        expected = predict_actions(model, observations, action_masks=masks)
        np.testing.assert_array_equal(predict_actions(online_model, observations, action_masks=masks), expected)
    assert online_model.learn(12).num_timesteps == 12  # the environment rejects invalid actions
    with pytest.raises(ValueError, match="needs action_masks="):
        online_model.predict(observations)
    with pytest.raises(ValueError, match="which PPO cannot apply"):
        convert_model(model, PPO, env)
    unmasked = make_small_model(offline, env, model.dataset.map(lambda episode: episode.replace(infos=None)))
    with pytest.warns(UserWarning, match="PPO ignores the environment's action_masks"):
        convert_model(unmasked, PPO, env)


def test_maskable_ppo_acts_where_no_logged_action_is_valid():
    log = {"observations": np.zeros((4, 1)), "actions": [1, 2, 1, 2], "rewards": np.ones(4), "terminals": np.ones(4)}
    model = make_small_model(BC, dataset=load_dataset(log, action_space=spaces.Discrete(3)))
    online_model = convert_model(model, MaskablePPO, BanditEnv(spaces.Discrete(3)))
    actions = predict_actions(online_model, np.zeros((3, 1)), action_masks=np.eye(3, dtype=bool))
    assert actions.tolist() == [0, 1, 2]


def test_table_with_action_codes_raises():
    table = pd.DataFrame(
        {"stock": [0.5, 0.1, 0.2, 0.3], "order": ["none", "few", "many", "few"], "store": [0, 0, 1, 1]}
    )
    data = load_dataset(table, columns={"observations": ["stock"], "actions": "order", "episode": "store"})
    with pytest.raises(ValueError, match="uses codes"):
        make_small_model(BC, dataset=data).to_sb3(PPO, BanditEnv(spaces.Discrete(3)))


@pytest.mark.parametrize(
    ("algorithm", "action_space", "step_count", "settings"),
    [
        (PPO, spaces.Discrete(2), 192, {"n_steps": 48, "batch_size": 48, "n_epochs": 8, "target_kl": None}),
        (A2C, spaces.Box(-1, 1, (1,)), 120, {}),
        (DQN, spaces.Discrete(2), 160, {"hold": 0, "exploration_initial_eps": 0.5, "exploration_fraction": 1}),
        (SAC, spaces.Box(-1, 1, (1,)), 30, {"hold": 0, "warm_up": 20}),
    ],
)
def test_online_model_improves_on_a_suboptimal_clone(algorithm, action_space, step_count, settings):
    env, is_box = BanditEnv(action_space), isinstance(action_space, spaces.Box)
    rng = np.random.default_rng(0)
    data = collect(env, lambda _: rng.uniform(-0.2, 0.2, 1).astype("float32") if is_box else 0, 30, seed=0)
    online_model = convert_model(make_small_model(BC, env, data), algorithm, env, learning_rate=0.03, **settings)
    assert predict_actions(online_model, [0]) == pytest.approx(0, abs=0.1)
    assert predict_actions(online_model.learn(step_count), [0]) == pytest.approx(1, abs=0.4)


def test_dqn_warm_up_fits_logged_values_and_keeps_the_offline_action():
    env = BanditEnv(spaces.Discrete(3))
    env.shift = -10  # an unlogged action with Q near 0 would be the best
    actions = iter([0, 0, 0, 1] * 10)
    model = make_small_model(BC, env, collect(env, lambda _: next(actions), 40, seed=0), learning_rate=0.01).learn(20)
    online_model = convert_model(model, DQN, env, warm_up=60, batch_size=64, learning_rate=0.01)
    assert predict_actions(online_model, [0]) == 0
    online_model.policy.reference.trust_region.radius = 1.0
    q_values = online_model.q_net(th.zeros(1, 1, device=online_model.device))[0].tolist()
    assert q_values[:2] == pytest.approx([-10, -9], abs=0.4) and q_values[2] < q_values[0]


def test_ppo_warm_up_fits_logged_values():
    log = {
        "observations": [[0.0], [1.0]] * 8,
        "actions": [0, 1] * 8,
        "rewards": [100, 200] * 8,
        "terminals": [0, 1] * 8,
    }
    env = BanditEnv(spaces.Discrete(2))
    model = make_small_model(BC, env, {name: np.array(values) for name, values in log.items()})
    online_model = convert_model(model, PPO, env, warm_up=100, gamma=0.9, policy_kwargs={"net_arch": {"vf": [32]}})
    values = online_model.policy.predict_values(th.tensor([[0.0], [1.0]], device=online_model.device))
    assert values.flatten().tolist() == pytest.approx([280, 200], abs=5)


@pytest.mark.parametrize(("radius", "expected"), [(0, [-0.5, -0.5, -2]), (0.25, [4, -0.5, -2]), (1, [4, 2, -2])])
def test_uncertain_actions_rank_below_the_offline_action(radius, expected):
    advantages = th.tensor([[3.0, 1, -3], [4, 2, -2], [5, 3, -1]])[:, None, None]  # each standard deviation is 1
    limits = th.full((1, 1, 3), -0.5)  # at a radius of 0.25, the bound is 3 standard deviations below the mean
    assert reject_uncertain_actions(advantages, limits, radius).flatten().tolist() == expected


@pytest.mark.parametrize(
    ("algorithm", "action_space", "settings"),
    [(DQN, spaces.Discrete(2), {"train_freq": 1, "n_steps": 2}), (TD3, spaces.Box(-1, 1, (1,)), {})],
)
def test_lower_returns_shrink_the_radius_after_reloading(algorithm, action_space, settings, monkeypatch, tmp_path):
    monkeypatch.setattr("sb3_rvs.buffers.online.MIN_GROUP_STEPS", 2)
    env = BanditEnv(action_space)
    model = make_small_model(BC, env, collect(env, "random", 10, seed=0))
    online_model = convert_model(model, algorithm, env, hold=10, **settings).learn(18)
    online_model.save(tmp_path / "model")
    online_model.save_replay_buffer(tmp_path / "buffer")
    loaded = algorithm.load(tmp_path / "model", env)
    loaded.load_replay_buffer(tmp_path / "buffer")
    trust_region = loaded.policy.reference.trust_region
    radius = trust_region.radius
    assert radius == online_model.policy.reference.trust_region.radius > 0.3
    env.shift = -100
    loaded.learn(8)
    assert trust_region.radius < radius
