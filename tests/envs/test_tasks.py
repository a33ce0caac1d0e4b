"""Tests of the control tasks against dm_control's implementations and analytically computed values."""

import pickle
import sys
import warnings

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import run_python
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_rvs import collect

CORNERS = {"TopLeft": (-1, 1), "TopRight": (1, 1), "BottomLeft": (-1, -1), "BottomRight": (1, -1)}
# Observation, action and state sizes, time limit, and steps per second.
EXPECTED_SIZES = {
    **{f"Walker{name}": (24, 6, 18, 1000, 40) for name in ("Stand", "Walk", "Run", "Flip")},
    **{f"Cheetah{name}": (17, 6, 18, 1000, 100) for name in ("Run", "RunBackward")},
    "CartpoleSwingup": (5, 1, 4, 1000, 100),
    **{f"PointMassMaze{corner}": (4, 2, 4, 1000, 50) for corner in CORNERS},
    **{f"JacoReach{corner}": (42, 9, 18, 250, 25) for corner in CORNERS},
}
ONE_PER_DOMAIN = ["WalkerFlip", "CheetahRun", "CartpoleSwingup", "PointMassMazeTopRight", "JacoReachBottomLeft"]


def make_task(name, **kwargs):
    return gym.make(f"sb3_rvs/{name}-v0", **kwargs)


def set_state(env, state):
    data = env.unwrapped.data
    data.qpos[:], data.qvel[:] = np.split(np.asarray(state, float), 2)


def compute_reward(name, state, action=0.0):
    env = make_task(name).unwrapped
    return env.rewards(np.array([state], float), np.full((1, *env.action_space.shape), action))[0]


def flatten_observation(step):
    return np.concatenate([np.ravel(value) for key, value in step.observation.items() if key != "target_position"])


@pytest.fixture(scope="module")
def dm_control():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MUJOCO_GL", "off")
        import dm_control.manipulation
        import dm_control.suite
    return dm_control


@pytest.mark.parametrize("name", EXPECTED_SIZES)
def test_task_passes_gymnasium_env_checker(name):
    env = make_task(name)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*observation space m.*imum value is .*infinity")
        check_env(env.unwrapped, skip_render_check=True)
    state = env.reset(seed=0)[1]["physics"]
    sizes = (*env.observation_space.shape, *env.action_space.shape, *state.shape)
    assert (*sizes, env.spec.max_episode_steps, env.metadata["render_fps"]) == EXPECTED_SIZES[name]
    assert env.action_space == gym.spaces.Box(-1, 1, env.action_space.shape, np.float32)
    assert env.observation_space.dtype == np.float32 and state.dtype == np.float64


@pytest.mark.parametrize("name", ONE_PER_DOMAIN)
def test_seed_reproduces_episode_and_pickle_preserves_state(name):
    env = make_task(name)
    action = np.full(env.action_space.shape, 0.5, np.float32)

    def collect_states(seed):
        return np.array([env.reset(seed=seed)[1]["physics"], *(env.step(action)[4]["physics"] for _ in range(5))])

    first, other, repeated = map(collect_states, (1, 2, 1))
    assert np.array_equal(first, repeated) and not np.array_equal(first[0], other[0])
    assert len(np.unique(first, axis=0)) == 6  # Each step returns a new array.
    copy = pickle.loads(pickle.dumps(env))
    assert np.array_equal(copy.step(action)[0], env.step(action)[0])
    assert np.array_equal(copy.reset()[0], env.reset()[0])


