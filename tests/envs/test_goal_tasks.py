"""Tests of GCSL's five goal tasks, Kitchen, AntMaze, and the mazes with a bounded goal distance."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import make_small_model
from stable_baselines3 import DQN, HerReplayBuffer

from sb3_rvs import FlattenNestedObservation, RvS, RvSG, collect, load_dataset, success_rate
from sb3_rvs.data.recipes import RECIPES
from sb3_rvs.data.recording.recorder import record_steps
from sb3_rvs.envs.goals import GOAL_TASKS
from sb3_rvs.envs.lookup import import_robotics, make_env

EXPECTED_SIZES = {
    "FourRooms": (2, 2, 9),
    "Door": (4, 1, 27),
    "Pusher": (4, 4, 9),
    "LunarGoal": (8, 5, 4),
    "Claw": (11, 2, 3**9),
}


def make_task(name, **kwargs):
    return gym.make(f"sb3_rvs/{name}-v0", **kwargs)


def move_agent(env, *segments):
    """Step through each ``(direction, step_count)`` segment, and return the last achieved goal."""
    for direction, count in segments:
        for _ in range(count):
            observation, *_ = env.step(np.ravel_multi_index(np.add(direction, 1), [3] * len(direction)))
    return observation["achieved_goal"]


@pytest.mark.parametrize("name", EXPECTED_SIZES)
@pytest.mark.filterwarnings("ignore:.*infinity")
def test_goal_env_passes_checker_and_matches_gcsl_sizes(name):
    env = make_task(name)
    check_env(env.unwrapped, skip_render_check=True)
    observation_dim, goal_dim = (env.observation_space[key].shape[0] for key in ("observation", "desired_goal"))
    n_actions = env.action_space.nvec.prod() if name == "Claw" else env.action_space.n
    assert (observation_dim, goal_dim, n_actions) == EXPECTED_SIZES[name]
    data, repeated = (collect(env, "random", 2500, seed=0) for _ in range(2))
    np.testing.assert_equal(data.observations, repeated.observations)
    assert set(data.episode_lengths) == {50} and not data.terminations.any() and 0 < data.rewards.mean() < 0.3
    for episode in data:
        goals = (episode.observations[key][1:] for key in ("achieved_goal", "desired_goal"))
        np.testing.assert_array_equal(env.unwrapped.compute_reward(*goals, None), episode.rewards)
    assert RECIPES[GOAL_TASKS[env.spec.id].dataset].env_id == env.spec.id
    with pytest.raises(ValueError, match="must be in"):
        env.step(-1)


@pytest.mark.parametrize(
    ("name", "achieved_goal", "near_goal", "far_goal"),
    [
        ("FourRooms", [0, 0], [0.05, 0.06], [0.06, 0.06]),
        ("Door", [0.5], [0.549], [0.449]),
        ("Pusher", [0, 0, 0, 0], [9, 9, 0.03, 0.039], [0, 0, 0.03, 0.041]),
        ("LunarGoal", [0, 0, 0, 1, 1], [0.079, 0, 2, 0, 0], [0, 0.081, 0, 1, 1]),
        ("Claw", [np.cos(3.1), np.sin(3.1)], [np.cos(-3.09), np.sin(-3.09)], [np.cos(2.99), np.sin(2.99)]),
    ],
)
def test_reward_is_one_within_tolerance(name, achieved_goal, near_goal, far_goal):
    assert make_task(name).unwrapped.compute_reward(
        np.array([achieved_goal] * 2), np.array([near_goal, far_goal]), None
    ).tolist() == [1, 0]


def test_four_rooms_walls_block_and_doorways_do_not():
    env = make_task("FourRooms")
    env.reset(seed=0)
    np.testing.assert_allclose(move_agent(env, ([-1, -1], 9), ([1, 0], 20)), [-0.08, -0.55], atol=1e-6)
    env.reset(seed=0)
    assert move_agent(env, ([1, 0], 12))[0] > 0.2 and move_agent(env, ([0, 1], 14))[1] > 0.2
    positions = collect(env, "random", 5000, seed=0).observations["achieved_goal"]
    assert (np.abs(positions).min(axis=1)[np.abs(np.abs(positions).max(axis=1) - 0.3) > 0.1] > 0.08 - 1e-6).all()
    rendering_env = make_task("FourRooms", render_mode="rgb_array")
    rendering_env.reset(seed=0)
    assert rendering_env.render()[180, 60].tolist() == [40, 90, 200]


def test_door_opens_only_with_hook_in_handle():
    env = make_task("Door")
    env.reset(seed=0)
    assert move_agent(env, ([0, -1, 0], 10)) == pytest.approx(0, abs=0.01)
    env.reset(seed=0)
    assert move_agent(env, ([0, 0, -1], 3), ([0, -1, 0], 5), ([-1, -1, 0], 6)) > 0.83


def test_pusher_hand_moves_by_step_size_and_pushes_puck():
    env = make_task("Pusher")
    start = env.reset(seed=0)[0]["achieved_goal"]
    np.testing.assert_allclose(move_agent(env, ([0, 1], 1)) - start, [0, 0.02, 0, 0], atol=0.002)
    env.reset(seed=0)
    assert (move_agent(env, ([1, 1], 5))[2:] - start[2:] > 0.02).all()


def test_lunar_goal_ground_is_flat():
    states = collect("sb3_rvs/LunarGoal-v0", "random", 3000, seed=0).observations["observation"]
    contact_states = states[states[:, 6:].any(axis=1)]
    assert np.abs(contact_states[:, 0]).max() > 0.7 and np.abs(contact_states[:, 1]).max() < 0.1


def test_sb3_her_trains_on_goal_env():
    kwargs = {"replay_buffer_class": HerReplayBuffer, "learning_starts": 60, "buffer_size": 200}
    assert DQN("MultiInputPolicy", make_task("FourRooms"), **kwargs).learn(80)._n_updates > 0


def test_rvs_learns_door_task():
    data = collect("sb3_rvs/Door-v0", "random", 20_000, seed=0)
    model = RvS("MlpPolicy", None, data, policy_kwargs={"net_arch": [64, 64]}, seed=0)
    initial_rate = success_rate(model, "sb3_rvs/Door-v0", 30, seed=0, when="any")
    assert success_rate(model.learn(2000), "sb3_rvs/Door-v0", 30, seed=0, when="any") > max(0.6, initial_rate + 0.3)


def test_success_rate_counts_any_or_last_step():
    class ConstantPolicy:
        """Moves to the bottom left corner, through the goal."""

        def predict(self, observations, **_):
            return np.array([0]), None

    class FixedGoalWrapper(gym.Wrapper):
        def reset(self, **kwargs):
            result = super().reset(**kwargs)
            self.unwrapped.goal = np.full(2, -0.4)
            return result

    rates = [
        success_rate(ConstantPolicy(), FixedGoalWrapper(make_task("FourRooms")), 2, when=when)
        for when in ("any", "last", None)
    ]
    assert rates == [1, 0, 0]
    with pytest.raises(ValueError, match="when must be"):
        success_rate(ConstantPolicy(), "sb3_rvs/FourRooms-v0", when="first")


@pytest.mark.parametrize("maze", ["Medium", "Large"])
def test_short_and_far_mazes_bound_goal_distance(maze):
    recipe = RECIPES[f"sb3_rvs/pointmaze-{maze.lower()}-short-v0"]
    env = make_env(recipe.env_id)
    episodes = list(record_steps(env, recipe.make_actor(env), 1500, seed=0))[:-1]
    assert all(episode.rewards[-1] == 1 and episode.truncations[-1] for episode in episodes)
    assert max(np.ptp(episode.observations["achieved_goal"], axis=0).sum() for episode in episodes) < 2
    far_env = make_task(f"PointMaze{maze}Far")
    observation, _ = far_env.reset(seed=0)
    np.testing.assert_equal(observation, far_env.reset(seed=0)[0])
    expert_episodes = record_steps(
        far_env,
        lambda observation, _: far_env.get_wrapper_attr("compute_expert_action")(observation).clip(-1, 1),
        1500,
        seed=0,
    )
    for episode in list(expert_episodes)[:-1]:
        path_length = np.linalg.norm(np.diff(episode.observations["achieved_goal"], axis=0), axis=1).sum()
        assert episode.rewards[-1] == 1 and path_length > 5


# The flat goal's entries are sorted by name: kettle (7), light switch (2), microwave (1), slide cabinet (1).
SUBTASK_COLUMNS = {"kettle": range(7), "light switch": [7, 8], "microwave": [9], "slide cabinet": [10]}


def get_commanded_subtasks(observation):
    is_different = observation["desired_goal"] != observation["achieved_goal"]
    return [name for name, columns in SUBTASK_COLUMNS.items() if is_different[list(columns)].any()]


def test_kitchen_command_modes_select_subtasks():
    assert get_commanded_subtasks(make_task("Kitchen").reset(seed=0)[0]) == list(SUBTASK_COLUMNS)
    assert get_commanded_subtasks(make_task("KitchenOne").reset(seed=0)[0]) == ["microwave"]
    assert get_commanded_subtasks(make_task("KitchenOne", subtask="kettle").reset(seed=0)[0]) == ["kettle"]
    env = make_task("KitchenRandom")
    assert {tuple(get_commanded_subtasks(env.reset(seed=seed)[0])) for seed in range(20)} == {
        (name,) for name in SUBTASK_COLUMNS
    }
    goal = env.reset(seed=0)[0]["desired_goal"]
    np.testing.assert_array_equal(env.step(np.ones(9))[0]["desired_goal"], goal)
    with pytest.raises(ValueError, match="must be in"):
        make_task("KitchenOne", subtask="top burner")


def test_kitchen_dynamic_command_advances_and_resets():
    env = make_task("KitchenDynamic")
    observation, _ = env.reset(seed=0)
    assert get_commanded_subtasks(observation) == ["microwave"] and observation["desired_goal"][9] == -0.75
    env.unwrapped.data.qpos[22] = -0.75
    observation, reward, *_ = env.step(np.zeros(9))
    assert reward == 1 and get_commanded_subtasks(observation) == ["kettle"]
    assert get_commanded_subtasks(env.reset(seed=0)[0]) == ["microwave"]


@pytest.mark.parametrize(("variant", "time_limit"), [("", 280), ("Complete", 280), ("Partial", 450), ("Mixed", 450)])
def test_kitchen_time_limit_matches_minari(variant, time_limit):
    for command in ("", "One", "Random", "Dynamic"):
        assert gym.spec(f"sb3_rvs/Kitchen{variant}{command}-v0").max_episode_steps == time_limit


@pytest.mark.parametrize("version", ["3.12.0", "4.2.0"])
def test_kitchen_raises_import_error_on_incompatible_mujoco(version, monkeypatch):
    import_robotics()
    monkeypatch.setattr("gymnasium_robotics.__version__", "1.4.2")
    monkeypatch.setattr("mujoco.__version__", version)
    for env_id in ("sb3_rvs/Kitchen-v0", "FrankaKitchen-v1"):
        with pytest.raises(ImportError, match=rf"MuJoCo {version}.*mujoco<3\.12"):
            make_env(env_id)
    make_env("sb3_rvs/PointMazeUMazeEval-v0").close()  # The mazes run on any version.


def test_kitchen_rewards_completed_subtasks_at_every_step_without_terminating():
    env = make_task("KitchenMixed")
    env.reset(seed=0)
    from gymnasium_robotics.envs.franka_kitchen.kitchen_env import OBS_ELEMENT_INDICES

    for subtask, goal in env.unwrapped.goal.items():
        env.unwrapped.data.qpos[OBS_ELEMENT_INDICES[subtask]] = goal
    assert [env.step(np.zeros(9))[1:3] for _ in range(3)] == [(4, False)] * 3


@pytest.mark.parametrize(
    ("base_id", "start_cell", "goal_cell"),
    [
        ("AntMaze_UMaze-v4", (3, 1), (1, 1)),
        ("AntMaze_Medium-v4", (1, 1), (6, 6)),
        ("AntMaze_Large-v4", (1, 1), (7, 9)),
        ("PointMaze_Open-v3", None, (2, 3)),
        ("PointMaze_UMazeDense-v3", None, (1, 1)),
        ("PointMaze_Medium-v3", None, (6, 6)),
        ("PointMaze_Large-v3", None, (7, 9)),
    ],
)
def test_evaluation_mazes_use_minari_cells(base_id, start_cell, goal_cell):
    env = make_task(base_id[:-3].replace("_", "") + "Eval")
    assert env.spec.max_episode_steps == gym.spec(base_id).max_episode_steps
    assert env.unwrapped.reward_type == gym.spec(base_id).kwargs["reward_type"]
    observations = [env.reset(seed=seed)[0] for seed in range(20)]
    start_cells, goal_cells = (
        {tuple(env.unwrapped.maze.cell_xy_to_rowcol(observation[key])) for observation in observations}
        for key in ("achieved_goal", "desired_goal")
    )
    assert goal_cells == {goal_cell} and goal_cell not in start_cells
    assert start_cells == {start_cell} if start_cell else len(start_cells) > 3


def test_evaluation_cells_reject_an_unknown_maze_map():
    with pytest.raises(ValueError, match=r"maze_map of shape \(3, 4\)"):
        make_task("PointMazeOpenEval", maze_map=[[1, 1, 1, 1], [1, 0, 0, 1], [1, 1, 1, 1]])


def test_minari_kitchen_dataset_supports_every_command_mode(tmp_path):
    subtasks = ["microwave", "kettle", "bottom burner", "light switch"]
    make_env("FrankaKitchen-v1").close()
    nested_env = gym.make("FrankaKitchen-v1", tasks_to_complete=subtasks, max_episode_steps=4)
    collect(nested_env, "random", 8, seed=0, path=tmp_path / "data")
    model = make_small_model(RvSG, "sb3_rvs/KitchenMixedDynamic-v0", tmp_path / "data").learn(2)
    assert make_task("KitchenMixed").observation_space == FlattenNestedObservation(nested_env).observation_space
    actions = [
        model.predict(make_task(f"KitchenMixed{mode}").reset(seed=0)[0], deterministic=True)[0] for mode in ("", "One")
    ]
    assert model.goal is None and not np.array_equal(*actions)


@pytest.mark.filterwarnings("ignore:.*out of date")
def test_antmaze_has_xy_goals_in_minari_and_d4rl_layouts():
    data = collect("AntMaze_UMaze-v4", "random", 40, seed=0)
    model = make_small_model(RvSG, "AntMaze_UMaze-v4", data, stitching=True).learn(2)
    assert model.outcome_space.shape == (2,) and model.goal is None

    rows = np.hstack([data.observations[key][:40] for key in ("achieved_goal", "observation")])
    at_goal = np.arange(40) % 20 > 15  # D4RL flags every step at the goal as terminal, without a reset.
    log = {"observations": rows, "actions": data.actions, "rewards": 1.0 * at_goal, "terminals": at_goal}
    flat_dataset = load_dataset(log | {"timeouts": np.arange(40) % 20 == 19}, split_on="timeouts")
    model = make_small_model(
        RvSG, None, flat_dataset, replay_buffer_kwargs={"goal_columns": [0, 1]}, goal=[0, 8]
    ).learn(2)
    assert flat_dataset.episode_lengths.tolist() == [20, 20] and model.predict(rows[0])[0].shape == (8,)
    np.testing.assert_array_equal(model.replay_buffer.outcome_table[:20], rows[:20, :2])
