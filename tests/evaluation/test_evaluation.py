"""Off-policy evaluation (FQE), goal selection and target return sweeps."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Box
from helpers import (
    ACTION_SPACES,
    BOX_ALGORITHMS,
    OBSERVATION_SPACES,
    SMALL_POLICY,
    VECTOR,
    NoiseEnv,
    ReachEnv,
    have_same_weights,
    make_log,
    make_small_model,
)
from stable_baselines3.common.callbacks import StopTrainingOnRewardThreshold

from sb3_rvs import (
    BC,
    AtomsOfBehavior,
    FQECallback,
    RvS,
    RvSG,
    RvSR,
    achieved_returns,
    choose_goal,
    collect,
    fitted_q_evaluation,
    plot_returns,
    relabel,
)
from sb3_rvs.algorithms.registry import ALGORITHMS
from sb3_rvs.evaluation.critic import PolicyCritic
from sb3_rvs.evaluation.policy_actions import PolicyActions

FAST_SETTINGS = {
    "gamma": 0.5,
    "n_updates": 500,
    "policy_kwargs": SMALL_POLICY,
    "learning_rate": lambda progress_remaining: progress_remaining / 50,
}
MINIMAL_SETTINGS = FAST_SETTINGS | {"n_updates": 3, "batch_size": 8}


class ActionRewardEnv(gym.Env):
    """Three-step episodes whose reward is the action, in [0, 10]. An observation is (time, previous action)."""

    observation_space, action_space = Box(0, 10, (2,)), Box(0, 10, (1,))

    def __init__(self, terminates=True):
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.time += 1
        is_last, observed_time = self.time == 3, self.time * self.terminates
        return (
            np.float32([observed_time, *action]),
            float(action[0]),
            is_last and self.terminates,
            is_last and not self.terminates,
            {},
        )


def make_constant_policy_model(action, data):
    model = make_small_model(BC, None, data, policy_kwargs={"normalize": False, "net_arch": []})
    th.nn.init.zeros_(model.policy.head.linear.weight)
    th.nn.init.constant_(model.policy.head.linear.bias, action)
    return model


@pytest.mark.parametrize(
    ("action", "reward", "terminates", "discount_sum"), [(2, 2, True, 1.75), (8, 8, False, 2), (50, 10, True, 1.75)]
)
def test_fqe_estimates_target_policy_not_behavior_policy(action, reward, terminates, discount_sum):
    data = collect(ActionRewardEnv(terminates), "random", 900, seed=0)
    assert fitted_q_evaluation(make_constant_policy_model(action, data), **FAST_SETTINGS) == pytest.approx(
        reward * discount_sum, rel=0.05
    )


@pytest.mark.parametrize("name", BOX_ALGORITHMS)
@pytest.mark.parametrize(
    "env", [ReachEnv(), NoiseEnv(OBSERVATION_SPACES["dict"], ACTION_SPACES["unbounded"])], ids=["goal", "image"]
)
def test_fqe_supports_every_loaded_algorithm(name, env, tmp_path):
    data = collect(env, "random", 40, seed=0)
    model = make_small_model(ALGORITHMS[name], env, data)
    model.save(tmp_path / "model")
    settings = MINIMAL_SETTINGS | {"n_updates": 1}  # which skips the coverage check
    value = fitted_q_evaluation(ALGORITHMS[name].load(tmp_path / "model"), data, **settings)
    assert np.isfinite(value) and value == pytest.approx(fitted_q_evaluation(model, **settings), abs=1e-4)


def test_fqe_uses_per_episode_history_for_atoms():
    model = make_small_model(AtomsOfBehavior, history=2, n_action_steps=1, stall_tolerance=0).learn(20)
    expected = []
    for episode in model.dataset:
        state = None
        for observation in episode.observations:
            action, state = model.predict(observation, state, deterministic=True)
            expected.append(action)
    actual = PolicyActions(model, model.dataset).predict_logged()
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_callback_saves_best_checkpoint_without_affecting_training(tmp_path):
    data = collect(ActionRewardEnv(), "random", 900, seed=0)
    callback = FQECallback(eval_freq=10, best_model_save_path=tmp_path, **FAST_SETTINGS | {"n_updates": 150})
    model = make_constant_policy_model(
        9, data
    )  # BC moves the action from 9 toward the dataset mean, so the value falls
    model.lr_schedule = lambda _: 0.02
    model.learn(30, callback)
    assert list(callback.values) == [10, 20, 30] and callback.best_mean_reward == callback.values[10]
    assert callback.values[10] > callback.values[30] + 0.5 and BC.load(tmp_path / "best_model").num_timesteps == 10

    def train_and_sample_rngs(callback):
        model = make_small_model(RvSR, policy_kwargs={"dropout": 0.1}).learn(6, callback)
        return model, [random.random(), np.random.rand(), th.rand(1).item()]

    (evaluated, random_values), (baseline, expected_values) = (
        train_and_sample_rngs(FQECallback(eval_freq=2, **MINIMAL_SETTINGS)),
        train_and_sample_rngs(None),
    )
    assert have_same_weights(evaluated, baseline) and random_values == expected_values


def test_callback_can_stop_training():
    callback = FQECallback(eval_freq=2, callback_on_new_best=StopTrainingOnRewardThreshold(0), **MINIMAL_SETTINGS)
    assert make_small_model().learn(9, callback).num_timesteps == 2


@pytest.mark.parametrize(
    ("make_model", "settings", "message"),
    [
        (lambda: make_small_model(BC, None, make_log(rewards=None)), {}, "needs rewards"),
        (lambda: make_small_model(RvSR, replay_buffer_kwargs={"cumulative": True}), {}, "fixed target"),
        (make_small_model, {"gamma": 1}, "below 1"),
        (make_small_model, {"n_steps": 100}, "n_updates"),
    ],
)
def test_unsupported_fqe_settings_raise_before_training(make_model, settings, message):
    model = make_model()
    with pytest.raises(ValueError, match=message):
        model.learn(5, FQECallback(**settings))
    assert model.num_timesteps == 0


def test_reward_and_length_strategies_sample_late_states():
    lengths = [10] * 18 + [60, 40]
    model = make_small_model(
        RvSG, None, make_log(lengths, rewards=np.repeat([0] * 19 + [1], lengths), next_observations=None)
    )
    for strategy, expected in [("reward", {(19, 38), (19, 39)}), ("length", {(18, 57), (18, 58), (18, 59)})]:
        assert {tuple(choose_goal(model, strategy, seed=seed)) for seed in range(30)} == expected


def test_optimized_goal_maximizes_return():
    data = collect(ActionRewardEnv(), "random", 600, seed=0)
    model = make_small_model(RvSG, None, data, goal=[3, 5], replay_buffer_kwargs={"horizon": 1}).learn(300)
    assert choose_goal(model, "optimised", ActionRewardEnv(), n_candidates=40, n_episodes=2)[1] > 8.5
    assert model.goal.tolist() == [3, 5]
    with pytest.raises(ValueError, match="needs env"):
        choose_goal(model, "optimised")
    with pytest.raises(ValueError, match="conditions on goals"):
        choose_goal(make_small_model(RvSR), "reward")


def test_achieved_returns_match_target_returns(tmp_path):
    model = make_small_model(RvSR, None, collect(ActionRewardEnv(), "random", 3000, seed=0)).learn(500)
    default_target = model.target_return
    np.testing.assert_allclose(achieved_returns(model, ActionRewardEnv(), [9, 21], 2), [[9, 9], [21, 21]], atol=1)
    axes = plot_returns(model, ActionRewardEnv(), n_episodes=1, path=tmp_path / "plot.png").axes[0]
    assert np.abs(np.subtract(*axes.lines[0].get_data())).max() < 2 and (tmp_path / "plot.png").stat().st_size > 5000
    assert model.target_return == default_target
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="Pass targets="):
        plot_returns(RvS.load(tmp_path / "model"), ActionRewardEnv())


@pytest.mark.parametrize(("space", "extreme"), [("discrete", np.min), ("multi-discrete", np.max)])
def test_fqe_with_discrete_actions(space, extreme):
    data = collect(NoiseEnv(VECTOR, ACTION_SPACES[space]), "random", 400, seed=0)
    relabeled = relabel(
        data, lambda observations, actions, next_observations: actions.reshape(len(actions), -1).sum(axis=1)
    )
    action = extreme(data.actions, axis=0)
    model = make_small_model(BC, None, data.map(lambda episode: episode.replace(actions=episode.actions * 0 + action)))
    assert fitted_q_evaluation(model.learn(100), relabeled, **FAST_SETTINGS) == pytest.approx(2 * action.sum(), abs=0.3)


def test_default_n_updates_depends_on_gamma_and_too_few_warns(monkeypatch):
    with pytest.warns(UserWarning, match="need n_updates=100"):
        fitted_q_evaluation(make_small_model(BC), **MINIMAL_SETTINGS)
    update_counts, fit_values = [], PolicyCritic.fit_values
    monkeypatch.setattr(PolicyCritic, "fit_values", lambda self, n: (update_counts.append(n), fit_values(self, 1)))
    for gamma in (0.99, 0.999):
        fitted_q_evaluation(make_small_model(BC), gamma=gamma)
    assert update_counts == [10_000, 50_000]


def test_uncovered_policy_ranks_last_and_is_not_saved(tmp_path):
    data = collect(ActionRewardEnv(), "random", 300, seed=0)
    narrow_data = data.map(lambda episode: episode.replace(actions=episode.actions / 2))
    model = make_constant_policy_model(9, data)
    callback = FQECallback(narrow_data, eval_freq=1, best_model_save_path=tmp_path, **MINIMAL_SETTINGS)
    with pytest.warns(UserWarning, match="does not cover the policy: only 0%"):
        model.learn(1, callback)
    assert callback.values == {1: -np.inf} and not list(tmp_path.iterdir())
