"""The action queue and the observation history in the ``state`` of ``AtomsOfBehavior.predict``."""

import copy

import numpy as np
import pytest
import torch as th
from helpers import make_small_model

from sb3_rvs import AtomsOfBehavior
from sb3_rvs.policies import action_queue
from sb3_rvs.policies.history import update_observation_history


@pytest.fixture(scope="module")
def model():
    return make_small_model(AtomsOfBehavior, horizon=5, n_action_steps=3, history=3, stall_tolerance=0).learn(5)


def compute_best_chunk(model, frames):
    """Return the most confident chunk for ``frames`` (oldest first), bypassing the action queue."""
    policy = model.policy
    atoms, confidences = policy.compute_candidates(th.tensor(np.array([frames]), device=policy.device))
    return policy._convert_actions(atoms[0, confidences.argmax()])


def test_queue_and_history_are_per_environment(model):
    rng, state = np.random.default_rng(0), None
    histories, queues = [[] for _ in range(4)], [[] for _ in range(4)]
    for time in range(40):
        observations, starts = rng.uniform(0, 3, (4, 2)), (rng.random(4) < 0.2) | (time == 0)
        previous_state = copy.deepcopy(state)
        actions, new_state = model.predict(observations, state, starts, deterministic=True)
        np.testing.assert_equal(state, previous_state)
        state = new_state
        for index, observation in enumerate(observations):
            if starts[index]:
                histories[index], queues[index] = [observation] * 2, []
            histories[index].append(observation)
            queues[index] = queues[index] or list(compute_best_chunk(model, histories[index][-3:])[:3])
            np.testing.assert_allclose(actions[index], queues[index].pop(0), atol=1e-5)


def test_predict_without_state_always_replans(model):
    for observation in ([0.0, 1.0], [2.0, 3.0], [0.0, 1.0]):
        action, _ = model.predict(observation, deterministic=True)
        np.testing.assert_allclose(action, compute_best_chunk(model, [observation] * 3)[0], atol=1e-6)


def test_state_does_not_alias_caller_arrays(model):
    observation = np.array([0.0, 1.0])
    action, state = model.predict(observation, deterministic=True)
    expected_state = copy.deepcopy(state)
    observation += 1
    action += 1
    np.testing.assert_equal(state, expected_state)


def test_predict_atoms_uses_history_and_predict_selects_most_confident(model):
    state = None
    for time in range(3):
        _, state = model.predict([1.0, time], state, deterministic=True)
    chunks, confidences = model.predict_atoms([1.0, 3], state)
    assert chunks.shape == (8, 5, 1) and model.predict_atoms([[1.0, 3]] * 2)[1].shape == (2, 8)
    np.testing.assert_allclose(
        chunks[confidences.argmax()], compute_best_chunk(model, [[1.0, 1], [1, 2], [1, 3]]), atol=1e-6
    )
    np.testing.assert_array_equal(
        chunks[confidences.argmax(), 0], model.predict([1.0, 3], state, deterministic=True)[0]
    )


def test_n_action_steps_can_change_after_training(model, tmp_path):
    model.save(tmp_path / "model")
    assert AtomsOfBehavior.load(tmp_path / "model", n_action_steps=5).policy.n_action_steps == 5
    loaded = AtomsOfBehavior.load(tmp_path / "model")
    with pytest.raises(ValueError, match="more than the horizon"):
        loaded.n_action_steps = 6
    loaded.n_action_steps = 1
    loaded.save(tmp_path / "model")
    for changed in (loaded, AtomsOfBehavior.load(tmp_path / "model")):
        action, _ = changed.predict([2.0, 2], changed.predict([0.0, 0])[1], deterministic=True)
        np.testing.assert_allclose(action, compute_best_chunk(model, [[0.0, 0], [0, 0], [2, 2]])[0], atol=1e-6)


def test_mismatched_state_or_episode_start_raises(model):
    action, state = model.predict(np.zeros((3, 2)))
    for invalid_state in (state, action, (action, state)):
        with pytest.raises(ValueError, match="last returned for the same 2 environment"):
            model.predict(np.zeros((2, 2)), invalid_state)
    with pytest.raises(ValueError, match="episode_start has 1 entries, but there are 3"):
        model.predict(np.zeros((3, 2)), state, [True])


def test_stall_tolerance_continues_repeated_chunk():
    """Each chunk holds the observed position for two steps, and then moves away from it."""

    def collect_actions(positions, tolerance, reset_step=None):
        state, actions = None, []
        for time, position in enumerate(positions):
            frames, starts = update_observation_history(
                np.array([[position]], float), 1, state, [time == reset_step], action_queue.QUEUE_ARRAY_COUNT
            )
            action, state = action_queue.pop_next_action(
                lambda x: x[:, 0] + [0, 0, 4, 5, 6], frames, starts, state, 2, tolerance
            )
            actions.append(action.item())
        return actions

    assert collect_actions([0] * 7, tolerance=0) == [0] * 7
    assert collect_actions([0] * 8, tolerance=0.25) == [0, 0, 4, 5, 6, 0, 0, 4]
    assert collect_actions([0, 0, 0.7], 0.25) == [0, 0, 4] and collect_actions([0, 0, 0.8], 0.25) == [
        0,
        0,
        0.8,
    ]  # 0.25 * 15 / 5 is 0.75
    assert collect_actions([0] * 5, 0.25, reset_step=2) == [0, 0, 0, 0, 4]
