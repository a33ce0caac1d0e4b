"""Public third-party datasets load with their known statistics."""

import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from helpers import make_small_model

from sb3_rvs import BC, AtomsOfBehavior, GoalRelabelingBuffer, ReturnRelabelingBuffer, RvSR, load_dataset

DOOR = "minari/D4RL/door/human-v2"
PUSHT = "pusht/pusht_cchi_v7_replay.zarr"
APPLES = "lerobot/apple_storage"
FILES = [
    DOOR,
    "d3rlpy/pendulum_v1.1.0.h5",
    "d3rlpy/cartpole_v1.1.0.h5",
    "d4rl_layout/maze2d-umaze-v1-sparse.hdf5",
    "d4rl_layout/soccer_expert_10k.hdf5",
]


@pytest.mark.parametrize("source_type", ["directory", "id", "object"])
def test_minari_door(real_data, monkeypatch, source_type):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(real_data / "minari"))
    minari_dataset = minari.load_dataset("D4RL/door/human-v2")
    data = load_dataset(
        {"directory": real_data / DOOR, "id": "D4RL/door/human-v2", "object": minari_dataset}[source_type]
    )
    assert (data.n_episodes, data.n_transitions) == (25, 6729)
    assert data.episode_returns.mean() == pytest.approx(802.8, abs=0.05)
    assert (data.episode_lengths.min(), data.episode_lengths.max(), data.time_limit) == (223, 300, 200)
    np.testing.assert_array_equal(data[7].observations, minari_dataset[7].observations)


@pytest.mark.parametrize("env", [None, "AdroitHandDoor-v1"])
def test_door_horizon_equals_env_time_limit(real_data, env):
    model = RvSR("MlpPolicy", env, dataset=real_data / DOOR)
    assert model.horizon == 200
    assert model.target_return == pytest.approx(max(episode.rewards[:200].sum() for episode in model.dataset))


@pytest.mark.parametrize(("name", "mean_return"), [("pendulum", -180.5), ("pendulum_random", -1223.6)])
def test_d3rlpy_pendulum(real_data, name, mean_return):
    data = load_dataset(real_data / f"d3rlpy/{name}_v1.1.0.h5", "Pendulum-v1")
    assert data.episode_lengths.tolist() == [199] * 500
    assert data.episode_returns.mean() == pytest.approx(mean_return, abs=0.05)
    assert 1.9 < np.abs(data.actions).max() <= 2
    assert data.final_observation_missing.all() and not data.terminations.any()
    for episode in (data[0], data[499]):  # Each reward is aligned with its observation and action.
        cos, sin, speed = episode.observations[:-1].T
        cost = np.arctan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * episode.actions[:, 0] ** 2
        np.testing.assert_allclose(episode.rewards, -cost, atol=1e-3)


def test_d3rlpy_cartpole(real_data):
    data = load_dataset(real_data / "d3rlpy/cartpole_v1.1.0.h5")
    assert data.n_episodes == 1582
    assert data.episode_returns.mean() == pytest.approx(63.1, abs=0.05)
    assert data.action_space == spaces.Discrete(2)
    assert data.terminations.sum() == data.episode_terminated.sum() > 0


@pytest.mark.parametrize(
    ("name", "n_episodes", "n_steps", "mean_return"),
    [("imitation/cartpole.npz", 57, 26_964, 473.05), ("stable_baselines/expert_cartpole.npz", 100, 49_527, 495.27)],
)
def test_cartpole_expert_npz(real_data, name, n_episodes, n_steps, mean_return):
    data = load_dataset(real_data / name, "CartPole-v1")
    assert (data.n_episodes, data.n_transitions) == (n_episodes, n_steps)
    assert data.episode_returns.mean() == pytest.approx(mean_return, abs=0.005)
    np.testing.assert_array_equal(data.episode_terminated, data.episode_lengths < 500)
    assert not data.episode_partial.any() and not data.episode_end_unknown.any() and data[0].infos is None
    assert data.final_observation_missing.tolist() == [name.startswith("stable")] * n_episodes
    for episode in data:  # Each action accelerates the cart in its direction.
        accelerations = np.diff(episode.observations[:, 1])[: len(episode) - episode.final_observation_missing]
        np.testing.assert_array_equal(accelerations > 0, episode.actions[: len(accelerations)])


def test_policy_weights_are_not_read_as_episodes(real_data):
    with pytest.raises(ValueError, match=r"tqc_halfcheetah\.npz: The data has no 'observations'"):
        load_dataset(real_data / "policies")


