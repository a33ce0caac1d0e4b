"""``relabel`` with a task id and with a reward function."""

import copy
import json
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from helpers import ReachEnv, make_log, make_small_model

from sb3_rvs import BC, collect, load_dataset
from sb3_rvs.cli import relabel as command
from sb3_rvs.data.transforms import relabeling
from sb3_rvs.data.transforms.relabeling import relabel
from sb3_rvs.envs.control.tasks import TASKS

STAND, RUN = "sb3_rvs/WalkerStand-v0", "sb3_rvs/WalkerRun-v0"


def collect_random_steps(task, n_steps=50):
    return collect(gym.make(task, max_episode_steps=20), "random", n_steps, seed=0)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    """Use a batch size that is not aligned with episode boundaries."""
    monkeypatch.setattr(relabeling, "_BATCH_STEPS", 7)


@pytest.fixture(scope="module")
def walker():
    return collect_random_steps(STAND)


def transform_physics(dataset, change):
    extras = [extra | {"infos": {"physics": change(extra["infos"]["physics"])}} for extra in dataset.episode_extras]
    return replace(dataset, episode_extras=extras)


class StartNearTargets(gym.Wrapper):
    """Start the point mass next to each of the maze's targets in turn."""

    count = 0

    def reset(self, **kwargs):
        self.env.reset(**kwargs)
        self.count += 1
        self.unwrapped.data.qpos[:] = 0.17 * (-1) ** self.count, 0.16 * (-1) ** (self.count // 2)
        state = np.r_[self.unwrapped.data.qpos, 0, 0]
        return state.astype(np.float32), {"physics": state}


@pytest.mark.parametrize("task", TASKS)
def test_relabeled_rewards_match_the_live_task(task):
    def collect_task(name):
        env = gym.make(name, max_episode_steps=2 if "Jaco" in name else 50)
        return collect(StartNearTargets(env) if "Maze" in name else env, "random", 200, seed=0)

    domain_tasks = [name for name in TASKS if TASKS[name].domain == TASKS[task].domain]
    live, source = collect_task(task), collect_task(domain_tasks[domain_tasks.index(task) - 1])
    assert np.ptp(live.rewards) > 1e-3
    assert len(domain_tasks) == 1 or np.abs(source.rewards - live.rewards).max() > 1e-3
    source = replace(source, rewards=np.zeros(200), has_rewards=False)
    np.testing.assert_allclose(relabel(source, task).rewards, live.rewards, rtol=0, atol=1e-9)


def test_result_has_new_env_spec_and_source_is_unchanged(walker):
    stale = {"ref_min_score": 0.0, "ref_max_score": 9.0, "eval_env_spec": walker.metadata["env_spec"]}
    source = replace(walker, metadata=walker.metadata | stale | {"author": ["someone"]})
    before = copy.deepcopy(source)
    result = relabel(source, RUN)
    assert json.loads(result.metadata["env_spec"])["id"] == RUN
    assert result.metadata.keys() == {"env_spec", "time_limit", "author", "relabeled"} and result.time_limit == 20
    assert result.episode_partial.tolist() == [False, False, True]
    assert source.metadata == before.metadata
    for name in ("observations", "actions", "rewards"):
        assert np.array_equal(getattr(source, name), getattr(before, name))
    np.testing.assert_allclose(relabel(result, STAND).rewards, walker.rewards)


def test_domain_is_checked_by_shapes_without_env_spec(walker):
    anonymous = replace(walker, rewards=np.zeros(50), has_rewards=False, spaces_inferred=True, metadata={})
    result = relabel(anonymous, STAND)
    np.testing.assert_allclose(result.rewards, walker.rewards)
    assert result.has_rewards and not result.spaces_inferred and result.time_limit == 1000
    with pytest.raises(ValueError, match=r"cheetah domain has observations of shape \(17,\).*has \(24,\)"):
        relabel(anonymous, "sb3_rvs/CheetahRun-v0")  # Its physics states and actions have the walker's sizes.


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("sb3_rvs/CheetahRun-v0", "cheetah domain.*WalkerStand-v0, of the walker domain"),
        ("Pendulum-v1", "not one of the control tasks.*reward function"),
        ("sb3_rvs/KitchenMixed-v0", "not one of the control tasks"),
        (1.0, "id or a function, not a float"),
    ],
)
def test_unsupported_task_raises(walker, reward, message):
    with pytest.raises(ValueError, match=message):
        relabel(walker, reward)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda states: None, "need the physics state, and episode 0 has no"),
        (lambda states: states[1:], r"shape \(20, 18\).*need \(21, 18\)"),
        (lambda states: states[:, :9], r"shape \(21, 9\)"),
        (lambda states: states * np.nan, "physics of episode 0.*NaN"),
    ],
)
def test_invalid_physics_state_raises(walker, change, message):
    with pytest.raises(ValueError, match=message):
        relabel(transform_physics(walker, change), RUN)


