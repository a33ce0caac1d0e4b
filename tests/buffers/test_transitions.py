"""Transition and hindsight sampling for the value-based algorithms. Each observation is (episode, time)."""

import numpy as np
import pytest
import torch as th
from helpers import make_log

from sb3_rvs import HindsightBuffer, TransitionBuffer, load_dataset


def test_truncation_bootstraps_and_termination_does_not():
    buffer = TransitionBuffer(load_dataset(make_log((2, 3), terminated=[True, False])), "cpu", gamma=0.5)
    samples = buffer.get_windows(th.arange(5))
    assert samples.dones[:, 0].tolist() == [0, 1, 0, 0, 0]
    assert samples.rewards[:, 0].tolist() == [1, 2, 3, 4, 5] and set(samples.discounts[:, 0].tolist()) == {0.5}
    assert samples.next_observations.tolist() == [[0, 1], [0, 2], [1, 1], [1, 2], [1, 3]]
    assert samples.has_next_action[:, 0].tolist() == [1, 0, 1, 1, 0]
    assert th.equal(samples.next_actions[[0, 2, 3]], samples.actions[[1, 3, 4]])


def test_n_step_windows_stay_within_their_episode():
    data = load_dataset(make_log((2, 4), terminated=[True, False]))
    buffer = TransitionBuffer(data, "cpu", n_steps=3, gamma=0.5, reward_shift=-1)
    samples = buffer.get_windows(th.arange(6))
    assert samples.rewards[:, 0].tolist() == [0.5, 1, 2 + 1.5 + 1, 3 + 2 + 1.25, 4 + 2.5, 5]
    assert samples.discounts[:, 0].tolist() == [0.25, 0.5, 0.125, 0.125, 0.25, 0.5]
    assert samples.next_observations[:, 1].tolist() == [2, 2, 3, 4, 4, 4]
    assert samples.dones[:, 0].tolist() == [1, 1, 0, 0, 0, 0]


def test_last_reward_is_used_without_final_observation():
    data = load_dataset(make_log((2, 3), terminated=[True, False], next_observations=None))
    samples = TransitionBuffer(data, "cpu", n_steps=2, gamma=1).sample(200)
    actual = th.cat([samples.observations, samples.rewards, samples.dones], dim=1).unique(dim=0)
    assert actual.tolist() == [[0, 0, 3, 1], [0, 1, 2, 1], [1, 0, 7, 0], [1, 1, 9, 0], [1, 2, 5, 0]]
    with pytest.raises(ValueError, match="No step has a next observation"):
        TransitionBuffer(load_dataset(make_log((1, 1), next_observations=None)))


@pytest.mark.parametrize(("terminated", "mean"), [(False, 4), (True, (3 + 2) / 2)])
def test_reference_returns(terminated, mean):
    data = load_dataset(make_log((2, 2), terminated, rewards=np.full(4, 2.0)))
    reference_returns = TransitionBuffer(data, "cpu", gamma=0.5).reference_returns
    assert reference_returns == pytest.approx({"data_return": mean, "max_return": 4}, abs=0.05)


def make_goal_dataset(**changes):
    log = make_log((6, 4, 5), terminated=[False, True, False], rewards=None, **changes)
    for name in log.keys() & {"observations", "next_observations"}:
        log[name] = {"achieved_goal": log[name], "desired_goal": np.full_like(log[name], 99)}
    return load_dataset(log)


@pytest.mark.parametrize("n_steps", [1, 3])
def test_hindsight_reward_is_minus_one_per_step_until_goal(n_steps):
    data = make_goal_dataset()
    samples = HindsightBuffer(data, "cpu", n_steps, gamma=0.5).sample(3000)
    achieved_goals, goals = samples.observations["achieved_goal"], samples.observations["desired_goal"]
    assert th.equal(goals, samples.next_observations["desired_goal"])
    assert (data.observations["desired_goal"] == 99).all()
    cases = set()
    for (episode, time), goal, reward, done in zip(
        achieved_goals.tolist(), goals.tolist(), samples.rewards, samples.dones, strict=True
    ):
        remaining_steps, distance = (6, 4, 5)[int(episode)] - time, goal[1] - time
        if goal[0] == episode and 0 < distance <= n_steps:
            case, expected = "reaches goal", (-2 * (1 - 0.5**distance), 1)
        elif episode == 1 and remaining_steps <= n_steps:
            case, expected = "terminates", (-2, 1)
        else:
            case, expected = "bootstraps", (-2 * (1 - 0.5 ** min(remaining_steps, n_steps)), 0)
        assert (reward.item(), done.item()) == expected
        cases.add(case)
    assert len(cases) == 3


def test_hindsight_goals_are_logged_future_states_of_same_episode():
    samples = HindsightBuffer(make_goal_dataset(), "cpu", gamma=0.5, random_share=0).sample(5000)
    episodes, distances = (samples.observations["desired_goal"] - samples.observations["achieved_goal"]).T
    assert not episodes.any() and distances.min() == 1 and distances.max() == 6

    samples = HindsightBuffer(make_goal_dataset(next_observations=None), "cpu", gamma=0.5).sample(5000)
    is_last_observation = (samples.observations["achieved_goal"] == th.tensor([1, 3])).all(dim=1)
    assert samples.rewards[is_last_observation].unique().tolist() == [-2]