def test_d4rl_maze_keeps_every_row(real_data):
    path = real_data / "d4rl_layout/maze2d-umaze-v1-sparse.hdf5"
    data = load_dataset(path)
    with h5py.File(path) as file:
        np.testing.assert_array_equal(np.concatenate([e.observations[:-1] for e in data]), file["observations"])
        assert data.n_episodes == np.sum(file["terminals"]) + 1
    assert (data.episode_lengths.min(), data.episode_lengths[-1]) == (1, 159)
    assert data[-1].truncations[-1] and data.final_observation_missing.all()


def test_d4rl_soccer(real_data):
    path = real_data / "d4rl_layout/soccer_expert_10k.hdf5"
    data = load_dataset(path)
    assert data.episode_lengths.tolist() == [500] * 20
    assert np.abs(data.actions).max() == pytest.approx(1.571, abs=1e-3)
    with h5py.File(path) as file:
        np.testing.assert_array_equal(np.concatenate([e.observations[1:] for e in data]), file["next_observations"])


def test_pusht(real_data):
    data = load_dataset(real_data / PUSHT)
    assert (data.n_episodes, data.n_transitions, data.observation_space.shape) == (206, 25_650, (5,))
    assert not data.has_rewards and data.final_observation_missing.all() and not data.episode_partial.any()
    assert isinstance(data.action_space, spaces.Box) and (data.actions % 1 == 0).all()
    assert (data.action_space.low.min(), data.action_space.high.max()) == (12, 511)
    columns = load_dataset(real_data / PUSHT, observation_keys=["keypoint", "state"]).metadata["observation_columns"]
    assert columns == {"keypoint": [0, 18], "state": [18, 23]}


def test_pusht_matches_env_spaces(real_data):
    pytest.importorskip("gym_pusht")
    data = load_dataset(real_data / PUSHT, "gym_pusht/PushT-v0")
    assert (data.n_episodes, data.time_limit, data.action_space) == (206, 300, spaces.Box(0, 512, (2,)))


def test_lerobot_apple_storage(real_data):
    data = load_dataset(real_data / APPLES)
    assert data.episode_lengths.tolist() == [299, 300, 300] and not data.has_rewards
    assert data.observation_space.shape == data.action_space.shape == (19,)
    with pytest.raises(ValueError, match="needs rewards"):
        RvSR("MlpPolicy", None, dataset=real_data / APPLES)


@pytest.mark.parametrize("algorithm", [BC, AtomsOfBehavior])
def test_cloning_learns_apple_storage(real_data, algorithm):
    model = make_small_model(algorithm, dataset=real_data / APPLES)
    observations, actions = model.dataset[0].observations[:-1], model.dataset[0].actions
    initial_error = np.square(model.predict(observations, deterministic=True)[0] - actions).mean()
    assert np.square(model.learn(300).predict(observations, deterministic=True)[0] - actions).mean() < initial_error / 2


@pytest.mark.parametrize("name", FILES)
def test_goals_and_returns_stay_within_episode(real_data, name):
    data = load_dataset(real_data / name)
    row_episodes = np.repeat(np.arange(len(data)), data.episode_lengths + 1)
    steps, rows = (x.numpy() for x in GoalRelabelingBuffer(data, "cpu").sample_indices(50_000, None))
    episodes = data.step_episodes[steps]
    assert (row_episodes[rows] == episodes).all() and (rows > steps + episodes).all()
    assert (rows <= data.episode_ends[episodes] + episodes - data.final_observation_missing[episodes]).all()

    buffer = ReturnRelabelingBuffer(data, "cpu", horizon=10_000, cumulative=True)
    expected = np.concatenate([np.cumsum(e.rewards[::-1], dtype=float)[::-1] for e in data])
    np.testing.assert_allclose(buffer.outcome_table[:, 0], expected, atol=1e-5)


@pytest.mark.parametrize("name", [DOOR, FILES[3], PUSHT, APPLES])
def test_real_dataset_save_and_load_round_trip(real_data, tmp_path, name):
    data = load_dataset(real_data / name)
    data.save(tmp_path / "copy")
    copy = load_dataset(tmp_path / "copy")
    for field in ("observations", "actions", "rewards", "terminations", "truncations", "final_observation_missing"):
        np.testing.assert_array_equal(getattr(copy, field), getattr(data, field))
    assert copy.metadata.keys() >= data.metadata.keys() and copy.time_limit == data.time_limit
    np.testing.assert_equal(copy[2].infos, data[2].infos)


def test_open_bandit_is_a_log_of_one_step_episodes(real_data):
    columns = {"observations": ["position", "user*"], "actions": "item_id", "rewards": "click", "episode": "row"}
    data = load_dataset(real_data / "open_bandit/bts.csv.gz", columns=columns)
    assert data.n_episodes == data.terminations.sum() == 10_000 and data.rewards.sum() == 42
    assert data.action_space == spaces.Discrete(80) and data.propensities[0] == 0.087125
    assert data.decode_observations()["user_feature_0"][0] == "81ce123cbb5bd8ce818f60fb3586bba5"
