"""The online replay buffers, and the trust region that reads their returns."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_rvs.buffers.online import OnlineReplayBuffer, ReturnTracker
from sb3_rvs.policies.online_trust_region import TrustRegion


def update_radius(trust_region, returns):
    observations = th.zeros(1)
    observations.unread_returns = list(returns)
    trust_region.update(observations)
    return trust_region.radius


def add_steps(tracker, times, rewards, end_time=None):
    for time in times:
        observations = np.full((len(rewards), 1), time)
        tracker.add(observations, observations + 1, np.array(rewards), np.full(len(rewards), time + 1 == end_time))


def test_radius_grows_after_the_baseline_and_halves_on_a_deficit():
    trust_region = TrustRegion(hold=10)
    assert update_radius(trust_region, [8, 8, 12, 12]) == 0.02
    assert update_radius(trust_region, [10]) == pytest.approx(0.12)  # the mean is 10, and the standard deviation 2
    assert update_radius(trust_region, [50, 7]) == pytest.approx(0.22)  # a surplus does not offset a later deficit
    assert update_radius(trust_region, [8]) == pytest.approx(0.21)  # 3 + 2 exceeds two standard deviations
    assert [update_radius(trust_region, [10]) for _ in range(9)][-2:] == [1, 1]


def test_radius_follows_the_schedule_without_reported_returns():
    trust_region = TrustRegion(hold=4)
    trust_region.update(th.zeros(1))
    assert trust_region.radius == 0.25


def test_zero_hold_disables_the_constraint():
    trust_region = TrustRegion(hold=0)
    assert [update_radius(trust_region, [value]) for value in (9, 9, 9, 9, 9, 9, 0)] == [1] * 7


def test_tracker_averages_short_episodes_and_discards_interrupted_ones():
    tracker = ReturnTracker(env_count=2)
    add_steps(tracker, range(30), [5.0, 5.0])
    add_steps(tracker, range(100), [1.0, 2.0], end_time=100)
    assert tracker.unread_returns == [150]


def test_tracker_splits_an_endless_episode():
    tracker = ReturnTracker(env_count=1)
    add_steps(tracker, range(1100), [0.5])
    assert tracker.unread_returns == [500]


@pytest.mark.parametrize(("online_count", "expected_count"), [(0, 0), (16, 2), (80, 4)])
def test_online_steps_fill_up_to_half_of_a_batch(online_count, expected_count):
    buffer = OnlineReplayBuffer(200, spaces.Box(0, 1), spaces.Discrete(2), device="cpu")
    for buffer.is_online in [False] * 190 + [True] * online_count:
        buffer.add(np.zeros((1, 1)), np.zeros((1, 1)), np.zeros(1), np.array([buffer.is_online]), np.zeros(1), [{}])
    logged_rows = np.full(8, 150)
    assert buffer._get_samples(logged_rows).rewards.sum() == expected_count