@pytest.mark.parametrize(
    ("name", "domain", "task"),
    [
        ("WalkerStand", "walker", "stand"),
        ("WalkerWalk", "walker", "walk"),
        ("WalkerRun", "walker", "run"),
        ("CheetahRun", "cheetah", "run"),
        ("CartpoleSwingup", "cartpole", "swingup"),
    ],
)
def test_suite_task_steps_match_dm_control(dm_control, name, domain, task):
    env, reference_env = make_task(name), dm_control.suite.load(domain, task)
    env.action_space.seed(0)
    reference_env.reset()
    state = env.reset(seed=0)[1]["physics"] + np.random.default_rng(0).normal(0, 0.1, EXPECTED_SIZES[name][2])
    set_state(env, state)
    rewards = []
    for _ in range(100):
        with reference_env.physics.reset_context():
            reference_env.physics.set_state(state)
        action = env.action_space.sample()
        (observation, reward, _, _, info), step = env.step(action), reference_env.step(action)
        state = info["physics"]
        np.testing.assert_allclose(observation, flatten_observation(step), atol=1e-4)
        np.testing.assert_allclose(state, reference_env.physics.get_state(), atol=1e-4)
        assert reward == pytest.approx(step.reward, abs=1e-6)
        rewards.append(reward)
    assert np.ptp(rewards) > 0.001


def test_jaco_steps_match_dm_control(dm_control):
    env, reference_env = make_task("JacoReachTopLeft"), dm_control.manipulation.load("reach_site_features", seed=0)
    env.reset(seed=0), reference_env.reset()
    set_state(env, reference_env.physics.get_state())
    for action in np.random.default_rng(0).uniform(-1, 1, (10, 9)):
        step = reference_env.step(action * reference_env.action_spec().maximum)
        np.testing.assert_allclose(env.step(action)[0], flatten_observation(step), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "values", "expected_reward"),
    [
        # The walker's state starts with its height above 1.3, x and pitch. Their velocities are at indices 9 to 11.
        ("WalkerStand", {}, 1),
        ("WalkerStand", {0: -0.7, 2: np.pi / 2}, (3 * 0.1 + 0.5) / 4),
        ("WalkerWalk", {10: 0.5}, (5 * 0.5 + 1) / 6),
        ("WalkerRun", {10: 2}, (5 * 0.25 + 1) / 6),
        ("WalkerFlip", {10: 3}, 1 / 6),
        ("WalkerFlip", {11: 9}, 1),
        ("WalkerFlip", {11: -9}, 1 / 6),
        ("CheetahRun", {9: 4}, 0.4),
        ("CheetahRunBackward", {9: 4}, 0),
        ("CheetahRunBackward", {9: -4}, 0.4),
        ("CheetahRunBackward", {9: -12}, 1),
        ("CartpoleSwingup", {0: 2, 1: np.pi / 2, 3: -5}, 0.5 * 0.55 * 0.55),
    ],
)
def test_rewards_match_analytic_values(name, values, expected_reward):
    state = [values.get(index, 0) for index in range(EXPECTED_SIZES[name][2])]
    assert compute_reward(name, state) == pytest.approx(expected_reward)


def test_walker_flip_rewards_angular_momentum(dm_control):
    physics = dm_control.suite.load("walker", "stand").physics
    state = np.r_[np.zeros(3), np.full(6, -0.2), 0.3, 0.4, 0.5, np.full(6, 0.1)]
    with physics.reset_context():
        physics.set_state(state)
    momentum = physics.named.data.subtree_angmom["torso", "y"]
    assert 0 < momentum < 5
    assert compute_reward("WalkerFlip", state) == pytest.approx((momentum + 1) / 6)


@pytest.mark.parametrize("corner", CORNERS)
def test_maze_rewards_match_analytic_values(corner):
    name, (x, y) = f"PointMassMaze{corner}", 0.15 * np.array(CORNERS[corner])
    assert compute_reward(name, [x + 0.01, y, 0, 0]) == 1
    assert compute_reward(name, [x, y, 0, 0], action=3) == pytest.approx(0.8)
    assert compute_reward(name, [x + 0.018, y - 0.024, 0, 0], action=0.5) == pytest.approx(0.1 * 0.95)


