"""``mix``."""

import numpy as np
import pytest
from helpers import make_log

from sb3_rvs.data.transforms.mixing import mix


@pytest.mark.parametrize(
    ("shares", "n_episodes", "counts"),
    [([0.75, 0.25], None, [9, 3]), ([0.1, 0.9], None, [1, 6]), ([1, 2], 4, [1, 3]), ([0, 1], None, [0, 7])],
)
def test_mix_samples_distinct_episodes_in_given_proportions(shares, n_episodes, counts):
    mixed = mix([make_log([2] * 9), make_log([3] * 7)], shares, n_episodes)
    assert mixed.episode_lengths.tolist() == [2] * counts[0] + [3] * counts[1]
    assert len({(len(episode), episode.observations[0, 0]) for episode in mixed}) == sum(counts)


def test_mix_is_seeded_and_keeps_rewards_only_if_all_have_them():
    logs = [make_log([2] * 20), make_log([3] * 20)]
    first, repeated, other = (mix(logs, [1, 1], 10, seed).rewards.tolist() for seed in (0, 0, 1))
    assert first == repeated != other
    mixed = mix([logs[0], make_log(rewards=None)], [1, 1])
    assert len(mixed) == 6 and not mixed.has_rewards and not mixed.rewards.any()


@pytest.mark.parametrize(
    ("shares", "n_episodes", "message"),
    [
        ([1], None, "each of the 2 datasets"),
        ([2, -1], None, "non-negative"),
        ([0, 0], None, "not all zero"),
        ([1, np.nan], None, "finite"),
        ([1, 1], 0, "n_episodes must be"),
        ([1, 3], 8, "need 6 from dataset 1, which has 3.*n_episodes to 4"),
    ],
)
def test_mix_raises_for_invalid_shares(shares, n_episodes, message):
    with pytest.raises(ValueError, match=message):
        mix([make_log(), make_log()], shares, n_episodes)
