"""Logs with one row per step: mappings, npz, hdf5 and SB3's replay buffers."""

import gymnasium as gym
import h5py
import numpy as np
import pytest
from gymnasium import spaces
from helpers import make_log
from stable_baselines3 import TD3
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

from sb3_rvs import load_dataset


@pytest.mark.parametrize("suffix", [".npz", ".hdf5", ".H5"])
def test_column_vectors_and_float_flags_are_normalized(tmp_path, suffix):
    clean = make_log(terminated=[True, False, True])
    reshaped = clean | {name: clean[name].astype(">f8")[:, None] for name in ("rewards", "terminals", "timeouts")}
    reshaped |= {"actions": clean["actions"][:, 0]}
    path = tmp_path / f"log{suffix}"
    if suffix == ".npz":
        np.savez(path, **reshaped)
    else:
        with h5py.File(path, "w") as file:
            file.update(reshaped | {"metadata/algorithm": "SAC", "infos/row": np.arange(12)})
    data, expected = load_dataset(path), load_dataset(clean)
    for field in ("observations", "actions", "rewards", "terminations", "truncations", "episode_lengths"):
        np.testing.assert_array_equal(getattr(data, field), getattr(expected, field))
    assert suffix == ".npz" or data[1].infos["row"].tolist() == [5, 6, 7]


def test_unfinished_last_episode_is_partial():
    log = make_log((5, 5, 2))
    log["timeouts"][-1] = False
    data = load_dataset(log)
    assert data.episode_lengths.tolist() == [5, 5, 2]
    assert data.episode_partial.tolist() == [False, False, True]
    assert data.best_episodes(1.0).tolist() == [1, 0, 2]


def test_time_limit_splits_log_without_timeouts():
    log = make_log((3, 10), terminated=[True, False], timeouts=None, next_observations=None)
    assert load_dataset(log, time_limit=4).episode_lengths.tolist() == [3, 4, 4, 2]


def test_discontinuity_in_next_observations_ends_episode():
    assert load_dataset(make_log(terminals=None, timeouts=None)).episode_lengths.tolist() == [5, 3, 4]


def test_terminal_flags_without_a_reset_do_not_split():
    at_goal = np.tile(np.arange(10) >= 6, 3)
    log = make_log((10, 10, 10), terminals=at_goal, rewards=at_goal.astype(float), next_observations=None)
    assert load_dataset(log).episode_returns.tolist() == [4, 4, 4]
    assert load_dataset(log, split_on="flags").n_episodes == 12
    arrival = np.tile(np.arange(10) == 6, 3)
    assert load_dataset(log | {"terminals": arrival, "rewards": arrival}).episode_returns.tolist() == [1, 1, 1]


def test_reset_observation_is_not_used_as_final_observation():
    log = make_log((20, 20, 20))
    log["next_observations"][:-1] = log["observations"][1:]
    data = load_dataset(log)
    assert data[0].final_observation_missing and data[0].observations[-1].tolist() == [0, 19]


def test_action_space_is_inferred_from_dtype():
    integers = np.arange(12) % 3
    assert load_dataset(make_log(actions=integers)).action_space == spaces.Discrete(3)
    assert isinstance(load_dataset(make_log(actions=integers.astype(float))).action_space, spaces.Box)
    assert load_dataset(make_log(actions=np.c_[integers, integers % 2])).action_space == spaces.MultiDiscrete([3, 2])
    data = load_dataset(make_log(actions=integers.astype(float)), action_space=spaces.Discrete(5))
    assert data.action_space == spaces.Discrete(5) and data.actions.tolist() == integers.tolist()


@pytest.mark.parametrize("is_dict", [False, True])
def test_full_replay_buffer_with_two_envs(is_dict):
    box = spaces.Box(0, 99, (2,))
    space, wrap = (spaces.Dict({"x": box}), lambda x: {"x": x}) if is_dict else (box, lambda x: x)
    buffer = (DictReplayBuffer if is_dict else ReplayBuffer)(16, space, spaces.Discrete(20), "cpu", n_envs=2)
    for t in range(11):  # Environment 0 terminates every 4 steps, and environment 1 is truncated every 5.
        observations = np.array([divmod(t, 4), divmod(t, 5)], np.float32)
        dones = observations[:, 1] == [3, 4]
        infos = [{}, {"TimeLimit.truncated": dones[1]}]
        buffer.add(
            wrap(observations), wrap(observations + np.float32([0, 1])), np.array([t, t]), np.ones(2), dones, infos
        )
    data = load_dataset(buffer)
    assert data.episode_lengths.tolist() == [1, 4, 3, 2, 5, 1]
    assert data.actions.tolist() == [*range(3, 11)] * 2
    assert data.episode_terminated.tolist() == [True, True, False, False, False, False]
    assert data.episode_partial.tolist() == [True, False, True, True, False, True]
    assert (data[4].observations["x"] if is_dict else data[4].observations).tolist() == [[1, t] for t in range(6)]


def test_replay_buffer_actions_are_unscaled():
    applied_actions = []
    env = gym.make("Pendulum-v1")
    env = gym.wrappers.TransformAction(env, lambda action: applied_actions.append(action) or action, env.action_space)
    data = load_dataset(TD3("MlpPolicy", env, learning_starts=999, buffer_size=999).learn(250).replay_buffer)
    assert data.episode_lengths.tolist() == [200, 50]
    np.testing.assert_allclose(data.actions, applied_actions, atol=1e-6)


def test_true_terminals_split_even_if_equal_to_sparse_reward():
    log = make_log((4, 6, 3, 7), terminated=[True, False] * 2, next_observations=None)
    assert load_dataset(log | {"rewards": log["terminals"] - 1.0}).episode_lengths.tolist() == [4, 6, 3, 7]


@pytest.mark.parametrize(
    "names",
    [("terminated", "truncated"), ("terminals", "dones"), ("done", "timeouts"), ("terminal", "timeout", "done")],
)
def test_flag_name_aliases(names):
    log = make_log(terminated=[True, False, True], next_observations=None)
    terminals, timeouts = log.pop("terminals"), log.pop("timeouts")
    flags = {"te": terminals, "tr": timeouts, "ti": timeouts, "do": terminals | timeouts}
    data = load_dataset(log | {name: flags[name[:2]] for name in names})
    assert data.episode_lengths.tolist() == [5, 3, 4] and data.episode_terminated.tolist() == [True, False, True]


def test_rounding_errors_and_extra_arrays_do_not_change_episodes():
    log = make_log((20, 30), episode_id=np.repeat([0, 1], [20, 30]), is_first=np.isin(np.arange(50), [0, 20]))
    log["next_observations"] = log["next_observations"].astype(float) + 1e-6
    log["infos"] = {"ragged": [[1]] + [[1, 2]] * 49, "fine": np.arange(50)}
    data = load_dataset(log)
    assert data.episode_lengths.tolist() == [20, 30] and list(data[0].infos) == ["fine"]
