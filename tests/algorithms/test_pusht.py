"""PushT's features and augmentations, against gym-pusht itself."""

import numpy as np
import pytest
import torch as th
from helpers import make_log, make_small_model, run_python

from sb3_rvs import AtomsOfBehavior, PushTFeatures, collect, load_dataset
from sb3_rvs.data.pusht import aligned, mirrored
from sb3_rvs.envs.lookup import make_env

PUSHT = "gym_pusht/PushT-v0"


def replay_episode(episode):
    """Execute the episode's actions in the simulator, and return the resulting states and rewards."""
    env, start = make_env(PUSHT), episode.observations[0]
    env.reset(seed=0)
    # Set the angle first, because rotating the block moves its origin.
    env.unwrapped.block.angle, env.unwrapped.block.position = start[4], tuple(start[2:4])
    env.unwrapped.agent.position = tuple(start[:2])
    steps = [env.step(action) for action in episode.actions]
    return np.array([step[0] for step in steps]), np.array([step[1] for step in steps])


@pytest.fixture(scope="module")
def push_episode():
    """An episode in which the agent translates and rotates the block near the goal."""
    episode = collect(PUSHT, "random", 8, seed=0)[0]
    start = np.array([[170, 240, 240, 230, 0.4]])
    episode = episode.replace(observations=start, actions=np.linspace([175, 245], [230, 280], 8, dtype=np.float32))
    states, rewards = replay_episode(episode)
    assert np.ptp(states[:, 2:], axis=0).min() > 0.02 and rewards.max() > 0.1
    return episode.replace(observations=np.concatenate([start, states]), rewards=rewards)


def test_mirrored_episode_matches_simulator_and_keeps_rewards(push_episode):
    states, rewards = replay_episode(mirrored(push_episode))
    np.testing.assert_allclose(states, mirrored(push_episode).observations[1:], atol=0.01)
    np.testing.assert_allclose(rewards, push_episode.rewards, atol=1e-3)
    assert not np.allclose(states, push_episode.observations[1:], atol=1)


def test_aligned_episode_matches_simulator_and_ends_at_goal(push_episode):
    states, rewards = replay_episode(aligned(push_episode))
    np.testing.assert_allclose(states, aligned(push_episode).observations[1:], atol=0.01)
    assert push_episode.rewards[-1] < 0.9 and rewards[-1] == 1


def test_features_match_reference_values():
    features = PushTFeatures(make_env(PUSHT).observation_space)(th.tensor([[10, 50, 13, 46, np.pi / 2]]))
    np.testing.assert_allclose(features[0], [10, 50, 13, 46, 0, 1, -3, 4, 4, 3], atol=1e-5)


def test_non_pusht_observations_raise():
    data = load_dataset(make_log())
    with pytest.raises(ValueError, match="PushT's 'state'"):
        data.map(mirrored)
    with pytest.raises(ValueError, match="PushT's state"):
        make_small_model(AtomsOfBehavior, policy_kwargs={"features_extractor_class": PushTFeatures})


def test_checkpoint_predicts_in_new_process_without_simulator(tmp_path):
    settings = {"history": 2, "policy_kwargs": {"features_extractor_class": PushTFeatures}}
    model = make_small_model(AtomsOfBehavior, PUSHT, collect(PUSHT, "random", 20, seed=0), **settings).learn(2)
    model.save(tmp_path / "model")
    code = (
        "import sys; from sb3_rvs import AtomsOfBehavior as A; "
        "print(*A.load('model').predict([1, 2, 3, 4, 5], deterministic=True)[0], int('pymunk' in sys.modules))"
    )
    *action, has_simulator = map(float, run_python("-c", code, cwd=tmp_path).split())
    assert action == pytest.approx(model.predict([1, 2, 3, 4, 5], deterministic=True)[0]) and not has_simulator
