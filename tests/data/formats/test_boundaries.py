"""Seeded property tests: readers, buffers and saved copies preserve the boundaries of random episodes.

An observation is (episode, time), and the action taken there is (time + 1, episode + 1) / 16.
"""

import gymnasium as gym
import h5py
import minari
import numpy as np
import pandas as pd
import pytest
import robot_files
import torch as th
from exorl_files import write_exorl_episode
from gymnasium import spaces
from helpers import ACTION_SPACES, OBSERVATION_SPACES, NoiseEnv, have_same_data, make_log
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from stable_baselines3.common.buffers import ReplayBuffer

import sb3_rvs
from sb3_rvs import EpisodeRecorder, collect, load_dataset

SEEDS = pytest.mark.parametrize("seed", range(8))
BOX = spaces.Box(-99, 99, (2,))


def make_random_log(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.permutation([1, *rng.integers(1, 8, rng.integers(1, 12)), 3]).tolist()
    terminated = (rng.random(len(lengths)) < 0.5).tolist()
    log = make_log(lengths, terminated)
    return log | {"actions": (log["observations"][:, ::-1] + 1) / 16}, lengths, terminated


def convert_to_frame(log, *dropped_columns):
    columns = {
        f"{name}_{i}": log[name][:, i] for name in ("observations", "next_observations", "actions") for i in (0, 1)
    }
    columns |= {name: log[name] for name in ("rewards", "terminals", "timeouts")}
    return pd.DataFrame(columns | {"episode": log["observations"][:, 0]}).drop(columns=list(dropped_columns))


def write_npz(log, directory):
    np.savez(directory / "log.npz", **log)
    return directory / "log.npz"


def write_hdf5(log, directory):
    with h5py.File(directory / "log.h5", "w") as file:
        file.update(log)
    return directory / "log.h5"


def write_d3rlpy(log, directory):
    arrays = {name: log[name] for name in ("observations", "actions", "rewards", "terminals")}
    return write_hdf5(arrays | {"episode_terminals": log["terminals"] | log["timeouts"]}, directory)


def write_csv_with_ids(log, directory):
    convert_to_frame(log, "timeouts", "next_observations_0", "next_observations_1").to_csv(directory / "log.csv")
    return directory / "log.csv"


def write_parquet_with_flags(log, directory):
    convert_to_frame(log, "episode").to_parquet(directory / "log.parquet")
    return directory / "log.parquet"


def load_interleaved_frame(log, directory):
    frame = convert_to_frame(log).assign(step=log["observations"][:, 1]).sort_values("step", kind="stable")
    return load_dataset(frame, columns={"time": "step"})


def write_file_per_episode(log, directory):
    for index, rows in convert_to_frame(log, "timeouts").groupby("episode"):
        rows.drop(columns="episode").to_csv(directory / f"run{index:.0f}.csv")
    return directory


def load_replay_buffer(log, directory):
    buffer = ReplayBuffer(100, BOX, BOX, "cpu")
    for i, timeout in enumerate(log["timeouts"]):
        step = (log[name][i] for name in ("observations", "next_observations", "actions", "rewards"))
        buffer.add(*step, timeout or log["terminals"][i], [{"TimeLimit.truncated": timeout}])
    return load_dataset(buffer, scaled_actions=False)


def iter_episodes(log):
    for rows in np.split(np.arange(len(log["rewards"])), np.flatnonzero(log["terminals"] | log["timeouts"])[:-1] + 1):
        observations = np.vstack([log["observations"][rows], log["next_observations"][rows[-1]]])
        yield observations, *(log[name][rows] for name in ("actions", "rewards", "terminals", "timeouts"))


def write_minari(log, directory, data_format="hdf5"):
    storage = MinariStorage.new(directory / "data", BOX, BOX, data_format=data_format)
    names = "observations", "actions", "rewards", "terminations", "truncations"
    storage.update_episodes(EpisodeBuffer(**dict(zip(names, e, strict=True)), infos={}) for e in iter_episodes(log))
    storage.update_metadata({"dataset_id": "log-v0", "minari_version": minari.__version__})
    return directory


def write_minari_arrow(log, directory):
    return write_minari(log, directory, "arrow")


def write_exorl(log, directory):
    for index, (observations, actions, _, terminals, _) in enumerate(iter_episodes(log)):
        action, discount = np.vstack([[0, 0], actions]), np.append(1.0, ~terminals)[:, None]
        write_exorl_episode(directory, index, len(actions), observation=observations, action=action, discount=discount)
    return directory


def build_cache(log, directory):
    return load_dataset(log, cache=directory / "cache").cache


class PlaybackEnv(gym.Env):
    observation_space = action_space = BOX

    def __init__(self, log):
        self.log, self.row = log, 0

    def reset(self, *, seed=None, options=None):
        return self.log["observations"][self.row % len(self.log["rewards"])], {}

    def step(self, action):
        self.row += 1
        return *(self.log[n][self.row - 1] for n in ("next_observations", "rewards", "terminals", "timeouts")), {}

    def predict(self, observation, **_):
        return (observation[::-1] + 1) / 16, None


def collect_playback(log, directory):
    return collect(PlaybackEnv(log), PlaybackEnv(log), len(log["rewards"]))


def load_journal(log, directory):
    with EpisodeRecorder(PlaybackEnv(log), directory) as env:
        for _, actions, *_ in iter_episodes(log):
            env.reset(), list(map(env.step, actions))
        return load_dataset(directory)


def drop_next_observations(log, directory):
    return log | {"next_observations": None}


WRITERS = [
    drop_next_observations,
    write_npz,
    write_hdf5,
    write_d3rlpy,
    write_csv_with_ids,
    write_parquet_with_flags,
    load_interleaved_frame,
    write_file_per_episode,
    load_replay_buffer,
]
WRITERS += [write_minari, write_minari_arrow, write_exorl, build_cache, collect_playback, load_journal]


def assert_has_episodes(data, lengths, has_final, action_scale=16):
    assert data.episode_lengths.tolist() == lengths
    for index, (episode, n) in enumerate(zip(data, lengths, strict=True)):
        assert episode.observations.tolist() == [[index, t] for t in [*range(n), n if has_final else n - 1]]
        assert (episode.actions * action_scale).tolist() == [[t + 1, index + 1] for t in range(n)]
        assert episode.final_observation_missing != has_final
        assert (episode.terminations ^ episode.truncations).tolist() == [False] * (n - 1) + [True]


@SEEDS
@pytest.mark.parametrize("write", WRITERS)
def test_log_readers_preserve_episodes(write, seed, tmp_path):
    log, lengths, terminated = make_random_log(seed)
    data = load_dataset(write(log, tmp_path))
    assert_has_episodes(
        data, lengths, has_final=write not in (drop_next_observations, write_d3rlpy, write_csv_with_ids)
    )
    assert data.episode_terminated.tolist() == terminated
    assert write is write_exorl or data.rewards.tolist() == log["rewards"].tolist()


@SEEDS
@pytest.mark.parametrize(
    ("name", "key", "has_final"),
    [
        ("zarr", "state", False),
        ("robomimic", "state", True),
        ("maniskill", "agent/state", True),
        ("lerobot", "observation.state", False),
    ],
)
def test_demonstration_readers_preserve_episodes(name, key, has_final, seed, tmp_path):
    _, lengths, _ = make_random_log(seed)
    data = load_dataset(getattr(robot_files, f"write_{name}")(tmp_path, lengths), observation_keys=key)
    assert_has_episodes(data, lengths, has_final, action_scale=1)


def sample_batch(buffer_class, log, **settings):
    """Return a batch, and the episode index and time step of each sample."""
    batch = buffer_class(load_dataset(log), "cpu", **settings).sample(4000, generator=th.Generator().manual_seed(0))
    return batch, *batch.observations.long().T


@SEEDS
def test_offline_buffer_samples_every_observation_action_pair(seed):
    log, lengths, _ = make_random_log(seed)
    batch, _, _ = sample_batch(sb3_rvs.OfflineBuffer, log)
    assert (16 * batch.actions == batch.observations.flip(1) + 1).all()
    assert len(batch.observations.unique(dim=0)) == sum(lengths)


@SEEDS
def test_returns_to_go_stop_at_episode_end(seed):
    log, lengths, _ = make_random_log(seed)
    log["timeouts"], log["terminals"] = np.zeros_like(log["timeouts"]), log["terminals"] | log["timeouts"]
    batch, episodes, times = sample_batch(sb3_rvs.ReturnRelabelingBuffer, log, cumulative=True)
    starts = np.cumsum(lengths) - lengths
    expected = [
        log["rewards"][starts[e] + t : starts[e] + lengths[e]].sum() for e, t in zip(episodes, times, strict=True)
    ]
    np.testing.assert_allclose(batch.outcomes[:, 0], expected, rtol=1e-6)


@SEEDS
def test_goals_are_future_states_of_same_episode(seed):
    log, lengths, _ = make_random_log(seed)
    batch, episodes, times = sample_batch(sb3_rvs.GoalRelabelingBuffer, log)
    assert (batch.outcomes[:, 0] == episodes).all() and (batch.outcomes[:, 1] > times).all()
    assert (batch.outcomes[:, 1] <= th.tensor(lengths)[episodes]).all()


def assert_windows_within_episode(batch, observations, next_observations, lengths, n_steps):
    episodes, times = observations.long().T
    ends = th.tensor(lengths)[episodes]
    assert (next_observations[:, 0] == episodes).all() and (
        next_observations[:, 1] == (times + n_steps).minimum(ends)
    ).all()
    assert (16 * batch.actions == observations.flip(1) + 1).all()
    return episodes, next_observations[:, 1] == ends


@SEEDS
def test_transitions_bootstrap_unless_terminated(seed):
    (log, lengths, terminated), n_steps = make_random_log(seed), 1 + seed % 4
    batch, _, _ = sample_batch(sb3_rvs.TransitionBuffer, log, n_steps=n_steps, gamma=1)
    episodes, is_episode_end = assert_windows_within_episode(
        batch, batch.observations, batch.next_observations, lengths, n_steps
    )
    assert (batch.dones[:, 0] == (is_episode_end & th.tensor(terminated)[episodes])).all()
    first, stop = (th.tensor(np.cumsum(lengths) - lengths)[episodes] + x[:, 1] for x in batch[0:3:2])
    assert (batch.rewards[:, 0] == (stop * (stop + 1) - first * (first + 1)) / 2).all()  # Row i has reward i + 1.


@SEEDS
def test_hindsight_goals_are_future_states_of_same_episode(seed):
    log, lengths, _ = make_random_log(seed)
    for name in ("observations", "next_observations"):
        log[name] = dict.fromkeys(("observation", "achieved_goal", "desired_goal"), log[name])
    batch = sb3_rvs.HindsightBuffer(load_dataset(log), "cpu", random_share=0).sample(4000)
    observations, goals = batch.observations["observation"], batch.observations["desired_goal"]
    episodes, _ = assert_windows_within_episode(batch, observations, batch.next_observations["observation"], lengths, 1)
    assert (goals[:, 0] == episodes).all() and (goals[:, 1] > observations[:, 1]).all()


@SEEDS
def test_intrinsic_reward_buffer_windows_stay_within_episode(seed):
    (log, lengths, terminated), n_steps = make_random_log(seed), 1 + seed % 4
    buffer = sb3_rvs.IntrinsicRewardBuffer(100, BOX, BOX, "cpu", explorer="rnd", n_steps=n_steps, gamma=0.9)
    for i, timeout in enumerate(log["timeouts"]):
        step = (log[name][i] for name in ("observations", "next_observations", "actions", "rewards"))
        buffer.add(*step, timeout or log["terminals"][i], [{"TimeLimit.truncated": timeout}])
    batch = buffer.sample_windows(2000)
    episodes, is_episode_end = assert_windows_within_episode(
        batch, batch.observations, batch.next_observations, lengths, n_steps
    )
    assert (batch.dones[:, 0] == (is_episode_end & th.tensor(terminated)[episodes])).all()


@pytest.mark.parametrize("seed", range(21))
def test_save_and_load_round_trip(seed, tmp_path):
    rng = np.random.default_rng(seed)
    env = NoiseEnv(
        list(OBSERVATION_SPACES.values())[seed % len(OBSERVATION_SPACES)],
        list(ACTION_SPACES.values())[seed % len(ACTION_SPACES)],
    )
    env = gym.wrappers.TimeLimit(env, int(rng.integers(1, 7)))
    data = collect(env, "random", int(rng.integers(1, 30)), seed=seed)
    data.terminations[data.episode_ends - 1] = rng.random(len(data)) < 0.5
    data.final_observation_missing[:], data.episode_partial[:] = rng.random((2, len(data))) < 0.3
    data = data.without_rewards() if seed % 4 == 0 else data
    data.save(tmp_path / "data")
    for copy in load_dataset(tmp_path / "data"), load_dataset(tmp_path / "data", cache=tmp_path / "cache"):
        assert have_same_data(copy, data) and copy.time_limit == data.time_limit
