"""Regression tests for bugs that were reported against other offline RL libraries, from data loading to prediction."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import SMALL_POLICY, VECTOR, NoiseEnv, make_log, make_small_model

from sb3_rvs import (
    BC,
    CQL,
    CRR,
    IQL,
    TD3BC,
    AtomsOfBehavior,
    DivergenceError,
    OfflineTD3,
    ReBRAC,
    RvS,
    collect,
    load_dataset,
)

VALUE_ALGORITHMS = (OfflineTD3, TD3BC, CRR, CQL, IQL, ReBRAC)


def test_transitions_keep_reward_final_observation_and_termination():
    buffer = make_small_model(IQL, None, make_log((2, 2), terminated=[True, False])).replay_buffer
    batch = buffer.get_windows(th.arange(4, device=buffer.device))
    assert batch.next_observations.tolist() == [[0, 1], [0, 2], [1, 1], [1, 2]]
    assert batch.rewards.ravel().tolist() == [1, 2, 3, 4] and batch.dones.ravel().tolist() == [0, 1, 0, 0]


def test_consecutive_terminal_flags_and_single_step_episodes():
    log = make_log((9, 9), next_observations=None)
    at_goal = log["observations"][:, 1] >= 3
    assert load_dataset(log | {"terminals": at_goal, "rewards": at_goal * 1.0}).episode_lengths.tolist() == [9, 9]
    for algorithm in (RvS, AtomsOfBehavior, IQL):
        model = make_small_model(algorithm, None, make_log([1] * 6, terminated=True)).learn(2)
        assert model.dataset.n_episodes == 6 and np.isfinite(model.predict([0, 0])[0]).all()


def test_large_integer_valued_floats_are_continuous_actions():
    log = make_log((6, 6))
    log["actions"] = 300 + 10 * log["observations"][:, 1:]
    model = make_small_model(BC, None, log).learn(400)
    assert model.action_space == spaces.Box(300, 350, (1,))
    np.testing.assert_allclose(model.predict(log["observations"], deterministic=True)[0], log["actions"], atol=3)


@pytest.mark.parametrize("algorithm", VALUE_ALGORITHMS)
def test_critics_receive_only_actions_within_bounds(algorithm):
    data = collect(NoiseEnv(VECTOR, spaces.Box(100, 900, (2,))), "random", 40, seed=0)
    model, action_magnitudes = make_small_model(algorithm, None, data, learning_rate=0.05), []
    for critic in (model.policy.critic, model.policy.critic_target):
        critic.register_forward_pre_hook(lambda _, inputs: action_magnitudes.append(inputs[1].abs().max().item()))
    model.learn(20)
    assert 0.9 < max(action_magnitudes) <= 1


def test_huge_inputs_are_normalized_or_raise_divergence_error():
    log = make_log(next_observations=None)
    log["observations"] = log["observations"] * 1e30
    assert np.isfinite(make_small_model(BC, None, log).learn(20).predict(log["observations"])[0]).all()
    with pytest.raises(DivergenceError, match="large values in the data"):
        make_small_model(BC, None, log, policy_kwargs=SMALL_POLICY | {"normalize": False}).learn(20)


@pytest.mark.parametrize("algorithm", [RvS, IQL])
def test_load_with_other_dataset_preserves_predictions(algorithm, tmp_path):
    log = make_log()
    model = make_small_model(algorithm, None, log).learn(30)
    model.save(tmp_path / "model")
    other_log = make_log(observations=log["observations"] * 50, next_observations=None)
    loaded = algorithm.load(tmp_path / "model", dataset=other_log)
    np.testing.assert_array_equal(
        *(candidate.predict(log["observations"], deterministic=True)[0] for candidate in (model, loaded))
    )


def test_chunks_are_time_ordered_masked_and_reset_per_episode():
    log = make_log([4] * 3)
    log["observations"][:, 0] = log["next_observations"][:, 0] = 0
    log["actions"] = log["observations"][:, 1:] * [1, -1]
    model = make_small_model(AtomsOfBehavior, None, log, n_atoms=1, horizon=3, n_action_steps=3).learn(300)
    np.testing.assert_allclose(model.predict_atoms([0, 0])[0][0], [[0, 0], [1, -1], [2, -2]], atol=0.2)
    _, state = model.predict([0, 0], deterministic=True)
    queued, replanned = (model.predict([0, 3], state, np.array([start]), True)[0] for start in (False, True))
    np.testing.assert_allclose([queued, replanned], [[1, -1], [3, -3]], atol=0.2)
    assert model.replay_buffer.get_windows(th.tensor([3], device=model.device)).is_logged.tolist() == [
        [True, False, False]
    ]


def test_collect_saves_data_when_no_episode_ends(tmp_path):
    collect("Pendulum-v1", "rnd", 30, seed=0, path=tmp_path / "data", agent_kwargs={"batch_size": 8})
    assert load_dataset(tmp_path / "data").episode_lengths.tolist() == [30]
