"""AutoLearner's choices, its two pessimistic learners, and its zips."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from helpers import ReachEnv, have_same_weights, make_small_model, run_onnx

from sb3_rvs import BC, AutoLearner, OfflineTD3, RvS, RvSG, RvSR, collect, load_dataset
from sb3_rvs.algorithms.auto_diagnosis import count_parameters, diagnose_dataset
from sb3_rvs.algorithms.auto_pessimistic import PessimisticBCQ, PessimisticTD3
from sb3_rvs.buffers.batches import ActionCandidates

STEP_COUNT = 2000


def make_data(action_noise=0.1, reward_noise=0.0, transition_noise=0.0, **changes):
    """Return 100 episodes in which the operators act around 0, and the best action is 0.2."""
    rng = np.random.default_rng(0)
    observations = rng.normal(size=(STEP_COUNT // 20, 1, 1)) * 0.9 ** np.arange(20)[:, None]
    observations = observations.reshape(-1, 1) + transition_noise * rng.normal(size=(STEP_COUNT, 1))
    actions = action_noise * rng.uniform(-1, 1, (STEP_COUNT, 1))
    rewards = -np.abs(actions[:, 0] - 0.2) + reward_noise * rng.normal(size=STEP_COUNT)
    log = {
        "observations": observations,
        "actions": actions,
        "rewards": rewards,
        "timeouts": np.arange(STEP_COUNT) % 20 == 19,
    }
    log = {name: values for name, values in (log | changes).items() if values is not None}
    return load_dataset(log, time_limit=20, **{} if "actions" in changes else {"action_space": spaces.Box(-1, 1, (1,))})


def make_discrete_data():
    """The operators mostly take action 0. Action 1 pays 0.5 more, and action 2 was logged once, and was lucky."""
    rng = np.random.default_rng(1)
    actions = np.append(2, rng.random(STEP_COUNT - 1) < 0.3).astype(np.int64)
    return make_data(actions=actions, rewards=np.array([0, 0.5, 5])[actions] + 0.5 * rng.normal(size=STEP_COUNT))


def make_price_data(product_count):
    """Each episode sells one product, whose list price the operators follow closely, and which sets the return."""
    rng = np.random.default_rng(1)
    products = np.repeat(rng.integers(product_count, size=STEP_COUNT // 5), 5)
    list_prices = rng.uniform(1, 9, product_count)[products]
    prices = list_prices + 0.05 * rng.normal(size=STEP_COUNT)
    log = {"observations": products, "actions": prices[:, None], "rewards": prices - 5 * (prices - list_prices) ** 2}
    return load_dataset(
        log | {"timeouts": np.arange(STEP_COUNT) % 5 == 4}, observation_space=spaces.Discrete(product_count)
    )


def make_shares_data():
    shares = np.random.default_rng(1).random(STEP_COUNT)
    return make_data(actions=np.column_stack([shares, 1 - shares]), rewards=shares)


CASES = {
    "context sets the return": (PessimisticTD3, lambda: make_price_data(5)),
    "many categories": (PessimisticTD3, lambda: make_price_data(100)),
    "shares that sum to 1": (RvSR, make_shares_data),
    "wide but small": (PessimisticTD3, lambda: make_data(action_noise=1).prefix(400)),
    "no rewards": (BC, lambda: make_data(rewards=None)),
    "constant rewards": (BC, lambda: make_data(rewards=np.ones(STEP_COUNT))),
    "goals": (RvSG, lambda: collect(ReachEnv(), "random", 100, seed=0)),
    "narrow": (RvSR, make_data),
    "sparse rewards": (RvSR, lambda: make_data(rewards=np.random.default_rng(1).random(STEP_COUNT) < 0.02)),
    "wide": (OfflineTD3, lambda: make_data(action_noise=1)),
    "noisy rewards": (PessimisticTD3, lambda: make_data(reward_noise=0.2)),
    "noisy transitions": (PessimisticTD3, lambda: make_data(transition_noise=1)),
    "discrete": (PessimisticBCQ, make_discrete_data),
}


@pytest.mark.parametrize("case", CASES)
def test_choice_follows_the_data_and_survives_saving(case, tmp_path):
    expected_class, data = CASES[case][0], CASES[case][1]()
    model = make_small_model(AutoLearner, None, data, gamma=0.9).learn(2)
    assert isinstance(model, AutoLearner) and isinstance(model, expected_class)
    assert model.learner_name == expected_class.__name__ and model.learner_name in model.findings[-1]
    model.save(tmp_path / "model")
    loaded = AutoLearner.load(tmp_path / "model", dataset=data)
    assert type(pickle.loads(pickle.dumps(AutoLearner.load(tmp_path / "model")))) is type(model)
    assert (type(loaded), loaded.findings, loaded.gamma) == (type(model), model.findings, 0.9)
    assert have_same_weights(model.learn(2, reset_num_timesteps=False), loaded.learn(2, reset_num_timesteps=False))


def test_large_narrow_log_gets_larger_batches_unless_the_user_chooses(tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_rvs.algorithms.auto_selection.LARGE_LOG_STEPS", STEP_COUNT)
    AutoLearner("MlpPolicy", None, data := make_data(), policy_kwargs={"net_arch": [8]}).save(tmp_path / "model")
    model = AutoLearner.load(tmp_path / "model")
    assert (model.batch_size, model.lr_schedule(1), type(model.policy.mlp[1])) == (1024, 0.01, th.nn.SiLU)
    actions, _ = model.predict(data.observations[:2], deterministic=True)
    assert model.predict(data.observations[0], deterministic=True)[0] == pytest.approx(actions[0], abs=1e-6)
    assert make_small_model(AutoLearner, None, data).batch_size == 32


def test_diagnosis_recovers_known_statistics():
    # Rewards have a signal of variance 0.1 ** 2 / 3 and the same variance of noise.
    spread, reward_noise, transition_noise, context_effect = diagnose_dataset(make_data(0.1, 0.1 / math.sqrt(3)))
    assert spread == pytest.approx(0.1, abs=0.01) and reward_noise == pytest.approx(0.5, abs=0.06)
    assert transition_noise < 0.01 and diagnose_dataset(make_data(1)).action_spread == pytest.approx(1, abs=0.1)
    assert count_parameters(make_data()) == 16 and context_effect < 0.1


def test_failed_episodes_do_not_hide_that_the_context_sets_the_return():
    data = make_data()
    contexts = np.repeat(data.observations[data.episode_starts + np.arange(100), 0], 20)
    rewards = contexts - 100 * (np.arange(STEP_COUNT) < 800)
    assert diagnose_dataset(data.with_rewards(rewards, "function")).context_effect > 0.6


def test_smooth_actions_are_narrow_although_the_observation_does_not_explain_them():
    actions = np.repeat(np.random.default_rng(1).uniform(-1, 1, (STEP_COUNT // 200, 1)), 200, axis=0)
    assert (
        diagnose_dataset(make_data(actions=actions, timeouts=None, terminals=np.zeros(STEP_COUNT))).action_spread < 0.3
    )


def test_discrete_policy_improves_on_the_operators_and_ignores_a_lucky_action(tmp_path, cached_onnx_registry):
    data = make_discrete_data()
    model = make_small_model(AutoLearner, None, data, gamma=0.5, batch_size=128, learning_rate=3e-3).learn(250)
    actions, _ = model.predict(data.observations, deterministic=True)
    assert np.mean(actions == 1) > 0.9 and not (actions == 2).any()
    np.testing.assert_array_equal(run_onnx(model.export(tmp_path / "policy"), data.observations)["action"], actions)


def test_continuous_policy_improves_on_the_operators_but_stays_near_their_actions():
    data = make_data(action_noise=0.05, reward_noise=0.03)
    model = make_small_model(AutoLearner, None, data, gamma=0.5, batch_size=128).learn(400)
    actions, _ = model.predict(data.observations, deterministic=True)
    assert model.learner_name == "PessimisticTD3" and 0.02 < np.median(actions) < 0.12


def test_discrete_logits_are_q_minus_its_standard_error():
    model = make_small_model(AutoLearner, None, make_discrete_data())
    assert (model.uncertainty, model.threshold) == pytest.approx((math.sqrt(16 / 2000), 160 / 2000))
    policy, model.uncertainty = model.policy, 0.1
    policy.compute_q_values = lambda _: th.tensor([[[1.0, 2.0, 9.0]], [[1.0, 4.0, 9.0]]])
    policy.compute_behavior_log_probs = lambda _: th.tensor([[0.64, 0.35, 0.01]]).log()
    logits = policy.compute_logits(ActionCandidates(None, None))[0] / policy.beta
    assert logits[:2].tolist() == pytest.approx([1 - 0.1 / 0.8, 3 - 0.1 / math.sqrt(0.35)]) and logits[2] < -1e6


@pytest.mark.parametrize(("action", "expected_factor"), [(0.2, math.e), (0.6, math.exp(4) * (1 + 9 - 4))])
def test_continuous_actor_loss_is_the_standard_error_minus_q(action, expected_factor, monkeypatch):
    monkeypatch.setattr("sb3_rvs.algorithms.auto_pessimistic.MIN_VARIANCE", 0)
    model = make_small_model(AutoLearner, None, make_data(reward_noise=0.2))
    batch = model._encode_batch(model.policy.prepare(model.replay_buffer.sample(2)))
    batch.actions.copy_(th.tensor([[0.1], [-0.1]]))  # The behavior's mean is 0, and its variance 0.01.
    model.policy.behavior.forward = lambda _: th.zeros(2, 1)
    model.policy.actor.forward = lambda _: th.full((2, 1), action)
    model.policy.critic.forward = lambda *_: th.tensor([[1.0, 2.0], [3.0, 4.0]])
    assert model._actor_loss(batch)[0].item() == pytest.approx(model.uncertainty * expected_factor - 1.5, rel=1e-4)


def test_centered_model_rejects_data_with_terminal_states():
    model = make_small_model(AutoLearner, None, make_data(action_noise=1), replay_buffer_kwargs={"n_steps": 1})
    assert model.replay_buffer.step_rewards.mean() == pytest.approx(0, abs=1e-6)
    with pytest.raises(ValueError, match="centers its rewards"):
        model.set_dataset(
            make_data(action_noise=1, timeouts=None, terminals=np.isin(np.arange(STEP_COUNT) % 20, [6, 19]))
        )


def test_reward_offset_does_not_change_the_policy_for_one_step_episodes():
    data = make_discrete_data()
    logs = [
        {"observations": data.actions * 0.0, "actions": data.actions, "rewards": data.rewards + x} for x in (0, 100)
    ]
    first, second = (make_small_model(AutoLearner, None, log | {"terminals": np.ones(STEP_COUNT)}) for log in logs)
    for model in (first, second):
        assert model.reward_scale == pytest.approx(1 / data.rewards.std(), rel=1e-3)
    np.testing.assert_allclose(first.replay_buffer.step_rewards, second.replay_buffer.step_rewards, atol=1e-4)


@pytest.mark.parametrize(("gamma", "expected"), [(0.99, False), (1, True)])
def test_unflagged_ends_at_a_fixed_length_are_terminal_only_without_discounting(gamma, expected):
    table = pd.DataFrame({"episode": np.arange(60) // 6, "obs": np.arange(60) % 7, "action": np.arange(60) % 2})
    model = make_small_model(AutoLearner, None, table.assign(reward=table.action), gamma=gamma)
    assert model.dataset.episode_terminated.tolist() == [expected] * 10


def test_subclass_keeps_its_methods_and_a_combined_class_chooses_again(tmp_path):
    class Counting(AutoLearner):
        def count_findings(self):
            return len(self.findings)

    make_small_model(Counting, None, make_data()).save(tmp_path / "model")
    loaded = Counting.load(tmp_path / "model")
    assert isinstance(loaded, RvSR) and loaded.count_findings() == 3
    assert not isinstance(make_small_model(type(loaded), None, make_data(rewards=None)), RvS)
    with pytest.raises(ValueError, match="Open it with AutoLearner"):
        RvS.load(tmp_path / "model")


def test_many_irrelevant_columns_do_not_explain_the_returns():
    observations = np.random.default_rng(1).normal(size=(STEP_COUNT, 200))
    assert diagnose_dataset(make_data(observations=observations)).context_effect < 0.1
