"""Filtering, splitting, saving, collecting and the built-in recipes."""

import shutil
import sys

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from helpers import NoiseEnv, make_log, make_small_model
from minari.dataset.minari_storage import MinariStorage
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_rvs import collect, load_dataset


def test_filter_and_split_keep_whole_episodes():
    data = load_dataset(make_log(range(1, 11)))
    assert data.filter(lambda episode: len(episode) > 8).episode_lengths.tolist() == [9, 10]
    training, validation = data.split(0.3, seed=1)
    assert len(validation) == 3
    assert sorted([*training.episode_lengths, *validation.episode_lengths]) == [*range(1, 11)]
    for episode in validation:
        np.testing.assert_array_equal(episode.observations, data[len(episode) - 1].observations)


def test_minari_loads_saved_dataset(minari_root):
    data = collect("CartPole-v1", "random", 100, seed=0, path=minari_root / "mine/cartpole-v0")
    minari_dataset = minari.load_dataset("mine/cartpole-v0")
    assert (minari_dataset.total_episodes, minari_dataset.total_steps) == (data.n_episodes, 100)
    assert minari_dataset.recover_environment().spec.id == "CartPole-v1"
    np.testing.assert_array_equal(minari_dataset[1].observations, data[1].observations)
    assert load_dataset(minari_dataset.filter_episodes(lambda e: e.id == 1)).episode_lengths.tolist() == [len(data[1])]


def test_save_preserves_images_and_episode_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = np.random.default_rng(0).integers(0, 256, (12, 40, 40, 3), np.uint8)
    data = load_dataset(make_log(observations={"camera": images}, next_observations=None, rewards=None))
    data.save("relative/directory")
    loaded = load_dataset("relative/directory")
    np.testing.assert_array_equal(loaded.observations["camera"], data.observations["camera"])
    assert loaded.final_observation_missing.all() and not loaded.has_rewards
    assert loaded.episode_partial.tolist() == data.episode_partial.tolist()


def test_failed_save_leaves_no_files_and_retry_succeeds(tmp_path, monkeypatch):
    data = load_dataset(make_log())
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(MinariStorage, "update_metadata", lambda *_: 1 / 0)
        data.save(tmp_path / "data")
    assert not list(tmp_path.iterdir())
    data.save(tmp_path / "data")
    with pytest.raises(FileExistsError, match="already exists"):
        data.select([0]).save(tmp_path / "data")
    assert load_dataset(tmp_path / "data").n_episodes == 3


def test_remote_dataset_id_is_downloaded(minari_root, tmp_path, monkeypatch):
    load_dataset(make_log()).save(tmp_path / "remote")
    monkeypatch.setattr("minari.download_dataset", lambda id_: shutil.copytree(tmp_path / "remote", minari_root / id_))
    assert load_dataset("remote/dataset-v0").n_transitions == 12


@pytest.mark.parametrize("n_envs", [None, 3])
def test_collect_matches_environment_dynamics(n_envs):
    def collect_with_seed(seed):
        return collect(make_vec_env("CartPole-v1", n_envs) if n_envs else "CartPole-v1", "random", 200, seed=seed)

    data = collect_with_seed(0)
    assert data.n_transitions == 200
    np.testing.assert_array_equal(collect_with_seed(0).observations, data.observations)
    assert collect_with_seed(1).actions.tolist() != data.actions.tolist()
    simulator = gym.make("CartPole-v1").unwrapped
    for episode in data:
        simulator.reset()
        simulator.state = episode.observations[-2]
        observation, _, terminated, _, _ = simulator.step(episode.actions[-1])
        np.testing.assert_allclose(episode.observations[-1], observation, atol=1e-5)
        assert terminated == episode.terminations[-1] != episode.partial