def test_dataset_of_other_environment_raises(walker):
    with pytest.raises(ValueError, match=r"dataset from Pendulum-v1 has \(3,\)"):
        relabel(collect_random_steps("Pendulum-v1"), RUN)
    with pytest.raises(ValueError, match="action space"):
        relabel(replace(walker, action_space=gym.spaces.Box(-2, 2, (6,))), RUN)
    with pytest.raises(ValueError, match="physics state"):
        relabel(replace(walker, episode_extras=[dict.fromkeys(("infos", "seed", "options"))] * 3), RUN)


def test_reward_function_receives_aligned_rows():
    log = make_log(rewards=None)
    result = relabel(log, lambda obs, actions, next_obs: 100 * obs[:, :1] + 10 * next_obs[:, 1:] + actions)
    expected = np.array([10, 20, 30, 40, 50, 110, 120, 130, 210, 220, 230, 240]) + log["actions"][:, 0]
    np.testing.assert_allclose(result.rewards, expected, rtol=1e-6)
    assert result.has_rewards


def test_reward_function_receives_dict_observations_and_may_return_booleans():
    def is_near_goal(observations, actions, next_obs):
        return np.linalg.norm(next_obs["achieved_goal"] - observations["desired_goal"], axis=1) < 0.2

    data = collect(ReachEnv(), "random", 400, seed=0)
    assert data.rewards.any() and np.array_equal(relabel(data, is_near_goal).rewards, data.rewards)


def test_reward_function_cannot_modify_dataset(walker):
    def overwrite_inputs(*batches):
        for batch in batches:
            batch[:] = 0
        return np.ones(len(batches[1]))

    source = replace(walker, metadata=walker.metadata | {"ref_max_score": 9.0})
    before = copy.deepcopy(source)
    result = relabel(source, overwrite_inputs)
    assert result.episode_returns.tolist() == [20, 20, 10]
    assert result.metadata == walker.metadata | {"relabeled": "function"}
    for name in ("observations", "actions", "rewards"):
        assert np.array_equal(getattr(source, name), getattr(before, name))


def test_large_observations_reduce_batch_size(monkeypatch):
    monkeypatch.setattr(relabeling, "_BATCH_BYTES", 40)  # five rows
    result = relabel(make_log(), lambda obs, actions, next_obs: np.full(len(obs), len(obs)))
    assert result.rewards.tolist() == [5] * 10 + [2] * 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda obs, *_: 1.0, r"shape \(\) for a batch of 7"),
        (lambda obs, *_: obs, r"shape \(7, 2\)"),
        (lambda obs, *_: obs[1:, 0], r"shape \(6,\)"),
        (lambda obs, *_: None, "numbers, not NoneType"),
        (lambda obs, *_: np.where(obs[:, 0] == 2, np.nan, 0), "NaN for step 8"),
        (lambda obs, *_: np.where(obs[:, 0] == 1, -np.inf, 0), "infinite value for step 5"),
    ],
)
def test_invalid_reward_function_result_raises(function, message):
    with pytest.raises(ValueError, match=message):
        relabel(make_log(), function)


@pytest.mark.parametrize("name", ["pendulum", "pendulum_random"])
def test_reward_function_reproduces_d3rlpy_pendulum_rewards(real_data, monkeypatch, name):
    def compute_pendulum_reward(observations, actions, next_observations):
        cos, sin, speed = observations.T
        return -(np.arctan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * actions[:, 0] ** 2)

    monkeypatch.setattr(relabeling, "_BATCH_STEPS", 8192)
    path = real_data / f"d3rlpy/{name}_v1.1.0.h5"
    np.testing.assert_allclose(
        relabel(path, compute_pendulum_reward).rewards, load_dataset(path).rewards, rtol=0, atol=1e-5
    )


@pytest.mark.parametrize("has_rewards", [True, False])
def test_model_dataset_is_relabeled_again_for_another_task(walker, has_rewards):
    first = make_small_model(BC, RUN, walker if has_rewards else walker.without_rewards())
    np.testing.assert_array_equal(first.dataset.rewards, relabel(walker, RUN).rewards)
    np.testing.assert_allclose(make_small_model(BC, STAND, first.dataset).dataset.rewards, walker.rewards, atol=1e-6)
    relabeled = relabel(walker, RUN)
    np.testing.assert_array_equal(make_small_model(BC, STAND, relabeled).dataset.rewards, relabeled.rewards)


def test_command_writes_relabeled_copy(walker, tmp_path, capsys):
    walker.save(tmp_path / "stand")
    command.run(str(tmp_path / "stand"), RUN, tmp_path / "run")
    written, output = load_dataset(tmp_path / "run"), capsys.readouterr()
    np.testing.assert_allclose(written.rewards, collect_random_steps(RUN).rewards)
    assert json.loads(written.metadata["env_spec"])["id"] == RUN
    assert "3 episodes and 50 transitions" in output.out and "50/50" in output.err
    with pytest.raises(ValueError, match="already exists"):
        command.run("absent", RUN, tmp_path / "run")
