"""``evaluate_offline`` on small logs whose true values are known."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from helpers import NoiseEnv, make_log, make_small_model
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_rvs import BC, collect, load_dataset
from sb3_rvs.evaluation.offline import Evaluator, evaluate_offline
from sb3_rvs.evaluation.policy_actions import PolicyActions


def make_constant_rule(action):
    return lambda observations: np.full(len(observations), action)


def make_chain_log(episode_count=300, length=4, end="timeouts"):
    """Random binary actions. The state is the previous action, and the reward is the state plus twice the action."""
    actions = np.random.default_rng(0).integers(2, size=(episode_count, length))
    states = np.pad(actions, ((0, 0), (1, 0)))
    return {
        "observations": states[:, :-1].ravel(),
        "next_observations": states[:, 1:].ravel(),
        "actions": actions.ravel(),
        "rewards": (states[:, :-1] + 2.0 * actions).ravel(),
        end: np.arange(actions.size) % length == length - 1,
    }


def make_integrator_log(noise, episode_count=400, length=5):
    """Random actions in [-1, 1] move a position by a fifth. The reward is the next position."""
    rng = np.random.default_rng(0)
    actions = rng.uniform(-1, 1, (episode_count, length))
    moves = np.hstack([rng.uniform(-1, 1, (episode_count, 1)), 0.2 * actions + rng.normal(0, noise, actions.shape)])
    positions = moves.cumsum(axis=1)
    return {
        "observations": positions[:, :-1].ravel(),
        "next_observations": positions[:, 1:].ravel(),
        "actions": actions.ravel(),
        "rewards": positions[:, 1:].ravel(),
        "timeouts": np.arange(actions.size) % length == length - 1,
    }


def assert_holds(estimate, expected, max_width):
    assert estimate.is_reliable, estimate.reason
    assert estimate.low - 1e-4 <= expected <= estimate.high + 1e-4 and estimate.high - estimate.low < max_width


def test_behavior_has_the_mean_and_the_t_interval_of_the_logged_returns():
    returns = (log := make_chain_log(30))["rewards"].reshape(30, 4) @ 0.5 ** np.arange(4)
    estimate, margin = evaluate_offline("behavior", log, gamma=0.5), 2.0452 * returns.std(ddof=1) / np.sqrt(30)
    expected = returns.mean() + np.array([0, -margin, margin])
    np.testing.assert_allclose([estimate.value, estimate.low, estimate.high], expected, rtol=1e-4)
    assert estimate.is_reliable and estimate.horizon == 4


def test_behavior_does_not_count_an_interrupted_episode_as_complete():
    estimate = evaluate_offline("behavior", make_log((6, 6, 2), rewards=np.ones(14)), gamma=1)
    assert estimate.value == pytest.approx(6) and not estimate.is_reliable and "3 episode" in estimate.reason


@pytest.mark.parametrize("end", ["timeouts", "terminals"])
@pytest.mark.parametrize(("gamma", "expected"), [(1, 2 + 3 * 3), (0.5, 2 + 3 * 0.875), (0, 2)])
def test_tabular_value_is_exact_and_stops_at_the_time_limit(gamma, expected, end):
    estimate = evaluate_offline(make_constant_rule(1), make_chain_log(end=end), gamma=gamma)
    assert_holds(estimate, expected, 0.01)
    assert estimate.method.startswith("tabular") and estimate.coverage == 1


def test_missing_final_observations_do_not_bias_random_transitions():
    states = np.random.default_rng(0).integers(2, size=2000)
    log = {"observations": states, "actions": 0 * states, "rewards": states, "timeouts": np.arange(2000) % 2 == 1}
    assert evaluate_offline(make_constant_rule(0), log, gamma=1).value == pytest.approx(1, abs=0.06)


def test_undiscounted_value_needs_a_policy_that_terminates():
    stops = np.append(np.random.default_rng(0).integers(2, size=400), 1)
    log = {"observations": 0 * stops, "actions": stops, "rewards": 1.0 + stops, "terminals": stops == 1}
    assert_holds(evaluate_offline(make_constant_rule(1), log, gamma=1), 2, 0.01)
    estimate = evaluate_offline(make_constant_rule(0), log, gamma=1)
    assert not estimate.is_reliable and "never terminate" in estimate.reason


@pytest.mark.parametrize(("noise", "method"), [(0, "model rollouts"), (0.2, "doubly robust")])
def test_continuous_interval_holds_the_value_and_separates_it_from_the_behavior(noise, method):
    log, rng_state = make_integrator_log(noise), th.get_rng_state()
    with th.no_grad():
        estimate = evaluate_offline(make_constant_rule(0.6), log, gamma=1)
    assert_holds(estimate, 0.12 * 15, 3)
    assert estimate.method.startswith(method) and estimate.low > evaluate_offline("behavior", log, gamma=1).high
    assert th.equal(rng_state, th.get_rng_state())


@pytest.mark.parametrize(("log", "action"), [(make_integrator_log(0), 2.0), (make_chain_log(), 2)])
def test_uncovered_policy_gets_no_value(log, action):
    estimate = evaluate_offline(make_constant_rule(action), log)
    assert np.isnan(estimate.value) and (estimate.low, estimate.high) == (-np.inf, np.inf)
    assert not estimate.is_reliable and "does not cover" in estimate.reason and estimate.coverage == 0


def test_coverage_depends_on_the_observation():
    positions = np.random.default_rng(0).uniform(-1, 1, 2000)
    log = {"observations": positions, "actions": np.sign(positions), "timeouts": np.arange(2000) % 10 == 9}
    steps, actions, is_covered = Evaluator(make_constant_rule(1.0), log).compute_step_coverage(200)
    is_clear = np.abs(positions[steps]) > 0.1
    assert actions.shape == (200, 1) and (is_covered == (positions[steps] > 0))[is_clear].all()


@pytest.mark.parametrize("jitter", [0, 0.01], ids=["tabular", "continuous"])
def test_policy_that_memorizes_noise_is_not_reliably_better(jitter):
    rng = np.random.default_rng(0)
    states, actions = rng.integers(30, size=1500), rng.integers(10, size=1500)
    rewards = rng.normal(size=1500)  # Every policy has the value 0.
    best_actions = np.bincount(states * 10 + actions, rewards).reshape(30, 10).argmax(axis=1)
    log = {"observations": states + jitter * rng.random(1500), "actions": actions, "rewards": rewards}
    log |= {"terminals": np.ones(1500, bool), "propensities": np.full(1500, 0.1)}
    estimate = evaluate_offline(lambda observations: best_actions[observations.ravel().astype(int)], log)
    assert not estimate.is_reliable and "held_out=True" in estimate.reason
    assert estimate.low < 0 < estimate.high and abs(estimate.value) < 0.1


@pytest.mark.parametrize("jitter", [0, 1], ids=["tabular", "continuous"])
def test_propensities_correct_for_a_hidden_confounder(jitter):
    rng = np.random.default_rng(0)
    probabilities = np.where(is_urgent := rng.random(2000) < 0.5, 0.8, 0.2)
    actions = (rng.random(2000) < probabilities).astype(int)
    log = {"observations": jitter * rng.random(2000), "actions": actions, "rewards": 1.0 * is_urgent}
    log |= {"terminals": np.ones(2000, bool), "propensities": np.where(actions, probabilities, 1 - probabilities)}
    assert_holds(evaluate_offline(make_constant_rule(1), log, held_out=True), 0.5, 0.2)  # The naive mean is 0.8.


def make_bandit_log(observations, actions, **fields):
    rewards = np.random.default_rng(1).normal(size=len(actions))
    return {"observations": observations, "actions": actions, "rewards": rewards, "terminals": rewards < 99} | fields


def test_deterministic_logging_rule_does_not_cover_other_actions():
    observations = np.random.default_rng(0).normal(size=(2000, 20))
    estimate = evaluate_offline(make_constant_rule(1), make_bandit_log(observations, 1 * (observations[:, 0] > 0)))
    assert not estimate.is_reliable and estimate.coverage < 0.7


def test_continuous_actions_are_covered_within_the_joint_spread_of_their_residuals():
    rng = np.random.default_rng(0)
    observations, shares = rng.normal(size=(2000, 6)), rng.uniform(-0.2, 0.2, (2000, 1)) * [1, -1]
    log = make_bandit_log(observations, observations[:, :1] + shares)
    for offset, is_covered in [([0.15, -0.15], True), ([0.2, 0.2], False)]:
        flags = Evaluator(lambda rows, offset=offset: rows[:, :1] + offset, log).compute_step_coverage(200).is_covered
        assert (flags == is_covered).mean() > 0.8


def test_tabular_policy_with_forbidden_or_unlogged_actions_is_not_reliable():
    states, coins = np.random.default_rng(0).integers([[7], [2]], size=(2, 700))
    log, masks = make_bandit_log(states, coins * (states > 0)), np.stack([states >= 0, states > 0], axis=1)
    for fields, message in [({}, "never has in that situation"), ({"action_masks": masks}, "masks forbid")]:
        estimate = evaluate_offline(make_constant_rule(1), log | fields)
        assert not estimate.is_reliable and message in estimate.reason


def test_predict_method_is_evaluated_as_its_model():
    model = make_small_model(BC, None, make_chain_log())
    assert evaluate_offline(model.predict) == evaluate_offline(model)
    with pytest.raises(ValueError, match="not trained on"):
        evaluate_offline(model, held_out=True)


def test_function_gets_the_table_and_its_masks_and_returns_logged_values():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"season": rng.choice(["low", "high"], 600), "store": np.arange(600) // 3})
    table["allowed_none"], table["allowed_bulk"] = True, table["season"] == "high"
    table["order"] = np.where(table["allowed_bulk"] & (rng.random(600) < 0.5), "bulk", "none")
    table["profit"] = 1.0 * (table["order"] == "bulk")
    roles = {"observations": "season", "actions": "order", "rewards": "profit", "episode": "store"}
    data = load_dataset(table, columns=roles | {"action_masks": "allowed_*"})
    by_name = evaluate_offline(lambda frame: np.where(frame["season"] == "high", "bulk", "none"), data, gamma=1)
    assert_holds(by_name, 1.5, 0.6)
    by_mask = evaluate_offline(
        lambda _, action_masks: np.where(action_masks.all(axis=1), "bulk", "none"), data, gamma=1
    )
    assert by_mask.value == by_name.value
    assert evaluate_offline(make_constant_rule("express"), data).coverage == 0


def test_sb3_model_acts_on_normalized_observations():
    env = VecNormalize(DummyVecEnv([lambda: gym.make("CartPole-v1")]))
    env.obs_rms.var[:] = 1e-4
    model, data = (
        DQN("MlpPolicy", env, buffer_size=1, policy_kwargs={"net_arch": []}, seed=0),
        collect("CartPole-v1", "random", 100, seed=0),
    )
    th.nn.init.constant_(model.q_net.q_net[0].bias[0], 1)
    steps, actions, _ = Evaluator(model, data).compute_step_coverage()
    observations = data.observations[steps + data.step_episodes]
    assert (actions == model.predict(env.normalize_obs(observations), deterministic=True)[0]).all()
    assert (actions != model.predict(observations, deterministic=True)[0]).any()


def test_recurrent_policy_keeps_its_state_within_an_episode():
    class StepCounter:
        def predict(self, observation, state, episode_start, deterministic):
            counts = np.zeros(len(observation)) if state is None else state[0] + 1
            return counts, (counts,)

    data = load_dataset(make_log())
    np.testing.assert_array_equal(PolicyActions(StepCounter(), data).predict_logged()[:, 0], data.observations[:, 1])


def test_images_are_evaluated_without_rollouts(monkeypatch):
    monkeypatch.setattr("sb3_rvs.evaluation.doubly_robust.MAX_PROPAGATION_UPDATES", 2)
    data = collect(NoiseEnv(spaces.Box(0, 255, (36, 36, 3), np.uint8), spaces.Discrete(2)), "random", 60, seed=0)
    estimate = evaluate_offline(make_constant_rule(1), data, gamma=1)
    assert estimate.method == "doubly robust fitted Q evaluation" and estimate.low < 2.5 < estimate.high
    assert not estimate.is_reliable and "5 steps is too long" in estimate.reason


@pytest.mark.parametrize(
    ("policy", "arguments", "message"),
    [
        ("behaviour", {}, "or 'behavior', not 'behaviour'"),
        ("behavior", {"dataset": None}, "Pass dataset="),
        ("behavior", {"dataset": make_log(rewards=None)}, "needs rewards"),
        ("behavior", {"gamma": 1.5}, "gamma"),
        ("behavior", {"held_out": "no"}, "held_out"),
        (lambda observations: 1, {}, "must return 2 finite actions"),
        (make_constant_rule(np.nan), {}, "must return 2 finite actions"),
        (make_constant_rule(0.5), {}, "discrete, but the policy returned 0.5"),
    ],
)
def test_invalid_arguments_raise(policy, arguments, message):
    with pytest.raises(ValueError, match=message):
        evaluate_offline(policy, **{"dataset": make_chain_log(2)} | arguments)