def test_collect_records_model_actions():
    env = NoiseEnv(spaces.Box(-1, 1, (3,)), spaces.Discrete(4))
    model = PPO("MlpPolicy", env, seed=0, device="cpu")
    for episode in collect(env, model, 20, seed=0, deterministic=True):
        assert episode.actions.tolist() == model.predict(episode.observations[:-1], deterministic=True)[0].tolist()


def test_recipe_is_generated_once(monkeypatch):
    first = load_dataset("sb3_rvs/cartpole-mixed-v0")
    monkeypatch.setattr("sb3_rvs.data.recipes.record_steps", None)
    np.testing.assert_array_equal(load_dataset("sb3_rvs/cartpole-mixed-v0").actions, first.actions)
    assert first.episode_returns.max() == 500 and np.median(first.episode_returns) < 100


def test_join_preserves_metadata_and_widens_inferred_action_space():
    narrow, wide = (load_dataset(make_log(actions=np.linspace(-n, n, 12), rewards=None), time_limit=9) for n in (1, 2))
    joined = narrow.join(wide)
    assert joined.episode_lengths.tolist() == [5, 3, 4] * 2 and joined.action_space.high == 2
    assert joined.spaces_inferred and not joined.has_rewards and joined.time_limit == 9
    with pytest.raises(ValueError, match="with and without rewards"):
        narrow.join(load_dataset(make_log()))


def test_time_limit_is_saved_with_dataset(tmp_path):
    collect(make_vec_env("CartPole-v1", 2), "random", 50, path=tmp_path / "data")
    assert load_dataset(tmp_path / "data/data/main_data.hdf5").time_limit == 500


@pytest.mark.parametrize(("error", "lengths"), [(KeyboardInterrupt, [5, 5, 2]), (ValueError, [5, 5])])
def test_failed_collection_keeps_valid_episodes(tmp_path, error, lengths):
    counter = iter(range(100))

    def inject_failure(reward):
        if next(counter) != 12:
            return reward
        if error is KeyboardInterrupt:
            raise error
        return np.nan

    env = gym.wrappers.TransformReward(NoiseEnv(spaces.Discrete(2), spaces.Discrete(2)), inject_failure)
    with pytest.raises(error):
        collect(env, "random", 100, path=tmp_path / "data")
    assert load_dataset(tmp_path / "data").episode_lengths.tolist() == lengths


def test_invalid_save_target_raises_before_collecting(tmp_path, minari_root):
    (tmp_path / "file").touch()
    env = NoiseEnv(spaces.Dict({"arm/position": spaces.Discrete(2)}), spaces.Discrete(2))
    env.reset = None
    for path, message in [
        (tmp_path / "file/data", "not a writable directory"),
        (minari_root / "x", "id like"),
        (tmp_path / "x", "slash"),
    ]:
        with pytest.raises(ValueError, match=message):
            collect(env, "random", 5, path=path)


def test_offline_model_collects_with_unnormalized_observations():
    model = make_small_model(dataset=collect("Pendulum-v1", "random", 50)).learn(20)
    (episode,) = collect(VecNormalize(make_vec_env("Pendulum-v1")), model, 9, deterministic=True)
    expected, _ = model.predict(episode.observations[:-1], deterministic=True)
    np.testing.assert_allclose(episode.actions, expected, atol=1e-5)


def test_recipe_loads_without_h5py(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert load_dataset("sb3_rvs/pendulum-mixed-v0").n_episodes == 250


def test_prefix_and_suffix_select_whole_episodes_within_step_limit():
    data = load_dataset(make_log((5, 3, 4)))
    assert [data.prefix(n).episode_lengths.tolist() for n in (7, 8, 99)] == [[5], [5, 3], [5, 3, 4]]
    assert [data.suffix(n).episode_lengths.tolist() for n in (6, 7, 1e6)] == [[4], [3, 4], [5, 3, 4]]
    with pytest.raises(ValueError, match="the last one has 4"):
        data.suffix(3)
    with pytest.raises(ValueError, match="must be an integer"):
        data.prefix(0.5)
