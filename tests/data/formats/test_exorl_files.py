"""ExORL directories, with one npz file per episode."""

import numpy as np
import pytest
from exorl_files import write_exorl_episode
from gymnasium import spaces
from helpers import NoiseEnv, make_log, make_small_model

from sb3_rvs import BC, IQL, collect, load_dataset, relabel
from sb3_rvs.data.transforms.relabeling import relabel_for_task

TASK = "sb3_rvs/CartpoleSwingup-v0"


@pytest.mark.parametrize("source", ["proto", "proto/buffer"])
def test_episodes_are_sorted_and_dummy_row_is_dropped(tmp_path, source):
    buffer = tmp_path / "proto/buffer"
    write_exorl_episode(buffer, 10)
    write_exorl_episode(buffer, 9, 2, discount=np.float32([[1], [1], [0]]))
    write_exorl_episode(buffer, 2, discount=np.float32([[0], [1], [1], [1]]))
    (buffer / "._episode_2_3.npz").write_text("left by macOS")
    load_dataset(tmp_path / source).save(tmp_path / "copy")
    data = load_dataset(tmp_path / "copy", NoiseEnv(spaces.Box(-99, 99, (2,)), spaces.Box(-1, 1, (1,))))
    assert [episode.observations[0, 0] for episode in data] == [2, 9, 10]
    assert data[1].observations.tolist() == (-data[1].infos["physics"]).tolist() == [[9, 0], [9, 1], [9, 2]]
    np.testing.assert_allclose(data[1].actions, [[0.1], [0.2]])
    assert np.flatnonzero(data.terminations).tolist() == [4] and np.flatnonzero(data.truncations).tolist() == [2, 7]
    assert data.has_rewards and data[0].rewards.tolist() == [1, 2, 3] and not data.episode_partial.any()


def test_single_file_requires_exorl_file_name(tmp_path):
    data = load_dataset(write_exorl_episode(tmp_path, 4, physics=None, reward=None))
    assert data.episode_lengths.tolist() == [3] and data[0].infos is None and not data.has_rewards
    assert data.action_space == spaces.Box(-1, 1, (1,))
    with pytest.raises(ValueError, match=r"mine\.npz as an ExORL episode"):
        load_dataset(write_exorl_episode(tmp_path, 4, name="mine.npz"))
    np.savez(tmp_path / "log_1_12.npz", **make_log())
    assert load_dataset(tmp_path / "log_1_12.npz").n_episodes == 3


def test_keys_rename_the_arrays(tmp_path):
    write_exorl_episode(tmp_path, 0, action=None, control=np.float32([[0], [0.5], [1], [-1]]))
    data = load_dataset(tmp_path, keys={"observations": "physics", "actions": "control", "rewards": None})
    assert data.actions.ravel().tolist() == [0.5, 1, -1] and data.observations.max() == 0 and not data.has_rewards


@pytest.fixture(scope="module")
def live_data():
    pytest.importorskip("dm_control")
    return collect(TASK, "random", 3, seed=0)


def write_live_episode(directory, live_data, **changes):
    """Write ``live_data`` with the stored rewards 1, 2 and 3."""
    arrays = {"observation": live_data.observations, "action": np.vstack([[0], live_data.actions])}
    return write_exorl_episode(directory, 0, **arrays | {"physics": live_data[0].infos["physics"]} | changes)


def test_stored_rewards_are_recomputed_for_a_control_task(live_data, tmp_path):
    load_dataset(path := write_live_episode(tmp_path, live_data)).save(tmp_path / "copy")
    assert make_small_model(BC, None, path).dataset.rewards.tolist() == [1, 2, 3]
    unnamed = load_dataset(path).with_rewards(np.zeros(3), "function")
    unnamed.metadata.clear()
    for env, source in ((TASK, tmp_path / "copy"), (None, load_dataset(path, TASK))):
        np.testing.assert_allclose(make_small_model(BC, env, source).dataset.rewards, live_data.rewards, atol=1e-6)
    joined = relabel_for_task(unnamed.join(load_dataset(path)), TASK)
    np.testing.assert_allclose(joined.rewards, np.tile(live_data.rewards, 2), atol=1e-6)
    assert not live_data.join(load_dataset(path)).has_rewards
    assert relabel_for_task(relabel(path, lambda o, a, n: np.ones(len(a))), TASK).rewards.tolist() == [1, 1, 1]


def test_stored_rewards_are_not_assumed_to_be_those_of_a_dm_control_task(live_data, tmp_path):
    data = load_dataset(write_live_episode(tmp_path, live_data, physics=None))
    with pytest.raises(ValueError, match=r"do not name the task.*with_rewards"):
        make_small_model(IQL, TASK, data)
    assert not relabel_for_task(data, "dm_control/cartpole-balance-v0").has_rewards
    assert relabel_for_task(data.with_rewards(data.rewards, TASK), TASK).rewards.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action": None}, "needs 'action'"),
        ({"reward": None}, "needs 'reward'"),
        ({"physics": None}, "only one has 'physics'"),
        ({"action": np.full((4, 1), 2.0)}, "outside the bounds"),
        ({"observation": np.zeros((4, 5))}, "rows have shape"),
        ({"physics": np.zeros((3, 2))}, "'physics' has 3 rows"),
        ({"physics": np.array([{}] * 4)}, "pickle"),
        ({"observation": np.full((4, 2), np.nan)}, "NaN"),
        ({"discount": np.float32([1, 0, 1, 1])}, "0 at row 1"),
    ],
)
def test_invalid_episode_error_names_file(tmp_path, changes, message):
    write_exorl_episode(tmp_path, 0)
    write_exorl_episode(tmp_path, 1, **changes)
    with pytest.raises(ValueError, match=rf"episode_1_3\.npz.*{message}"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("size", [0, 300])
def test_truncated_file_error_names_file(tmp_path, size):
    path = write_exorl_episode(tmp_path, 1)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(ValueError, match=r"episode_1_3\.npz: it is truncated"):
        load_dataset(tmp_path)