@pytest.mark.parametrize("corner", CORNERS)
def test_jaco_reward_matches_observed_distance(corner):
    env, target, rewards = make_task(f"JacoReach{corner}"), [*(0.09 * np.array(CORNERS[corner])), 0.001], []
    for seed in range(40):
        start = env.reset(seed=seed)[0]
        assert np.all(np.abs(start[30:33] - [0, 0, 0.21]) <= [0.2, 0.2, 0.19])
        assert start[41] == pytest.approx(-1)  # pointing down
        assert start[24] == start[25] == start[26] and 0.15 <= start[24] <= 1.35
        observation, reward, *_ = env.step(np.zeros(9))
        excess_distance = max(np.linalg.norm(observation[30:33] - target) - 0.05, 0)
        assert reward == pytest.approx(0.1 ** ((excess_distance / 0.05) ** 2), abs=1e-5)
        rewards.append(reward)
    assert max(rewards) > 0.01


def test_initial_state_distributions():
    def sample_initial_states(name):
        env = make_task(name)
        return np.array([env.reset(seed=seed)[1]["physics"] for seed in range(50)])

    maze, cartpole, walker, cheetah = map(
        sample_initial_states, ["PointMassMazeBottomRight", "CartpoleSwingup", *ONE_PER_DOMAIN[:2]]
    )
    assert np.all(np.abs(maze - [-0.22, 0.22, 0, 0]) <= [0.07, 0.07, 0, 0]) and np.ptp(maze[:, :2], axis=0).min() > 0.1
    np.testing.assert_allclose(cartpole.mean(axis=0), [0, np.pi, 0, 0], atol=0.005)
    np.testing.assert_allclose(cartpole.std(axis=0), 0.01, atol=0.004)
    assert np.ptp(walker[:, 2]) > 5 and np.ptp(walker[:, 3:9], axis=0).min() > 1 and not walker[:, 9:].any()
    assert np.all(cheetah[:, 1] < -0.05) and np.median(np.abs(cheetah[:, 9:])) < 0.05  # The body has settled.


def test_maze_point_mass_is_damped():
    env = make_task("PointMassMazeTopLeft")
    env.reset(seed=0)
    set_state(env, [-0.2, 0.2, 0.05, 0])
    velocity = (0.3 * np.array([0.05, 0]) + 0.002 * np.array([1, -0.5])) / 0.32
    np.testing.assert_allclose(env.step([1, -0.5])[4]["physics"], [*([-0.2, 0.2] + 0.02 * velocity), *velocity])


@pytest.mark.parametrize(
    ("start", "action", "end"),
    [
        ((-0.1, 0.1), (1, 0), (-0.03, 0.1)),
        ((-0.1, 0.1), (0, -1), (-0.1, 0.03)),
        ((-0.1, 0.2), (1, 0), (0.29, 0.2)),
        ((-0.2, 0.1), (0, -1), (-0.2, -0.29)),
    ],
)
def test_maze_walls_block_and_gaps_do_not(start, action, end):
    env = make_task("PointMassMazeTopLeft")
    env.reset(seed=0)
    set_state(env, [*start, 0, 0])
    steps = [env.step(action) for _ in range(1000)]
    np.testing.assert_allclose(steps[-1][0][:2], end, atol=0.001)
    assert [step[2:4] for step in steps] == [(False, False)] * 999 + [(False, True)]


def test_actions_are_clipped_and_validated():
    env = make_task("CartpoleSwingup")
    results = [(env.reset(seed=0), env.step([force]))[1] for force in (1, 7)]
    assert np.array_equal(results[0][0], results[1][0]) and results[0][1] == results[1][1]
    for action in ([np.nan], [0, 0], 0.5):
        with pytest.raises(ValueError, match=r"finite and have shape \(1,\)"):
            env.step(action)


