"""Episode ends in logs that combine ``timeouts`` with unflagged resets or with ``masks``."""

import numpy as np
import pytest
from helpers import make_log
from test_episode_ends import describe_ends

from sb3_rvs import load_dataset
from sb3_rvs.data.steps import read_steps


def test_unflagged_reset_without_terminals_is_unknown():
    log = make_log((5, 3, 5), (False, True, False), terminals=None)
    dataset = load_dataset(log)
    assert describe_ends(dataset) == "t?t" and not dataset.episode_partial.any()
    assert describe_ends(load_dataset(log, time_limit=5)) == "tTt"
    assert describe_ends(load_dataset(log, episode_end="terminated")) == "tTt"


def test_gap_and_end_of_log_are_truncated_and_partial():
    log = make_log((5, 3, 5, 2), (False, True, False, True), terminals=None)
    dataset = read_steps(log, gaps=np.arange(15) == 7)
    assert describe_ends(dataset) == "tttt" and dataset.episode_partial.tolist() == [False, True, True, True]


@pytest.mark.parametrize("end_flag", ["terminals", "dones", None])
def test_masks_stop_bootstrapping_in_log_with_timeouts(end_flag):
    at_goal = np.tile([0, 0, 1, 1, 0, 0], 2)
    log = make_log((6, 6), terminals=None, masks=1.0 - at_goal, rewards=at_goal)
    dataset = load_dataset(log | ({end_flag: log["timeouts"]} if end_flag else {}))
    assert describe_ends(dataset) == "tt" and dataset.terminations.tolist() == at_goal.tolist()


@pytest.mark.parametrize("has_terminals", [True, False])
def test_masks_of_terminated_episodes_split_the_log(has_terminals):
    log = make_log((5, 3, 5), (False, True, False), next_observations=None)
    log["masks"] = ~(log["terminals"] if has_terminals else log.pop("terminals"))
    assert describe_ends(load_dataset(log)) == "tTt"