@pytest.mark.filterwarnings("ignore:.*render_mode")
@pytest.mark.parametrize(
    ("kwargs", "message"),
    [({"task": "sb3_rvs/CheetahRun-v0"}, "not a task of"), ({"render_mode": "ansi"}, "ansi"), ({"width": 0}, "width")],
)
def test_invalid_arguments_raise_value_error(kwargs, message):
    with pytest.raises(ValueError, match=message):
        make_task("WalkerRun", **kwargs)


def test_missing_dm_control_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "dm_control", None)
    with pytest.raises(ImportError, match=r"sb3_rvs\[control\].*pip install --no-deps dm_control"):
        make_task("WalkerRun")


def test_minari_recovers_environment_from_saved_dataset(minari_root):
    data = collect("sb3_rvs/JacoReachTopRight-v0", "random", 5, seed=0)
    data.save(minari_root / "tasks/jaco-v0")
    stored = minari.load_dataset("tasks/jaco-v0")
    assert stored[0].infos["physics"].shape == (6, 18)
    env = stored.recover_environment()
    assert env.spec.id == "sb3_rvs/JacoReachTopRight-v0"
    assert np.array_equal(env.reset(seed=0)[0], stored[0].observations[0])


def test_task_runs_in_subproc_vec_env():
    env = make_task("CheetahRun")
    vec_env = make_vec_env(lambda: env, seed=3, vec_env_cls=SubprocVecEnv)
    try:
        vec_env.reset()
        observations, _, _, infos = vec_env.step(np.ones((1, 6)))
    finally:
        vec_env.close()
    env.reset(seed=3)
    observation, *_, info = env.step(np.ones(6))
    assert np.array_equal(observations[0], observation) and np.array_equal(infos[0]["physics"], info["physics"])


def test_tasks_do_not_modify_global_state(monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    script = f"""
import logging, os, sys, warnings
import gymnasium as gym, sb3_rvs
assert not {{"mujoco", "dm_control", "torch"}} & set(sys.modules)
get_state = lambda: (logging.root.handlers[:], logging.root.level, warnings.filters[:], dict(os.environ))
before = get_state()
for name in {ONE_PER_DOMAIN}:
    env = gym.make(f"sb3_rvs/{{name}}-v0")
    env.reset(), env.step(env.action_space.sample())
assert get_state() == before and "OpenGL" not in sys.modules
"""
    assert run_python("-W", "error", "-c", script) == ""


def test_render_returns_current_frame():
    """Render in a subprocess, because a process can load only one OpenGL backend."""
    script = f"""
import pickle, gymnasium as gym, numpy as np, sb3_rvs
envs = [gym.make(f"sb3_rvs/{{name}}-v0", render_mode="rgb_array", width=96, height=64) for name in {ONE_PER_DOMAIN}]
try:
    frames = [(env.reset(seed=0), env.render())[1] for env in envs]
except RuntimeError as error:
    raise SystemExit(print(error))
is_close = lambda one, other: np.abs(one.astype(int) - other).mean() < 0.01  # Drivers differ in rounding.
for env, frame in zip(envs, frames):
    assert frame.shape == (64, 96, 3) and frame.dtype == np.uint8 and frame.std() > 10
    assert is_close(env.render(), frame)  # Closing another environment must not affect this one.
    for _ in range(30):
        env.step(np.ones(env.action_space.shape, np.float32))
    assert not is_close(env.render(), frame)
    copy = pickle.loads(pickle.dumps(env))
    assert is_close(copy.render(), env.render())
    env.close(), env.close()
"""
    output = run_python("-c", script)
    if "Rendering needs OpenGL" in output:
        pytest.skip(output)
    assert output == ""


def test_render_without_opengl_error_names_packages(monkeypatch):
    env = make_task("PointMassMazeTopLeft", render_mode="rgb_array")
    env.reset()
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    monkeypatch.setitem(sys.modules, "mujoco.osmesa", None)
    with pytest.raises(RuntimeError, match=r"'osmesa' failed.*libosmesa6"):
        env.render()
